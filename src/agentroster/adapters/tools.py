"""What every adapter needs of tools: names that a model accepts, the scope's offer, and the gate for native ones."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import anyio.to_thread
from pydantic import ValidationError
from pydantic_core import from_json, to_json

from agentroster._app.app import App
from agentroster._app.describe import declared_interface, describe, interface_of
from agentroster._gate.invoke import Invocation
from agentroster._gate.tool_calls import Native
from agentroster._names.tables import LIST, Lookup, Table, listed
from agentroster._registry.registry import Registry
from agentroster._registry.validation import any_layer_has, declared_by_tenants
from agentroster._reporting.span_blocks import PAUSES
from agentroster._scopes.context import CURRENT, outward
from agentroster._scopes.lookup import gone
from agentroster._scopes.position import Position, locate
from agentroster._scopes.refusals import report_refusal
from agentroster._scopes.scope import Scope
from agentroster._system.threads import in_worker
from agentroster._values.access import covers, parse_patterns
from agentroster._values.faults import word_faults
from agentroster._values.foreign import ForeignTool
from agentroster._values.frozen import EMPTY, freeze_strings
from agentroster._values.ids import MAX_LENGTH, ComponentId
from agentroster.errors import InvalidName, ToolFailed, TypeMismatch

T = TypeVar("T")

_MAX_LISTS = 64
"""How many lists of names a table remembers the offers for."""

_PLAIN = re.compile(r"[a-z0-9]+(?:[_/][a-z0-9]+)*")


@dataclass(slots=True)
class OfferedTool:
    """What a model is shown of a tool. `ref` is its name in the registry."""

    ref: str
    description: str | None
    schema_json: bytes
    """The schema as the registry has it, whatever has been done to `schema`."""
    injected: Mapping[str, Any]
    """The annotation of each parameter that a framework must fill, by name. The schema has none of them."""
    original: Any
    """The framework's own tool object, if that is what was registered."""
    _schema: dict[str, Any] | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of its arguments. Each offer has a copy of its own, which a framework may edit in place."""
        if self._schema is None:
            self._schema = from_json(self.schema_json)
        return self._schema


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
    """Check a list of refs and `namespace/*` patterns, so that a bad one fails where it is written."""
    return parse_patterns("tools", {"tools": names})["tools"]


async def offered_tools(registry: Registry, names: Iterable[str] | None = None) -> dict[str, OfferedTool]:
    """By wire name, those of `names` that the current scope has: refs or `namespace/*`. `None` is all that it lists.

    A tool that is asked for without a version is shown without one, so a release does not rename it for the model.
    """
    return await ToolOffer(registry, names).current()


class ToolOffer:
    """`offered_tools` for one invocation of an agent, which asks again at each step. Do not share one between runs."""

    def __init__(self, registry: Registry, names: Iterable[str] | None = None) -> None:
        self._registry, self._names = registry, ("*",) if names is None else freeze_strings("tools", names)
        self._tools: dict[str, OfferedTool] = {}
        self._table: Table | None = None
        """The one that `_tools` was read from, unless a factory had a say in them."""

    async def current(self) -> dict[str, OfferedTool]:
        """The same objects as before, for as long as the scope's layers are the same."""
        position = locate(self._registry._app, self._registry._bound, "the tools to offer")
        table = position.untied.current_table()
        if table is self._table and position.build is None:  # a build has to see each lookup
            return self._tools
        tools, is_fixed = {}, True
        for name, offer in (await self._offers(position, table)).items():
            tool = offer.tool
            tools[name] = OfferedTool(tool.ref, tool.description, tool.schema_json, tool.injected, tool.original)
            is_fixed &= offer.is_fixed
        self._tools, self._table = tools, table if is_fixed else None
        return tools

    async def _offers(self, position: Position, table: Table) -> dict[str, _Offer]:
        """The table remembers them, unless asking again could tell a build, a listener or a resolver something."""
        known: dict[tuple[str, ...], dict[str, _Offer]] = table.memo.setdefault("offered", {})
        if position.build is None and (offers := known.get(self._names)) is not None:
            return offers
        offers, is_settled = {}, True
        for lookup, names_version in self._find(position):
            is_settled &= lookup.definition is not None and not lookup.aliased
            if lookup.definition is None:
                _raise_if_gone(ComponentId(lookup.question), table, position.untied)
            elif not lookup.definition.required:
                offer = await _offer(self._registry, lookup)
                offers[wire_name(offer.tool.ref) if names_version else offer.name] = offer
                is_settled &= offer.is_fixed
        if is_settled and not table.stale:
            if len(known) >= _MAX_LISTS:
                known.clear()
            known[self._names] = offers
        return offers

    def _find(self, position: Position) -> list[tuple[Lookup, bool]]:
        """The lookup of each tool, and whether it was asked for with its version."""
        found: list[tuple[Lookup, bool]] = []
        for name in self._names:
            if "*" in name:
                found += [(lookup, False) for lookup in _matching(parse_names([name]), position)]
                continue
            lookup = position.ask(id := ComponentId(name, "tool"))
            found.append((lookup, id.version is not None))
            if lookup.definition is None:
                _warn_if_unknown(self._registry._app, position.untied, id)
        return found


