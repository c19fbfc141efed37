"""The bounded queue between emitters, in any thread, and one async consumer."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar, get_args

from agentroster._system.loops import Latch
from agentroster.errors import InvalidDefinition

T = TypeVar("T")
Overflow = Literal["block", "drop_oldest", "drop_newest", "fail"]
DEFAULT_BUFFER = 1024


class Wait(Protocol):
    """What an async emitter owes a queue that is full."""

    async def wait(self) -> None: ...

    def abandon(self) -> None:
        """The emitter was cancelled."""


Blocked = list[Wait]
"""An emitter that can wait passes an empty one, and then hands it to `wait_for_room`."""


async def wait_for_room(blocked: Blocked) -> None:
    try:
        while blocked:
            await blocked[0].wait()
            del blocked[0]
    finally:
        for each in blocked:
            each.abandon()
        blocked.clear()


def check_buffer(buffer: int) -> int:
    if type(buffer) is not int or buffer < 1:
        raise InvalidDefinition(f"buffer must be a whole number of at least 1, not {buffer!r}")
    return buffer


class EventQueue(Generic[T]):
    """It holds `buffer` items, whoever's they are, and then applies its `overflow` policy."""

    def __init__(
        self,
        buffer: int,
        overflow: Overflow,
        on_drop: Callable[[int, str], None],
        on_add: Callable[[], None] = lambda: None,
    ) -> None:
        if overflow not in get_args(Overflow):
            raise InvalidDefinition(f"overflow is one of {', '.join(get_args(Overflow))}, not {overflow!r}")
        self.buffer = check_buffer(buffer)
        self.overflow = overflow
        self.dropped = 0
        self.closed = False
        self.overflowed = False
        """With `overflow="fail"`: an item was refused, and so is every later one until this is reset."""
        self._on_drop, self._on_add = on_drop, on_add
        self._items: deque[T] = deque()
        self._lock = threading.Lock()
        self._change: Latch | None = None

    def __len__(self) -> int:
        return len(self._items)

    def offer(self, item: T, tenant: str | None, blocked: Blocked | None) -> None:
        """Add the item, apply the overflow policy, or leave the item in `blocked`."""
        if not self.try_to_add(item, may_wait=blocked is not None) and blocked is not None:
            blocked.append(_Unqueued(self, item))

    def try_to_add(self, item: T, *, may_wait: bool) -> bool:
        """`False` means that the caller must try again after the next change."""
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
            self.dropped += full
        if full:
            self._on_drop(1, f"its queue of {self.buffer:,} is full")
        self._on_add()
        self._wake()
        return True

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

    def discard(self) -> int:
        """Give up on what is in the queue, and return how many that is."""
        with self._lock:
            count = len(self._items)
            self._items.clear()
        self._wake()
        return count

    def after_fork(self, *, keep: bool = True) -> None:
        self._lock, self._change = threading.Lock(), None
        if not keep:
            self._items.clear()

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


class _Unqueued(NamedTuple):
    """An item that waits for room, under `overflow="block"`."""

    queue: EventQueue[Any]
    item: Any

    async def wait(self) -> None:
        while True:
            change = self.queue.next_change()
            if self.queue.try_to_add(self.item, may_wait=True):
                return
            await change.wait()

    def abandon(self) -> None:
        self.queue.try_to_add(self.item, may_wait=False)
