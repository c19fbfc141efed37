"""A server's tools as components."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from mcp.types import Tool

from agentroster import Component, ComponentId, Registry
from agentroster._values.access import RENAMED_FROM
from agentroster.adapters import Batches, LayerHandle, OpenRun, check_type, current_run, unbound
from agentroster.errors import MissingDependency, RegistryError, RegistryLocked, ScopeError
from agentroster.events.failures import log_failure
from agentroster.integrations.mcp.following import next_ticket
from agentroster.integrations.mcp.lines import Line
from agentroster.integrations.mcp.names import plain_refs, tool_ids
from agentroster.integrations.mcp.sessions import Session

logger = logging.getLogger("agentroster")


async def add_tools(registry: Registry, server: str, *, via: Registry | None = None, follow: bool = True) -> list[str]:
    """Register each tool of the store `server` as `server/tool`, all or none, and return the refs.

    They go to the layer that `registry.tools.register` writes to, and are listed with that layer's credentials.
    To publish the list that one run sees instead, pass that run as `via`.

    A further call adds, replaces and removes what has changed. With `follow`, so does a change on the server.

    Use `via` only where all tenants have the same list. Each call of a tool uses the session of the scope that makes
    it.

    It reads up to 1,000 pages and 10,000 tools. A name that is taken raises `DuplicateComponent`. A tool with an
    unusable schema is logged, left out, and named in the session's `skipped`. A name that is no valid id, is too long
    or collides with another gets a suffix of eight hex digits. `allow` admits such a tool only by its new name or
    `server/*`, while `deny` covers its plain name too. A server can give a tool any name, so filter one that you do not
    control with `allow`.

    The list is read again when the server announces a change, after it reconnects, when its credential is replaced, and
    every five minutes over HTTP. That never brings back a tool that you removed, or overwrites one that you replaced. A
    list that a run gave is followed until that run ends, and `registry.lock()` pins the app's.
    """
    store, layer = ComponentId(server, "store"), LayerHandle(registry)
    lister = layer.registry if via is None else via
    check_type("via", lister, Registry)
    try:
        session = await lister.stores.aget(store, Session)
    except (ScopeError, MissingDependency) as error:
        if via is None:
            error.add_note(f'To publish the list that one run sees: add_tools(registry.root, "{store.ref}", via=run)')
        raise
    find = partial(unbound(registry).stores.aget, store, Session)
    mirror: Mirror = layer.state.setdefault(
        (Mirror, store), Mirror(registry, store.spelling, find, dependencies=[store])
    )
    return await mirror.load(session, lister, follow=follow, store=store)


class Mirror:
    """One server's tools in one layer. It changes only what it registered, and not what was put in its place."""

    def __init__(
        self, registry: Registry, namespace: str, find: Callable[[], Awaitable[Session]], **options: Any
    ) -> None:
        """`find` gives the session of whoever calls a tool. `options` are those of each component."""
        self._layer, self._batch = LayerHandle(registry), Batches(registry)
        self._namespace, self._find, self._options = namespace, find, options
        self._registered: dict[ComponentId, Tool] = {}
        self._taken_over: set[str] = set()
        """The server's names for the tools that the app has removed or replaced."""
        self._newest: tuple[int, list[Tool]] = (0, [])
        """The list that was asked for last, with its ticket."""
        self._followed: Line | None = None
        self._during: OpenRun | None = None
        self._store: ComponentId | None = None

    async def load(
        self, session: Session, lister: Registry, *, follow: bool = True, store: ComponentId | None = None
    ) -> list[str]:
        """Apply the list that the session gives `lister`, which is a run or the root, and return the refs.

        A run's list is followed no longer than that run lasts. The app's is followed through each session of `store`.
        """
        line = _line_of(session, lister)
        ticket, changes = next_ticket(), line.watch.changes if line else 0
        wanted = self._wanted(await (line or session).list_tools(), ticket)
        replaced = {id for id, tool in wanted.items() if tool.name in self._taken_over and self._is_others(id)}
        self._apply({id: tool for id, tool in wanted.items() if id not in replaced})
        self._stop_following()
        if follow and line:
            self._followed, self._during, self._store = line, current_run(lister), store
            line.follow(self, changes)
        return [id.ref for id in self._registered]

    async def move_on(self) -> None:
        if self._during or self._store is None:
            return
        root, followed = self._layer.registry.root, self._followed
        line = _line_of(await root.stores.aget(self._store, Session), root)
        if line and line is not followed and followed and followed is self._followed:
            followed.watch.followers.discard(self)
            self._followed = line
            line.follow(self, None)

    def clear(self) -> None:
        self._stop_following()
        self._apply({})

    @property
    def is_following(self) -> bool:
        return self._layer.is_open and not (self._during and self._during.has_ended)

    def follow_up(self, tools: list[Tool], ticket: int) -> None:
        """Nobody asked for this list, so it undoes nothing that the app did, and a clash costs only that tool."""
        try:
            wanted = {id: tool for id, tool in self._wanted(tools, ticket).items() if tool.name not in self._taken_over}
            for id in [id for id in wanted if self._is_others(id)]:
                logger.warning("an MCP server now lists %s, which is left out since the name is taken", id.label)
                self._taken_over.add(wanted.pop(id).name)
            self._apply(wanted)
        except RegistryLocked:
            logger.warning('the tools of MCP server "%s" have changed, but the registry is locked', self._namespace)
            self._stop_following()
        except RegistryError as error:
            log_failure(f'following the tools of MCP server "{self._namespace}"', error)

    def _apply(self, wanted: dict[ComponentId, Tool]) -> None:
        changed = {id: self._source(id, tool) for id, tool in wanted.items() if self._registered.get(id) != tool}
        self._batch.commit(changed, self._registered.keys() - wanted.keys())
        self._registered = wanted
        self._taken_over -= {tool.name for tool in wanted.values()}

    def _wanted(self, tools: list[Tool], ticket: int) -> dict[ComponentId, Tool]:
        """What the newest list has for this layer. It also notes what the app has taken over since the last."""
        if ticket > self._newest[0]:
            self._newest = ticket, tools
        for id in [id for id in self._registered if not self._batch.owns(id)]:
            self._taken_over.add(self._registered.pop(id).name)
        return self._admitted(self._newest[1])

    def _is_others(self, id: ComponentId) -> bool:
        return self._layer.holds(id) and not self._batch.owns(id)

    def _admitted(self, tools: list[Tool]) -> dict[ComponentId, Tool]:
        """`allow` and `deny` filter only what a layer inherits, so what a server adds to a run is filtered here."""
        ids = tool_ids(self._namespace, {tool.name for tool in tools})
        by_id = {ids[tool.name]: tool for tool in tools}
        return {id: tool for id, tool in by_id.items() if self._layer.admits(id, self._renamed_from(id, tool))}

    def _renamed_from(self, id: ComponentId, tool: Tool) -> list[str]:
        if id.spelling == f"{self._namespace}/{tool.name}":
            return []
        return plain_refs(self._namespace, tool.name)

    def _source(self, id: ComponentId, tool: Tool) -> Component[Any]:
        async def call(**arguments: Any) -> Any:
            session = await self._find()
            return await session.call_tool(tool.name, arguments)

        options = dict(self._options)
        if former := self._renamed_from(id, tool):
            options["extra"] = {RENAMED_FROM: former}
        description, title = tool.description or "", tool.title or tool.name
        return Component(call, schema=tool.input_schema, description=description, display_name=title, **options)

    def _stop_following(self) -> None:
        if self._followed:
            self._followed.watch.followers.discard(self)
        self._followed = self._during = self._store = None


def _line_of(session: Session, lister: Registry) -> Line | None:
    """A test's fake has none, and cannot be followed."""
    return session.line(lister) if isinstance(session, Session) else None
