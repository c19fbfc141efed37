"""A framework's tool object as a registered tool. Its adapter says how to describe and call it."""

from __future__ import annotations

import pkgutil
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from agentroster._values.frozen import thaw
from agentroster._values.injected import lineage
from agentroster.errors import TypeMismatch

# By name, so that such a tool can be registered without importing its adapter first.
_CONVERTERS = {
    ("pydantic_ai", "Tool"): "agentroster.integrations.pydantic_ai.tools:convert",
    ("langchain_core", "BaseTool"): "agentroster.integrations.langgraph.foreign:convert",
}


@dataclass(frozen=True, kw_only=True)
class ForeignTool:
    """What an adapter makes of its framework's tool object."""

    call: Callable[[dict[str, Any], dict[str, Any]], Awaitable[Any]]
    """Takes the caller's arguments, and the values that the framework has injected."""
    description: str | None
    schema: Mapping[str, Any]
    """Of the arguments that a model may set."""
    injected: Mapping[str, Any]
    """The annotation of each parameter that the framework fills, by name."""
    check: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """Validates the arguments before middleware sees them. Leave it out where `call` does that."""
    name: str = "the tool"
    original: Any = None
    """The framework's own object, for its adapter to read further settings from."""

    def validate(self, input: Mapping[str, Any]) -> dict[str, Any]:
        if taken := self.injected.keys() & input.keys():
            raise TypeMismatch(f"{self.name} takes no argument {min(taken)!r} from its caller")
        return self.check(dict(input))

    def input_schema(self) -> dict[str, Any]:
        schema: dict[str, Any] = thaw(self.schema)
        return schema

    def output_schema(self) -> None:
        return None


def converter_for(tool: Any) -> Callable[[Any, str], ForeignTool] | None:
    """The adapter's function from such a tool and its label, if it is a framework's tool object."""
    for ancestor in lineage(type(tool)):
        if ancestor in _CONVERTERS:
            convert: Callable[[Any, str], ForeignTool] = pkgutil.resolve_name(_CONVERTERS[ancestor])
            return convert
    return None
