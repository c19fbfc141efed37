"""Calls that async work leaves for its sync caller's thread, and need not wait for.

They are made one at a time and in order. While the caller is busy with something else, they stay in the queue. If
somebody cannot wait any longer, or the caller has left, another thread stands in for it.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from weakref import WeakSet

from agentroster._system.loops import Latch, is_on_a_loop

RELAY: ContextVar[Relay | None] = ContextVar("agentroster.relay", default=None)
"""That of the sync caller for whom this code works, in whichever thread."""


class Relay:
    __slots__ = ("_calls", "_has_stand_in", "_lock", "_process", "_summon", "_thread", "_turn", "put_off", "users")

    def __init__(self, summon: Callable[[], bool] = lambda: False) -> None:
        """`summon` asks the caller, if there is one, to `catch_up`, and returns whether it is free to."""
        self._summon = summon
        self._calls: deque[Callable[[], None]] = deque()
        self._turn, self._lock = threading.RLock(), threading.Lock()
        self._has_stand_in = False
        self._process = os.getpid()
        self._thread: int | None = None
        self.users: WeakSet[object] = WeakSet()
        """Whom it has been given calls for."""
        self.put_off: Latch | None = None
        """Set by the latest call that the work must wait for, and could not when it was posted."""

    def __len__(self) -> int:
        return len(self._calls)

    @property
    def is_needed(self) -> bool:
        """It is not in the caller's own thread, nor in a forked child. Without a caller, it is only on a loop."""
        if os.getpid() != self._process:
            return False
        if self._thread is None:
            return is_on_a_loop()
        return threading.get_ident() != self._thread

    def serve_here(self) -> None:
        """This thread is the caller's. An iterator may go from one thread to another."""
        self._thread = threading.get_ident()

    def leave(self) -> None:
        """The caller has stopped waiting for the work."""
        self._thread = None
        self.hurry()

    def post(self, call: Callable[[], None]) -> bool:
        """Returns whether a thread is free to make it now."""
        self._calls.append(call)
        if self._thread is not None:
            return self._summon()
        self.hurry()
        return True

    def catch_up(self) -> None:
        if os.getpid() == self._process:
            with self._turn:
                while self._calls:
                    self._calls.popleft()()

    def hurry(self) -> None:
        """See to it that the calls so far are made, however long the caller stays busy."""
        if not self._calls:
            return
        if not self.is_needed:
            self.catch_up()
        elif not self._summon():
            try:
                self._call_stand_in()
            except RuntimeError:  # no thread starts while the process exits
                self.catch_up()

    async def finish(self, timeout: float) -> None:
        """Wait for what a stand-in has still to do."""
        if self._has_stand_in:
            self.post((done := Latch()).set)
            await done.wait(timeout)

    def _call_stand_in(self) -> None:
        with self._lock:
            if not self._has_stand_in:
                threading.Thread(target=self._stand_in, name="agentroster-relay", daemon=False).start()
                self._has_stand_in = True

    def _stand_in(self) -> None:
        while True:
            with self._lock:
                if not self._calls:
                    self._has_stand_in = False
                    return
            with suppress(BaseException):  # a listener's `SystemExit` must not strand the calls after it
                self.catch_up()
