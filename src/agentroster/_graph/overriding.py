"""Telling at a glance whether any DI provider may have been overridden.

DI has no hook for that, but every override and every reset takes the lock `Provider.overriding_lock`. Importing this
module wraps that lock in one that counts its uses.
"""

from __future__ import annotations

import math
from typing import Any

from dependency_injector.providers import Provider


class _CountingLock:
    def __init__(self, lock: Any) -> None:
        self.acquire, self.release = lock.acquire, lock.release
        self.uses: float = 0
        """Where they cannot be counted it is NaN, which differs from every earlier reading."""

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *outcome: object) -> None:
        self.uses += 1
        self.release()


OVERRIDING = _CountingLock(Provider.overriding_lock)  # type: ignore[attr-defined]
try:
    Provider.overriding_lock = OVERRIDING  # type: ignore[attr-defined]
except TypeError:  # built without the stable ABI that its wheels use, DI's classes cannot be changed
    OVERRIDING.uses = math.nan
