"""Telling a run that is quiet from one whose process has died.

While a process has a run open, it renews a key that is named after the root run and expires by itself. A run that ends
before the first renewal costs Redis nothing.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from threading import Event, Lock, Thread

from agentroster.events.envelope import RegistryEvent
from agentroster.integrations.redis.client import TIMEOUT, Client

_RENEWALS = 3
"""How many times a lease is renewed within its length, so that one renewal may fail."""

_RENEW = "for _, key in ipairs(KEYS) do redis.call('SET', key, '', 'PX', ARGV[1]) end"
_HELD = """
local held = {}
for place, key in ipairs(KEYS) do held[place] = redis.call('EXISTS', key) end
return held
"""


class Leases:
    """Those of one process. It follows up to `max_runs` open runs, and beyond that forgets the oldest."""

    def __init__(self, client: Client, key: str, seconds: float, max_runs: int) -> None:
        self._prefix, self._seconds, self._max_runs = f"{key}:running:", seconds, max_runs
        self._renew, self._held = client.script(_RENEW), client.script(_HELD)
        self._roots: dict[str, str] = {}  # the root of each open run
        self._lock = Lock()
        self._closed = Event()
        self._thread: Thread | None = None

    def note(self, event: RegistryEvent) -> None:
        if event.run is None or event.kind not in ("run.started", "run.completed", "run.failed"):
            return
        with self._lock:
            if event.kind != "run.started":
                self._roots.pop(event.run.run_id, None)
                return
            self._roots[event.run.run_id] = event.run.root_run_id
            if len(self._roots) > self._max_runs:
                del self._roots[next(iter(self._roots))]
            if self._thread is None and not self._closed.is_set():
                self._start()

    def lapsed(self, last_heard: Mapping[str, datetime]) -> set[str]:
        """Of these root runs, those that have been silent for as long as a lease lasts, and hold none."""
        long_ago = datetime.now(UTC) - timedelta(seconds=self._seconds)
        silent = [id for id, time in last_heard.items() if time < long_ago]
        held = self._held([self._prefix + id for id in silent], []) if silent else []
        return {id for id, is_held in zip(silent, held, strict=True) if not is_held}

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        if self._thread:
            self._thread.join(TIMEOUT)

    def _start(self) -> None:
        thread = Thread(target=self._run, name="agentroster-redis-leases", daemon=True)
        with suppress(RuntimeError):  # no thread to be had now; the next run tries again
            thread.start()
            self._thread = thread

    def _run(self) -> None:
        while not self._closed.wait(self._seconds / _RENEWALS):
            with self._lock:
                keys = [self._prefix + id for id in set(self._roots.values())]
            if keys:
                with suppress(Exception):  # the writer reports an outage, and the next renewal tries again
                    self._renew(keys, [math.ceil(self._seconds * 1000)])