def _matching(patterns: tuple[str, ...], position: Position) -> Iterable[Lookup]:
    """Of several versions, the one that the name means in this run."""
    ids = (each.declared.id for each in listed(position.ask(LIST + "tool")) if each.declared)
    meant = map(position.ask, dict.fromkeys(id.key for id in ids if covers(patterns, id.path)))
    return [lookup for lookup in meant if not (lookup.declared and lookup.declared.options.get("hidden"))]


def _raise_if_gone(id: ComponentId, table: Table, scope: Scope) -> None:
    """Resumed work must not go on without a tool whose version has been removed. A denied one is merely left out."""
    if any(id.key in layer.carried for layer in table.layers):
        if (choice := table.lost(id)) and table.admits(choice.id):
            raise gone(choice.id, scope, choice.why)


def _warn_if_unknown(app: App, scope: Scope, id: ComponentId) -> None:
    """Once for each set of layers. A tool that is denied here, or that only another tenant has, is no mistake."""
    checked = scope.current_table().memo.setdefault("offers", set())
    if id not in checked:
        checked.add(id)
        if not any_layer_has(id, [scope]) and id.key not in declared_by_tenants(app):
            scope.owner.report(scope, "tool.unknown", id, {"agent": scope.run.agent if scope.run else None})


class _Offer(NamedTuple):
    name: str
    tool: OfferedTool
    is_fixed: bool
    """Whether it is a plain tool, whose schema no factory can change."""


async def _offer(registry: Registry, lookup: Lookup) -> _Offer:
    """It is kept with the definition of a plain tool, since an agent asks again before each request."""
    declared, definition = lookup.declared, lookup.definition
    assert declared is not None and definition is not None
    offer: _Offer | None = declared.memo.get("offer")
    if offer:
        return offer
    id, metadata, interface = declared.id, describe(declared, definition).metadata, declared_interface(declared)
    description, schema = metadata.description, metadata.schema
    if schema is None:  # only the instance can tell, as when a factory returns a closure
        instance = await registry.tools.aget(id)
        if (interface := interface_of(instance, definition)) is None:
            raise TypeMismatch(f"{id.label} has no signature to show a model. Give it a schema=...")
        own = interface.description if isinstance(interface, ForeignTool) else instance.__doc__
        description, schema = description or own, interface.input_schema()
    original = interface.original if isinstance(interface, ForeignTool) else None
    tool = OfferedTool(id.ref, description, to_json(schema), interface.injected if interface else EMPTY, original)
    offer = _Offer(wire_name(id.at(None)), tool, declared.compile is None and metadata.schema is not None)
    if offer.is_fixed:
        declared.memo["offer"] = offer
    return offer


async def call_tool(
    registry: Registry,
    ref: str,
    arguments: Mapping[str, Any],
    *,
    injected: Mapping[str, Any] = EMPTY,
    call_id: str | None = None,
) -> Any:
    """Invoke a registered tool for a model. `ToolFailed` is the one error whose message should go back to it.

    Invalid arguments raise that too. `injected` has the framework's values for `OfferedTool.injected`: a tool that
    needs one that is not there is refused. A generator is read to its end, and gives the list of its items.
    """
    id = ComponentId(ref, "tool")
    try:
        return await Invocation(id, arguments, injected=injected, collect=True, call_id=call_id).run(
            registry._app, registry._bound
        )
    except ValidationError as error:
        if id.label not in error.title:  # the tool's own, which may quote data that is not for the model
            raise RuntimeError(f"{id.label} raised a ValidationError for {error.title}") from error
        raise ToolFailed(f"Invalid arguments. {word_faults(error.errors())}") from None


def native_id(name: str) -> ComponentId:
    """The id under which a framework's own tool is filtered, faked and reported."""
    return ComponentId(re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:MAX_LENGTH], "tool")


def permits(registry: Registry, name: str) -> bool:
    """Whether the scope's `allow` and `deny` lists let a framework's own tool through."""
    scope = locate(registry._app, registry._bound, id := native_id(name)).scope
    return scope.current_table().admits(id)


def report_unoffered(registry: Registry, name: str) -> None:
    """Say that a model has called a tool that it was not offered. If a filter hides it, operators are told."""
    with suppress(InvalidName):  # a model may make up any name
        id = ComponentId(native_id(name).ref.replace("__", "/"), "tool")
        report_refusal(id, locate(registry._app, registry._bound).untied)


async def invoke_native(
    registry: Registry,
    name: str,
    arguments: dict[str, Any],
    call: Callable[[dict[str, Any]], Awaitable[Any]],
    *,
    call_id: str | None = None,
) -> Any:
    """Call a framework's own tool as `invoke` would a registered one: with filters, fakes, middleware and events."""
    return await Invocation(native_id(name), arguments, native=Native(call), call_id=call_id).run(
        registry._app, registry._bound
    )


async def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a framework's sync code in one of the current tenant's threads, so that it cannot take those of others."""
    call = partial(function, *args, **kwargs)
    for frame in outward(CURRENT.get()):
        if frame.owner is not None:
            return await in_worker(call, locate(frame.owner, None).untied.threads)
    return await anyio.to_thread.run_sync(call)


def declare_pauses(*exceptions: type[BaseException]) -> None:
    """Name the exceptions by which a framework pauses for a person. A span that one ends has not failed."""
    PAUSES.extend(each for each in exceptions if each not in PAUSES)
