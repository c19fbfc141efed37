"""Work in a task of its own, outside the caller's cancel scopes, so that a generator may hold it across a `yield`."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from typing import Any

import anyio

from agentroster._system.loops import Latch, Loop


class Task:
    """Runs `work` in a copy of the context of whoever starts it, who must also wait for `done`."""

    def __init__(self, work: Callable[[], Awaitable[Any]], on_end: Callable[[], None]) -> None:
        self.done = Latch()
        self.result: Any = None
        self.error: BaseException | None = None
        self.is_cancelled = False
        self._work, self._loop, self._on_end = work, Loop(), on_end
        self._interrupt: Callable[[], object] | None = None

    def start(self) -> None:
        self._loop.spawn(self._run, copy_context())

    def cancel(self) -> None:
        """Works from any thread. Under asyncio it interrupts once, so that clean-up code can still await."""
        if not self.is_cancelled and not self.done.is_set:
            self.is_cancelled = True
            self._loop.call(lambda: self._interrupt and self._interrupt())

    async def join(self) -> None:
        """Wait for the end, also when the caller is cancelled meanwhile."""
        if not self.done.is_set and (cancelled := await self.done.outwait()):
            raise cancelled

    async def _run(self) -> None:
        try:
            with anyio.CancelScope() as scope:
                on_asyncio = anyio.get_cancelled_exc_class() is asyncio.CancelledError
                native = asyncio.current_task() if on_asyncio else None
                self._interrupt = native.cancel if native else scope.cancel
                if not self.is_cancelled:
                    self.result = await self._work()
        except BaseException as error:
            self.error = error
        finally:
            self._interrupt = None
            self.done.set()
            self._on_end()
