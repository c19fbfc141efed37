"""What every adapter needs of tools: names that a model accepts, the scope's offer, and the gate for native ones."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from agentroster.components.access import covers, parse_patterns
from agentroster.components.descriptors import ComponentDescriptor
from agentroster.components.frozen import freeze_strings
from agentroster.components.ids import MAX_LENGTH, ComponentId
from agentroster.errors import TypeMismatch
from agentroster.registry.describe import interface_of
from agentroster.registry.invoke import Native, invoke
from agentroster.registry.registry import Registry
from agentroster.scopes.lookup import ask
from agentroster.scopes.position import locate_use

_PLAIN = re.compile(r"[a-z0-9]+(?:[_/][a-z0-9]+)*")


class OfferedTool(NamedTuple):
    ref: str
    description: str | None
    schema: dict[str, Any]


def wire_name(ref: str) -> str:
    """A name that fits `[a-zA-Z0-9_-]{1,64}`. It depends on the id alone, so stored conversations keep their meaning.

    `/` becomes `__`. What would be too long or ambiguous ends in `-` and a hash, and no id has a `-`.
    """
    ref = ComponentId(ref, "tool").ref
    name = re.sub(r"[^a-z0-9_]", "_", ref.replace("/", "__"))
    if _PLAIN.fullmatch(ref) and len(name) <= 64:
        return name
    return f"{name[:47]}-{hashlib.sha256(ref.encode()).hexdigest()[:16]}"


def parse_names(names: Iterable[str]) -> tuple[str, ...]:
    return parse_patterns("tools", {"tools": names})["tools"]


async def offered_tools(registry: Registry, names: Iterable[str] | None = None) -> dict[str, OfferedTool]:
    """By wire name, those of `names` that the current scope has: refs or `namespace/*`. `None` is all that it lists."""
    found: list[ComponentDescriptor] = []
    for name in ["*"] if names is None else freeze_strings("tools", names):
        if "*" in name:
            patterns = parse_names([name])
            listed = (tool for tool in registry.tools.list() if covers(patterns, tool.id.path))
            found += {tool.id.key: tool for tool in listed}.values()  # of several versions, the highest
        elif name in registry.tools:
            found.append(registry.tools.describe(name))
    return {wire_name(tool.id): await _offer(registry, tool) for tool in found if not tool.required}


async def _offer(registry: Registry, tool: ComponentDescriptor) -> OfferedTool:
    description, schema = tool.metadata.description, tool.metadata.schema
    if schema is None:  # only the instance can tell, as when a factory returns a closure
        instance = await registry.tools.aget(tool.id)
        definition = ask(tool.id, *locate_use(registry._app, registry._bound, tool.id)).definition
        if not (definition and callable(instance) and (interface := interface_of(instance, definition))):
            raise TypeMismatch(f"{tool.id.label} has no signature to show a model. Give it a schema=...")
        description, schema = description or instance.__doc__, interface.input_schema()
    return OfferedTool(tool.id.ref, description, schema)


def native_id(name: str) -> ComponentId:
    return ComponentId(re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:MAX_LENGTH], "tool")


def permits(registry: Registry, name: str) -> bool:
    """Whether the scope's `allow` and `deny` lists let a framework's own tool through."""
    scope, build = locate_use(registry._app, registry._bound, id := native_id(name))
    if build:
        build.confine()  # reading the filters is no lookup, and so leaves no record
    return scope.current_table().admits(id)


async def invoke_native(
    registry: Registry, name: str, arguments: dict[str, Any], call: Callable[[dict[str, Any]], Awaitable[Any]]
) -> Any:
    """Call a framework's own tool as `invoke` would a registered one: with filters, fakes, middleware and events."""
    return await invoke(registry, native_id(name), arguments, Native(call))
