"""The threads that talk to the database, and the order in which they serve the tenants.

Each tenant has a lane of jobs, which are done in order and by one thread at a time. Lanes take turns, and a turn is one
transaction of a few jobs. So a tenant with thousands of jobs delays another by one turn, and holds up only one thread.

When a turn fails, the jobs that somebody needs an answer to fail with it. Durable jobs stay in the lane, which rests
and is tried again for as long as it takes. So a durable job must do no harm when it is done twice.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, TypeVar

from agentroster._system.loops import Latch
from agentroster.events.failures import ThrottledLog
from agentroster.integrations.sql.connections import Link, Work

T = TypeVar("T")

_REST_SECONDS = 0.25
_IDLE_SECONDS = 60


@dataclass(eq=False)
class Job(Generic[T]):
    lane: str
    work: Work[T]
    durable: dict[str, Any] | None = None
    """For a job that must not be lost: what it writes, which is logged if the process has to end without it."""
    tried: Latch = field(default_factory=Latch)
    """Set when it is done, or has failed for the first time."""
    result: T | None = None
    error: Exception | None = None
    may_have_run: bool = False
    is_logged: bool = False
    since: float = field(default_factory=time.monotonic)


class Lanes:
    """Threads start when there is work, and end when there has been none for a while."""

    def __init__(self, new_link: Callable[[], Link], *, threads: int, jobs_per_turn: int, log: ThrottledLog) -> None:
        self._new_link, self._max_threads, self._jobs_per_turn, self._log = new_link, threads, jobs_per_turn, log
        self._changed = threading.Condition()
        self._lanes: dict[str, deque[Job[Any]]] = {}
        # Each lane is in exactly one of these three.
        self._ready: dict[str, None] = {}
        self._resting: dict[str, None] = {}
        self._served: set[str] = set()
        self._rest_ends = 0.0
        self._threads = self._idle_threads = self._pauses = 0
        self._when_stopped: list[Latch] = []

    def add(self, job: Job[Any], *, first: bool = False) -> None:
        with self._changed:
            lane = self._lanes.setdefault(job.lane, deque())
            lane.insert(0 if first else len(lane), job)
            if job.lane not in self._served:
                self._resting.pop(job.lane, None)
                self._ready[job.lane] = None
                self._find_a_thread()

    def withdraw(self, job: Job[Any]) -> None:
        """Make sure that it does not start from now on, so that `may_have_run` is final."""
        with self._changed:
            if not job.may_have_run:
                with suppress(KeyError, ValueError):
                    self._lanes[job.lane].remove(job)

    def has_backlog(self, lane: str, count: int) -> bool:
        """Whether it has that many durable jobs."""
        with self._changed:
            jobs = self._lanes.get(lane, ())
            return len(jobs) >= count and sum(job.durable is not None for job in jobs) >= count

    def waiting_since(self, job: Job[Any]) -> float:
        """When the oldest durable job of its lane was added."""
        with self._changed:
            return next((each for each in self._lanes.get(job.lane, ()) if each.durable), job).since

    def durable_jobs(self) -> list[Job[Any]]:
        with self._changed:
            return [job for lane in self._lanes.values() for job in lane if job.durable]

    def stop_when_done(self) -> Latch:
        """Let the threads end as soon as no job is left. The latch is set once they have closed their connections."""
        stopped = Latch()
        with self._changed:
            if self._threads:
                self._when_stopped.append(stopped)
                self._changed.notify_all()
            else:
                stopped.set()
        return stopped

    def pause(self) -> Latch:
        """Like `stop_when_done`, but the threads end after their present turn, and none starts until `resume`."""
        with self._changed:
            self._pauses += 1
            return self.stop_when_done()

    def resume(self) -> None:
        with self._changed:
            self._pauses -= 1
            if self._ready or self._resting:
                self._find_a_thread()

    def _find_a_thread(self) -> None:
        self._changed.notify()
        is_short = not self._threads or len(self._ready) > self._idle_threads
        if is_short and self._threads < self._max_threads and not self._pauses:
            threading.Thread(target=self._serve, name="agentroster-ledger", daemon=True).start()
            self._threads += 1

    def _serve(self) -> None:
        link = self._new_link()
        try:
            while (lane := self._next_lane()) is not None:
                self._take_turn(link, lane)
        finally:
            link.close()
            with self._changed:
                self._threads -= 1
                if self._ready or self._resting:  # it came while the connection was closing
                    self._find_a_thread()
                while self._when_stopped and not self._threads:
                    self._when_stopped.pop().set()

    def _next_lane(self) -> str | None:
        """Wait for one that has work. There is none if the thread should end."""
        idle_ends = time.monotonic() + _IDLE_SECONDS
        with self._changed:
            while not self._pauses:
                now = time.monotonic()
                if self._resting and now >= self._rest_ends:
                    self._ready[_pop_first(self._resting)] = None
                if self._ready:
                    self._served.add(lane := _pop_first(self._ready))
                    return lane
                if not self._resting and (self._when_stopped or now >= idle_ends):
                    break
                self._idle_threads += 1
                self._changed.wait((self._rest_ends if self._resting else idle_ends) - now)
                self._idle_threads -= 1
        return None

    def _take_turn(self, link: Link, lane: str) -> None:
        try:
            link.begin(lane)
            with self._changed:
                jobs = list(islice(self._lanes[lane], self._jobs_per_turn))
                for job in jobs:
                    job.may_have_run = True
            results = link.commit([job.work for job in jobs])
        except Exception as error:
            self._log.failure("the ledger's database", error)
            self._fail(lane, error)
        else:
            self._finish(lane, jobs, results)

    def _finish(self, lane: str, jobs: list[Job[Any]], results: list[Any]) -> None:
        with self._changed:
            for job, result in zip(jobs, results, strict=True):
                self._lanes[lane].remove(job)
                job.result, job.error = result, None
            self._end_turn(lane, self._ready)
        for job in jobs:
            job.tried.set()

    def _fail(self, lane: str, error: Exception) -> None:
        with self._changed:
            untried = [job for job in self._lanes[lane] if not job.tried.is_set]
            self._lanes[lane] = deque(job for job in self._lanes[lane] if job.durable)
            self._rest_ends = time.monotonic() + _REST_SECONDS
            self._end_turn(lane, self._resting)
            for job in untried:
                job.error = error
                job.tried.set()

    def _end_turn(self, lane: str, then: dict[str, None]) -> None:
        self._served.remove(lane)
        if self._lanes[lane]:
            then[lane] = None
        else:
            del self._lanes[lane]


def _pop_first(lanes: dict[str, None]) -> str:
    del lanes[first := next(iter(lanes))]
    return first
