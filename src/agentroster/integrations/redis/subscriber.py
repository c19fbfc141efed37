"""Staying subscribed to a channel, and saying when messages may have been missed."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable
from contextlib import closing
from threading import Event, Thread

from redis import ReadOnlyError
from redis.client import PubSub

from agentroster.integrations.redis.client import RETRY_AFTER, TIMEOUT, Client, Outage

_TICK = 0.1  # how soon the thread notices `close`


class NotOnPrimary(Exception):
    """The subscription is on a server that the URL no longer leads to."""


class Subscriber:
    """A thread that calls `heard(message)`, and `heard(None)` each time that it has subscribed afresh."""

    def __init__(
        self,
        client: Client,
        channel: str,
        heard: Callable[[bytes | None], None],
        failed: Callable[[], None] = lambda: None,
    ) -> None:
        self._client, self._channel = client, channel
        self._heard, self._failed = heard, failed
        self._outage = Outage(f"listening to {channel}")
        self._closed = Event()
        self.tried = Event()
        """Set once the first attempt to subscribe has ended, either way."""
        self._thread = Thread(target=self._run, name="agentroster-redis-subscriber", daemon=True)
        self._thread.start()

    def close(self, timeout: float) -> None:
        self._closed.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                self._listen()
            except Exception as error:
                if not self._closed.is_set():
                    self._outage.note(error)
                    self._failed()
                self.tried.set()
                self._closed.wait(RETRY_AFTER)

    def _listen(self) -> None:
        with closing(self._client.pubsub()) as pubsub:
            mark = f"{self._channel}:{secrets.token_hex(8)}"  # a channel of its own, to be found by on the primary
            pubsub.subscribe(self._channel, mark)
            self._follow(pubsub, mark)

    def _follow(self, pubsub: PubSub, mark: str) -> None:
        silent, patience = 0, round(TIMEOUT / _TICK)
        check_at = time.monotonic() + TIMEOUT
        while not self._closed.is_set():
            if time.monotonic() >= check_at:
                self._check_server(mark)
                check_at = time.monotonic() + TIMEOUT
            if (message := pubsub.get_message(timeout=_TICK)) is None:
                # A connection that the network has dropped looks like a quiet one, until it is asked.
                silent += 1
                if silent == patience:
                    pubsub.ping()
                elif silent == 2 * patience:
                    raise TimeoutError
                continue
            silent = 0
            if message["type"] == "message":
                self._heard(message["data"])
            elif message["type"] == "subscribe" and message["channel"] == mark.encode():
                # This comes after redis-py has reconnected by itself too.
                self._check_server(mark)
                self._heard(None)
                self._outage.end()
                self.tried.set()

    def _check_server(self, mark: str) -> None:
        """A demoted server keeps its subscribers, and passes messages on only while it follows the new primary."""
        try:
            is_on_primary = self._client.has_subscriber(mark)
        except ReadOnlyError:
            is_on_primary = False
        except Exception:
            return  # that says nothing about this connection, which has its own test
        if not is_on_primary:
            raise NotOnPrimary
