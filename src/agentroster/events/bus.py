"""The bus: who might hear which kind, and the delivery of one event to all who do."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Protocol
from weakref import WeakSet

from agentroster._system.forks import repair_after_fork
from agentroster.errors import InvalidDefinition, RedactionFailed
from agentroster.events.envelope import RegistryEvent
from agentroster.events.failures import ThrottledLog
from agentroster.events.filters import EventFilter, Heading
from agentroster.events.kinds import TRACED, level_of
from agentroster.events.log import EventLog
from agentroster.events.queues import Blocked as Blocked
from agentroster.events.queues import wait_for_room as wait_for_room
from agentroster.events.signals import EventSignal

Hook = Callable[[RegistryEvent], RegistryEvent]
Failures = list[tuple[Any, Exception]]
"""Each receiver that has failed, which for a signal is a function, and how."""

RECEIVING: ContextVar[tuple[object, ...]] = ContextVar("agentroster.receiving", default=())
"""The receivers that the current code runs for. They do not hear what it emits, or they would never stop."""

_MAX_KINDS = 4096


class Draft(Heading, Protocol):
    """An event that is not built until someone wants it."""

    def ancestors(self) -> Iterator[str]: ...

    def event(self, content: bool) -> RegistryEvent: ...


class Holder(Protocol):
    """Calls some of an event's receivers later."""

    def takes(self, receiver: Any) -> bool: ...

    def hold(self, receiver: Any, call: Callable[[], object]) -> None: ...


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

    @property
    def ended(self) -> bool:
        """Whether it will never hear an event again, though nobody has told the bus."""
        return False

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
        self.tracing = self.hears_runs = False
        self.now: Callable[[], datetime] = partial(datetime.now, UTC)
        self.hooks: list[Hook] = []
        self.dropped = self.failures = 0
        self.log = ThrottledLog()
        self._signals: dict[str, EventSignal] = {}
        self._patterns: list[EventSignal] = []
        self._attached: dict[Receiver, str | None] = {}  # each with its audience
        self._audiences: dict[str | None, dict[Receiver, int]] = {}  # each receiver with its place in the order
        self._places = itertools.count()
        self._interests: dict[EventFilter, WeakSet[Receiver]] = {}  # who wants which kinds and levels
        self._renew_lock()
        repair_after_fork(self, Bus._renew_lock)

    def signal(self, kind: str) -> EventSignal:
        with self._lock:
            if kind not in self._signals:
                self._signals[kind] = signal = EventSignal(kind, self._changed)
                self._patterns = [*self._patterns, signal] if "*" in kind else self._patterns
            return self._signals[kind]

    def attach(self, receiver: Receiver, audience: str | None = None) -> None:
        """Have it hear one audience's events, or else everyone's."""
        with self._lock:
            self._attached[receiver] = audience
            # A new dict, since `attached_to` reads without the lock.
            self._audiences[audience] = {**self._audiences.get(audience, {}), receiver: next(self._places)}
            self.note_interest(receiver)

    def detach(self, receiver: Receiver) -> None:
        with self._lock:
            if receiver not in self._attached:
                return
            audience = self._attached.pop(receiver)
            if others := {each: place for each, place in self._audiences[audience].items() if each is not receiver}:
                self._audiences[audience] = others
            else:
                del self._audiences[audience]
            self._interests[interest := _interest_of(receiver)].discard(receiver)
            self._is_wanted(interest)

    def record(self, log: EventLog, *, content: bool) -> None:
        with self._lock:
            if not any(isinstance(each, Tap) and each.take == log.append for each in self._attached):
                self.attach(Tap("the event log", log.append, None, content=content))

    @property
    def attached(self) -> list[Receiver]:
        with self._lock:
            return list(self._attached)

    def attached_to(self, audiences: Callable[[], Sequence[str]]) -> list[Receiver]:
        """Those who hear everyone or one of the audiences, in the order in which they came."""
        if not self._audiences:
            return []
        places = dict(self._audiences.get(None, {}))
        if len(places) != len(self._attached):
            for audience in audiences():
                places.update(self._audiences.get(audience, {}))
        return sorted(places, key=places.__getitem__)

    def note_interest(self, receiver: Receiver) -> None:
        """Have its kinds count as heard until it is detached, has ended or is garbage."""
        interest = _interest_of(receiver)
        with self._lock:
            if interest in self._interests:
                self._interests[interest].add(receiver)
                return
            self._interests = {each: wanting for each, wanting in self._interests.items() if _any_left(wanting)}
            self._interests[interest] = WeakSet([receiver])
            self._changed()

    def _recheck(self, kind: str) -> None:
        """An event of this kind reached nobody. If all who wanted it have ended, it stops counting as heard.

        So a listener's end costs one event, and scopes need not tell the bus when they close.
        """
        level = level_of(kind)
        with self._lock:
            for interest in list(self._interests):
                if interest.hears(kind, level) and self._is_wanted(interest):
                    return

    def count_drops(self, name: str, count: int, reason: str) -> None:
        if count:
            with self._lock:
                self.dropped += count
            self.log.warning(f"{name} dropped an event, as {reason}", count)

    def count_failure(self) -> None:
        with self._lock:
            self.failures += 1

    def deliver(
        self, draft: Draft, receivers: list[Receiver], blocked: Blocked | None, holder: Holder | None
    ) -> Failures:
        """Those that `holder` takes are left for it to call, with the event as it is now."""
        busy = RECEIVING.get()
        sender = draft.component and draft.component.key
        everyone: list[Any] = receivers
        if self._signals:
            signals = [signal for signal in self._signals_for(draft.kind) if not signal.is_muted]
            everyone = [fn for signal in signals for fn in signal.receivers_for(sender)] + receivers
        failures: Failures = []
        reached_anyone = False
        for receiver in everyone:
            own = receiver if isinstance(receiver, Receiver) else None
            if receiver in busy or (own and not own.filter.matches(draft, draft.ancestors)):
                continue
            reached_anyone = True
            token = RECEIVING.set((*busy, receiver))
            try:
                event = draft.event(own is not None and own.content)
                if own and own.redact:
                    event = redacted(event, [own.redact])
                if holder and holder.takes(receiver):
                    holder.hold(receiver, partial(_hand_over, receiver, sender, event, None))
                else:
                    _hand_over(receiver, sender, event, blocked)
            except Exception as error:
                failures.append((receiver, error))
            finally:
                RECEIVING.reset(token)
        if not reached_anyone:
            self._recheck(draft.kind)
        return failures

    def _signals_for(self, kind: str) -> list[EventSignal]:
        exact = [self._signals[kind]] if kind in self._signals else []
        return exact + [signal for signal in self._patterns if fnmatchcase(kind, signal.name)]

    def _is_wanted(self, interest: EventFilter) -> bool:
        """If it is not, it is forgotten."""
        if _any_left(self._interests[interest]):
            return True
        del self._interests[interest]
        self._changed()
        return False

    def _is_heard(self, kind: str) -> bool:
        with self._lock:
            level = level_of(kind)
            connected = any(signal.receivers for signal in self._signals_for(kind))
            return connected or any(interest.hears(kind, level) for interest in self._interests)

    def _changed(self) -> None:
        with self._lock:
            self.heard = heard = _Heard(self._is_heard)
            self.tracing = any(heard[kind] for kind in TRACED)
            self.hears_runs = heard["run.started"] or heard["run.completed"] or heard["run.failed"]

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()


def _hand_over(receiver: Any, sender: object, event: RegistryEvent, blocked: Blocked | None) -> None:
    if isinstance(receiver, Receiver):
        receiver.receive(event, blocked)
    else:
        receiver(sender, event=event)


def _interest_of(receiver: Receiver) -> EventFilter:
    return EventFilter(kinds=receiver.filter.kinds, min_level=receiver.filter.min_level)


def _any_left(receivers: WeakSet[Receiver]) -> bool:
    """Whether one of them has not ended. Those that it passes on the way are removed."""
    ended = list(itertools.takewhile(lambda receiver: receiver.ended, receivers))
    receivers.difference_update(ended)
    return bool(receivers)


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
