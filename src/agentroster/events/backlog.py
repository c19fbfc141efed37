"""The default queue of an async listener, which loses nothing while the listener makes progress.

An event always joins the queue at once, so order is kept and a cancelled emitter loses nothing. It is afterwards
that an emitter waits, and only for events of its own tenant.

Each tenant has a lane, of which at most one event is in the listener's hands. The first `buffer` events of a lane
have a place in the line, and a further one gets the last place whenever one of them leaves. The listener takes the
first in line whose lane is free. So events keep their overall order until some tenant is far behind or slow. When an
event is kept waiting by other tenants', the listener is asked to take it at the same time as theirs.

Sync code on an event loop cannot wait, so the queue may grow to `STRETCH` times `buffer`. A lane does not grow beyond
`buffer` while the listener is stalled on that lane's own events.
"""

from __future__ import annotations

import asyncio
import heapq
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

import anyio
import anyio.lowlevel

from agentroster._system.loops import Latch
from agentroster.events.queues import Blocked, EventQueue
from agentroster.events.shares import Ranking

T = TypeVar("T")

STRETCH = 100
PATIENCE = 1.0
"""No tenant waits for a listener that has finished none of its events for this many seconds."""
TICK = 0.25
"""Seconds between two looks for an event that other tenants' events keep waiting."""
MAX_CALLS = 64
"""How many tenants' events a listener may have in hand."""


class Progress:
    """How a listener is getting on. An event on which it raised is no progress, since its back end may be down."""

    __slots__ = ("finished", "last_at", "stalled")

    def __init__(self) -> None:
        self.finished = 0
        self.last_at = -math.inf
        self.stalled = False

    def renew(self) -> None:
        self.last_at = time.monotonic()
        self.stalled = False


class _Lane(Generic[T]):
    """One tenant's part of the queue."""

    __slots__ = ("items", "last_at", "places", "removed", "taken_at", "turns", "wasted")

    def __init__(self) -> None:
        self.items: deque[T] = deque()
        self.places: deque[int] = deque()
        self.removed = 0
        self.turns: dict[int, Latch] = {}  # each is set when `removed` reaches its key
        self.last_at = time.monotonic()
        self.taken_at: float | None = None
        """When the event that is in hand was taken, by the backlog's clock."""
        self.wasted = 0.0
        """The time spent on events that failed, since the last one that was finished."""

    def time_without_progress(self, now: float) -> float:
        if self.taken_at is None:
            return self.wasted
        return self.wasted + (now - self.taken_at)  # in this order, rounding never makes it less than it was


class _Turn(Generic[T]):
    """An emitter's wait for the listener to catch up."""

    def __init__(self, come: Latch, lane: _Lane[T], progress: Progress) -> None:
        self._come, self._lane, self._progress = come, lane, progress

    @property
    def _patience_left(self) -> float:
        return min(self._lane.last_at, self._progress.last_at) + PATIENCE - time.monotonic()

    async def wait(self) -> None:
        await anyio.lowlevel.checkpoint()  # the listener may be behind only because this task never yields
        while not self._come.is_set and (seconds := self._patience_left) > 0:
            with anyio.move_on_after(seconds):
                await self._come.wait()

    def block(self) -> None:
        while not self._come.is_set and (seconds := self._patience_left) > 0:
            self._come.block(seconds)

    def abandon(self) -> None:
        """The event is in the queue already."""


