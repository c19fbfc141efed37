"""A Pydantic AI `Tool` as a registered tool, and a registered tool's result as Pydantic AI's content."""

from __future__ import annotations

import inspect
from typing import Any, cast

from pydantic import ValidationError
from pydantic_ai import ApprovalRequired, AudioUrl, BinaryContent, DocumentUrl, ImageUrl, RunContext, Tool, VideoUrl
from pydantic_core import PydanticCustomError

from agentroster import Link, Media
from agentroster.adapters import ForeignTool, as_tool_result
from agentroster.errors import TypeMismatch

CONTEXT = "__run_context"
"""The name under which a `Tool` is handed its `RunContext`."""

_URLS = {"image": ImageUrl, "audio": AudioUrl, "video": VideoUrl}


def convert(tool: Tool[Any], label: str) -> ForeignTool:
    # `prepare` and `args_validator` may be what keeps a user from the tool, so it does not run without them.
    needs_context = bool(tool.takes_ctx or tool.prepare or tool.args_validator)

    def check(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return cast("dict[str, Any]", tool.function_schema.validator.validate_python(arguments))
        except ValidationError as error:
            faults = [_without_input(fault) for fault in error.errors()]
            raise ValidationError.from_exception_data(label, faults, hide_input=True) from None

    async def call(arguments: dict[str, Any], injected: dict[str, Any]) -> Any:
        context: Any = injected.get(CONTEXT)
        if needs_context and context is None:
            raise TypeMismatch(f"{label} needs a RunContext, which only a Pydantic AI agent can give it")
        if validator := tool.function_schema.adapt_args_validator(tool.args_validator):
            if inspect.isawaitable(verdict := validator(context, **arguments)):
                await verdict
        if tool.requires_approval and not (context and context.tool_call_approved):
            raise ApprovalRequired
        return await tool.function_schema.call(arguments, context)

    return ForeignTool(
        call=call,
        check=check,
        name=label,
        description=tool.description,
        schema=tool.function_schema.json_schema,
        injected={CONTEXT: RunContext} if needs_context else {},
        original=tool,
    )


def _without_input(fault: Any) -> Any:
    kind = PydanticCustomError(fault["type"], "{message}", {"message": fault["msg"]})
    return {"type": kind, "loc": fault["loc"], "input": None}


def as_content(value: Any) -> Any:
    """Images and other content blocks in Pydantic AI's own classes. Any other result stays as it is."""
    if (result := as_tool_result(value)) is None:
        return value
    parts = [_as_part(part) for part in result.for_model()]
    return "\n".join(parts) if all(isinstance(part, str) for part in parts) else parts


def _as_part(part: str | Media | Link) -> Any:
    if isinstance(part, Media):
        return BinaryContent(part.data, media_type=part.mime_type)
    if isinstance(part, Link):
        kind, _, subtype = (part.mime_type or "").partition("/")
        return _URLS.get(kind, DocumentUrl)(part.url, media_type=None if subtype == "*" else part.mime_type)
    return part
