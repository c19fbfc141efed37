"""The two things that anyio leaves out: a task that belongs to no task group, and waiting across threads."""

from __future__ import annotations

import asyncio
import builtins
import math
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple, TypeVar

import anyio
import anyio.lowlevel

T = TypeVar("T")

_tasks: set[asyncio.Task[None]] = set()  # asyncio holds its tasks only weakly


def running_asyncio_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def is_on_a_loop() -> bool:
    """Whether this thread is running an event loop, which it must not block."""
    if running_asyncio_loop() is not None:
        return True
    return "trio" in sys.modules and bool(sys.modules["trio"].lowlevel.in_trio_run())


class Loop:
    """The running event loop, asyncio's or trio's, to be used later from any thread."""

    __slots__ = ("_native", "thread")

    def __init__(self) -> None:
        self._native: Any = running_asyncio_loop() or anyio.lowlevel.current_token().native_token
        self.thread = threading.get_ident()

    @property
    def is_running(self) -> bool:
        if isinstance(self._native, asyncio.AbstractEventLoop):
            return self._native.is_running()
        try:
            self._native.run_sync_soon(bool)
        except RuntimeError:
            return False
        return True

    @property
    def runs_elsewhere(self) -> bool:
        """Whether it goes on while this thread blocks."""
        return self.thread != threading.get_ident() and self.is_running

    def started(self) -> Loop:
        """The loop itself, where this only stands for one."""
        return self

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
        self.call(partial(self.start, fn, context))

    def start(self, fn: Callable[[], Coroutine[Any, Any, None]], context: Context) -> Callable[[], object]:
        """Like `spawn`, in the loop's own thread. Returns a function that cancels it, to call in that thread."""
        if isinstance(self._native, asyncio.AbstractEventLoop):
            task = self._native.create_task(fn(), context=context)
            _tasks.add(task)
            task.add_done_callback(_tasks.discard)
            # A task that is cancelled before its first step would run none of its code, not even a `finally`.
            return partial(self._native.call_soon, task.cancel)
        import trio

        scope = trio.CancelScope()

        async def cancellable() -> None:
            with scope:
                await fn()

        trio.lowlevel.spawn_system_task(cancellable, context=context)
        return scope.cancel


class Latch:
    """An event that is set once, and that threads and the tasks of any loop can wait for."""

    __slots__ = ("_wakers", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        # It needs no lock: a waiter adds itself and then reads `is_set`, and `set` does the two the other way round.
        self._wakers: builtins.set[Callable[[], object]] = set()

    def set(self) -> None:
        self.is_set = True
        for wake in self._wakers.copy():
            wake()

    def block(self, timeout: float | None = None) -> None:
        event = threading.Event()
        self._wakers.add(event.set)
        try:
            if not self.is_set:
                event.wait(timeout)
        finally:
            self._wakers.discard(event.set)

    async def wait(self, timeout: float | None = None) -> None:
        if self.is_set:
            return
        if (native := running_asyncio_loop()) is None:
            event = anyio.Event()
            self._wakers.add(wake := partial(Loop().call, event.set))
            try:
                if not self.is_set:
                    with anyio.move_on_after(timeout):
                        await event.wait()
            finally:
                self._wakers.discard(wake)
            return
        future = native.create_future()
        self._wakers.add(wake := partial(_resolve, future, threading.get_ident()))
        timer = None if timeout is None else native.call_later(timeout, wake)
        try:
            if not self.is_set:
                await future
        finally:
            self._wakers.discard(wake)
            if timer:
                timer.cancel()

    async def wait_for_ready_task(self, timeout: float | None = None) -> None:
        """`wait`, where another task may well set it in its next step. That takes one turn of the loop and not two."""
        if not self.is_set and running_asyncio_loop() is not None:
            await asyncio.sleep(0)
        if not self.is_set:
            await self.wait(timeout)

    async def outwait(self, timeout: float | None = None) -> BaseException | None:
        """Wait even if cancelled. Returns a `Task.cancel()` that got through, for the caller to raise."""
        cancelled, began = None, time.monotonic()
        try:
            await self.wait_for_ready_task(timeout)
            return None
        except anyio.get_cancelled_exc_class() as error:
            if anyio.current_effective_deadline() > -math.inf:  # a cancel scope would raise its own again
                cancelled = error
        deadline = began + (math.inf if timeout is None else timeout)
        with anyio.CancelScope(shield=True):
            while not self.is_set and (left := deadline - time.monotonic()) > 0:
                try:
                    await self.wait(None if timeout is None else left)
                except asyncio.CancelledError as error:
                    cancelled = error
        return cancelled


def _resolve(future: asyncio.Future[None], thread: int) -> None:
    if threading.get_ident() != thread:
        with suppress(RuntimeError):  # the loop has ended
            future.get_loop().call_soon_threadsafe(_resolve, future, thread)
    elif not future.done():
        future.set_result(None)


class Wait(NamedTuple):
    """What a procedure yields when it must wait. Written once as a generator, it serves sync and async callers."""

    latch: Latch
    seconds: float | None = None
    shielded: bool = False
    """Whether it outlasts a cancellation. The `yield` then gives asyncio's, for the procedure to raise at its end."""


Steps = Generator[Wait, BaseException | None, T]


def block_on(steps: Steps[T]) -> T:
    """Run a procedure, blocking the thread where it waits."""
    try:
        wait = next(steps)
        while True:
            try:
                wait.latch.block(wait.seconds)
            except BaseException as error:
                wait = steps.throw(error)
            else:
                wait = next(steps)
    except StopIteration as end:
        result: T = end.value
        return result


async def wait_on(steps: Steps[T]) -> T:
    """Run a procedure, letting other tasks run where it waits."""
    try:
        wait = next(steps)
        while True:
            try:
                cancelled = await (wait.latch.outwait if wait.shielded else wait.latch.wait)(wait.seconds)
            except BaseException as error:
                wait = steps.throw(error)
            else:
                wait = steps.send(cancelled)
    except StopIteration as end:
        result: T = end.value
        return result
