"""The bus: who might hear which kind, and the delivery of one event to all who do."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Protocol

from blinker import ANY

from agentroster.errors import InvalidDefinition, ListenerFailed, RedactionFailed
from agentroster.events.envelope import RegistryEvent
from agentroster.events.filters import EventFilter, Heading
from agentroster.events.kinds import TRACED, level_of
from agentroster.events.queues import EventQueue
from agentroster.events.signals import EventSignal, OrderedSignal

Hook = Callable[[RegistryEvent], RegistryEvent]
Blocked = list[tuple[EventQueue[Any], Any]]
"""Items that wait for room in a queue with `overflow="block"`."""

RECEIVING: ContextVar[tuple[object, ...]] = ContextVar("agentroster.receiving", default=())
"""The receivers that the current code runs for. They do not hear what it emits, or they would never stop."""

_MAX_KINDS = 4096


class Draft(Heading, Protocol):
    """An event that is not built until someone wants it."""

    def ancestors(self) -> Iterator[str]: ...

    def event(self, content: bool) -> RegistryEvent: ...


class Receiver:
    """A listener or a subscription."""

    def __init__(
        self,
        name: str,
        filter: EventFilter | None,
        *,
        content: bool,
        redact: Hook | None,
        required: bool = False,
    ) -> None:
        if not isinstance(filter, EventFilter | None):
            raise TypeError(f"filter must be an EventFilter, not {type(filter).__name__}")
        if not isinstance(content, bool):
            raise InvalidDefinition(f"content is True or False, not {content!r}")
        self.name = name
        self.filter = filter or EventFilter()
        self.content = content
        self.redact = redact
        self.required = required

    def __call__(self, sender: object, event: RegistryEvent) -> None:
        self.receive(event, None)

    def receive(self, event: RegistryEvent, blocked: Blocked | None) -> None:
        """Take the event. `blocked` is given if the emitter can wait for room."""
        raise NotImplementedError


class Tap(Receiver):
    """Hands each event to a function, at once."""

    def __init__(
        self, name: str, take: Callable[[RegistryEvent], None], filter: EventFilter | None, *, content: bool
    ) -> None:
        super().__init__(name, filter, content=content, redact=None)
        self.take = take

    def receive(self, event: RegistryEvent, blocked: Blocked | None) -> None:
        self.take(event)


class _Heard(dict[str, bool]):
    def __init__(self, work_out: Callable[[str], bool]) -> None:
        self._work_out = work_out

    def __missing__(self, kind: str) -> bool:
        if len(self) > _MAX_KINDS:
            self.clear()
        self[kind] = heard = self._work_out(kind)
        return heard


class Bus:
    def __init__(self) -> None:
        self.heard = _Heard(self._is_heard)
        """By kind: `False` if certainly nobody hears it at its usual level. This is all that idle events cost."""
        self.tracing = self.hears_runs_end = False
        self.on_change: Callable[[], None] = lambda: None
        self.now: Callable[[], datetime] = partial(datetime.now, UTC)
        self.hooks: list[Hook] = []
        self.subscriptions = OrderedSignal("subscriptions")
        self.dropped = self.failures = 0
        self._lock = threading.RLock()
        self._signals: dict[str, EventSignal] = {}
        self._patterns: list[EventSignal] = []
        self._interests: Counter[EventFilter] = Counter()

    def signal(self, kind: str) -> EventSignal:
        with self._lock:
            if kind not in self._signals:
                self._signals[kind] = signal = EventSignal(kind, self._changed)
                self._patterns = [*self._patterns, signal] if "*" in kind else self._patterns
            return self._signals[kind]

    def attach(self, receiver: Receiver, sender: str | None = None) -> None:
        """Have it hear one audience's events, or else everyone's."""
        self.note_interest(receiver.filter, +1)
        self.subscriptions.connect(receiver, ANY if sender is None else sender)

    def detach(self, receiver: Receiver) -> None:
        self.subscriptions.disconnect(receiver)
        self.note_interest(receiver.filter, -1)

    def note_interest(self, filter: EventFilter, change: int) -> None:
        """Count a receiver in (+1) or out (-1)."""
        interest = EventFilter(kinds=filter.kinds, min_level=filter.min_level)
        with self._lock:
            before = len(self._interests)
            self._interests[interest] += change
            if not self._interests[interest]:
                del self._interests[interest]
            if len(self._interests) != before:
                self._changed()

    def count_drops(self, count: int) -> None:
        with self._lock:
            self.dropped += count

    def count_failure(self) -> None:
        with self._lock:
            self.failures += 1

    def deliver(
        self, draft: Draft, receivers: list[Receiver], blocked: Blocked | None
    ) -> tuple[list[tuple[str, Exception]], ListenerFailed | None]:
        """Returns who failed and how, and the error for the run if one of them is required."""
        busy = RECEIVING.get()
        sender = draft.component and draft.component.key
        everyone: list[Any] = receivers
        if self._signals:
            everyone = [fn for signal in self._signals_for(draft.kind) for fn in signal.snapshot(sender)] + receivers
        failures: list[tuple[str, Exception]] = []
        fatal = None
        for receiver in everyone:
            own = receiver if isinstance(receiver, Receiver) else None
            if receiver in busy or (own and not own.filter.matches(draft, draft.ancestors)):
                continue
            token = RECEIVING.set((*busy, receiver))
            try:
                if own is None:
                    receiver(sender, event=draft.event(False))
                else:
                    event = draft.event(own.content)
                    own.receive(redacted(event, [own.redact]) if own.redact else event, blocked)
            except Exception as error:
                name = own.name if own else getattr(receiver, "__qualname__", type(receiver).__name__)
                if not any(error is earlier for _, earlier in failures):  # one hook fails for all of them
                    failures.append((name, error))
                if own and own.required and fatal is None:
                    fatal = ListenerFailed(f"{name} is required, and raised {type(error).__name__} on {draft.kind}")
                    fatal.__cause__ = error
            finally:
                RECEIVING.reset(token)
        return failures, fatal

    def _signals_for(self, kind: str) -> list[EventSignal]:
        exact = [self._signals[kind]] if kind in self._signals else []
        return exact + [signal for signal in self._patterns if fnmatchcase(kind, signal.name)]

    def _is_heard(self, kind: str) -> bool:
        with self._lock:
            level = level_of(kind)
            connected = any(signal.receivers for signal in self._signals_for(kind))
            return connected or any(interest.hears(kind, level) for interest in self._interests)

    def _changed(self) -> None:
        with self._lock:
            self.heard = heard = _Heard(self._is_heard)
            self.tracing = any(heard[kind] for kind in TRACED)
            self.hears_runs_end = heard["run.completed"] or heard["run.failed"]
            self.on_change()


def redacted(event: RegistryEvent, hooks: Sequence[Hook]) -> RegistryEvent:
    for hook in hooks:
        try:
            changed = hook(event)
        except Exception as error:
            raise RedactionFailed(f"a hook raised {type(error).__name__}, so {event.kind} is withheld") from error
        if not isinstance(changed, RegistryEvent):
            raise RedactionFailed(
                f"a hook returned {type(changed).__name__}, not an event, so {event.kind} is withheld"
            )
        event = changed
    return event


async def wait_for_room(blocked: Blocked) -> None:
    try:
        while blocked:
            queue, item = blocked[0]
            await queue.put(item)
            del blocked[0]
    finally:
        for queue, item in blocked:  # the emitter was cancelled
            queue.offer(item, may_wait=False)
        blocked.clear()
