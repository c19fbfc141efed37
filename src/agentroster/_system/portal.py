"""The event loop of a process that has none of its own, such as a WSGI server's or a Celery worker's.

There is one for the whole process, so that an async client that outlives a request is always used on the loop that
made it. It starts at its first use, and a forked child starts its own.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from typing import Any

from agentroster._system.forks import repair_after_fork
from agentroster._system.loops import Loop


class Portal(Loop):
    """Stands for the loop of anyio's blocking portal, whether or not that has started."""

    __slots__ = ("__weakref__", "_lock", "_loop")

    _loop: Loop | None

    def __init__(self) -> None:
        self._forget()
        repair_after_fork(self, Portal._forget)

    @property
    def has_started(self) -> bool:
        return self._loop is not None

    @property
    def is_running(self) -> bool:
        return True  # or will be, as soon as it is given something to do

    def call(self, fn: Callable[[], object]) -> None:
        self.started().call(fn)

    def spawn(self, fn: Callable[[], Coroutine[Any, Any, None]], context: Context) -> None:
        self.started().spawn(fn, context)

    def started(self) -> Loop:
        with self._lock:
            if self._loop is None or not self._loop.is_running:  # a task that raises `SystemExit` ends its loop
                started: Future[Loop] = Future()
                hold = partial(Context().run, _hold_open, started)
                threading.Thread(target=hold, name="agentroster-portal-holder", daemon=True).start()
                self._loop = started.result()
                self.thread = self._loop.thread
            return self._loop

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._loop = None
        self.thread = 0


def _hold_open(started: Future[Loop]) -> None:
    """A thread holds the block, since the garbage collector would leave it and wait for a loop that a fork has lost."""
    try:
        from anyio.from_thread import start_blocking_portal

        with start_blocking_portal(name="agentroster-portal") as portal:
            started.set_result(portal.call(Loop))
            portal.call(portal.sleep_until_stopped)
    except BaseException as error:
        if not started.done():
            started.set_exception(error)


PORTAL = Portal()
