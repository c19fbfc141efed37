"""Carrying `registry.tenants.invalidate` to every worker."""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import Condition, Thread

from pydantic import BaseModel
from redis import Redis

from agentroster.integrations.redis.client import RETRY_AFTER, TIMEOUT, Outage, channel, connect, logger
from agentroster.integrations.redis.subscriber import Subscriber
from agentroster.providers.arguments import check_type
from agentroster.registry.registry import Registry

_MAX_UNSENT = 1000


class _Message(BaseModel):
    sender: str
    tenants: list[str | None]
    """`None` stands for every tenant."""


@contextmanager
def share_invalidations(
    registry: Registry, url: str, *, name: str = "agentroster", close_timeout: float = 5.0
) -> Iterator[None]:
    """Within the block, `registry.tenants.invalidate` reaches every worker that shares `url` and `name`.

    Enter it in each worker, after any fork. Redis need not be up.
    """
    check_type("registry", registry, Registry)
    client, tenants, sender = connect(url), registry._app.tenants, secrets.token_hex(8)
    topic = channel(client, f"{name}:invalidations")

    def heard(data: bytes | None) -> None:
        for id in _stale(data, sender):
            tenants.invalidate(id)

    with ExitStack() as stack:
        stack.callback(client.connection_pool.disconnect)
        subscriber = Subscriber(client, topic, heard)
        stack.callback(subscriber.close, TIMEOUT)
        outbox = _Outbox(client, topic, sender)
        stack.callback(outbox.close, close_timeout)
        tenants.on_invalidate.append(outbox.add)
        stack.callback(tenants.on_invalidate.remove, outbox.add)
        subscriber.tried.wait(TIMEOUT)  # or subscribing would discard what the first requests load
        yield


def _stale(data: bytes | None, own: str) -> list[str | None]:
    """The tenants to load afresh. After a cut, or a message that cannot be read, any may have changed."""
    if data is None:
        return [None]
    try:
        message = _Message.model_validate_json(data)
    except ValueError:
        return [None]
    return [] if message.sender == own else message.tenants


class _Outbox:
    """A thread that publishes invalidations, and keeps them until Redis has taken them."""

    def __init__(self, client: Redis, channel: str, sender: str) -> None:
        self._client, self._channel, self._sender = client, channel, sender
        self._changed = Condition()
        self._unsent: set[str | None] = set()
        self._closing = self._abandoned = False
        self._thread = Thread(target=self._run, name="agentroster-redis-invalidations", daemon=True)
        self._thread.start()

    def add(self, *ids: str | None) -> None:
        with self._changed:
            self._unsent.update(ids)
            if None in self._unsent or len(self._unsent) > _MAX_UNSENT:
                self._unsent = {None}
            self._changed.notify()

    def close(self, timeout: float) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(timeout)
        if self._thread.is_alive():
            self._abandoned = True
            logger.error("invalidations were left unsent, so other workers may keep those tenants until `max_age`")

    def _run(self) -> None:
        outage = Outage(f"publishing to {self._channel}")
        while ids := self._take():
            try:
                self._client.publish(self._channel, json.dumps({"sender": self._sender, "tenants": ids}, default=str))
                outage.end()
            except Exception as error:
                outage.note(error)
                self.add(*ids)
                time.sleep(RETRY_AFTER)

    def _take(self) -> list[str | None]:
        with self._changed:
            self._changed.wait_for(lambda: self._unsent or self._closing)
            ids, self._unsent = self._unsent, set()
        return [] if self._abandoned else list(ids)
