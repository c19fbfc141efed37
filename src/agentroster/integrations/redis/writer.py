"""Writing one process's events in order, from a bounded buffer, so that no run waits for Redis."""

from __future__ import annotations

import atexit
import os
import secrets
import time
from itertools import count
from threading import Condition, Thread

from agentroster.events.envelope import RegistryEvent
from agentroster.events.failures import ThrottledLog
from agentroster.events.shares import Shares
from agentroster.integrations.redis.client import RETRY_AFTER, Outage, logger
from agentroster.integrations.redis.stream import Stream

_BATCH_EVENTS = 200
_BATCH_BYTES = 2**20


class Writer:
    """Each event ends up either written or counted in `dropped`."""

    def __init__(self, stream: Stream, buffer: int, close_timeout: float) -> None:
        self.dropped = 0
        self._stream, self._buffer, self._close_timeout = stream, buffer, close_timeout
        self._changed = Condition()
        self._waiting: Shares[RegistryEvent] = Shares()
        self._log = ThrottledLog(logger)
        self._taken = 0  # for the batch in hand, which stays as it is until Redis confirms it
        self._closed = self._abandoned = False
        self._thread: Thread | None = None
        self._pid = os.getpid()

    def add(self, event: RegistryEvent) -> None:
        with self._changed:
            if self._closed:
                self.dropped += 1
                return
            self._waiting.append(event.tenant, event)
            if is_full := len(self._waiting) > self._buffer:
                self._waiting.pop_fairly()
                self.dropped += 1
            self._changed.notify()
            if self._thread is None:
                self._start()
        if is_full:
            self._log.warning(f"{self._stream.key} dropped an event, as its buffer of {self._buffer:,} is full")

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked process inherits its parent's exit handlers
            return
        with self._changed:
            self._closed = True
            self._changed.notify()
        atexit.unregister(self.close)
        if self._thread and not self._abandoned:
            self._thread.join(self._close_timeout)
        with self._changed:
            left, self._taken, self._abandoned = len(self._waiting) + self._taken, 0, True
            self._waiting = Shares()
            self.dropped += left
        self._log.flush()
        if left:
            logger.warning("%s was closed with %d events unwritten", self._stream.key, left)

    def _start(self) -> None:
        self._thread = Thread(target=self._run, name="agentroster-redis-writer", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # no thread to be had now; the next event tries again
            self._thread = None
        else:
            atexit.register(self.close)

    def _run(self) -> None:
        id, outage = secrets.token_hex(8), Outage(f"writing to {self._stream.key}")
        for number in count(1):
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if not self._waiting:
                    return
            batch = self._batch()
            while batch and not self._abandoned:
                try:
                    self._stream.write(id, number, batch)
                except Exception as error:
                    outage.note(error)
                    time.sleep(RETRY_AFTER)
                else:
                    outage.end()
                    break
            with self._changed:
                self._taken = 0

    def _batch(self) -> list[bytes]:
        batch: list[bytes] = []
        size = 0
        while len(batch) < _BATCH_EVENTS and size < _BATCH_BYTES:
            with self._changed:
                if not self._waiting:
                    break
                event = self._waiting.pop_oldest()
                self._taken += 1
            try:
                batch.append(event.model_dump_json().encode())
                size += len(batch[-1])
            except Exception as error:
                self._log.warning(f"an event was dropped, as writing its JSON raised {type(error).__name__}")
                with self._changed:
                    if not self._abandoned:
                        self._taken -= 1
                        self.dropped += 1
        return batch
