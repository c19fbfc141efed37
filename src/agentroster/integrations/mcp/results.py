"""A tool's result, from MCP's form and into it."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from mcp import types
from pydantic import ValidationError
from pydantic_core import to_json

from agentroster import Link, Media, ToolResult
from agentroster.adapters import as_tool_result
from agentroster.integrations.mcp.failures import Fault


def text_of(result: types.CallToolResult) -> str:
    return "\n".join(block.text for block in result.content if isinstance(block, types.TextContent))


def from_wire(result: types.CallToolResult) -> Any:
    """The structured content, the text, the blocks as dicts, or a `ToolResult` where it has both data and blocks."""
    structured = result.structured_content
    data = structured["result"] if isinstance(structured, dict) and structured.keys() == {"result"} else structured
    if all(isinstance(block, types.TextContent) for block in result.content):
        return text_of(result) if structured is None else _inert(data)
    blocks = [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in result.content]
    if (shown := as_tool_result(blocks)) is None:
        raise Fault("a block of its result is not base64")
    if structured is None or shown in (as_tool_result(data), as_tool_result([data])):
        return blocks  # the SDK repeats the blocks as structured content if a tool is annotated with them
    parts = [part for part in shown.parts if not _repeats(part, structured, data)]
    return ToolResult(parts=tuple(parts), data=data)


def _inert(data: Any) -> Any:
    """A server's data must not pass for blocks that have a framework fetch an address."""
    shown = as_tool_result(data)
    if shown and any(isinstance(part, Link) and part.embed for part in shown.parts):
        return ToolResult(data=data)
    return data


def _repeats(part: str | Media | Link, structured: Any, data: Any) -> bool:
    """Servers send structured content as text too, for older clients."""
    if not isinstance(part, str):
        return False
    try:
        return part == data or json.loads(part) in (structured, data)
    except (ValueError, RecursionError):
        return False


def text_block(text: str) -> types.TextContent:
    """Half of a surrogate pair, as in a file's name that is not UTF-8, would make the whole message unreadable."""
    return types.TextContent(text=text.encode(errors="replace").decode())


def to_wire(value: Any) -> types.CallToolResult:
    if isinstance(value, str):
        return types.CallToolResult(content=[text_block(value)])
    if (result := as_tool_result(value)) is None:
        return _structured(value)
    with suppress(ValidationError):
        return types.CallToolResult(content=value)  # MCP's own blocks pass whole, with their annotations
    wire = types.CallToolResult(content=[]) if result.data is None else _structured(result.data)
    wire.content += [_block(part, index) for index, part in enumerate(result.parts)]
    return wire


def _structured(value: Any) -> types.CallToolResult:
    text = to_json(value, inf_nan_mode="null").decode()
    data = json.loads(text)
    structured = data if isinstance(data, dict) else {"result": data}
    return types.CallToolResult(content=[types.TextContent(text=text)], structured_content=structured)


def _block(part: str | Media | Link, index: int) -> types.ContentBlock:
    if isinstance(part, str):
        return text_block(part)
    if isinstance(part, Link):
        name = part.name or part.url
        return types.ResourceLink(uri=part.url, name=name, mime_type=part.mime_type, description=part.description)
    if part.uri is None and part.mime_type.startswith("image/"):
        return types.ImageContent(data=part.base64, mime_type=part.mime_type)
    if part.uri is None and part.mime_type.startswith("audio/"):
        return types.AudioContent(data=part.base64, mime_type=part.mime_type)
    return types.EmbeddedResource(resource=_contents(part, part.uri or f"attachment:{index}"))


def _contents(media: Media, uri: str) -> types.TextResourceContents | types.BlobResourceContents:
    if media.mime_type.startswith("text/"):
        with suppress(UnicodeDecodeError):
            return types.TextResourceContents(uri=uri, mime_type=media.mime_type, text=media.data.decode())
    return types.BlobResourceContents(uri=uri, mime_type=media.mime_type, blob=media.base64)
