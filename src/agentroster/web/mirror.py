"""A copy of the log in this process, by root run, so that a request for history reads only what is new."""

from __future__ import annotations

from collections import OrderedDict, deque

import anyio.lowlevel

from agentroster.events.envelope import RegistryEvent
from agentroster.events.log import EventLog, FairLog, Trimmed
from agentroster.web.run_index import RunIndex

_BATCH = 1000


class Mirror:
    """Requests share it without a lock. Each checks, after an `await`, whether another has done its work."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._events: OrderedDict[str, RegistryEvent] = OrderedDict()
        self._tenants: dict[str | None, deque[str]] = {}
        self._runs = RunIndex()
        self._cursor: str | None = None
        self._is_complete = False  # whether it has reached the end of the log since it last started from the oldest
        self._trims = 0

    async def runs(self) -> RunIndex:
        """All that the log holds now. Read it before the next `await`."""
        await self._add_new()
        await self._drop_trimmed()
        self._runs.settle()
        return self._runs

    def tenants(self) -> list[str]:
        """Those that had events in the log when it was last read."""
        return [tenant for tenant in self._tenants if tenant is not None]

    async def _add_new(self) -> None:
        while True:
            page = await self._log.read(asked := self._cursor, limit=_BATCH)
            if asked != self._cursor:
                continue
            if page.gap and self._is_complete:  # the log may have lost what this holds
                self._events, self._tenants, self._runs = OrderedDict(), {}, RunIndex()
                self._cursor, self._is_complete = None, False
                continue
            for cursor, event in page.entries:
                self._add(cursor, event)
            self._cursor = page.cursor
            if len(page.entries) < _BATCH:
                self._is_complete = True
                return
            self._runs.settle()
            await anyio.lowlevel.checkpoint()  # a log in memory never waits, and others need the event loop

    async def _drop_trimmed(self) -> None:
        trims, newest = self._trims, next(reversed(self._events), None)  # what is added meanwhile is not too old
        oldest = [entry.cursor for entry in (await self._log.read(limit=1)).entries]
        trimmed = await self._log.trimmed() if isinstance(self._log, FairLog) else None
        if trims != self._trims:
            return
        self._trims += 1
        while newest in self._events and (cursor := next(iter(self._events))) not in oldest:
            self._drop_oldest_of(self._events[cursor].tenant)
        if trimmed:
            self._drop_by_tenant(trimmed)

    def _drop_by_tenant(self, trimmed: Trimmed) -> None:
        for tenant in trimmed.by_tenant:
            while tenant in self._tenants and trimmed.includes(tenant, self._tenants[tenant][0]):
                self._drop_oldest_of(tenant)

    def _add(self, cursor: str, event: RegistryEvent) -> None:
        if cursor in self._events:
            return
        self._events[cursor] = event
        self._tenants.setdefault(event.tenant, deque()).append(cursor)
        self._runs.add(event)

    def _drop_oldest_of(self, tenant: str | None) -> None:
        cursor = self._tenants[tenant].popleft()
        if not self._tenants[tenant]:
            del self._tenants[tenant]
        self._runs.drop(self._events.pop(cursor))
