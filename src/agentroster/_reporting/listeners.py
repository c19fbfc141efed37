"""Listeners: components that receive events, at once if they are sync and through a queue if not."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from types import CoroutineType
from typing import Any, Protocol
from weakref import WeakSet

import anyio
import anyio.lowlevel

from agentroster._graph.nodes import node_for
from agentroster._names.layers import Definition
from agentroster._names.recipes import NOTHING
from agentroster._scopes.closers import Closer
from agentroster._scopes.context import within
from agentroster._scopes.instances import Instance
from agentroster._scopes.lookup import provide
from agentroster._scopes.position import Position
from agentroster._scopes.scope import Scope
from agentroster._system.forks import repair_after_fork
from agentroster._system.loops import Latch, Loop
from agentroster._values.signatures import is_async
from agentroster.errors import EventQueueFull, InvalidDefinition
from agentroster.events.backlog import TICK, Backlog, Progress, SingleFile
from agentroster.events.bus import RECEIVING, Blocked, Bus, Receiver
from agentroster.events.envelope import RegistryEvent
from agentroster.events.queues import DEFAULT_BUFFER, check_buffer

_Item = tuple[Callable[..., Any], RegistryEvent]

_CHECKS = 5
"""The fewest checks of progress in `drain_timeout`. Counting checks, a blocked loop does not look like a stall."""
_TIME_SLICE = 0.002
"""Seconds after which a listener that never waits lets other tasks run."""


class Reporting(Protocol):
    """What a listener needs of the reporter that calls it."""

    bus: Bus
    loop: Loop | None
    drain_timeout: float
    busy: dict[Listener, None]

    def receiver_failed(self, scope: Scope, name: str, error: BaseException, kind: str) -> None: ...


class Listener(Receiver):
    def __init__(self, definition: Definition, scope: Scope, options: Mapping[str, Any], reporter: Reporting) -> None:
        super().__init__(
            definition.id.label,
            options.get("filter"),
            content=options.get("content", False),
            redact=options.get("redact"),
            required=options.get("required", False) or definition.required,
        )
        self._definition, self.scope = definition, scope
        self._reporter = reporter
        self.progress = Progress()
        self.taken = 0
        self._seen: WeakSet[Instance] = WeakSet()
        buffer = check_buffer(options.get("buffer", DEFAULT_BUFFER))
        self.queue: SingleFile[_Item] | Backlog[_Item]
        if "overflow" in options:
            self.queue = SingleFile(buffer, options["overflow"], self._count_drops, self.wake)
        else:
            self.queue = Backlog(buffer, reporter.drain_timeout, self.progress, self._count_drops, self.wake)
        self._lock = threading.Lock()
        self.idle: Latch | None = None
        """Set when the consumer, if there is one, has stopped."""
        self._stop: Callable[[], None] = lambda: None
        self._known: tuple[Any, bool] = (NOTHING, False)  # the function last seen, and whether it is async
        if definition.value is not NOTHING:
            self._known = definition.value, self._is_queued(definition.value)
        repair_after_fork(self, Listener._after_fork)

    @property
    def ended(self) -> bool:
        scope = self.scope
        return self._definition.retired or (scope.closed and scope.role != "app")  # the app may open again

    @property
    def may_block(self) -> bool:
        """Whether `receive` may run the app's sync code: the listener itself, or the factory that makes it."""
        fn, queued = self._known
        return not queued and getattr(fn, "accompanies", False) is not True

    def receive(self, event: RegistryEvent, blocked: Blocked | None) -> None:
        definition, (fn, queued) = self._definition, self._known
        if definition.value is NOTHING:
            if (definition.required and event.run is None) or (definition.compile and self.scope.closed):
                return
            with within(None):
                if (built := provide(Position(self.scope), definition)) is not fn:
                    self._known = fn, queued = built, self._is_queued(built)
        if not queued:
            if type(result := fn(event)) is CoroutineType:
                result.close()
                raise InvalidDefinition(f"{self.name} returned a coroutine. Declare it with `async def`")
            return
        self._drain_before_closing()
        had_room = not self.queue.overflowed
        self.queue.offer((fn, event), event.tenant, blocked if self._reporter.loop else None)
        if had_room and self.queue.overflowed:
            raise EventQueueFull(f"{self.name} fell more than {self.queue.buffer} events behind")

    def wake(self) -> None:
        """Start a consumer if there is none. It ends when the queue is empty, so idle listeners cost nothing."""
        with self._lock:
            self._reporter.busy[self] = None
            if self.idle is not None or (loop := self._reporter.loop) is None:
                return
            self.idle = Latch()
            self.progress.renew()
        context = Context()
        context.run(RECEIVING.set, (self,))
        loop.spawn(self._consume, context)

    def give_up(self, reason: str) -> None:
        self._count_drops(self.queue.discard(), reason)
        self._stop()
        self._reporter.busy.pop(self, None)

    def _count_drops(self, count: int, reason: str) -> None:
        tenant = self.scope.tenant
        name = f'{self.name} of tenant "{tenant.id}"' if tenant else self.name
        self._reporter.bus.count_drops(name, count, reason)

    def _after_fork(self) -> None:
        """What the parent is working on is the parent's. What it queued before it had a loop is each child's."""
        self.queue.after_fork(keep=self.idle is None)
        self._lock, self.idle, self._stop = threading.Lock(), None, lambda: None

    def _is_queued(self, fn: Any) -> bool:
        if isinstance(fn, type):
            raise InvalidDefinition(f"{self.name} is the class {fn.__name__}. Register an instance of it")
        if not callable(fn):
            raise InvalidDefinition(f"{self.name} must be callable, not a {type(fn).__name__}")
        if (queued := is_async(fn)) and self.required:
            raise InvalidDefinition(f"{self.name} is required, so it must be sync: the run waits for it")
        return queued

    async def _consume(self) -> None:
        loop, emptied, takers = Loop(), False, 1

        async def take_events() -> None:
            nonlocal emptied, takers
            await self._work_off()
            takers -= 1
            if not takers:
                emptied = True
                group.cancel_scope.cancel()

        def tick(seconds: float) -> None:
            nonlocal takers
            if self.queue.tick(seconds, takers):
                takers += 1
                group.start_soon(take_events)

        try:
            async with anyio.create_task_group() as group:
                self._stop = lambda: loop.call(group.cancel_scope.cancel)
                group.start_soon(self._watch, tick)
                await take_events()
        except anyio.get_cancelled_exc_class():  # the loop is shutting down
            emptied = False
        finally:
            with self._lock:
                idle, self.idle = self.idle, None
                self._reporter.busy.pop(self, None)
            self.queue.overflowed = False
            if not emptied:
                self._count_drops(self.queue.discard(), "it was cancelled")
            elif self.queue:  # something arrived while the task group was closing
                self.wake()
            if idle:
                idle.set()

    async def _work_off(self) -> None:
        pause_at = time.monotonic() + _TIME_SLICE
        while item := self.queue.take():
            self.taken += 1
            fn, event = item
            self.queue.release(event.tenant, finished=await self._handle(fn, event))
            if time.monotonic() >= pause_at:
                await anyio.lowlevel.checkpoint()
                pause_at = time.monotonic() + _TIME_SLICE

    async def _handle(self, fn: Callable[..., Any], event: RegistryEvent) -> bool:
        try:
            await fn(event)
        except Exception as error:
            self._reporter.receiver_failed(self.scope, self.name, error, event.kind)
        except anyio.get_cancelled_exc_class() as error:
            if _is_being_cancelled(error):
                self._count_drops(1, "it was cancelled")
                raise
            self._reporter.receiver_failed(self.scope, self.name, error, event.kind)
        else:
            self.progress.finished += 1
            self.progress.renew()
            return True
        return False

    async def _watch(self, tick: Callable[[float], None]) -> None:
        """Notice a stall. If the listener has ended too, give up, or each request would leave a task behind."""
        timeout = max(self._reporter.drain_timeout, 0.01)
        quiet_checks, interval = 0, min(timeout / _CHECKS, TICK)
        while not (self.progress.stalled and self.ended):
            before = self.progress.finished
            await anyio.sleep(interval)
            tick(interval)
            quiet_checks = quiet_checks + 1 if self.progress.finished == before else 0
            self.progress.stalled = quiet_checks * interval >= timeout
        self.give_up("it has stalled")

    def _drain_before_closing(self) -> None:
        """If the listener has a teardown, or uses something that has, its queue must empty first."""
        definition = self._definition
        if definition.compile is None or (loop := self._reporter.loop) is None:
            return
        home = self.scope.keeper
        with home.owner.lock:
            for instance in home.records.get(node_for(definition, self.scope.last_table()), ()):
                if instance in self._seen:
                    continue
                self._seen.add(instance)
                if instance.uses({closer.node for scope in home.chain() for closer in scope.closers}):
                    home.closers.append(_Drain(self, instance, loop, self._reporter.drain_timeout))


