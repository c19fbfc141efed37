"""A session with one MCP server: it connects on first use, and again after the connection is lost."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup
from mcp import Client, ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError
from mcp.client import Transport
from mcp.types import CallToolResult, TextContent, Tool

from agentroster.errors import RegistryError, ScopeClosed, ToolFailed
from agentroster.events.secrets import Scrubber

T = TypeVar("T")

MAX_PAGES = 1000
MAX_TOOLS = 10_000


class ServerUnavailable(RegistryError, ConnectionError):
    """An MCP server could not be reached, was lost, or gave no usable answer. It may still have acted on the call."""


class _Connection:
    """One child process or HTTP client, held by a task of its own."""

    def __init__(self) -> None:
        self.client: Client | None = None
        self.failure = "the session was closed"
        self.settled = anyio.Event()
        self.calls = 0
        self.retired = False
        """It takes no new calls, and closes after those in flight."""
        self._stop = anyio.Event()
        self._scope = anyio.CancelScope(shield=True)  # a run's exception must not cut the goodbye short

    async def hold(self, transport: Callable[[], Transport], timeout: float) -> None:
        self._scope.deadline = anyio.current_time() + timeout
        try:
            with self._scope:
                # Results are not checked against output schemas: the SDK would list the tools again after a call.
                client = Client(
                    self._watched(transport()), read_timeout_seconds=timeout, cache=None, validate_tool_results=False
                )
                async with client:
                    self.client, self._scope.deadline = client, math.inf
                    self.settled.set()
                    await self._stop.wait()
            if not self._stop.is_set():
                self.failure = f"{timeout:g} seconds have passed"
        except Exception as error:
            self.failure = _reason(error)
        finally:
            self.retired = True
            self.settled.set()

    def close(self) -> None:
        self.retired = True
        self._stop.set()
        if self.client is None:
            self._scope.cancel()

    @asynccontextmanager
    async def _watched(self, transport: Transport) -> AsyncIterator[Any]:
        """The SDK tells nobody when a server goes away between calls, so its messages pass through here."""
        inlet, outlet = anyio.create_memory_object_stream[Any]()

        async def relay(messages: Any) -> None:
            with inlet, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in messages:
                    await inlet.send(message)
            self.retired = True
            self._stop.set()

        with inlet, outlet:
            async with transport as (read, write), anyio.create_task_group() as tasks:
                tasks.start_soon(relay, read)
                yield outlet, write
                tasks.cancel_scope.cancel()


class Session:
    """The instance that `stdio` and `http` give. It never sends a call twice."""

    def __init__(
        self, name: str, transport: Callable[[], Transport], secrets: Iterable[str], timeout: float, tasks: TaskGroup
    ) -> None:
        self._label = f'MCP server "{name}"'
        self._transport, self._timeout, self._tasks = transport, timeout, tasks
        self._scrub = Scrubber(secrets)
        self._context = copy_context()  # a connection keeps nothing of the request that happens to open it
        self._current: _Connection | None = None
        self._connections: set[_Connection] = set()
        self._closed = False

    def __repr__(self) -> str:
        return f"<session with {self._label}>"

    async def list_tools(self) -> list[Tool]:
        """Every page of the server's list."""
        return await self._request("the list of tools", _all_tools, ServerUnavailable)

    async def call_tool(self, name: str, arguments: Mapping[str, Any] | None = None) -> Any:
        """Call a tool by the server's name for it, past the registry's filters, middleware and events."""
        what = f"the call of {name!r}"
        result = await self._request(what, lambda client: client.call_tool(name, dict(arguments or {})), ToolFailed)
        if result.is_error:
            text = "\n".join(block.text for block in result.content if isinstance(block, TextContent))
            raise ToolFailed(f"{self._label} failed {what}: {self._scrub(text)}")
        return _value_of(result)

    async def _request(self, what: str, send: Callable[[Client], Awaitable[T]], refused: type[RegistryError]) -> T:
        connection = self._connection()
        connection.calls += 1
        try:
            await connection.settled.wait()
            if connection.client is None:
                kind, problem, reason = ServerUnavailable, "could not be reached for", connection.failure
            else:
                return await send(connection.client)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            connection.retired = True
            kind, problem, reason = ServerUnavailable, "was lost during", _reason(error)
        except RequestTimeoutError:
            kind, problem, reason = ServerUnavailable, "did not answer", f"{self._timeout:g} seconds have passed"
        except Exception as error:
            kind, problem, reason = refused, "failed", _reason(error)  # type: ignore[assignment]
        finally:
            connection.calls -= 1
            if connection.retired and not connection.calls:
                connection.close()
        # Raised out here, so that it has no context: the SDK's errors lead to the request and its headers.
        raise kind(f"{self._label} {problem} {what}: {self._scrub(reason)}")

    def _connection(self) -> _Connection:
        if self._closed:
            raise ScopeClosed(f"the session with {self._label} has closed. Look it up again")
        if self._current is None or self._current.retired:
            self._current = _Connection()
            self._connections.add(self._current)
            self._context.run(self._tasks.start_soon, self._hold, self._current)
        return self._current

    async def _hold(self, connection: _Connection) -> None:
        await connection.hold(self._transport, self._timeout)
        self._connections.discard(connection)

    def _close(self) -> None:
        self._closed = True
        for connection in self._connections:
            connection.close()


@asynccontextmanager
async def open_session(
    name: str, transport: Callable[[], Transport], secrets: Iterable[str], timeout: float
) -> AsyncIterator[Session]:
    """The block ends only when every connection, and so every child process, has."""
    async with anyio.create_task_group() as tasks:
        session = Session(name, transport, secrets, timeout, tasks)
        try:
            yield session
        finally:
            session._close()


class Fault(Exception):
    """Its message was written here, so it is safe to show."""


async def _all_tools(client: Client) -> list[Tool]:
    tools: list[Tool] = []
    cursor: str | None = None
    seen: set[str | None] = set()
    while len(seen) < MAX_PAGES and cursor not in seen:
        seen.add(cursor)
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if len(tools) > MAX_TOOLS:
            raise Fault(f"it has more than {MAX_TOOLS} tools")
        if not (cursor := page.next_cursor):
            return tools
    raise Fault("its pages do not end")


def _value_of(result: CallToolResult) -> Any:
    if (data := result.structured_content) is not None:
        return data["result"] if isinstance(data, dict) and data.keys() == {"result"} else data
    texts = [block.text for block in result.content if isinstance(block, TextContent)]
    if len(texts) == len(result.content):
        return "\n".join(texts)
    return [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in result.content]


def _reason(error: BaseException) -> str:
    """Other messages are left out, since they may quote a header, a URL or a command line."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error.__cause__, Fault):
        error = error.__cause__
    if isinstance(error, MCPError | Fault):
        return str(error)
    return error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
