"""The event log: recent events in order, to read from a cursor."""

from __future__ import annotations

import os
import re
from bisect import bisect_right
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple, Protocol, runtime_checkable

import anyio

from agentroster._system.forks import lock_held_across_forks, repair_after_fork
from agentroster._system.loops import Latch
from agentroster.errors import InvalidDefinition
from agentroster.events.envelope import RegistryEvent
from agentroster.events.shares import Shares

RECENT_PART = 10
"""The newest tenth of a log is not trimmed, whoever's it is, so that a reader who keeps up misses nothing."""

_CURSOR = re.compile(r"([0-9a-f]+)((?:-[0-9]{1,19}){1,2})")


class Entry(NamedTuple):
    cursor: str
    event: RegistryEvent


class Page(NamedTuple):
    entries: list[Entry]
    cursor: str
    """Where to go on from."""
    gap: bool = False
    """Whether events after the given cursor may be lost. If the log cannot place it, the page starts at the oldest."""


class EventLog(Protocol):
    """Where recent events are kept for the HTTP API. Implement it for a log of your own.

    `registry.events.record(log)` fills it. A page from `read` has `entries`, the next `cursor`, and `gap`, which says
    that events after the given cursor are missing.

    The API shows cursors only encrypted, with a key of its process. If your log outlives a process or several share it,
    give it `async def secret(self) -> bytes`, with the same 32 random bytes for all. Otherwise a stream that resumes in
    another process gets a gap, and starts with the oldest event.
    """

    @property
    def dropped(self) -> int:
        """How many events it was given and could not store."""

    def append(self, event: RegistryEvent) -> None:
        """From any thread. It neither waits nor raises."""

    async def read(self, after: str | None = None, *, limit: int = 1000, wait: float = 0) -> Page:
        """The events after a cursor, or else from the oldest, waiting up to `wait` seconds if there are none."""

    async def head(self) -> str:
        """The cursor after the newest event."""


class Trimmed(NamedTuple):
    """How far a `FairLog` has been trimmed. Each tenant's events go in order, so one cursor tells all about it."""

    of_all: str
    """Every event up to this cursor is gone."""
    by_tenant: Mapping[str | None, str]
    """For the tenants that may have lost later ones: the cursor of the last."""

    def includes(self, tenant: str | None, cursor: str) -> bool:
        """Whether the tenant's event at this cursor is gone."""
        place = self._place(cursor)
        return place is not None and place <= self._last_of(tenant)

    def concerns(self, tenant: str | None, after: str, page: Page) -> bool:
        """Whether the gap of a page that was read after a cursor may have cost this tenant an event."""
        place = self._place(after)
        start = self._place(page.entries[0].cursor if page.entries else page.cursor)
        if place is None or start is None or start <= place:  # the log has started again from its oldest
            return True
        return place < self._last_of(tenant)

    def _last_of(self, tenant: str | None) -> tuple[int, ...]:
        return max(self._place(cursor) or () for cursor in (self.of_all, self.by_tenant.get(tenant, "")))

    def _place(self, cursor: str) -> tuple[int, ...] | None:
        """What cursors sort by, or `None` for one of another log."""
        match = _CURSOR.fullmatch(cursor)
        if match is None or match[1] != self.of_all.partition("-")[0]:
            return None
        return tuple(map(int, match[2][1:].split("-")))


@runtime_checkable
class FairLog(Protocol):
    """A log that, when it is full, trims the tenant that has the most. So events go from its middle too."""

    async def trimmed(self) -> Trimmed: ...


class MemoryLog:
    """Up to `max_events` of one process. When it is full, the tenant that has the most loses its oldest.

    So a busy tenant shortens only its own history, and that of tenants who hold more than it does. The newest tenth is
    never trimmed and counts for nobody. Events without a tenant count as one more tenant's.

    After a fork each child has its own copy, in which another process's cursor gives a gap.
    """

    dropped = 0

    def __init__(self, max_events: int = 20_000) -> None:
        if type(max_events) is not int or max_events < 1:
            raise InvalidDefinition(f"max_events is a positive whole number, not {max_events!r}")
        self._size = max_events
        self._events: dict[int, RegistryEvent] = {}
        self._count = 0
        self._numbers: list[int] = []  # of the events, in order, and of some that have been trimmed since
        self._shares: Shares[int] = Shares()  # of all but the most recent
        self._last_trimmed: dict[str | None, int] = {}
        self._lock = lock_held_across_forks()
        self._grown: Latch | None = None
        self._begin_epoch()
        repair_after_fork(self, MemoryLog._begin_epoch)

    def append(self, event: RegistryEvent) -> None:
        with self._lock:
            self._count += 1
            self._events[self._count] = event
            self._numbers.append(self._count)
            if (aged := self._count - self._size // RECENT_PART) > 0:
                self._shares.append(self._events[aged].tenant, aged)
            if len(self._events) > self._size:
                self._trim()
            grown, self._grown = self._grown, None
        if grown:
            grown.set()

    async def read(self, after: str | None = None, *, limit: int = 1000, wait: float = 0) -> Page:
        with self._lock:
            page = self._page(after, limit)
            if page.entries or page.gap or not wait:
                return page
            grown = self._grown = self._grown or Latch()
        with anyio.move_on_after(wait):
            await grown.wait()
        return await self.read(page.cursor, limit=limit)

    async def head(self) -> str:
        return self._cursor(self._count)

    async def trimmed(self) -> Trimmed:
        with self._lock:
            by_tenant = {tenant: self._cursor(number) for tenant, number in self._last_trimmed.items()}
            return Trimmed(self._cursor(self._before_oldest()), by_tenant)

    def _begin_epoch(self) -> None:
        """So that a cursor from before a restart, or from another worker, is known for what it is."""
        self._epoch = os.urandom(4).hex()
        self._grown = None

    def _trim(self) -> None:
        number = self._shares.pop_fairly()
        tenant = self._events.pop(number).tenant
        if self._shares.holds(tenant):
            self._last_trimmed[tenant] = number
        else:  # that was the oldest of all
            self._last_trimmed.pop(tenant, None)
        if len(self._numbers) > 2 * self._size:
            self._numbers = list(self._events)

    def _before_oldest(self) -> int:
        return next(iter(self._events), 1) - 1

    def _page(self, after: str | None, limit: int) -> Page:
        epoch, _, digits = (after or "").partition("-")
        seen = int(digits) if epoch == self._epoch and digits.isdecimal() and len(digits) < 20 else -1
        is_known = 0 <= seen <= self._count
        start = seen if is_known else self._before_oldest()
        places = range(bisect_right(self._numbers, start), len(self._numbers))
        numbers = list(islice(filter(self._events.__contains__, map(self._numbers.__getitem__, places)), limit))
        end = numbers[-1] if numbers else start
        is_whole = is_known and end - start == len(numbers)
        entries = [Entry(self._cursor(number), self._events[number]) for number in numbers]
        return Page(entries, self._cursor(end), after is not None and not is_whole)

    def _cursor(self, number: int) -> str:
        return f"{self._epoch}-{number}"