class Backlog(Generic[T]):
    overflowed = False

    def __init__(
        self,
        buffer: int,
        stall_after: float,
        progress: Progress,
        on_drop: Callable[[int, str], None],
        on_add: Callable[[], None],
    ) -> None:
        self.buffer, self._stall_after = buffer, stall_after
        self._progress, self._on_drop, self._on_add = progress, on_drop, on_add
        self._lock = threading.RLock()
        self._clock = 0.0  # only `tick` moves it, so a blocked loop does not look like a stall
        self._last_place = self._last_place_at_tick = 0
        self._clear()

    def __len__(self) -> int:
        return self._size

    def offer(self, item: T, tenant: str | None, blocked: Blocked | None) -> None:
        """Add the item. If its tenant is far behind, an async emitter finds a wait in `blocked`, and a thread waits."""
        with self._lock:
            is_new = tenant not in self._lanes
            lane = self._add(item, tenant)
            turn = self._turn_for(lane, is_async=blocked is not None)
            why_dropped = self._drop_any_excess(tenant)
            if is_new:
                self._line_up(tenant)
        self._on_add()
        if why_dropped:
            self._on_drop(1, why_dropped)
        if turn and blocked is not None:
            blocked.append(turn)
        elif turn:
            turn.block()

    def take(self) -> T | None:
        """The next item of a tenant that has none in hand. Call `release` when it has been dealt with."""
        with self._lock:
            if not self._line:
                return None
            _, tenant = heapq.heappop(self._line)
            self._lanes[tenant].taken_at = self._clock
            return self._remove_oldest(tenant)

    def release(self, tenant: str | None, *, finished: bool) -> None:
        with self._lock:
            lane = self._lanes.get(tenant)
            if lane is None or lane.taken_at is None:  # the queue was discarded meanwhile
                return
            if finished:
                lane.wasted, lane.last_at = 0, time.monotonic()
            else:
                lane.wasted = lane.time_without_progress(self._clock)
            lane.taken_at = None
            self._line_up(tenant)

    def tick(self, seconds: float, takers: int) -> bool:
        """Let time pass. Returns whether one more taker is needed, as all are busy and an item has waited a tick."""
        with self._lock:
            self._clock += seconds
            is_overdue = bool(self._line) and self._line[0][0] <= self._last_place_at_tick
            self._last_place_at_tick = self._last_place
            in_hand = len(self._lanes) - len(self._line)
            return is_overdue and takers <= in_hand < MAX_CALLS

    def discard(self) -> int:
        """Give up on what is in the queue, and return how many that is."""
        with self._lock:
            count, lanes = self._size, self._lanes
            self._clear()
        for lane in lanes.values():
            for come in lane.turns.values():
                come.set()
        return count

    def after_fork(self, *, keep: bool) -> None:
        self._lock = threading.RLock()
        if not keep:
            self._clear()

    def _clear(self) -> None:
        self._size = 0
        self._lanes: dict[str | None, _Lane[T]] = {}  # each is in the line, or has an item in hand
        self._line: list[tuple[int, str | None]] = []  # a heap of the free lanes, by their first place
        self._ranking = Ranking()

    def _add(self, item: T, tenant: str | None) -> _Lane[T]:
        if (lane := self._lanes.get(tenant)) is None:
            lane = self._lanes[tenant] = _Lane()
        lane.items.append(item)
        self._size += 1
        self._ranking.move(tenant, len(lane.items) - 1, len(lane.items))
        self._give_place(lane)
        return lane

    def _remove_oldest(self, tenant: str | None) -> T:
        lane = self._lanes[tenant]
        item = lane.items.popleft()
        lane.places.popleft()
        lane.removed += 1
        self._size -= 1
        self._ranking.move(tenant, len(lane.items) + 1, len(lane.items))
        self._give_place(lane)
        if come := lane.turns.pop(lane.removed, None):
            come.set()
        return item

    def _give_place(self, lane: _Lane[T]) -> None:
        if len(lane.places) < min(len(lane.items), self.buffer):
            self._last_place += 1
            lane.places.append(self._last_place)

    def _line_up(self, tenant: str | None) -> None:
        if places := self._lanes[tenant].places:
            heapq.heappush(self._line, (places[0], tenant))
        else:
            del self._lanes[tenant]

    def _turn_for(self, lane: _Lane[T], *, is_async: bool) -> _Turn[T] | None:
        # What one tenant may have shrinks as the queue fills, so that all together stay under the limit.
        # A thread gets more, since its wait may take a worker from a pool that all tenants share.
        allowance = max((self.buffer * STRETCH - self._size) // 8, 0)
        if is_async:
            allowance = min(allowance, self.buffer)
        excess = len(lane.items) - allowance
        if excess <= 0 or (not is_async and _runs_a_loop()):
            return None
        return _Turn(lane.turns.setdefault(lane.removed + excess, Latch()), lane, self._progress)

    def _drop_any_excess(self, tenant: str | None) -> str | None:
        """After an item of this tenant's was added. Returns the reason if one had to go."""
        lane = self._lanes[tenant]
        if len(lane.items) > self.buffer and lane.time_without_progress(self._clock) > self._stall_after:
            self._remove_oldest(tenant)
            return "it has stalled"
        if self._size > self.buffer * STRETCH:
            if self._ranking.most > len(lane.items):  # the tenant that is furthest behind pays
                tenant = self._ranking.leader
            self._remove_oldest(tenant)
            return f"it is {self.buffer * STRETCH:,} events behind"
        return None


class SingleFile(EventQueue[T]):
    """In place of a backlog, for a listener with `overflow`. It gets one event at a time, whoever's that is."""

    def release(self, tenant: str | None, *, finished: bool) -> None:
        """There are no lanes to free."""

    def tick(self, seconds: float, takers: int) -> bool:
        return False


def _runs_a_loop() -> bool:
    """Whether this thread runs an event loop, where a wait would hold up every tenant."""
    for find_loop in (anyio.lowlevel.current_token, asyncio.get_running_loop):  # anyio misses a plain callback
        with suppress(RuntimeError):
            find_loop()
            return True
    return False