def _is_being_cancelled(error: BaseException) -> bool:
    """On asyncio, a task that nobody has cancelled gets `CancelledError` too, from awaiting a future that was."""
    if not isinstance(error, asyncio.CancelledError):
        return True
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0


async def drain(listeners: Sequence[Listener], timeout: float) -> None:
    """Wait for the events that they have now, for as long as each finishes one in every `timeout`.

    A cancellation cuts the wait short within `timeout`, and is not raised here, so that closing goes on.
    """
    goals = {listener: listener.taken + len(listener.queue) for listener in listeners}
    while waiting := [listener for listener, goal in goals.items() if listener.idle and listener.taken <= goal]:
        finished = [listener.progress.finished for listener in waiting]
        with anyio.move_on_after(timeout, shield=True):
            for listener in waiting:
                while idle := listener.idle:
                    await idle.wait()
        is_cancelled = anyio.current_effective_deadline() <= anyio.current_time()
        for listener, before in zip(waiting, finished, strict=True):
            if listener.idle and (is_cancelled or listener.progress.finished == before):
                listener.give_up("closing was cancelled" if is_cancelled else "it has stalled")
                del goals[listener]


class _Drain(Closer):
    def __init__(self, listener: Listener, instance: Instance, loop: Loop, timeout: float) -> None:
        self.node, self.instance, self.frame = instance.node, instance, listener.scope
        self.over, self.failure, self.error = False, None, None
        self._listener, self._timeout = listener, timeout
        self.loop: Loop = loop

    def close(self) -> Latch:
        done = Latch()

        async def wait() -> None:
            try:
                await drain([self._listener], self._timeout)
            finally:
                done.set()

        self.loop.spawn(wait, Context())
        return done
