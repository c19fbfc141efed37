"""Sync code that waits for async work, and meanwhile does the sync parts of that work in its own thread.

So what blocks holds up only its own caller, and never the loop that all callers share. And it finds what belongs to
the caller's thread, such as a `sqlite3` connection or Django's transaction.

The work is one task on the loop. It sends errands to the caller's queue, one at a time. While the caller is busy with
one, or once the task has ended, an offer is declined, and the work must find another thread. Calls that must keep
their order, and so cannot do that, go through the caller's `Relay`.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from concurrent.futures import CancelledError
from contextlib import aclosing
from contextvars import ContextVar, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import anyio

from agentroster._system.loops import Latch, Loop
from agentroster._system.relay import RELAY, Relay
from agentroster.errors import ScopeClosed

T = TypeVar("T")

_CALLER: ContextVar[SyncCaller | None] = ContextVar("agentroster.sync_caller", default=None)

get_sync_caller = _CALLER.get
"""The caller that the running task works for, if it works for one."""

_CHECK_EVERY = 1.0
"""Seconds between a waiting caller's checks that the loop is still there."""


def leave_sync_caller() -> None:
    """For a context in which the caller's own thread will work, which must not send itself errands."""
    _CALLER.set(None)


class Errand:
    """A function for the caller to call, in the context of the task that asks for it."""

    def __init__(self, fn: Callable[[], Any]) -> None:
        self._fn, self._context = fn, copy_context()
        self._context.run(leave_sync_caller)
        self.done = Latch()
        self._value: Any = None
        self._error: Exception | None = None

    def run(self) -> None:
        """An interrupt is the caller's alone. Raised in a task, it would end the loop."""
        try:
            self._value = self._context.run(self._fn)
        except Exception as error:
            self._error = error
        except BaseException as interrupt:
            self._error = CancelledError(f"the caller was interrupted by {type(interrupt).__name__}")
            raise

    async def result(self) -> Any:
        """A thread cannot be stopped, so a cancellation takes effect when the function has returned."""
        if cancelled := await self.done.outwait():
            raise cancelled
        if self._error is not None:
            raise self._error
        return self._value


class _Item:
    """What an async generator has yielded. It goes on when the item is `taken`."""

    def __init__(self, value: Any) -> None:
        self.value, self.taken = value, Latch()


class SyncCaller:
    """One piece of work on `loop`. Use `call` or `iterate`, once.

    A generator that `call` has returned may keep the call's context, so `iterate` it with the same caller.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop.started()
        self._process = os.getpid()
        self._inbox: SimpleQueue[Errand | Relay | _Item | None] = SimpleQueue()
        self._relay = Relay(partial(_summon, weakref.ref(self)))
        self._lock = threading.Lock()
        self._is_busy = self._has_ended = False
        self._cancel: Callable[[], object] | None = None
        self._value: Any = None
        self._error: BaseException | None = None

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """Block until `work` has ended, and return its result or raise its error."""
        self._serve(work)
        result: T = self._outcome()
        return result

    def iterate(self, generator: AsyncGenerator[T, Any]) -> Generator[T, None, None]:
        """The generator's items, each made when it is asked for. Closing the result closes the generator."""
        items = self._items(generator)
        next(items)  # into its `try`, so that it closes the generator even if nothing is read
        return items

    def offer(self, fn: Callable[[], Any]) -> Errand | None:
        """Have the caller's thread call `fn`, if it is free to."""
        with self._lock:
            if self._is_busy or self._has_ended:
                return None
            self._is_busy = True
            self._inbox.put(errand := Errand(fn))
        return errand

    def summon(self) -> bool:
        """Have the caller's thread catch up with its relay. Returns whether it is free to do that now."""
        with self._lock:
            if not self._has_ended:
                self._inbox.put(self._relay)
            return not (self._is_busy or self._has_ended)

    def _items(self, generator: AsyncGenerator[Any, Any]) -> Generator[Any, None, None]:
        async def hand_over(value: Any) -> None:
            with self._lock:
                self._is_busy = True  # with the item, for however long it likes
                self._inbox.put(item := _Item(value))
            await item.taken.wait()

        async def produce() -> None:  # in one task, since the generator may hold a task group across a `yield`
            async with aclosing(generator):
                await hand_over(None)
                while not is_closed:
                    try:
                        value = await anext(generator)
                    except StopAsyncIteration:
                        return
                    await hand_over(value)

        is_closed = False
        item = self._serve(produce)
        while item:
            try:
                if not is_closed:
                    yield item.value
            except GeneratorExit:
                is_closed = True
                if not self._can_wait():
                    self._give_up()
                    return
            finally:
                self._is_busy = False
                item.taken.set()
            item = self._serve()
        self._outcome()

    def _can_wait(self) -> bool:
        """The garbage collector may close an iterator on the loop itself, at exit, or in a forked child."""
        return self._loop.runs_elsewhere and not sys.is_finalizing() and os.getpid() == self._process

    def _start(self, work: Callable[[], Awaitable[Any]]) -> None:
        async def run() -> None:
            try:
                self._value = await work()
            except anyio.get_cancelled_exc_class():
                self._error = CancelledError("the call was cancelled on its event loop")
            except BaseException as error:
                self._error = error
            self._end()

        def start() -> None:
            self._cancel = self._loop.start(run, context)

        self._has_ended, self._cancel = False, None
        context = copy_context()
        context.run(_CALLER.set, self)
        context.run(RELAY.set, self._relay)
        self._loop.call(start)

    def _end(self) -> None:
        with self._lock:
            self._has_ended = True
            self._inbox.put(None)

    def _give_up(self) -> None:
        self._has_ended = True
        self._relay.leave()

    def _serve(self, work: Callable[[], Awaitable[Any]] | None = None) -> _Item | None:
        """Start `work`, if given. Then run errands until there is an item, or the work has ended.

        An exception in this thread, such as Ctrl-C or a worker's time limit, cancels the work. It is raised once the
        work has unwound, so that nothing is still using the run when the caller goes on to close it.
        """
        self._relay.serve_here()
        try:
            if work is not None:
                self._start(work)
            if (item := self._run_errands()) is None:
                self._relay.leave()
            return item
        except BaseException:
            self._loop.call(lambda: (self._cancel or self._end)())  # the second, if it never started
            try:
                while self._loop.is_running and self._run_errands():
                    pass
            finally:
                self._give_up()
            raise

    def _run_errands(self) -> _Item | None:
        while True:
            try:
                message = self._inbox.get(timeout=_CHECK_EVERY)
            except Empty:
                if self._has_ended and self._inbox.empty():
                    return None
                if not self._loop.is_running:
                    raise ScopeClosed("the event loop stopped before the call had ended") from None
                continue
            if isinstance(message, Relay):
                message.catch_up()
                continue
            if not isinstance(message, Errand):
                return message
            try:
                message.run()
            finally:
                self._is_busy = False
                message.done.set()

    def _outcome(self) -> Any:
        error, self._error = self._error, None
        if error is not None:
            raise error
        return self._value


def _summon(caller: weakref.ref[SyncCaller]) -> bool:
    """Weakly, so that a call's result is not left to the garbage collector."""
    return (alive := caller()) is not None and alive.summon()
