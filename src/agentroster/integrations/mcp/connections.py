"""One child process or HTTP client, from its handshake until it is idle, silent or gone."""

from __future__ import annotations

import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import anyio
from anyio.abc import TaskGroup
from mcp import Client, types
from mcp.client import IncomingMessage, Transport
from mcp.shared.message import SessionMessage
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from agentroster._system.loops import Latch, Loop
from agentroster.adapters import OpenRun
from agentroster.integrations.mcp.failures import ATTEMPT, Attempt, Failure, Fate, diagnose
from agentroster.integrations.mcp.idle import Kind, Recency
from agentroster.integrations.mcp.listing import skip_bad_tools

T = TypeVar("T")

SharedBy = Literal["user", "tenant", "app"]

_PROBE_SECONDS = 5
_GOODBYE_SECONDS = 2
_IDLE_CHECK_SECONDS = 1
_LONGEST_PAUSE = 60

_ENDED = Failure(Fate.UNSENT, "could not be reached for", "the connection has ended")


@dataclass(frozen=True)
class Endpoint:
    """How to reach a server, how long to wait for it, and who shares a connection to it."""

    kind: Kind
    transport: Callable[[], Transport]
    timeout: float
    max_idle: float
    shared_by: SharedBy


class Connection:
    """`hold` runs in a task of its own, and requests come from others.

    A connection that is retired takes no new request, and closes after those in flight. Only `close`, or the
    server's going away, ends it under one. After a request whose answer was lost, a probe tells a slow call from a
    dead server, and new requests wait for that verdict rather than for their own timeout.
    """

    def __init__(
        self, endpoint: Endpoint, recency: Recency, on_change: Callable[[], None], scrub: Callable[[str], str]
    ) -> None:
        """`on_change` is called when the server announces a change to its tools, or one may have been missed."""
        self.is_retired = False
        self.ended = Latch()
        self.last_used = time.monotonic()
        self._loop = Loop()
        self._endpoint, self._recency, self._on_change, self._scrub = endpoint, recency, on_change, scrub
        self._client: Client | None = None
        self._failure = replace(_ENDED, fate=Fate.UNCONNECTED)
        self._settled, self._stop, self._verdict = anyio.Event(), anyio.Event(), anyio.Event()
        self._verdict.set()
        self._scope = anyio.CancelScope(shield=True)  # a run's exception must not cut the goodbye short
        self._tasks: TaskGroup | None = None
        self._requests = 0
        self._runs: set[OpenRun] = set()
        self._is_listening = self._is_doubted = False

    @property
    def is_spare(self) -> bool:
        """Whether it can be closed without loss to a call, an open run, or an app that asked to keep it."""
        is_kept = self._endpoint.max_idle == math.inf or not all(run.has_ended for run in self._runs.copy())
        return not self._requests and (self.is_retired or not is_kept)

    def make_way(self) -> None:
        """Retire it, from any thread."""
        self._loop.call(self._retire)

    async def hold(self, after: Latch | None) -> None:
        """`after` is the end of the connection whose place it takes."""
        timeout = self._endpoint.timeout
        self._scope.deadline = anyio.current_time() + timeout
        self._context = copy_context()
        ATTEMPT.set(attempt := Attempt())
        try:
            if after and (cancelled := await after.outwait(timeout)):
                raise cancelled
            with self._scope:
                async with self._new_client() as client, anyio.create_task_group() as self._tasks:
                    self._client, self._scope.deadline = client, math.inf
                    self._recency.touch(self)
                    self._settled.set()
                    try:
                        await self._wait_until_expendable()
                    finally:
                        self.is_retired = True  # also when the transport has crashed, as no job can start now
                    self._scope.deadline = anyio.current_time() + _GOODBYE_SECONDS
                    self._tasks.cancel_scope.cancel()
            if not self._stop.is_set():
                self._failure = replace(self._failure, reason=f"{timeout:g} seconds have passed")
        except Exception as error:
            self._failure = replace(
                diagnose(error, attempt, timeout), fate=Fate.UNCONNECTED, problem=self._failure.problem
            )
        finally:
            self.is_retired = True
            self._recency.forget(self)
            self._settled.set()
            self.ended.set()

    def close(self) -> None:
        self.is_retired = True
        self._stop.set()
        if self._client is None:
            self._scope.cancel()

    async def request(self, send: Callable[[Client], Awaitable[T]], run: OpenRun | None) -> T | Failure:
        """What `send` gives, or why it gave nothing. `run` keeps the connection, and so the server's state."""
        self._requests += 1
        self._runs.update([run] if run else [])
        try:
            await self._settled.wait()
            await self._verdict.wait()
            if self._client is None:
                return self._failure
            if self.is_retired:
                return _ENDED
            return await self._send_and_judge(send)
        finally:
            self._requests -= 1
            self.last_used = time.monotonic()
            if not self.is_retired:
                self._recency.touch(self)
            elif not self._requests:
                self.close()

    def listen(self) -> None:
        """Have the server announce changes to its tools. One of an older protocol version does so unasked."""
        if self._client is None or self.is_retired or self._is_listening:
            return
        self._is_listening = True
        tools = self._client.server_capabilities.tools
        if tools and tools.list_changed and self._client.protocol_version in MODERN_PROTOCOL_VERSIONS:
            self._spawn(self._keep_listening, self._client)

    async def _send_and_judge(self, send: Callable[[Client], Awaitable[T]]) -> T | Failure:
        try:
            outcome = await self._send(send, self._endpoint.timeout)
        except anyio.get_cancelled_exc_class():
            # Callers with a shorter timeout of their own would otherwise hide a dead server for good.
            if not self._is_doubted and not self.is_retired:
                self._is_doubted = True
                self._spawn(self._probe_patiently)
            raise
        if not isinstance(outcome, Failure) or outcome.fate in (Fate.ANSWERED, Fate.REFUSED):
            return outcome
        if outcome.fate is Fate.FORGOTTEN:
            self._retire()
        elif self._verdict.is_set() and not self.is_retired:
            self._verdict = anyio.Event()
            self._spawn(self._probe_promptly)
        if outcome.fate is not Fate.LOST:  # it is sent again, and the verdict says where
            await self._verdict.wait()
        if outcome.fate is Fate.NOT_UNDERSTOOD and self.is_retired:
            return replace(outcome, fate=Fate.FORGOTTEN)
        return outcome

    async def _send(self, send: Callable[[Client], Awaitable[T]], timeout: float) -> T | Failure:
        assert self._client is not None
        token = ATTEMPT.set(attempt := Attempt())
        try:
            with anyio.fail_after(timeout):  # the SDK's own clock stands still while a full pipe blocks the write
                return await send(self._client)
        except Exception as error:
            return diagnose(error, attempt, timeout)
        finally:
            ATTEMPT.reset(token)

    async def _probe_promptly(self) -> None:
        try:
            await self._probe(min(self._endpoint.timeout, _PROBE_SECONDS))
        finally:
            self._verdict.set()

    async def _probe_patiently(self) -> None:
        """A server that works on one call at a time may be busy with the cancelled one, and is no worse for it."""
        await self._probe(self._endpoint.timeout)
        self._is_doubted = False

    async def _probe(self, timeout: float) -> None:
        outcome = await self._send(_ping, timeout)
        if isinstance(outcome, Failure) and outcome.fate not in (Fate.ANSWERED, Fate.REFUSED):
            self._retire()

    def _retire(self) -> None:
        self.is_retired = True
        if not self._requests:
            self.close()

    async def _wait_until_expendable(self) -> None:
        while not self._stop.is_set():
            with anyio.move_on_after(min(self._endpoint.max_idle, _IDLE_CHECK_SECONDS)):
                await self._stop.wait()
            self._runs = {run for run in self._runs if not run.has_ended}
            if self._requests or self._endpoint.max_idle == math.inf:
                continue
            is_old = time.monotonic() - self.last_used >= self._endpoint.max_idle
            if is_old or not (self._runs or self._recency.is_recent(self)):
                return

    async def _keep_listening(self, client: Client) -> None:
        pause = 1
        while True:
            began = anyio.current_time()
            with suppress(Exception):
                async with client.listen(tools_list_changed=True) as changes:
                    self._on_change()  # nothing is replayed from before the stream
                    async for _ in changes:
                        pass  # each also reaches `_receive`
            if anyio.current_time() - began > _LONGEST_PAUSE:
                pause = 1
            await anyio.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)

    async def _receive(self, message: IncomingMessage) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._on_change()

    def _spawn(self, job: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> None:
        """The job keeps nothing of the request that happens to start it."""
        assert self._tasks is not None
        self._context.run(self._tasks.start_soon, job, *arguments)

    def _new_client(self) -> Client:
        return Client(
            self._watched(self._endpoint.transport()),
            cache=None,
            message_handler=self._receive,
            middleware=[skip_bad_tools],
            validate_tool_results=False,  # or the SDK would list the tools again after a call
        )

    @asynccontextmanager
    async def _watched(self, transport: Transport) -> AsyncIterator[Any]:
        """The SDK tells nobody when a server goes away between calls, so its messages pass through here."""
        inlet, outlet = anyio.create_memory_object_stream[Any]()

        async def relay(messages: Any) -> None:
            with inlet, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in messages:
                    if isinstance(message, SessionMessage) and isinstance(message.message, types.JSONRPCError):
                        error = message.message.error
                        error.message = self._scrub(error.message)  # the SDK copies it to its OpenTelemetry span
                    await inlet.send(message)
            self.is_retired = True
            self._stop.set()

        with inlet, outlet:
            async with transport as (read, write), anyio.create_task_group() as tasks:
                tasks.start_soon(relay, read)
                yield outlet, write
                tasks.cancel_scope.cancel()


async def _ping(client: Client) -> object:
    if client.protocol_version in MODERN_PROTOCOL_VERSIONS:  # which have no `ping`
        return await client.session.send_discover(client.protocol_version)
    return await client.session.send_ping()
