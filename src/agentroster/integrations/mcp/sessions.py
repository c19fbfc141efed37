"""A session with one MCP server: it connects on first use, and again after a connection has ended."""

from __future__ import annotations

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from contextvars import copy_context
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup
from mcp import Client
from mcp.types import Tool
from pydantic_core import to_jsonable_python

from agentroster import Registry
from agentroster.adapters import current_run
from agentroster.errors import ScopeClosed, ToolFailed, TypeMismatch
from agentroster.events.secrets import Scrubber, strings_in
from agentroster.integrations.mcp.connections import Connection, Endpoint
from agentroster.integrations.mcp.failures import ATTEMPT, Failure, Fate, ServerUnavailable
from agentroster.integrations.mcp.following import POLL_SECONDS, Follower, ListWatch
from agentroster.integrations.mcp.idle import recency
from agentroster.integrations.mcp.listing import read_list
from agentroster.integrations.mcp.results import from_wire, text_of

T = TypeVar("T")

logger = logging.getLogger("agentroster")


class Session:
    """The instance that `stdio` and `http` give. It sends a call again only if that surely was not carried out."""

    def __init__(
        self, name: str, endpoint: Endpoint, secrets: Iterable[str], registry: Registry, tasks: TaskGroup
    ) -> None:
        self.skipped: Mapping[str, str] = {}
        """By name, what is wrong with each tool that the last list left out."""
        self._label = f'MCP server "{name}"'
        self._endpoint, self._secrets, self._registry, self._tasks = endpoint, list(secrets), registry, tasks
        self._recency = recency(registry, endpoint.kind)
        self._context = copy_context()  # a connection keeps nothing of the request that happens to open it
        self._current: Connection | None = None
        self._connections: set[Connection] = set()
        self._closed = False
        self.watch = ListWatch(self._label, self._list_again, POLL_SECONDS if endpoint.kind == "http" else math.inf)
        """For `add_tools` and `manifest_tools`."""
        tasks.start_soon(self.watch.run)

    def __repr__(self) -> str:
        return f"<session with {self._label}>"

    async def list_tools(self) -> list[Tool]:
        """Every usable tool on every page of the server's list. The others are logged, and named in `skipped`."""
        listing = await self._request("the list of tools", read_list, ServerUnavailable)
        skipped = {self._scrub(name): self._scrub(fault) for name, fault in listing.skipped.items()}
        for name in skipped.keys() - self.skipped.keys():
            logger.warning("the tool %.200r of %s is left out: %.500r", name, self._label, skipped[name])
        self.skipped = skipped
        return list(listing.tools.values())

    async def call_tool(self, name: str, arguments: Mapping[str, Any] | None = None) -> Any:
        """Call a tool by the server's name for it, past the registry's filters, middleware and events.

        Raises `ToolFailed` if the server answers with an error, and `ServerUnavailable` if no answer arrives.
        """
        what, changes = f"the call of {name!r}", self.watch.changes
        try:
            plain = to_jsonable_python(dict(arguments or {}))
        except ValueError:
            raise TypeMismatch(f"the arguments for {what} of {self._label} have no JSON form") from None

        async def send(client: Client) -> Any:
            result = await client.call_tool(name, plain)
            if result.is_error:
                return Failure(Fate.ANSWERED, "failed", text_of(result), ATTEMPT.get().authorization)
            return from_wire(result)

        value = await self._request(what, send, ToolFailed)
        await self.watch.catch_up(changes)
        return value

    def follow(self, follower: Follower, since: int) -> None:
        """For `add_tools` and `manifest_tools`, whose list was asked for when `watch.changes` was `since`."""
        self.watch.followers.add(follower)
        if self._current:
            self._current.listen()
        if self.watch.changes > since:
            self.watch.notice()

    async def _list_again(self) -> list[Tool]:
        tools = await self.list_tools()
        if self._current:
            self._current.listen()
        return tools

    async def _request(self, what: str, send: Callable[[Client], Awaitable[T]], answered: type[Exception]) -> T:
        run = current_run(self._registry)
        outcome = await self._connection().request(send, run)
        if isinstance(outcome, Failure) and outcome.fate in (Fate.UNSENT, Fate.FORGOTTEN):
            outcome = await self._connection().request(send, run)
        if not isinstance(outcome, Failure):
            return outcome
        if outcome.oauth_error:
            raise outcome.oauth_error  # the app needs it whole, to send its user to log in
        # Raised with no context, since the SDK's errors lead to the request and its headers.
        message = f"{self._label} {outcome.problem} {what}: {self._scrub(outcome.reason, outcome.authorization)}"
        raise answered(message) if outcome.fate is Fate.ANSWERED else ServerUnavailable(message)

    def _scrub(self, text: str, authorization: str = "") -> str:
        return Scrubber([*self._secrets, *strings_in(authorization.split()[-1:])])(text)

    def _connection(self) -> Connection:
        if self._closed:
            raise ScopeClosed(f"the session with {self._label} has closed. Look it up again")
        if self._current is None or self._current.is_retired:
            is_replacement = self._current is not None
            self._current = Connection(self._endpoint, self._recency, self.watch.notice)
            self._connections.add(self._current)
            self._context.run(self._tasks.start_soon, self._hold, self._current)
            if is_replacement:
                self.watch.notice()  # it may be another version of the server that answers now
        return self._current

    async def _hold(self, connection: Connection) -> None:
        await connection.hold()
        self._connections.discard(connection)

    def _close(self) -> None:
        self._closed = True
        for connection in self._connections:
            connection.close()
        self._tasks.cancel_scope.cancel()  # connections are shielded from it


@asynccontextmanager
async def open_session(
    name: str, endpoint: Endpoint, secrets: Iterable[str], registry: Registry
) -> AsyncIterator[Session]:
    """The block ends only when every connection, and so every child process, has."""
    async with anyio.create_task_group() as tasks:
        session = Session(name, endpoint, secrets, registry, tasks)
        try:
            yield session
        finally:
            session._close()
