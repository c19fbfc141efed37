"""The two things that anyio leaves out: a task that belongs to no task group, and waiting across threads."""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any

import anyio
import anyio.lowlevel

_tasks: set[asyncio.Task[None]] = set()  # asyncio holds its tasks only weakly


class Loop:
    """The running event loop, asyncio's or trio's, to be used later from any thread."""

    __slots__ = ("_native", "thread")

    def __init__(self) -> None:
        self._native: Any = anyio.lowlevel.current_token().native_token
        self.thread = threading.get_ident()

    def call(self, fn: Callable[[], object]) -> None:
        """Call `fn` in the loop's thread without waiting for it. Does nothing if the loop has ended."""
        if threading.get_ident() == self.thread:
            fn()
            return
        with suppress(RuntimeError):
            if isinstance(self._native, asyncio.AbstractEventLoop):
                self._native.call_soon_threadsafe(fn)
            else:
                self._native.run_sync_soon(fn)

    def spawn(self, fn: Callable[[], Coroutine[Any, Any, None]], context: Context) -> None:
        """Start `fn` outside every cancel scope. It must not raise, and the caller must see to its end."""

        def start() -> None:
            if isinstance(self._native, asyncio.AbstractEventLoop):
                task = self._native.create_task(fn(), context=context)
                _tasks.add(task)
                task.add_done_callback(_tasks.discard)
            else:
                import trio

                trio.lowlevel.spawn_system_task(fn, context=context)

        self.call(start)


class Latch:
    """An event that is set once, and that threads and the tasks of any loop can wait for."""

    __slots__ = ("_lock", "_wakers", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._lock = threading.Lock()
        self._wakers: dict[Callable[[], None], None] = {}

    def set(self) -> None:
        with self._lock:
            self.is_set = True
            wakers, self._wakers = self._wakers, {}
        for wake in wakers:
            wake()

    def block(self, timeout: float | None = None) -> None:
        event = threading.Event()
        if self._enlist(event.set) and not event.wait(timeout):
            with self._lock:
                self._wakers.pop(event.set, None)

    async def wait(self) -> None:
        if self.is_set:
            return
        event, loop = anyio.Event(), Loop()

        def wake() -> None:
            loop.call(event.set)

        try:
            if self._enlist(wake):
                await event.wait()
        finally:
            with self._lock:
                self._wakers.pop(wake, None)

    async def outwait(self, timeout: float = math.inf) -> BaseException | None:
        """Wait even if cancelled. Returns a `Task.cancel()` that got through, for the caller to raise."""
        cancelled = None
        with anyio.move_on_after(timeout, shield=True) as limit:
            while not self.is_set:
                try:
                    await self.wait()
                except asyncio.CancelledError as error:
                    if limit.cancel_called:
                        raise
                    cancelled = error
        return cancelled

    def _enlist(self, wake: Callable[[], None]) -> bool:
        with self._lock:
            if not self.is_set:
                self._wakers[wake] = None
            return not self.is_set
