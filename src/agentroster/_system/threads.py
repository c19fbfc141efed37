"""Limits that hold across threads and event loops, and the worker threads that sync calls run in."""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

import anyio
import anyio.to_thread
from anyio.lowlevel import RunVar

from agentroster._system.loops import Latch, running_asyncio_loop
from agentroster._system.sync_callers import get_sync_caller

T = TypeVar("T")

_NO_LIMIT: RunVar[anyio.CapacityLimiter] = RunVar("agentroster.threads")
_HELD: ContextVar[Slots | None] = ContextVar("agentroster.thread_slots", default=None)


class _Worker(threading.local):
    awaited_by: asyncio.AbstractEventLoop | None = None


_WORKER = _Worker()


class Slots:
    """A semaphore for the tasks of any thread and loop. A freed slot goes straight to the longest waiting."""

    __slots__ = ("_free", "_lock", "_waiting")

    def __init__(self, count: int) -> None:
        self._free = count
        self._lock = threading.Lock()
        self._waiting: dict[Latch, None] = {}

    async def __aenter__(self) -> None:
        await self.take()

    async def __aexit__(self, *details: object) -> None:
        self.give_back()

    async def take(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            turn = Latch()
            self._waiting[turn] = None
        try:
            await turn.wait()
        except BaseException:
            with self._lock:
                was_given_one = turn not in self._waiting
                self._waiting.pop(turn, None)
            if was_given_one:
                self.give_back()
            raise

    def give_back(self) -> None:
        with self._lock:
            if not self._waiting:
                self._free += 1
                return
            turn = next(iter(self._waiting))
            del self._waiting[turn]
        turn.set()


def in_own_thread(name: str, fn: Callable[[], object], *, daemon: bool = True) -> Latch:
    """Start `fn`, which must not raise, in a thread that nobody has to wait for. The latch is set when it ends."""
    done = Latch()

    def work() -> None:
        try:
            fn()
        finally:
            done.set()

    threading.Thread(target=work, name=f"agentroster-{name}", daemon=daemon).start()
    return done


def awaiting_loop() -> asyncio.AbstractEventLoop | None:
    """The asyncio loop that has given this very thread its work through `in_worker`, and so is not blocked by it."""
    return _WORKER.awaited_by


def _work_for(loop: asyncio.AbstractEventLoop | None, fn: Callable[[], T]) -> T:
    before, _WORKER.awaited_by = _WORKER.awaited_by, loop
    try:
        return fn()
    finally:
        _WORKER.awaited_by = before


async def in_worker(fn: Callable[[], T], slots: Slots) -> T:
    """Call `fn` in a thread that counts against `slots`, and not against the pool that the whole app shares.

    The thread keeps its slot until `fn` returns, even if the caller is cancelled. A call from inside `fn` takes
    no further slot, since it could wait for its own caller's for ever. Work for a sync caller goes to that caller's
    own thread, if it is free.
    """
    fn = partial(_work_for, running_asyncio_loop(), fn)
    if (caller := get_sync_caller()) and (errand := caller.offer(fn)):
        result: T = await errand.result()
        return result
    if (no_limit := _NO_LIMIT.get(None)) is None:
        _NO_LIMIT.set(no_limit := anyio.CapacityLimiter(math.inf))
    if _HELD.get() is slots:
        return await anyio.to_thread.run_sync(fn, limiter=no_limit)

    await slots.take()
    duty = threading.Lock()  # whoever gets it first, the thread or a cancelled caller, gives the slot back

    def work() -> T:
        if not duty.acquire(blocking=False):
            raise TimeoutError("the caller was cancelled before the thread started")
        try:
            _HELD.set(slots)
            return fn()
        finally:
            slots.give_back()

    try:
        return await anyio.to_thread.run_sync(work, limiter=no_limit)
    finally:
        if duty.acquire(blocking=False):
            slots.give_back()
