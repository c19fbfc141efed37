"""Where a registry counts calls for rates and notes used approvals: in this process, or in Redis for all workers."""

from __future__ import annotations

import heapq
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar

from agentroster._approval import Approval, is_made_here
from agentroster._system.extras import needs_extra
from agentroster._system.forks import repair_after_fork
from agentroster._system.threads import Slots, in_worker
from agentroster.errors import InvalidDefinition, LimitUnavailable

if TYPE_CHECKING:
    from limits.storage import MemoryStorage, MovingWindowSupport, RedisStorage

T = TypeVar("T")

KEY_PREFIX = "agentroster:limits"
TIMEOUT = 2.0
PAUSE_AFTER_FAILURE = 0.5
THREADS = 16
CLOCK_SKEW = 300
"""How long a use is remembered after the approval has expired, since another worker's clock may be behind."""


class Window(NamedTuple):
    """Admits `calls` in any period of `seconds`."""

    key: str
    calls: int
    seconds: int


class Full(NamedTuple):
    window: Window
    retry_after: float


class Storage(Protocol):
    async def count(self, windows: Sequence[Window]) -> Full | None:
        """Count a call in all the windows, or say which has no room for longest."""

    async def use_once(self, approval: Approval) -> bool:
        """Note its use, and say whether that is its first."""

    async def give_back(self, approval: Approval) -> None:
        """Let it be used once more."""

    def close(self) -> None:
        """Let go of connections. It can still be used afterwards."""


def storage_at(url: str | None) -> Storage:
    return InMemory() if url is None else InRedis(url)


class _Expiring(Generic[T]):
    """Values that are forgotten at a time, which may be put off. Each `put` sweeps out those that are due."""

    def __init__(self) -> None:
        self.items: dict[str, tuple[T, float]] = {}
        self._due: list[tuple[float, str]] = []  # a heap, with one entry for each key
        self._make_lock()
        repair_after_fork(self, _Expiring._make_lock)

    def _make_lock(self) -> None:
        self.lock = threading.Lock()
        """For its user to hold."""

    def put(self, key: str, value: T, until: float) -> None:
        if key not in self.items:
            heapq.heappush(self._due, (until, key))
        self.items[key] = (value, until)
        now = time.time()
        while self._due and self._due[0][0] < now:
            _, due = heapq.heappop(self._due)
            if (put_off_until := self.items[due][1]) < now:
                del self.items[due]
            else:
                heapq.heappush(self._due, (put_off_until, due))


_USED = _Expiring[bool]()
"""By id, whether an approval of this process has been used, in any of its registries."""


class InMemory:
    """Each window has a `MemoryStorage` to itself. A common one would never forget a key, and goes through all of them
    every hundredth of a second.
    """

    def __init__(self) -> None:
        self._windows = _Expiring["MemoryStorage"]()

    async def count(self, windows: Sequence[Window]) -> Full | None:
        with self._windows.lock:
            return _count(windows, self._storage_of)

    async def use_once(self, approval: Approval) -> bool:
        if not is_made_here(approval):
            raise LimitUnavailable(
                "the approval was made in another process, so nothing here can tell whether it has been used. Give the "
                "registry a limit_storage, or store the fingerprint and make the Approval where the call is repeated"
            )
        with _USED.lock:
            was_used, _ = _USED.items.get(approval.id, (False, 0))
            _USED.put(approval.id, True, approval.expires_at + CLOCK_SKEW)
        return not was_used

    async def give_back(self, approval: Approval) -> None:
        with _USED.lock:
            _USED.put(approval.id, False, approval.expires_at + CLOCK_SKEW)

    def close(self) -> None:
        """It has no connections, and keeps its counts for a registry that is opened again."""

    def _storage_of(self, window: Window) -> MemoryStorage:
        if known := self._windows.items.get(window.key):
            storage = known[0]
        else:
            with needs_extra("rates"):
                from limits.storage import MemoryStorage
            storage = MemoryStorage()
        self._windows.put(window.key, storage, time.time() + window.seconds + 1)
        return storage


class InRedis:
    """Uses the sync client in threads of its own, which serves every event loop. It connects on first use.

    Neither the URL nor the message of a client's error is shown, since they may hold a password.
    """

    def __init__(self, url: str) -> None:
        with needs_extra("rates,redis"):
            self._storage = _connect(url)
        self._pool = self._storage.storage.connection_pool
        self._failure: tuple[float, str] = (0, "")
        """Until when it makes no attempt, and why."""
        self._make_threads()
        repair_after_fork(self, InRedis._make_threads)
        weakref.finalize(self, self._pool.disconnect)

    def _make_threads(self) -> None:
        self._threads = Slots(THREADS)

    async def count(self, windows: Sequence[Window]) -> Full | None:
        return await self._ask(lambda: _count(windows, lambda window: self._storage))

    async def use_once(self, approval: Approval) -> bool:
        seconds = max(math.ceil(approval.expires_at - time.time()), 0) + CLOCK_SKEW
        return await self._ask(lambda: self._storage.incr(f"approval:{approval.id}", seconds) == 1)

    async def give_back(self, approval: Approval) -> None:
        await self._ask(lambda: self._storage.clear(f"approval:{approval.id}"))

    def close(self) -> None:
        self._pool.disconnect(inuse_connections=False)

    async def _ask(self, question: Callable[[], T]) -> T:
        return await in_worker(lambda: self._ask_here(question), self._threads)

    def _ask_here(self, question: Callable[[], T]) -> T:
        """After a failure all are refused for a moment, or those in the queue would each wait out the timeout."""
        if time.monotonic() >= self._failure[0]:
            try:
                return question()
            except Exception as error:
                self._failure = (time.monotonic() + PAUSE_AFTER_FAILURE, type(error).__name__)
                self.close()  # after a failover, the name leads to another server
        raise LimitUnavailable(
            f"the call is refused, because the registry's limit_storage failed with {self._failure[1]}", retry_after=1.0
        )


def _connect(url: str) -> RedisStorage:
    from limits.errors import ConfigurationError
    from limits.storage import RedisStorage

    try:
        return RedisStorage(url, key_prefix=KEY_PREFIX, socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT)
    except ConfigurationError:
        raise ModuleNotFoundError("No module named 'redis'", name="redis") from None
    except Exception:
        pass  # not even as `__context__`: its message may quote a part of the password
    raise InvalidDefinition("limit_storage is a URL of Redis: redis://, rediss:// or unix://")


def _count(windows: Sequence[Window], storage_of: Callable[[Window], MovingWindowSupport]) -> Full | None:
    """It looks before it counts, so that a user who keeps being refused does not use up the tenant's rate.

    Another worker may fill a window between the two steps. The call is then refused, but counts in the earlier ones.
    """
    if full := [each for window in windows if (each := _full(window, storage_of(window)))]:
        return max(full, key=lambda each: each.retry_after)
    for window in windows:
        storage = storage_of(window)
        if not storage.acquire_entry(*window):
            return _full(window, storage) or Full(window, 0)
    return None


def _full(window: Window, storage: MovingWindowSupport) -> Full | None:
    oldest, calls = storage.get_moving_window(*window)
    return Full(window, max(oldest + window.seconds - time.time(), 0)) if calls >= window.calls else None
