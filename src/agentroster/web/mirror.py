"""A copy of the log in this process, so that a request for history reads only what is new."""

from __future__ import annotations

from collections import OrderedDict

from agentroster.events.envelope import RegistryEvent
from agentroster.events.log import EventLog

_BATCH = 1000


class Mirror:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._events: OrderedDict[str, RegistryEvent] = OrderedDict()
        self._cursor: str | None = None

    async def events(self) -> list[RegistryEvent]:
        """All that the log holds now, the oldest first."""
        while True:
            page = await self._log.read(asked := self._cursor, limit=_BATCH)
            if asked != self._cursor:  # another request has got there first
                continue
            if page.gap:
                self._events.clear()
            self._events.update(page.entries)
            self._cursor = page.cursor
            if len(page.entries) < _BATCH:
                break
        known = next(reversed(self._events), None)  # what is added during the next read is not too old
        oldest = (await self._log.read(limit=1)).entries
        while known in self._events and not (oldest and next(iter(self._events)) == oldest[0].cursor):
            self._events.popitem(last=False)
        return list(self._events.values())
