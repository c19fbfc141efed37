"""The messages of a response on their way to the server, some of which are held back."""

from __future__ import annotations

from contextlib import suppress
from contextvars import copy_context

import anyio
from starlette.types import Message, Send

from agentroster._system.loops import Latch, Loop
from agentroster.integrations.asgi.private import UnfinishedChunk
from agentroster.integrations.outcomes import Progress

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
        self.progress: Progress | None = None
        """Given for a stream."""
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
                if isinstance(message, UnfinishedChunk):  # an outbox further in has had the last word
                    self.progress = None
                if self.progress:
                    self.progress.note(message.get("body", b""))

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
        """Tell the client why, if its stream can say that, and keep a middleware outside from completing it."""
        with suppress(Exception):  # the caller raises `error`
            await self.take_over()
            if self._is_partly_sent:
                if self.progress and (event := self.progress.last_words(error)):
                    await self._send({"type": "http.response.body", "body": event, "more_body": True})
                await self._send(UnfinishedChunk())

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
