"""Generator factories: running one to its `yield`, and later to its end."""

from __future__ import annotations

import threading
from collections.abc import AsyncGenerator, Callable, Generator
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from agentroster._graph.nodes import Node
from agentroster._names.recipes import NOTHING
from agentroster._scopes.context import Frame, get_current, reset_current, set_current
from agentroster._scopes.instances import Instance
from agentroster._system.loops import Latch, Loop
from agentroster._system.sync_callers import get_sync_caller
from agentroster._system.threads import in_own_thread
from agentroster.errors import InvalidDefinition, TeardownTimeout


class _ThisThread(threading.local):
    """A mark for each thread. Unlike a thread's id, it is never given to a later one."""

    def __init__(self) -> None:
        self.mark = object()


_this_thread = _ThisThread()


class Closing(Latch):
    """Set when teardowns that are going on elsewhere are done."""

    __slots__ = ("needs_loop", "seconds")

    def __init__(self, needs_loop: bool, seconds: float | None = None) -> None:
        """`seconds` limits the wait, where the teardowns have no limit of their own."""
        super().__init__()
        self.needs_loop, self.seconds = needs_loop, seconds


class Closer:
    """The teardown of one generator."""

    __slots__ = ("__dict__", "error", "failure", "frame", "node", "over")

    node: Node
    frame: Frame
    """Where the code after `yield` runs."""
    instance: Instance | None = None
    """What it closes with, if that has a record: its own instance or, for the lifetime "call", a dependent."""
    error: BaseException | None
    """What will be raised at the `yield`."""
    over: bool
    is_forgotten = False
    """Whether its instance has been taken out of the cache. One that is there now is a later one."""
    failure: BaseException | None
    loop: Loop | None = None
    """Set while closing needs an event loop."""

    @property
    def ends(self) -> set[Node]:
        """The cached node whose instance is unusable once this has closed, if there is one."""
        node = self.instance.node if self.instance else self.node
        return {node} if node.is_cached else set()

    @property
    def guests(self) -> list[Closer]:
        """Those of other registries that must close before it, in that order. See `_scopes.guests`."""
        return list(self.instance.guests)[::-1] if self.instance else []

    def is_built_on(self, nodes: set[Node]) -> bool:
        return self.instance.uses(nodes) if self.instance else not self.node.reach.nodes.isdisjoint(nodes)

    def close_here(self) -> bool:
        """Run the code after `yield` and return `True`, if this thread can do that without waiting."""
        return False

    def close(self) -> Latch | None:
        """Run the code after `yield`. If there is a latch, wait for it."""
        raise NotImplementedError

    def give_up(self, seconds: float) -> None:
        """Stop waiting for a teardown that has taken too long."""
        label = self.node.definition.id.label
        self.failure = TeardownTimeout(f"the teardown of {label} did not finish within {seconds:g} s")

    def _ended(self, raised: BaseException) -> None:
        """Keep what the generator raised, unless it merely let `error` through."""
        shown = self.error
        if isinstance(raised, StopIteration | StopAsyncIteration):
            return
        if isinstance(shown, StopIteration | StopAsyncIteration) and raised.__cause__ is shown:
            return
        if shown is None or not set(_leaves(raised)) <= set(_leaves(shown)):  # task groups wrap it
            raised.add_note(f"while closing {self.node.definition.id}")
            self.failure = raised


def wrong_yields(node: Node, times: str) -> InvalidDefinition:
    return InvalidDefinition(f"the factory of {node.definition.id.label} must yield once, but yielded {times}")


def _leaves(error: BaseException) -> list[int]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [id(error)]


class SyncCloser(Closer):
    """Closes in the caller's thread if that opened it, since a connection may belong to its thread.

    Otherwise it closes in a thread of its own, which blocks no event loop and can be left behind.
    """

    __slots__ = ("_generator", "_thread")

    def __init__(self, node: Node, generator: Generator[Any, None, None]) -> None:
        """The generator is at its `yield`."""
        self.node = node
        self.over = False
        self.failure = self.error = None
        self._generator = generator
        self._thread = _this_thread.mark

    def close(self) -> Latch | None:
        if self.close_here():
            return None
        if (caller := get_sync_caller()) and (errand := caller.offer(self._close_in_this_thread)):
            return errand.done  # the thread that waits for this work is the one that opened its sync instances
        return in_own_thread("closer", partial(copy_context().run, self._close_in_this_thread))

    def close_here(self) -> bool:
        if self.over or self._thread is not _this_thread.mark:
            return self.over
        self.over = True
        token = None if get_current() is self.frame else set_current(self.frame)
        try:
            if self.error is not None:
                self._generator.throw(self.error)
            elif next(self._generator, NOTHING) is NOTHING:
                return True
            self._generator.close()
            raise wrong_yields(self.node, "again")
        except BaseException as raised:
            self._ended(raised)
        finally:
            if token is not None:
                reset_current(token)
        return True

    def _close_in_this_thread(self) -> None:
        self._thread = _this_thread.mark
        self.close_here()


class AsyncCloser(Closer):
    """Runs an async generator from start to end in an owner task.

    A generator that holds a task group must be closed by the task that opened it, inside the same
    cancel scopes. The requester's task can promise neither, not even for the length of a run.
    """

    async def open(
        self, node: Node, generator: AsyncGenerator[Any], *, shared: bool, crashed: Callable[[Closer], None]
    ) -> Any:
        self.node, self._generator, self._crashed = node, generator, crashed
        self._opened, self._stop, self._done = Latch(), Latch(), Latch()
        self.over, self.failure, self.error = False, None, None
        self.frame = get_current()
        context = Context() if shared else copy_context()  # a shared one keeps nothing of this request
        if shared:
            context.run(set_current, self.frame)
        self.loop = Loop()
        self._cancel = self.loop.start(self._own, context)
        try:
            await self._opened.wait_for_ready_task()
        except BaseException as error:
            if not self._opened.is_set:
                self._cancel()
            self.error = error
            await self.close().outwait()
            raise
        if self.over:
            await self._done.outwait()
            raise self.failure or wrong_yields(self.node, "nothing")
        return self._value

    def close(self) -> Latch:
        self.over = True
        self._stop.set()
        return self._done

    def give_up(self, seconds: float) -> None:
        super().give_up(seconds)
        if loop := self.loop:
            loop.call(self._cancel)

    async def _own(self) -> None:
        try:
            self._value = await anext(self._generator)
            self._opened.set()
            await self._hold()
        except BaseException as raised:
            if self.failure:  # it was given up on, and cancelled
                pass
            elif self._opened.is_set:
                self._ended(raised)
            elif not isinstance(raised, StopAsyncIteration):
                self.failure = raised
        crashed = self._opened.is_set and not self.over
        self.over, self.loop = True, None
        self._opened.set()
        self._done.set()
        if crashed:
            self._crashed(self)

    async def _hold(self) -> None:
        try:
            await self._stop.wait()
        except BaseException as cancelled:  # by its own task group, one of whose tasks failed
            self.error = cancelled
        set_current(self.frame)
        if self.error is not None:
            await self._generator.athrow(self.error)
        elif await anext(self._generator, NOTHING) is NOTHING:
            return
        await self._generator.aclose()
        raise wrong_yields(self.node, "again")
