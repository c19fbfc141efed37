"""A session with one MCP server, which gives each user of each tenant a line of its own."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any
from weakref import WeakValueDictionary

import anyio
from mcp.types import Tool

from agentroster import Registry
from agentroster.adapters import current_config, has_tenants
from agentroster.integrations.mcp.connections import Endpoint
from agentroster.integrations.mcp.lines import Line, Switchboard


class Session:
    """The instance that `stdio` and `http` give. It sends a call again only if that surely was not carried out.

    A server may keep state, work on one call at a time, or crash. So users and tenants who share a session, and with it
    a credential, still have a connection or child process each, unless `shared_by` says otherwise.

    It connects on first use, and belongs to one event loop. It reads the current config to tell tenants apart, so a
    factory that calls it is tied to its tenant or run.

    A lost answer is a timeout, a crash, a gateway's error, a cut stream or a message over 64 MiB. The call may have
    run, so it raises `ServerUnavailable` and no model is told that it failed. So does a 401, 403 or 429. After a lost
    answer, the server has five seconds to answer a probe while new calls wait. If it does not, they get a new
    connection. After a cancelled call it has `timeout` seconds, and nobody waits.

    Errors are cleared of the token, of whatever a provider or a `SecretStr` gave, and of `env` and `headers` values
    that have a secret-looking name or 12 characters or more.
    """

    def __init__(self, board: Switchboard) -> None:
        self._board = board
        self._lines: WeakValueDictionary[tuple[str | None, str | None], Line] = WeakValueDictionary()
        """By tenant and user. A line lasts while a request, an open connection or a followed list refers to it."""

    def __repr__(self) -> str:
        return f"<session with {self._board.label}>"

    @property
    def skipped(self) -> Mapping[str, str]:
        """By name, what is wrong with each tool that the last list left out."""
        return self._board.skipped

    async def list_tools(self) -> list[Tool]:
        """Every usable tool on every page of the server's list. The others are logged, and named in `skipped`."""
        return await self.line(self._board.registry, is_personal=False).list_tools()

    async def call_tool(self, name: str, arguments: Mapping[str, Any] | None = None) -> Any:
        """Call a tool by the server's name for it, past the registry's filters, middleware and events.

        Raises `ToolFailed` if the server answers with an error, and `ServerUnavailable` if no answer arrives.

        Text comes back as text, and structured content as itself, with a lone `{"result": x}` unwrapped. An image, a
        sound, a resource or a link gives the list of content blocks as dicts or, beside structured content, a
        `ToolResult`.
        """
        return await self.line(self._board.registry).call_tool(name, arguments or {})

    def line(self, caller: Registry, *, is_personal: bool = True) -> Line:
        """For `add_tools` and `manifest_tools`. `caller` is the registry that follows the context, or a bound one."""
        shared_by, tenant, user = self._board.endpoint.shared_by, None, None
        if shared_by == "user" and not is_personal:
            shared_by = "tenant"
        # Reading the config ties a factory that uses the session to its run, so it is read only where it matters.
        tells_apart = shared_by == "user" or (shared_by == "tenant" and has_tenants(caller))
        if tells_apart and (config := current_config(caller)):
            tenant = config.tenant
            if shared_by == "user":
                user = vars(config)["user"]  # a tenant's own factory works for no user, and its config would raise
        line = self._lines.get((tenant, user))
        if line is None:
            line = self._lines[tenant, user] = Line(self._board)
        return line

    async def _hand_over(self) -> None:
        for line in list(self._lines.values()):
            await line.watch.hand_over()


@asynccontextmanager
async def open_session(
    name: str, endpoint: Endpoint, secrets: Iterable[str], registry: Registry
) -> AsyncIterator[Session]:
    """The block ends only when every connection, and so every child process, has."""
    async with anyio.create_task_group() as tasks:
        board = Switchboard(name, endpoint, secrets, registry, tasks)
        session = Session(board)
        try:
            yield session
        finally:
            board.close()
    await session._hand_over()
