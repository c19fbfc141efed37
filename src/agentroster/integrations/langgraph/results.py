"""What a tool gave, as LangChain's answer to the model's call."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.prebuilt.tool_node import INVALID_TOOL_NAME_ERROR_TEMPLATE
from langgraph.types import Command
from pydantic_core import to_json

from agentroster import Link, Media, Registry
from agentroster.adapters import as_tool_result, report_unoffered


def answer(result: Any, name: str, call_id: str | None) -> Any:
    """Without a call to answer, it is the result itself."""
    parts = result if isinstance(result, list) and result else [result]
    if call_id is None or all(isinstance(part, ToolMessage | Command) for part in parts):
        return result
    return ToolMessage(_content(result), name=name, tool_call_id=call_id)


def failure(reason: object, name: str, call_id: str) -> ToolMessage:
    return ToolMessage(str(reason), name=name, tool_call_id=call_id, status="error")


def unknown(registry: Registry, name: str, call_id: str, available: Iterable[str]) -> ToolMessage:
    """In LangGraph's words, so that a model cannot tell a denied tool from one that does not exist."""
    report_unoffered(registry, name)
    reason = INVALID_TOOL_NAME_ERROR_TEMPLATE.format(requested_tool=name, available_tools=", ".join(available))
    return failure(reason, name, call_id)


def _content(result: Any) -> str | list[Any]:
    if isinstance(result, str):
        return result
    if rich := as_tool_result(result):
        return [_block(part) for part in rich.for_model()] or ""
    return to_json(result, fallback=str).decode()


def _block(part: str | Media | Link) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    # `ToolNode` turns a result with an "audio" or a "video" block into JSON text, so those go as files.
    block: dict[str, Any] = {"type": "image" if (part.mime_type or "").startswith("image/") else "file"}
    if part.mime_type and not part.mime_type.endswith("/*"):
        block["mime_type"] = part.mime_type
    return block | ({"base64": part.base64} if isinstance(part, Media) else {"url": part.url})
