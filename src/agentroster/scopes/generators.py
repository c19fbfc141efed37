"""Generator factories: running one to its `yield`, and later to its end."""

from __future__ import annotations

import threading
from collections.abc import AsyncGenerator, Callable, Generator
from contextvars import Context, copy_context
from functools import partial
from typing import Any

import anyio

from agentroster.components.ids import ComponentId
from agentroster.errors import InvalidDefinition, TeardownTimeout
from agentroster.loops import Latch, Loop
from agentroster.scopes.context import CURRENT, Frame
from agentroster.threads import in_own_thread


class Closer:
    """The teardown of one generator. As a condition, it keeps closed instances and their dependents unused."""

    overridings = None

    def __init__(self, id: ComponentId, frame: Frame) -> None:
        self.id = id
        self.frame = frame
        self.over = False
        self.failure: BaseException | None = None
        self.loop: Loop | None = None
        """Set while closing needs an event loop."""

    def holds(self) -> bool:
        return not self.over

    def lapsed(self) -> bool:
        return self.over

    def close(self, error: BaseException | None) -> Latch | None:
        """Run the code after `yield`, showing it `error`. If there is a latch, wait for it."""
        raise NotImplementedError

    def give_up(self, seconds: float) -> None:
        """Stop waiting for a teardown that has taken too long."""
        self.failure = TeardownTimeout(f"the teardown of {self.id.label} did not finish within {seconds:g} s")

    def _ended(self, raised: BaseException, shown: BaseException | None) -> None:
        """Keep what the generator raised, unless it merely let `shown` through."""
        if isinstance(raised, StopIteration | StopAsyncIteration):
            return
        if isinstance(shown, StopIteration | StopAsyncIteration) and raised.__cause__ is shown:
            return
        if shown is None or not set(_leaves(raised)) <= set(_leaves(shown)):  # task groups wrap it
            raised.add_note(f"while closing {self.id}")
            self.failure = raised

    def _wrong_yields(self, times: str) -> InvalidDefinition:
        return InvalidDefinition(f"the factory of {self.id.label} must yield once, but yielded {times}")


def _leaves(error: BaseException) -> list[int]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [id(error)]


class SyncCloser(Closer):
    """Closes in the caller's thread if that opened it, since a connection may belong to its thread.

    Otherwise it closes in a thread of its own, which blocks no event loop and can be left behind.
    """

    def open(self, generator: Generator[Any, None, None]) -> Any:
        self._generator = generator
        self._thread = threading.current_thread()
        try:
            return next(generator)
        except StopIteration:
            raise self._wrong_yields("nothing") from None

    def close(self, error: BaseException | None) -> Latch | None:
        self.over = True
        if self._thread is not threading.current_thread():
            return in_own_thread("closer", partial(copy_context().run, self._resume, error))
        self._resume(error)
        return None

    def _resume(self, error: BaseException | None) -> None:
        token = CURRENT.set(self.frame)
        try:
            self._generator.throw(error) if error else next(self._generator)
            self._generator.close()
            raise self._wrong_yields("again")
        except BaseException as raised:
            self._ended(raised, error)
        finally:
            CURRENT.reset(token)


class AsyncCloser(Closer):
    """Runs an async generator from start to end in an owner task.

    A generator that holds a task group must be closed by the task that opened it, inside the same
    cancel scopes. The requester's task can promise neither, not even for the length of a run.
    """

    async def open(self, generator: AsyncGenerator[Any], *, shared: bool, crashed: Callable[[], None]) -> Any:
        self._generator = generator
        self._crashed = crashed
        self._opened, self._stop, self._done = Latch(), Latch(), Latch()
        self._starting, self._holding = anyio.CancelScope(), anyio.CancelScope()
        self._shown: BaseException | None = None
        context = Context() if shared else copy_context()  # a shared one keeps nothing of this request
        context.run(CURRENT.set, self.frame)
        self.loop = Loop()
        self.loop.spawn(self._own, context)
        try:
            await self._opened.wait()
        except BaseException as error:
            self._starting.cancel()
            await self.close(error).outwait()
            raise
        if self.over:
            await self._done.outwait()
            raise self.failure or self._wrong_yields("nothing")
        return self._value

    def close(self, error: BaseException | None) -> Latch:
        self.over, self._shown = True, error
        self._stop.set()
        return self._done

    def give_up(self, seconds: float) -> None:
        super().give_up(seconds)
        if loop := self.loop:
            loop.call(self._holding.cancel)

    async def _own(self) -> None:
        try:
            with self._starting, self._holding:
                self._value = await anext(self._generator)
                self._holding.shield = True
                self._opened.set()
                await self._hold()
        except BaseException as raised:
            if self._opened.is_set:
                self._ended(raised, self._shown)
            elif not isinstance(raised, StopAsyncIteration):
                self.failure = raised
        crashed = self._opened.is_set and not self.over
        self.over, self.loop = True, None
        self._opened.set()
        self._done.set()
        if crashed:
            self._crashed()

    async def _hold(self) -> None:
        try:
            await self._stop.wait()
        except BaseException as cancelled:  # by its own task group, one of whose tasks failed
            self._shown = cancelled
        await (self._generator.athrow(self._shown) if self._shown else anext(self._generator))
        await self._generator.aclose()
        raise self._wrong_yields("again")
