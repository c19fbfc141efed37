"""The places that calls take under `Concurrency` limits, for the tasks of any thread and event loop.

A call takes all its places at once or none, so it holds nothing while it waits. A call inside another joins that one's
place, which is free again when all have left it. A call inside another may still need a place of its own, as for
another tenant. If it finds that the holders of all those places are waiting too, they may be waiting for it, so it goes
over the limit. No set of calls can therefore wait for each other.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import NamedTuple

from agentroster._system.forks import repair_after_fork
from agentroster._system.loops import Latch
from agentroster._values.limits import Concurrency


class Pool(NamedTuple):
    """The calls that count together under one limit."""

    limit: Concurrency
    whose: tuple[str | None, ...]


class _Place:
    __slots__ = ("turns",)

    def __init__(self) -> None:
        self.turns: set[Turn] = set()


class Turn:
    """One call's claim to places. It changes only under the lock of `Places`."""

    __slots__ = ("around", "granted", "held", "waiting_inside", "wanted")

    def __init__(self) -> None:
        self.wanted: tuple[Pool, ...] = ()
        self.around: tuple[Turn, ...] = ()
        """Those that cannot end before this one does."""
        self.held: dict[Pool, _Place] = {}
        self.waiting_inside: dict[Turn, None] = {}
        self.granted = Latch()


class Places:
    """One registry's. It keeps nothing for a pool in which no call runs or waits."""

    def __init__(self) -> None:
        self._start_afresh()
        repair_after_fork(self, Places._start_afresh)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()  # the collector may close a generator that has a place at any point
        self._taken: dict[Pool, set[_Place]] = {}
        self._queues: dict[Pool, dict[Turn, None]] = {}

    async def take(self, turn: Turn, wanted: Iterable[Pool], around: Iterable[Turn]) -> Concurrency | None:
        """Returns the limit that it has waited for in vain, if any. Call `leave` afterwards, however this ends."""
        with self._lock:
            turn.wanted, turn.around = tuple(wanted), tuple(around)
            if not (full := self._in_the_way(turn)):
                self._grant(turn)
                return None
            for pool in turn.wanted:
                self._queues.setdefault(pool, {})[turn] = None
            for outer in turn.around:
                outer.waiting_inside[turn] = None
        limit = min((pool.limit for pool in full), key=lambda limit: limit.wait)
        await turn.granted.wait(limit.wait)
        return None if turn.granted.is_set else limit

    def leave(self, turn: Turn) -> None:
        """Give up its places, or its wait for them."""
        with self._lock:
            self._stop_waiting(turn)
            held, turn.held, turn.around = turn.held, {}, ()
            for pool, place in held.items():
                place.turns.discard(turn)
                if not place.turns and (taken := self._taken.get(pool)):
                    taken.discard(place)
                    if not taken:
                        del self._taken[pool]
            for pool in held:
                self._serve(pool)

    def _serve(self, pool: Pool) -> None:
        while self._has_room(pool) or self._is_at_a_standstill(pool):
            if (following := self._first_ready(self._queues.get(pool, ()))) is None:
                return
            self._grant(following)

    def _first_ready(self, waiting: Iterable[Turn]) -> Turn | None:
        return next((turn for turn in waiting if not self._in_the_way(turn)), None)

    def _in_the_way(self, turn: Turn) -> list[Pool]:
        full = [pool for pool in turn.wanted if not self._has_room(pool) and not _place_around(turn, pool)]
        if full and any(outer.held for outer in turn.around):
            return [pool for pool in full if not self._is_at_a_standstill(pool)]
        return full

    def _has_room(self, pool: Pool) -> bool:
        return len(self._taken.get(pool, ())) < pool.limit.calls

    def _is_at_a_standstill(self, pool: Pool) -> bool:
        return all(any(turn.waiting_inside for turn in place.turns) for place in self._taken[pool])

    def _grant(self, turn: Turn) -> None:
        self._stop_waiting(turn)
        for pool in turn.wanted:
            place = turn.held[pool] = _place_around(turn, pool) or _Place()
            place.turns.add(turn)
            self._taken.setdefault(pool, set()).add(place)
        turn.granted.set()
        while inner := self._first_ready(turn.waiting_inside):  # a stream's reader may have queued before the stream
            self._grant(inner)

    def _stop_waiting(self, turn: Turn) -> None:
        for pool in turn.wanted:
            if turn in (queue := self._queues.get(pool, {})):
                del queue[turn]
                if not queue:
                    del self._queues[pool]
        for outer in turn.around:
            outer.waiting_inside.pop(turn, None)


def _place_around(turn: Turn, pool: Pool) -> _Place | None:
    return next((outer.held[pool] for outer in turn.around if pool in outer.held), None)
