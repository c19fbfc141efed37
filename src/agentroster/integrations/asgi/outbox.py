"""The messages of a response on their way to the server, some of which are held back."""

from __future__ import annotations

from contextlib import suppress
from contextvars import copy_context
from typing import Any, NoReturn

import anyio
from starlette.types import Message, Send

from agentroster._system.loops import Latch, Loop

_NAPS = 20
"""The parts in which `flush_after` waits, so that a busy loop does not use up the time in one turn."""


class Outbox:
    def __init__(self, send: Send) -> None:
        self._send = send
        self.held: list[Message] = []
        self.was_timed = False
        """Whether `flush_after` has been called."""
        self.has_begun = False
        """Whether the server has been given the head."""
        self._is_partly_sent = False
        self._timer: object = None
        self._timed_flush: Latch | None = None
        self._error: Exception | None = None

    async def flush(self) -> None:
        while self.held:
            message = self.held.pop(0)
            await self._send(message)
            if message["type"] == "http.response.start":
                self.has_begun = self._is_partly_sent = True
            elif message["type"] == "http.response.body":
                self._is_partly_sent = message.get("more_body", False)

    def flush_after(self, seconds: float) -> None:
        """Flush in another task, unless `stop_timer` comes first. Call `take_over` before the next use."""
        self._timer = timer = object()
        self.was_timed = True
        Loop().spawn(lambda: self._flush_in_time(timer, seconds), copy_context())

    def stop_timer(self) -> None:
        self._timer = None

    async def take_over(self) -> None:
        """Stop the timer. If it has begun to flush, wait for that, and raise what the server raised."""
        self.stop_timer()
        if self._timed_flush:
            await self._timed_flush.wait()
        if self._error:
            raise self._error

    async def break_off(self, error: Exception) -> None:
        """Keep a response that has begun from being completed by a middleware outside."""
        with suppress(Exception):  # the caller raises `error`
            await self.take_over()
            if self._is_partly_sent:
                await self._send(_Failure(error))

    async def _flush_in_time(self, timer: object, seconds: float) -> None:
        for _ in range(_NAPS):
            await anyio.sleep(seconds / _NAPS)
            if self._timer is not timer:
                return
        self._timed_flush = done = Latch()
        try:
            await self.flush()
        except Exception as error:
            self._error = error
        finally:
            done.set()


class _Failure(dict[str, Any]):
    """A message that raises the error in whoever reads it.

    ASGI has no message for a broken response: an app raises instead. But a `BaseHTTPMiddleware` relays the body in a
    task of its own, which completes it as if all were well, and raises only afterwards. This stops that task.
    """

    def __init__(self, error: Exception) -> None:
        super().__init__(type="agentroster.response.failed")  # for those who only look with `get`
        self._error = error

    def __getitem__(self, key: str) -> NoReturn:
        raise self._error
