"""The event log: recent events in order, to read from a cursor."""

from __future__ import annotations

import os
import threading
from typing import NamedTuple, Protocol

import anyio

from agentroster.errors import InvalidDefinition
from agentroster.events.envelope import RegistryEvent
from agentroster.loops import Latch


class Entry(NamedTuple):
    cursor: str
    event: RegistryEvent


class Page(NamedTuple):
    entries: list[Entry]
    cursor: str
    """Where to go on from."""
    gap: bool = False
    """Whether events after the given cursor may be lost. The page then starts with the oldest that is left."""


class EventLog(Protocol):
    @property
    def dropped(self) -> int:
        """How many events it was given and could not store."""

    def append(self, event: RegistryEvent) -> None:
        """From any thread. It neither waits nor raises."""

    async def read(self, after: str | None = None, *, limit: int = 1000, wait: float = 0) -> Page:
        """The events after a cursor, or else from the oldest, waiting up to `wait` seconds if there are none."""

    async def head(self) -> str:
        """The cursor after the newest event."""


class MemoryLog:
    """The last `max_events` of one process."""

    dropped = 0

    def __init__(self, max_events: int = 20_000) -> None:
        if type(max_events) is not int or max_events < 1:
            raise InvalidDefinition(f"max_events is a positive whole number, not {max_events!r}")
        self._size = max_events
        self._events: dict[int, RegistryEvent] = {}
        self._count = 0
        self._epoch = os.urandom(4).hex()  # so that a cursor from before a restart is known for what it is
        self._lock = threading.RLock()
        self._grown: Latch | None = None

    def append(self, event: RegistryEvent) -> None:
        with self._lock:
            self._count += 1
            self._events[self._count] = event
            self._events.pop(self._count - self._size, None)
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

    def _page(self, after: str | None, limit: int) -> Page:
        trimmed = self._count - len(self._events)
        epoch, _, digits = (after or "").partition("-")
        seen = int(digits) if epoch == self._epoch and digits.isdecimal() and len(digits) < 20 else -1
        is_known = trimmed <= seen <= self._count
        start = seen if is_known else trimmed
        end = min(start + limit, self._count)
        entries = [Entry(self._cursor(n), self._events[n]) for n in range(start + 1, end + 1)]
        return Page(entries, self._cursor(end), after is not None and not is_known)

    def _cursor(self, number: int) -> str:
        return f"{self._epoch}-{number}"
