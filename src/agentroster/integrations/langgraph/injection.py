"""The parameters of a tool that LangGraph fills in, and that a model neither sees nor sets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, get_args, get_origin, get_type_hints

from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool, InjectedToolCallId
from langchain_core.tools.base import get_all_basemodel_annotations
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.runtime import Runtime, get_runtime

from agentroster._values.injected import is_injected

_ABSENT = object()


def injected_parameters(tool: BaseTool) -> dict[str, Any]:
    """By name, the annotations of those that a LangChain tool takes among its arguments."""
    annotations: dict[str, Any] = {}
    if function := getattr(tool, "func", None) or getattr(tool, "coroutine", None):
        with suppress(NameError, TypeError):  # its schema was given, and its annotations cannot be read
            annotations |= get_type_hints(function, include_extras=True)
    if not isinstance(tool.args_schema, dict):
        annotations |= get_all_basemodel_annotations(tool.get_input_schema())
    annotations.pop("return", None)
    return {name: hint for name, hint in annotations.items() if is_injected(hint) and hint is not RunnableConfig}


def fill(parameters: Mapping[str, Any], runtime: ToolRuntime[Any, Any] | None, call_id: str | None) -> dict[str, Any]:
    """The values that there are. They come from the `ToolNode`'s runtime, which no argument of a model's can be."""
    values = {name: _value(annotation, runtime, call_id) for name, annotation in parameters.items()}
    return {name: value for name, value in values.items() if value is not _ABSENT}


def _value(annotation: Any, runtime: ToolRuntime[Any, Any] | None, call_id: str | None) -> Any:
    for part in _parts(annotation):
        if part is RunnableConfig:
            return ensure_config()
        marker = part if isinstance(part, type) else type(part)
        if call_id is not None and issubclass(marker, InjectedToolCallId):
            return call_id
        if runtime is None:
            continue
        if issubclass(marker, InjectedState):
            return _state(runtime.state, getattr(part, "field", None))
        if issubclass(marker, InjectedStore) and runtime.store is not None:
            return runtime.store
        if issubclass(marker, ToolRuntime):
            return runtime
        if issubclass(marker, Runtime):
            return get_runtime()
    return _ABSENT


def _parts(annotation: Any) -> Iterator[Any]:
    yield get_origin(annotation) or annotation
    for part in get_args(annotation):
        yield from _parts(part)


def _state(state: Any, field: str | None) -> Any:
    if isinstance(state, list):
        state = {"messages": state}
    if not field:
        return state
    return state.get(field, _ABSENT) if isinstance(state, Mapping) else getattr(state, field, _ABSENT)
