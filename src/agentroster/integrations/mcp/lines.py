"""One tenant's, or one user's, way to a server: a connection that is replaced when it ends, and the list it gives."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextvars import copy_context
from typing import Any, TypeVar

from anyio.abc import TaskGroup
from mcp import Client
from mcp.types import Tool
from pydantic_core import to_jsonable_python

from agentroster import Registry
from agentroster._system.loops import Latch
from agentroster.adapters import OpenRun, current_run
from agentroster.errors import ScopeClosed, ToolFailed, TypeMismatch
from agentroster.events.secrets import Scrubber, strings_in
from agentroster.integrations.mcp.connections import Connection, Endpoint
from agentroster.integrations.mcp.failures import ATTEMPT, Failure, Fate, ServerUnavailable
from agentroster.integrations.mcp.following import Follower, ListWatch
from agentroster.integrations.mcp.idle import recency
from agentroster.integrations.mcp.listing import read_list
from agentroster.integrations.mcp.processes import processes
from agentroster.integrations.mcp.results import from_wire, text_of

T = TypeVar("T")

logger = logging.getLogger("agentroster")


class Switchboard:
    """What the lines of one session have in common. It opens their connections, and closes them all at its end."""

    def __init__(
        self, name: str, endpoint: Endpoint, secrets: Iterable[str], registry: Registry, tasks: TaskGroup
    ) -> None:
        self.label, self.endpoint, self.registry = f'MCP server "{name}"', endpoint, registry
        self.skipped: Mapping[str, str] = {}
        self.is_closed = False
        self._secrets, self._tasks = list(secrets), tasks
        self._recency = recency(registry, endpoint.kind)
        self._processes = processes(registry)
        self._context = copy_context()
        self._connections: set[Connection] = set()

    def connect(self, on_change: Callable[[], None], tenant: str | None) -> Connection:
        """A child process counts against the limit of `tenant`."""
        self._check_open()
        connection = Connection(self.endpoint, self._recency, on_change, self.scrub)
        after = self._processes.admit(connection, tenant, self.label) if self.endpoint.kind == "stdio" else None
        self.spawn(self._hold, connection, after)
        self._connections.add(connection)
        return connection

    def spawn(self, job: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> None:
        """The job keeps nothing of the request that happens to start it."""
        self._check_open()
        self._context.run(self._tasks.start_soon, job, *arguments)

    def scrub(self, text: str, authorization: str = "") -> str:
        return Scrubber([*self._secrets, *strings_in(authorization.split()[-1:])])(text)

    def note_skipped(self, faults: Mapping[str, str]) -> None:
        skipped = {self.scrub(name): self.scrub(fault) for name, fault in faults.items()}
        for name in skipped.keys() - self.skipped.keys():
            logger.warning("the tool %.200r of %s is left out: %.500r", name, self.label, skipped[name])
        self.skipped = skipped

    def close(self) -> None:
        self.is_closed = True
        for connection in self._connections:
            connection.close()
        self._tasks.cancel_scope.cancel()  # connections are shielded from it

    def _check_open(self) -> None:
        if self.is_closed:
            raise ScopeClosed(f"the session with {self.label} has closed. Look it up again")

    async def _hold(self, connection: Connection, after: Latch | None) -> None:
        try:
            await connection.hold(after)
        finally:
            self._processes.release(connection)
            self._connections.discard(connection)


class Line:
    """It connects on first use, and sends a call again only if that surely was not carried out."""

    def __init__(self, board: Switchboard) -> None:
        self._board = board
        self._current: Connection | None = None
        self._tenant: str | None = None
        """That of the last run to connect. A list is read again outside any run."""
        self.watch = ListWatch(board.label, self._list_again, board.spawn, polls=board.endpoint.kind == "http")

    async def list_tools(self) -> list[Tool]:
        listing = await self._request("the list of tools", read_list, ServerUnavailable)
        self._board.note_skipped(listing.skipped)
        return list(listing.tools.values())

    async def call_tool(self, name: str, arguments: Mapping[str, Any]) -> Any:
        what, changes = f"the call of {name!r}", self.watch.changes
        try:
            plain = to_jsonable_python(dict(arguments))
        except ValueError:
            raise TypeMismatch(f"the arguments for {what} of {self._board.label} have no JSON form") from None

        async def send(client: Client) -> Any:
            attempt = ATTEMPT.get()
            attempt.is_call = True
            result = await client.call_tool(name, plain)
            if result.is_error:
                return Failure(Fate.ANSWERED, "failed", text_of(result), attempt.authorization)
            return from_wire(result)

        value = await self._request(what, send, ToolFailed)
        await self.watch.catch_up(changes)
        return value

    def follow(self, follower: Follower, since: int | None) -> None:
        """The follower asked for its list when `watch.changes` was `since`. With `None`, it has none from here."""
        self.watch.add(follower)
        if self._current:
            self._current.listen()
        if since is None or self.watch.changes > since:
            self.watch.notice()

    async def _list_again(self) -> list[Tool]:
        tools = await self.list_tools()
        if self._current:
            self._current.listen()
        return tools

    async def _request(self, what: str, send: Callable[[Client], Awaitable[T]], answered: type[Exception]) -> T:
        board = self._board
        run = current_run(board.registry)
        outcome = await self._connection(run).request(send, run)
        if isinstance(outcome, Failure) and outcome.fate in (Fate.UNSENT, Fate.FORGOTTEN):
            outcome = await self._connection(run).request(send, run)
        if not isinstance(outcome, Failure):
            return outcome
        if outcome.oauth_error:
            raise outcome.oauth_error  # the app needs it whole, to send its user to log in
        # Raised with no context, since the SDK's errors lead to the request and its headers.
        message = f"{board.label} {outcome.problem} {what}: {board.scrub(outcome.reason, outcome.authorization)}"
        raise answered(message) if outcome.fate is Fate.ANSWERED else ServerUnavailable(message)

    def _connection(self, run: OpenRun | None) -> Connection:
        if self._current is None or self._current.is_retired:
            if run:
                self._tenant = run.tenant
            is_replacement = self._current is not None
            self._current = self._board.connect(self.watch.notice, self._tenant)
            if is_replacement:
                self.watch.notice()  # it may be another version of the server that answers now
        return self._current
