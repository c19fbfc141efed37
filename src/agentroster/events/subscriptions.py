"""A subscription: events as an async iterator."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Self

import anyio.lowlevel

from agentroster._system.forks import repair_after_fork
from agentroster.errors import EventQueueFull, ScopeError
from agentroster.events.bus import Blocked, Bus, Hook, Receiver
from agentroster.events.envelope import RegistryEvent
from agentroster.events.filters import EventFilter
from agentroster.events.queues import EventQueue, Overflow


class Subscription(Receiver):
    """It hears events inside its `async with` block. Those that it has not yielded yet stay readable after."""

    def __init__(
        self,
        bus: Bus,
        bind: Callable[[Subscription], str | None],
        filter: EventFilter | None,
        *,
        buffer: int,
        overflow: Overflow,
        content: bool,
        redact: Hook | None,
    ) -> None:
        super().__init__("a subscription", filter, content=content, redact=redact)
        self._bus = bus
        self._bind = bind  # gives the sender that it hears, or `None` for all
        self._entered = False
        self.queue: EventQueue[RegistryEvent] = EventQueue(buffer, overflow, partial(bus.count_drops, self.name))
        repair_after_fork(self.queue, EventQueue.after_fork)

    @property
    def dropped(self) -> int:
        """How many events it has missed."""
        return self.queue.dropped

    def receive(self, event: RegistryEvent, blocked: Blocked | None) -> None:
        self.queue.offer(event, event.tenant, blocked)

    async def __aenter__(self) -> Self:
        if self._entered:
            raise ScopeError("a subscription is entered once. Call subscribe() again")
        sender = self._bind(self)
        self._entered = True
        self._bus.attach(self, sender)
        return self

    async def __aexit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        """Hear no more. Iteration ends after the events that are queued."""
        if self._entered and not self.queue.closed:
            self.queue.close()
            self._bus.detach(self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RegistryEvent:
        if not self._entered:
            raise ScopeError("use a subscription as `async with registry.events.subscribe(...) as events`")
        await anyio.lowlevel.checkpoint()
        while True:
            change, ended = self.queue.next_change(), self.queue.closed
            if (event := self.queue.take()) is not None:
                return event
            if self.queue.overflowed:
                raise EventQueueFull(f"the subscriber fell more than {self.queue.buffer} events behind")
            if ended:
                raise StopAsyncIteration
            await change.wait()
