"""A thread that refreshes when a directory changes."""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self, TypeVar

from agentroster._system.forks import repair_after_fork
from agentroster.events.failures import ThrottledLog, log_failure
from agentroster.sources.problems import BadFile

R = TypeVar("R")


class Watcher:
    def __init__(self, path: Path, refresh: Callable[[], R], on_refresh: Callable[[R], object] | None) -> None:
        """Returns after the first refresh, which comes once the watch is in place, so no edit falls in between."""
        if not path.is_dir():
            raise BadFile.at(path, None, "there is no such directory to watch")
        self._path, self._refresh, self._on_refresh = path, refresh, on_refresh
        self._log = ThrottledLog()
        self._failure: Exception | None = None
        self._has_refreshed = False
        self._start()
        self._ready.wait()
        if self._failure:
            raise self._failure
        repair_after_fork(self, Watcher._after_fork)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._stop.set()
        if self._thread is not threading.current_thread():
            self._thread.join()
        self._log.flush()

    def _start(self) -> None:
        self._stop, self._ready = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="agentroster-watch", daemon=True)
        self._thread.start()

    def _after_fork(self) -> None:
        """The child gets a thread of its own, whose first refresh finds what has changed in between."""
        if not self._stop.is_set():
            self._start()

    def _watch(self) -> None:
        import watchfiles  # an extra, which `AgentFolder` has checked for

        changes = watchfiles.watch(
            self._path, watch_filter=None, stop_event=self._stop, rust_timeout=100, yield_on_timeout=True
        )
        try:
            for changed in changes:
                if changed or not self._ready.is_set():
                    self._refresh_once()
                    self._has_refreshed = True
                    self._ready.set()
        except Exception as error:
            self._failure = error
            log_failure(f"watching {self._path}", error)
        finally:
            self._ready.set()

    def _refresh_once(self) -> None:
        try:
            report = self._refresh()
            if self._on_refresh:
                self._on_refresh(report)
        except Exception as error:
            if not self._has_refreshed:
                raise
            self._log.failure(f"refreshing {self._path}", error)
