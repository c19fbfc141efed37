"""`RedisLog`: the event log that several workers share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Self, TypeVar

import anyio
import anyio.to_thread
from anyio.lowlevel import RunVar

from agentroster._system.forks import repair_after_fork
from agentroster._system.loops import Latch
from agentroster.errors import InvalidDefinition, LogUnavailable
from agentroster.events.envelope import RegistryEvent
from agentroster.events.log import Entry, Page, Trimmed
from agentroster.integrations.redis.client import TIMEOUT, Client, logger
from agentroster.integrations.redis.leases import Leases
from agentroster.integrations.redis.stream import Stream
from agentroster.integrations.redis.subscriber import Subscriber
from agentroster.integrations.redis.writer import Writer

_T = TypeVar("_T")

# Apart from anyio's default, or reads that wait on a stalled Redis would take the threads that sync tools need.
_THREADS: RunVar[anyio.CapacityLimiter] = RunVar("agentroster.redis.threads")


class RedisLog:
    """An `EventLog` on a Redis stream. It connects on first use and needs no lifespan. Times are in seconds.

    Workers with the same `name` and database share a log. It keeps `max_events` for all tenants together, whatever
    their size, and shares them as `MemoryLog` does. An event stays for `max_age`, by Redis's clock. Give every worker
    the same retention, since each trims by its own. Whoever can read Redis can read every tenant's redacted events.

    No run waits for Redis, so an event becomes readable a moment after it happens. One process's events keep their
    order, and a retried write is not stored twice. The log can be made before a fork. `close()`, the end of a `with`
    block and a normal exit each write what is buffered.

    - While Redis is down or refuses writes, the process holds `buffer` events and tries four times a second. What it
      drops is logged and counted in `dropped`, but causes no gap. A killed worker's buffer is lost, uncounted.
    - If Redis cannot be read, `read` and `head` raise `LogUnavailable`.
    - If Redis has lost a cursor's event, or the cursor is another log's, the page has `gap=True` and starts with the
      oldest event. An entry of an unknown version is skipped, and each process logs the first.
    - After a failover, the server's name is looked up again at the next error, and at least every 30 seconds. Events
      that the promoted replica never got are lost, as are those written to an old server that still acts as a primary.

    Connecting and each answer time out after 2 seconds, unless the URL sets `socket_connect_timeout` or
    `socket_timeout`. Errors and the logger `agentroster.redis` show an exception's type, never the URL or Redis's
    messages.

    Its keys are `{name}:events` and those that start with `{name}:events:`, and its channels start with `{name}:`. A
    log of version 1 is indexed at the next write, and its cursors stay valid. A worker neither reads nor writes a later
    version than its own.

    A run whose process has given no sign of life for `lease` is shown as lost, and no longer as running.
    """

    def __init__(
        self,
        url: str,
        *,
        name: str = "agentroster",
        max_events: int = 20_000,
        max_age: float = 86_400,
        buffer: int = 10_000,
        close_timeout: float = 5.0,
        lease: float = 15.0,
    ) -> None:
        for option, size in (("max_events", max_events), ("buffer", buffer)):
            if type(size) is not int or not 0 < size < 2**63:
                raise InvalidDefinition(f"{option} is a positive whole number, not {size!r}")
        for option, seconds in (("max_age", max_age), ("close_timeout", close_timeout), ("lease", lease)):
            if not isinstance(seconds, int | float) or not 0 < seconds <= 1e9:
                raise InvalidDefinition(f"{option} is a number of seconds, above 0 and up to 1e9, not {seconds!r}")
        self._client = Client(url)
        self._stream = Stream(self._client, name, max_events, max_age)
        self._new_writer = partial(Writer, self._stream, buffer, close_timeout)
        self._new_leases = partial(Leases, self._client, self._stream.key, lease, max_events)
        self._subscriber: Subscriber | None
        self._closed = self._told_of_unreadable = False
        self._begin_process()
        repair_after_fork(self, RedisLog._begin_process)

    def __repr__(self) -> str:
        return f"<RedisLog {self._stream.key}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def dropped(self) -> int:
        """How many of this process's events were not stored."""
        return self._writer.dropped

    def append(self, event: RegistryEvent) -> None:
        """From any thread. It neither waits nor raises. A full buffer drops from the tenant that has the most."""
        self._leases.note(event)
        self._writer.add(event)

    async def read(self, after: str | None = None, *, limit: int = 1000, wait: float = 0) -> Page:
        """The events after a cursor, or else from the oldest, waiting up to `wait` seconds if there are none."""
        deadline = anyio.current_time() + wait
        while True:
            news = self._news  # from before the read, so that no write falls between the two
            page = await self._ask(partial(self._page, after, limit))
            if page.entries or page.gap or anyio.current_time() >= deadline:
                return page
            self._subscribe()
            after = page.cursor
            with anyio.CancelScope(deadline=deadline):
                await news.wait()

    async def head(self) -> str:
        """The cursor after the newest event that Redis has."""
        return await self._ask(self._stream.head)

    async def trimmed(self) -> Trimmed:
        """How far each tenant's events have left the log."""
        return await self._ask(self._stream.trimmed)

    async def secret(self) -> bytes:
        """The key with which every worker's HTTP API encrypts this log's cursors. Redis keeps it with the log."""
        return await self._ask(self._stream.secret)

    async def abandoned(self, last_heard: Mapping[str, datetime]) -> set[str]:
        """Which of these root runs no living process has open. Each is given with the time of its latest event."""
        return await self._ask(partial(self._leases.lapsed, last_heard))

    def close(self) -> None:
        """Write what is buffered, for up to `close_timeout`, and count the rest as dropped. It is final."""
        self._writer.close()
        self._leases.close()
        with self._lock:
            self._closed = True
        if self._subscriber:
            self._subscriber.close(TIMEOUT)
        self._wake()
        self._client.close()

    def _begin_process(self) -> None:
        """Threads do not survive a fork, and what the parent had buffered is the parent's to write."""
        self._writer = self._new_writer()
        self._leases = self._new_leases()
        self._subscriber = None
        self._lock = threading.Lock()
        self._news = Latch()
        if self._closed:
            self._writer.close()
            self._leases.close()

    def _subscribe(self) -> None:
        """One subscription wakes all of a process's readers, so a waiting one holds no thread or connection."""
        with self._lock:
            if not self._closed and self._subscriber is None:
                self._subscriber = Subscriber(self._client, self._stream.channel, self._wake, self._wake)

    def _wake(self, _: object = None) -> None:
        news, self._news = self._news, Latch()
        news.set()

    async def _ask(self, question: Callable[[], _T]) -> _T:
        if self._closed:
            raise LogUnavailable(f"{self._stream.key} cannot be read: the log is closed")
        if (threads := _THREADS.get(None)) is None:
            _THREADS.set(threads := anyio.CapacityLimiter(8))
        try:
            return await anyio.to_thread.run_sync(question, abandon_on_cancel=True, limiter=threads)
        except Exception as error:
            reason = type(error).__name__  # and no more of it: a server's answer may quote the password
        raise LogUnavailable(f"{self._stream.key} cannot be read from Redis: {reason}")

    def _page(self, after: str | None, limit: int) -> Page:
        entries: list[Entry] = []
        gap, cursor = False, after
        while True:  # a short page means the end of the log, so make up for entries that are skipped
            wanted = limit - len(entries)
            found = self._stream.read(cursor, wanted)
            if found.restarted:
                entries = []
            gap = gap or (found.gap and after is not None)
            entries += filter(None, (self._entry(*stored) for stored in found.entries))
            cursor = found.cursor
            if len(found.entries) < wanted or len(entries) >= limit:
                return Page(entries, cursor, gap)

    def _entry(self, cursor: str, data: bytes) -> Entry | None:
        try:
            return Entry(cursor, RegistryEvent.model_validate_json(data))
        except Exception:
            if not self._told_of_unreadable:
                self._told_of_unreadable = True
                logger.warning("%s has entries that are not events, first at %s; they are skipped", self, cursor)
            return None
