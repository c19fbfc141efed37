"""Telling at a glance whether any DI provider may have been overridden.

DI has no hook for that, but every override and every reset takes the lock `Provider.overriding_lock`. Importing this
module wraps that lock in one that counts its uses.
"""

from __future__ import annotations

from typing import Any

from dependency_injector.providers import Provider


class _CountingLock:
    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self.uses: int | None = 0
        """`None` if they cannot be counted."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *outcome: object) -> None:
        self.uses = (self.uses or 0) + 1
        self._lock.release()


OVERRIDING = _CountingLock(Provider.overriding_lock)  # type: ignore[attr-defined]
try:
    Provider.overriding_lock = OVERRIDING  # type: ignore[attr-defined]
except TypeError:  # built without the stable ABI that its wheels use, DI's classes cannot be changed
    OVERRIDING.uses = None
