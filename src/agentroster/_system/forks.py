"""Making objects that were created before a fork, as with gunicorn's preload, work in each child.

A child has only the thread that forked. Locks that other threads held stay held, and their work never finishes.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

T = TypeVar("T")

_repairs: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()
_locks: WeakSet[threading.RLock] = WeakSet()
_held: list[threading.RLock] = []
_lists_lock = threading.RLock()


def repair_after_fork(owner: T, repair: Callable[[T], None]) -> None:
    """Call `repair(owner)` in each child, for as long as `owner` lives. Pass a function, not a bound method."""
    with _lists_lock:
        _repairs[owner] = repair


def lock_held_across_forks() -> threading.RLock:
    """A lock that a fork waits for, so that no child finds what it guards half changed.

    The locks are taken in no particular order, so no code may hold two of them at once.
    """
    lock = threading.RLock()
    with _lists_lock:
        _locks.add(lock)
    return lock


def _before() -> None:
    with _lists_lock:
        locks = list(_locks)
    taken = [*locks, _lists_lock]
    for lock in taken:
        lock.acquire()
    _held[:] = taken


def _release() -> None:
    taken, _held[:] = list(_held), []
    for lock in reversed(taken):
        lock.release()


def _in_child() -> None:
    _release()
    for owner, repair in list(_repairs.items()):
        repair(owner)


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(before=_before, after_in_parent=_release, after_in_child=_in_child)
