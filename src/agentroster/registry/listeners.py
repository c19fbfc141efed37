"""Listeners: components that receive events, at once if they are sync and through a queue if not."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextvars import Context
from types import CoroutineType
from typing import TYPE_CHECKING, Any

import anyio

from agentroster.components.signatures import is_async
from agentroster.errors import EventQueueFull, InvalidDefinition
from agentroster.events.bus import RECEIVING, Blocked, Receiver
from agentroster.events.envelope import RegistryEvent
from agentroster.events.queues import DEFAULT_BUFFER, EventQueue
from agentroster.loops import Latch, Loop
from agentroster.scopes.context import within
from agentroster.scopes.definition import NOTHING, Definition
from agentroster.scopes.generators import Closer
from agentroster.scopes.lookup import provide

if TYPE_CHECKING:
    from agentroster.registry.reporter import Reporter


class Listener(Receiver):
    def __init__(self, definition: Definition, options: Mapping[str, Any], reporter: Reporter) -> None:
        super().__init__(
            definition.id.label,
            options.get("filter"),
            content=options.get("content", False),
            redact=options.get("redact"),
            required=options.get("required", False) or definition.required,
        )
        self._definition = definition
        self._reporter = reporter
        self.queue: EventQueue[tuple[Callable[..., Any], RegistryEvent]] = EventQueue(
            options.get("buffer", DEFAULT_BUFFER),
            options.get("overflow", "drop_oldest"),
            reporter.bus.count_drops,
        )
        self._lock = threading.Lock()
        self._idle: Latch | None = None  # set when the consumer, if there is one, has stopped
        self._stop: Callable[[], None] = lambda: None
        self._known: tuple[Any, bool] = (NOTHING, False)  # the function last seen, and whether it is async
        if definition.value is not NOTHING:
            self._known = definition.value, self._is_queued(definition.value)

    def receive(self, event: RegistryEvent, blocked: Blocked | None) -> None:
        definition, (fn, queued) = self._definition, self._known
        if definition.value is NOTHING:
            if (definition.required and event.run is None) or (definition.compile and definition.scope.closed):
                return
            with within(None):
                if (built := provide(definition, definition.scope, None)) is not fn:
                    self._known = fn, queued = built, self._is_queued(built)
        if not queued:
            if type(result := fn(event)) is CoroutineType:
                result.close()
                raise InvalidDefinition(f"{self.name} returned a coroutine. Declare it with `async def`")
            return
        self._drain_before_closing()
        had_room, may_wait = not self.queue.overflowed, blocked is not None and bool(self._reporter.loop)
        if not self.queue.offer((fn, event), may_wait=may_wait) and blocked is not None:
            blocked.append((self.queue, (fn, event)))
        self.wake()
        if had_room and self.queue.overflowed:
            raise EventQueueFull(f"{self.name} fell more than {self.queue.buffer} events behind")

    def wake(self) -> None:
        """Start a consumer if there is none. It ends when the queue is empty, so idle listeners cost nothing."""
        with self._lock:
            self._reporter.busy[self] = None
            if self._idle is None and (loop := self._reporter.loop):
                self._idle = Latch()
                context = Context()
                context.run(RECEIVING.set, (self,))
                loop.spawn(self._consume, context)

    async def drain(self) -> None:
        """Wait for the queue to empty, but no longer than the timeout. What is left then counts as dropped."""
        with anyio.move_on_after(self._reporter.drain_timeout, shield=True):
            while idle := self._idle:
                await idle.wait()
        self.give_up()

    def give_up(self) -> None:
        self.queue.discard()
        self._stop()
        self._reporter.busy.pop(self, None)

    def _is_queued(self, fn: Any) -> bool:
        if isinstance(fn, type):
            raise InvalidDefinition(f"{self.name} is the class {fn.__name__}. Register an instance of it")
        if not callable(fn):
            raise InvalidDefinition(f"{self.name} must be callable, not a {type(fn).__name__}")
        if (queued := is_async(fn)) and self.required:
            raise InvalidDefinition(f"{self.name} is required, so it must be sync: the run waits for it")
        return queued

    async def _consume(self) -> None:
        loop, emptied = Loop(), False
        try:
            async with anyio.create_task_group() as group:
                self._stop = lambda: loop.call(group.cancel_scope.cancel)
                group.start_soon(self._watch)
                while item := self.queue.take():
                    await self._handle(*item)
                emptied = True
                group.cancel_scope.cancel()
        except anyio.get_cancelled_exc_class():  # the loop is shutting down
            emptied = False
        finally:
            with self._lock:
                idle, self._idle = self._idle, None
                self._reporter.busy.pop(self, None)
            self.queue.overflowed = False
            if not emptied:
                self.queue.discard()
            elif self.queue:  # something arrived while the task group was closing
                self.wake()
            if idle:
                idle.set()

    async def _handle(self, fn: Callable[..., Any], event: RegistryEvent) -> None:
        try:
            await fn(event)
        except Exception as error:
            self._reporter.receiver_failed(self._definition.scope, self.name, error, event.kind)
        except anyio.get_cancelled_exc_class():
            self.queue.count_drops(1)
            raise

    async def _watch(self) -> None:
        """Give up on a stalled listener whose scope has gone, or each request would leave a task behind."""
        gone = False
        while not gone:
            gone = self._definition.scope.closed or self._definition.retired
            await anyio.sleep(max(self._reporter.drain_timeout, 0.01))
        self.give_up()

    def _drain_before_closing(self) -> None:
        """If the listener has a teardown, or uses something that has, its queue must empty first."""
        definition = self._definition
        if definition.compile is None or (loop := self._reporter.loop) is None:
            return
        with definition.scope.owner.lock:
            for build in definition.scope.keeper.instances.get(definition, ()):
                closes = any(isinstance(condition, Closer) for condition in build.conditions)
                if closes and not any(isinstance(closer, _Drain) for closer in build.closers):
                    build.close_first(_Drain(self, definition, loop))


class _Drain(Closer):
    def __init__(self, listener: Listener, definition: Definition, loop: Loop) -> None:
        super().__init__(definition.id, definition.scope)
        self._listener = listener
        self.loop = loop

    def close(self, error: BaseException | None) -> Latch:
        done = Latch()

        async def drain() -> None:
            try:
                await self._listener.drain()
            finally:
                done.set()

        Loop().spawn(drain, Context())
        return done
