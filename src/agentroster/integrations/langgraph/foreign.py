"""A LangChain tool as a registered one. The registry finds `convert` by its name."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from langchain_core.tools import BaseTool, InjectedToolCallId
from langchain_core.utils.function_calling import convert_to_openai_function
from pydantic import ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError

from agentroster.adapters import ForeignTool
from agentroster.errors import TypeMismatch
from agentroster.integrations.langgraph.injection import injected_parameters
from agentroster.integrations.langgraph.native import ainvoke_admitted, invoke_admitted
from agentroster.integrations.langgraph.private import is_only_sync

CALL_ID = "agentroster_call_id"
"""Injected beside the tool's own parameters. Given the model's call, the tool answers it itself, with any artifact."""


def convert(tool: BaseTool, label: str) -> ForeignTool:
    injected = injected_parameters(tool)
    fields = getattr(tool.args_schema, "model_fields", {})
    needed = {name for name in injected if name not in fields or fields[name].is_required()}

    @contextmanager
    def completed(arguments: dict[str, Any], values: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if missing := needed - values.keys():
            raise TypeMismatch(f"{label} has the parameter {min(missing)!r}, which only a LangGraph ToolNode can fill")
        try:
            yield arguments | {name: values[name] for name in injected if name in values}
        except ValidationError as error:
            if error.title != _title(tool) or any(set(each["loc"][:1]) & injected.keys() for each in error.errors()):
                raise
            raise _about(label, error) from None

    def call(arguments: dict[str, Any], values: dict[str, Any]) -> Any:
        with completed(arguments, values) as given:
            return invoke_admitted(tool, given, values.get(CALL_ID))

    async def acall(arguments: dict[str, Any], values: dict[str, Any]) -> Any:
        with completed(arguments, values) as given:
            return await ainvoke_admitted(tool, given, values.get(CALL_ID))

    schema = convert_to_openai_function(tool)["parameters"]
    schema["properties"] = {name: each for name, each in schema.get("properties", {}).items() if name not in injected}
    return ForeignTool(
        call=call if is_only_sync(tool) else acall,  # the gate gives a sync one a thread of the tenant's
        name=label,
        original=tool,
        description=tool.description or None,
        schema=schema,
        injected={**injected, CALL_ID: Annotated[str, InjectedToolCallId]},
    )


def _title(tool: BaseTool) -> str | None:
    """That of the errors about the tool's arguments."""
    schema = tool.args_schema
    return getattr(schema, "model_config", {}).get("title") or getattr(schema, "__name__", None)


def _about(label: str, error: ValidationError) -> ValidationError:
    """The error as a registered function's arguments would raise it: under the tool's label, and without the input."""
    faults = [
        InitErrorDetails(type=PydanticCustomError(each["type"], each["msg"]), loc=each["loc"], input=None)
        for each in error.errors()
    ]
    return ValidationError.from_exception_data(label, faults, hide_input=True)
