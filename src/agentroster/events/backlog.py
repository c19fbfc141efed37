"""The default queue of an async listener, which loses nothing while the listener makes progress.

An event always joins the queue at once, so order is kept and a cancelled emitter loses nothing. It is afterwards
that an emitter waits, and only for events of its own tenant.

Each tenant has up to `buffer` events in the line that the listener takes from. Its further events stand aside, and
one of them joins the end of the line whenever one of that tenant's leaves it. So events keep their overall order
until some tenant is far behind, and a burst delays another tenant's event by at most `buffer` places.

Sync code on an event loop cannot wait, so the queue may grow to `STRETCH` times `buffer`. It does not grow beyond
`buffer` while the listener is stalled.
"""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

import anyio
import anyio.lowlevel

from agentroster.events.queues import Blocked
from agentroster.loops import Latch

T = TypeVar("T")

STRETCH = 100
PATIENCE = 1.0
"""Nobody waits for a listener that has finished no event for this many seconds."""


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

    @property
    def patience_left(self) -> float:
        return self.last_at + PATIENCE - time.monotonic()


class _Lane(Generic[T]):
    """One tenant's part of the queue."""

    __slots__ = ("added", "aside", "removed", "turns")

    def __init__(self) -> None:
        self.added = self.removed = 0
        self.aside: deque[T] = deque()
        self.turns: dict[int, Latch] = {}  # each is set when `removed` reaches its key


class _Turn:
    """An emitter's wait for the listener to catch up."""

    def __init__(self, come: Latch, progress: Progress) -> None:
        self._come, self._progress = come, progress

    async def wait(self) -> None:
        await anyio.lowlevel.checkpoint()  # the listener may be behind only because this task never yields
        while not self._come.is_set and (seconds := self._progress.patience_left) > 0:
            with anyio.move_on_after(seconds):
                await self._come.wait()

    def block(self) -> None:
        while not self._come.is_set and (seconds := self._progress.patience_left) > 0:
            self._come.block(seconds)

    def abandon(self) -> None:
        """The event is in the queue already."""


class Backlog(Generic[T]):
    overflowed = False

    def __init__(
        self, buffer: int, progress: Progress, on_drop: Callable[[int, str], None], on_add: Callable[[], None]
    ) -> None:
        self.buffer = buffer
        self._progress, self._on_drop, self._on_add = progress, on_drop, on_add
        self._lock = threading.RLock()
        self._clear()

    def __len__(self) -> int:
        return self._size

    def offer(self, item: T, tenant: str | None, blocked: Blocked | None) -> None:
        """Add the item. If its tenant is far behind, an async emitter finds a wait in `blocked`, and a thread waits."""
        with self._lock:
            lane = self._add(item, tenant)
            # What one tenant may have shrinks as the queue fills, so that all together stay under the limit.
            # A thread gets more, since its wait may take a worker from a pool that all tenants share.
            room = self.buffer * STRETCH - self._size
            allowance = max(room // 8, 0)
            if blocked is not None:
                allowance = min(allowance, self.buffer)
            is_behind = lane.added - lane.removed > allowance
            turn = None
            if is_behind and (blocked is not None or not _runs_a_loop()):
                turn = _Turn(lane.turns.setdefault(lane.added - allowance, Latch()), self._progress)
            is_stuck = self._progress.stalled and self._size > self.buffer
            if is_stuck or room < 0:
                self._drop_one()
        self._on_add()
        if is_stuck or room < 0:
            self._on_drop(1, "it has stalled" if is_stuck else f"it is {self.buffer * STRETCH:,} events behind")
        if turn and blocked is not None:
            blocked.append(turn)
        elif turn:
            turn.block()

    def take(self) -> T | None:
        with self._lock:
            if not self._line:
                return None
            tenant, item = self._line.popleft()
            if tenant in self._crowded:
                self._line.append((tenant, self._take_aside(tenant)))
            self._count_out(tenant)
            return item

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
        self._line: deque[tuple[str | None, T]] = deque()
        self._lanes: dict[str | None, _Lane[T]] = {}
        self._crowded: set[str | None] = set()  # the tenants with events aside; there are at most `STRETCH`

    def _add(self, item: T, tenant: str | None) -> _Lane[T]:
        if (lane := self._lanes.get(tenant)) is None:
            lane = self._lanes[tenant] = _Lane()
        if lane.added - lane.removed < self.buffer:
            self._line.append((tenant, item))
        else:
            lane.aside.append(item)
            self._crowded.add(tenant)
        lane.added += 1
        self._size += 1
        return lane

    def _drop_one(self) -> None:
        """The tenant that is furthest behind pays."""
        if not self._crowded:
            self.take()
            return
        tenant = max(self._crowded, key=lambda each: len(self._lanes[each].aside))
        self._take_aside(tenant)
        self._count_out(tenant)

    def _take_aside(self, tenant: str | None) -> T:
        aside = self._lanes[tenant].aside
        if len(aside) == 1:
            self._crowded.remove(tenant)
        return aside.popleft()

    def _count_out(self, tenant: str | None) -> None:
        lane = self._lanes[tenant]
        lane.removed += 1
        self._size -= 1
        if lane.removed == lane.added:
            del self._lanes[tenant]
        if come := lane.turns.pop(lane.removed, None):
            come.set()


def _runs_a_loop() -> bool:
    """Whether this thread runs an event loop, where a wait would hold up every tenant."""
    for find_loop in (anyio.lowlevel.current_token, asyncio.get_running_loop):  # anyio misses a plain callback
        with suppress(RuntimeError):
            find_loop()
            return True
    return False
