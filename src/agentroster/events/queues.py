"""The bounded queue between emitters, in any thread, and one async consumer."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, Literal, TypeVar, get_args

from agentroster.errors import InvalidDefinition
from agentroster.loops import Latch

T = TypeVar("T")
Overflow = Literal["block", "drop_oldest", "drop_newest", "fail"]
DEFAULT_BUFFER = 1024


def check_queue(buffer: int, overflow: str) -> None:
    if type(buffer) is not int or buffer < 1:
        raise InvalidDefinition(f"buffer must be a whole number of at least 1, not {buffer!r}")
    if overflow not in get_args(Overflow):
        raise InvalidDefinition(f"overflow is one of {', '.join(get_args(Overflow))}, not {overflow!r}")


class EventQueue(Generic[T]):
    def __init__(self, buffer: int, overflow: Overflow, on_drop: Callable[[int], None]) -> None:
        check_queue(buffer, overflow)
        self.buffer = buffer
        self.overflow = overflow
        self.dropped = 0
        self.closed = False
        self.overflowed = False
        """With `overflow="fail"`: an item was refused, and so is every later one until this is reset."""
        self._on_drop = on_drop
        self._items: deque[T] = deque()
        self._lock = threading.Lock()
        self._change: Latch | None = None

    def __len__(self) -> int:
        return len(self._items)

    def offer(self, item: T, *, may_wait: bool) -> bool:
        """Add the item, or apply the overflow policy. `False` means that the caller must await `put`."""
        with self._lock:
            if self.closed:
                return True
            full = self.overflowed or len(self._items) >= self.buffer
            if full and may_wait and self.overflow == "block":
                return False
            if full and self.overflow == "drop_oldest":
                self._items.popleft()
            if not full or self.overflow == "drop_oldest":
                self._items.append(item)
            self.overflowed = full and self.overflow == "fail"
        if full:
            self.count_drops(1)
        self._wake()
        return True

    async def put(self, item: T) -> None:
        while True:
            change = self.next_change()
            if self.offer(item, may_wait=True):
                return
            await change.wait()

    def take(self) -> T | None:
        with self._lock:
            item = self._items.popleft() if self._items else None
        if item is not None:
            self._wake()
        return item

    def close(self) -> None:
        """Accept no more. What is in the queue can still be taken."""
        self.closed = True
        self._wake()

    def discard(self) -> None:
        """Give up on what is in the queue."""
        with self._lock:
            count = len(self._items)
            self._items.clear()
        self.count_drops(count)
        self._wake()

    def count_drops(self, count: int) -> None:
        with self._lock:
            self.dropped += count
        self._on_drop(count)

    def next_change(self) -> Latch:
        """Take this before looking at the queue, and wait for it after, so that no change is missed."""
        with self._lock:
            self._change = change = self._change or Latch()
        return change

    def _wake(self) -> None:
        with self._lock:
            change, self._change = self._change, None
        if change:
            change.set()
