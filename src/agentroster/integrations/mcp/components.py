"""A server's tools as components."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from mcp.types import Tool

from agentroster.components.access import RENAMED_FROM
from agentroster.components.ids import MAX_LENGTH, ComponentId
from agentroster.errors import InvalidName
from agentroster.integrations.mcp.sessions import Session
from agentroster.providers.arguments import check_type
from agentroster.providers.sources import Component
from agentroster.registry.batches import Batches
from agentroster.registry.registry import Registry
from agentroster.scopes.table import Table

_FindSession = Callable[[], Awaitable[Session]]

_INVALID = re.compile(r"[^A-Za-z0-9_.-]")


async def add_tools(registry: Registry, server: str, *, via: Registry | None = None) -> list[str]:
    """Register each tool of the store `server` as `server/tool`, all or none, and return the refs.

    They go to the layer that `registry.tools.register` writes to, and are listed with that layer's
    credentials. To publish the list that one run sees instead, pass that run as `via`.
    """
    store, batch = ComponentId(server, "store"), Batches(registry)
    lister = (registry if registry._bound else registry.root) if via is None else via
    check_type("via", lister, Registry)
    tools = await (await lister.stores.aget(store, Session)).list_tools()
    find = partial(batch.registry.stores.aget, store, Session)
    sources = tool_sources(registry, store.spelling, tools, find, dependencies=[store])
    batch.commit(sources)
    return [id.ref for id in sources]


def tool_sources(
    registry: Registry, namespace: str, tools: Iterable[Tool], find: _FindSession, **options: Any
) -> dict[ComponentId, Any]:
    """`allow` and `deny` filter only what a layer inherits, so what a server adds to a run is filtered here."""
    scope = registry.tools._own("register")
    table, by_name = Table(scope.owner, scope.chain(), ()), {tool.name: tool for tool in tools}
    ids, sources = _ids(namespace, by_name), {}
    for name, tool in by_name.items():
        id = ids[name]
        former = [] if id.spelling == f"{namespace}/{name}" else _plain_refs(namespace, name)
        if table.admits(id, former):
            sources[id] = Component(
                _caller(find, name),
                schema=tool.input_schema,
                description=tool.description or "",
                display_name=tool.title or name,
                **(options | {"extra": {RENAMED_FROM: former}} if former else options),
            )
    return sources


def _caller(find: _FindSession, name: str) -> Callable[..., Any]:
    async def call(**arguments: Any) -> Any:
        return await (await find()).call_tool(name, arguments)

    return call


def _plain_refs(namespace: str, name: str) -> list[str]:
    """What a `deny` list would call the tool: its name as it is, and with "_" for what an id cannot have."""
    refs = set()
    for spelling in (name, _INVALID.sub("_", name)):
        with suppress(InvalidName):
            refs.add(_id(namespace, spelling).path)
    return sorted(refs)


def _ids(namespace: str, names: Iterable[str]) -> dict[str, ComponentId]:
    """A name that is invalid, too long or taken gets a digest. The order of the server's list has no say."""
    room = MAX_LENGTH - len(namespace) - 1
    ids: dict[ComponentId, str] = {}
    # A name that is already in normal form goes first, so that it always means itself.
    for name in sorted(names, key=lambda name: (not re.fullmatch("[a-z0-9_]+", name), name)):
        spelling, digest = name, name
        while not 0 < len(spelling) <= room or _INVALID.search(spelling) or _id(namespace, spelling) in ids:
            digest = hashlib.sha256(digest.encode(errors="replace")).hexdigest()
            spelling = f"{_INVALID.sub('_', name)[: max(room - 9, 0)]}_{digest[:8]}"
            _id(namespace, spelling)  # raises if the namespace leaves no room
        ids[_id(namespace, spelling)] = name
    return {name: id for id, name in ids.items()}


def _id(namespace: str, name: str) -> ComponentId:
    return ComponentId(f"{namespace}/{name}", "tool")
