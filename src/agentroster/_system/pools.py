"""Threads for background work that may hang, bounded so that one party's work does not take them all."""

from __future__ import annotations

import itertools
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

from agentroster._system.forks import repair_after_fork


class _Job(NamedTuple):
    number: int
    party: Hashable
    fn: Callable[[], object]


class Pool:
    """Up to `each` threads for a party's jobs, and `total` for all. A thread ends when it finds nothing to do.

    The oldest job that may start goes first. So a job can wait for any that was submitted before it.
    """

    def __init__(self, name: str, *, each: int, total: int, daemon: bool) -> None:
        self._name, self._each, self._total, self._daemon = f"agentroster-{name}", each, total, daemon
        self._numbers = itertools.count()
        self._start_afresh()
        repair_after_fork(self, Pool._start_afresh)

    def submit(self, party: Hashable, fn: Callable[[], object]) -> None:
        """`fn` must not raise."""
        job = _Job(next(self._numbers), party, fn)
        with self._lock:
            if self._running[party] >= self._each or self._threads >= self._total:
                self._waiting.setdefault(party, deque()).append(job)
            else:
                threading.Thread(target=self._work, args=([job],), name=self._name, daemon=self._daemon).start()
                self._threads += 1
                self._running[party] += 1

    def _work(self, first: list[_Job]) -> None:
        """The job comes in a list, since a thread keeps its arguments for as long as it lives."""
        job: _Job | None = first.pop()
        while job:
            try:
                job.fn()
            except BaseException:
                sys.excepthook(*sys.exc_info())  # as if it had ended the thread, which later jobs need
            job = self._after(job)

    def _after(self, finished: _Job) -> _Job | None:
        with self._lock:
            self._running -= Counter([finished.party])
            heads = [jobs[0] for party, jobs in self._waiting.items() if self._running[party] < self._each]
            if not heads:
                self._threads -= 1
                return None
            job = min(heads)
            self._waiting[job.party].popleft()
            if not self._waiting[job.party]:
                del self._waiting[job.party]
            self._running[job.party] += 1
            return job

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._threads = 0
        self._running: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, deque[_Job]] = {}
