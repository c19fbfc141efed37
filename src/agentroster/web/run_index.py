"""The log's events by root run, filed so that a request finds a caller's runs without reading anyone else's.

Each run is filed under every audience that may ask for it, in the order in which runs began. Events come and go one at
a time, and only mark their run as changed. `settle` then files each changed run again, once.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import count
from operator import attrgetter

from agentroster._values.ids import ComponentId
from agentroster.events.envelope import RegistryEvent
from agentroster.web.access import Audience, audiences_of
from agentroster.web.digests import Digest

_Shelf = tuple[Audience, str | None]
"""Whose runs, and of which thread. `None` stands for all of them."""

_NUMBER = attrgetter("number")


@dataclass
class Tally:
    """What some runs that have ended add up to."""

    runs: int = 0
    failures: int = 0
    microseconds: int = 0
    cost: Decimal = Decimal(0)
    unpriced: int = 0
    """How many of them have a cost that is only a lower bound."""
    canary_runs: int = 0

    def add(self, other: Tally, times: int) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + times * value)


class HeldRun:
    """The events of one root run that the log still holds. They all have the same tenant and user."""

    def __init__(self, id: str, number: int, first: RegistryEvent) -> None:
        self.id, self.number, self.tenant, self.user = id, number, first.tenant, first.user
        self.audiences = audiences_of(first.tenant, first.user)
        self.digest = Digest(id, first.time)
        self.parents: dict[str, str | None] = {id: None}
        """The parent of each run in it."""
        self._events: dict[int, RegistryEvent] = {}
        self._places: dict[str, int] = {}
        self._start = self._end = self._digested_from = 0

    def __bool__(self) -> bool:
        return bool(self._events)

    def event(self, id: str) -> RegistryEvent | None:
        return self._events.get(self._places.get(id, -1))

    def events(self, after: str | None = None) -> Iterator[RegistryEvent]:
        """The oldest first. If `after` has left the log, all that remains is newer."""
        start = self._places.get(after or "", self._start - 1) + 1
        return (self._events[place] for place in range(start, self._end))

    def ancestors(self, run_id: str) -> set[str]:
        found: set[str] = set()
        while (parent := self.parents.get(run_id)) and parent not in found:
            found.add(run_id := parent)
        return found

    def append(self, event: RegistryEvent) -> None:
        self._events[self._end], self._places[event.id] = event, self._end
        self._end += 1
        self.digest.add(event)

    def drop_oldest(self) -> None:
        self._places.pop(self._events.pop(self._start).id, None)
        self._start += 1

    def forget_dropped(self) -> None:
        """Nothing of an event may be shown or found once it has left the log."""
        if self._digested_from != self._start:
            self._digested_from = self._start
            self.digest = Digest(self.id, self._events[self._start].time)
            for event in self.events():
                self.digest.add(event)


@dataclass(frozen=True)
class _Filing:
    """Where a run was filed and what it was counted as, so that this can be taken back."""

    shelves: list[_Shelf]
    tallies: dict[ComponentId, Tally]
    """For each version that it used."""

    @classmethod
    def of(cls, run: HeldRun) -> _Filing:
        digest = run.digest
        threads = [None, *digest.threads] if digest.is_listed else []
        shelves = [(audience, thread) for audience in run.audiences for thread in threads]
        if (seconds := digest.root.seconds) is None:
            return cls(shelves, {})
        has_failed = any(node.status == "failed" for node in (digest.root, digest.lead) if node)
        tally = Tally(1, has_failed, round(seconds * 1e6), digest.usage.total.cost, not digest.is_cost_complete)
        tallies = {id: replace(tally, canary_runs=digest.versions[id] == "canary") for id in digest.versions_used}
        return cls(shelves, tallies)


class RunIndex:
    def __init__(self) -> None:
        self._numbers = count()
        self._runs: dict[tuple[str, str | None, str | None], HeldRun] = {}  # by root run, tenant and user
        self._holders: dict[str, list[HeldRun]] = {}  # by the id of any run in them
        self._changed: dict[HeldRun, None] = {}
        self._filings: dict[HeldRun, _Filing] = {}
        self._shelves: dict[_Shelf, list[HeldRun]] = {}
        self._tallies: dict[Audience, dict[ComponentId, Tally]] = {}

    def find(self, audience: Audience, run_id: str) -> HeldRun | None:
        """The root run that has this id, or that holds the run with it."""
        return next((run for run in self._holders.get(run_id, ()) if audience in run.audiences), None)

    def newest_first(self, audience: Audience, thread_id: str | None, before: str | None) -> Iterator[HeldRun]:
        """A `before` that the audience cannot find counts as older than everything."""
        shelf = self._shelves.get((audience, thread_id), [])
        end = len(shelf)
        if before is not None:
            last = self.find(audience, before)
            end = bisect_left(shelf, last.number, key=_NUMBER) if last else 0
        return (shelf[place] for place in reversed(range(end)))

    def by_version(self, audience: Audience) -> dict[ComponentId, Tally]:
        return self._tallies.get(audience, {})

    def add(self, event: RegistryEvent) -> None:
        if event.run is None:
            return
        key = event.run.root_run_id, event.tenant, event.user
        if (run := self._runs.get(key)) is None:
            run = self._runs[key] = HeldRun(event.run.root_run_id, next(self._numbers), event)
            self._holders.setdefault(run.id, []).append(run)
        if event.run.run_id not in run.parents:
            run.parents[event.run.run_id] = event.run.parent_run_id
            self._holders.setdefault(event.run.run_id, []).append(run)
        run.append(event)
        self._changed[run] = None

    def drop(self, event: RegistryEvent) -> None:
        """It must be the oldest of its run, as it is when each tenant's events go in order."""
        if event.run:
            run = self._runs[event.run.root_run_id, event.tenant, event.user]
            run.drop_oldest()
            self._changed[run] = None

    def settle(self) -> None:
        for run in self._changed:
            self._unfile(run)
            if run:
                run.forget_dropped()
                self._file(run)
            else:
                self._forget(run)
        self._changed = {}

    def _file(self, run: HeldRun) -> None:
        filing = self._filings[run] = _Filing.of(run)
        for shelf in filing.shelves:
            insort(self._shelves.setdefault(shelf, []), run, key=_NUMBER)
        self._count(run, filing, 1)

    def _unfile(self, run: HeldRun) -> None:
        if (filing := self._filings.pop(run, None)) is None:
            return
        for shelf in filing.shelves:
            runs = self._shelves[shelf]
            del runs[bisect_left(runs, run.number, key=_NUMBER)]
            if not runs:
                del self._shelves[shelf]
        self._count(run, filing, -1)

    def _count(self, run: HeldRun, filing: _Filing, times: int) -> None:
        for id, tally in filing.tallies.items():
            for audience in run.audiences:
                tallies = self._tallies.setdefault(audience, {})
                tallies.setdefault(id, Tally()).add(tally, times)
                if not tallies[id].runs:
                    del tallies[id]
                if not tallies:
                    del self._tallies[audience]

    def _forget(self, run: HeldRun) -> None:
        del self._runs[run.id, run.tenant, run.user]
        for id in run.parents:
            self._holders[id].remove(run)
            if not self._holders[id]:
                del self._holders[id]
