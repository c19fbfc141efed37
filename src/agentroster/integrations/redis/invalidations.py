"""Carrying `registry.tenants.invalidate` to every worker."""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import Condition, Thread

from pydantic import BaseModel

from agentroster import Registry
from agentroster._system.forks import repair_after_fork
from agentroster.adapters import check_type, on_invalidate
from agentroster.integrations.redis.client import RETRY_AFTER, TIMEOUT, Client, Outage, logger
from agentroster.integrations.redis.subscriber import Subscriber

_MAX_UNSENT = 1000

_Target = tuple[str | None, str | None, str | None]
"""The tenant, the user and the thread that were given to `invalidate`."""
_EVERYONE: _Target = (None, None, None)


class _Message(BaseModel):
    sender: str
    tenants: list[str | None]
    """`None` stands for every tenant."""
    members: list[_Target] = []
    """Those that name a user or a thread."""


@contextmanager
def share_invalidations(
    registry: Registry, url: str, *, name: str = "agentroster", close_timeout: float = 5.0
) -> Iterator[None]:
    """Within the block, `registry.tenants.invalidate` reaches every worker that shares `url` and `name`.

    Redis need not be up. A process that is forked within the block is a worker too.

    Entering the block waits up to 2 seconds for Redis. An invalidation takes effect at once in this process, and soon
    after in the others.

    - A worker that is cut off, or hears nothing for 4 seconds despite a ping, serves its loaded tenants up to the
      registry's `max_age`. It invalidates them all when it reconnects, and also if a message cannot be read.
    - An invalidation that cannot be sent is sent later, until a primary takes it. More than 1,000 waiting become one
      for all tenants. At its end the block waits up to `close_timeout` for them, and then logs an error.
    - Every 2 seconds a worker checks that its subscription is on the primary. If not, it subscribes again and
      invalidates all its tenants.
    """
    check_type("registry", registry, Registry)
    worker = _Worker(registry, Client(url), name)
    with ExitStack() as stack:
        stack.callback(worker.close, close_timeout)
        stack.enter_context(on_invalidate(registry, worker.send))
        worker.wait_for_subscription()  # or subscribing would discard what the first requests load
        yield


class _Worker:
    """This process's two threads: one that listens, and one that publishes."""

    def __init__(self, registry: Registry, client: Client, name: str) -> None:
        self._tenants, self._client = registry.tenants, client
        self._channel = client.channel(f"{name}:invalidations")
        self._closed = False
        self._start()
        repair_after_fork(self, _Worker._start)

    def wait_for_subscription(self) -> None:
        self._subscriber.tried.wait(TIMEOUT)

    def send(self, id: str | None, user: str | None, thread_id: str | None) -> None:
        self._outbox.add((id, user, thread_id))

    def close(self, timeout: float) -> None:
        self._closed = True
        self._outbox.close(timeout)
        self._subscriber.close(TIMEOUT)
        self._client.close()

    def _start(self) -> None:
        if not self._closed:
            self._sender = secrets.token_hex(8)
            self._outbox = _Outbox(self._client, self._channel, self._sender)
            self._subscriber = Subscriber(self._client, self._channel, self._heard)

    def _heard(self, data: bytes | None) -> None:
        for id, user, thread_id in _stale(data, self._sender):
            self._tenants.invalidate_here(id, user=user, thread_id=thread_id)


def _stale(data: bytes | None, own: str) -> list[_Target]:
    """What to load afresh. After a cut, or a message that cannot be read, any may have changed."""
    if data is None:
        return [_EVERYONE]
    try:
        message = _Message.model_validate_json(data)
    except ValueError:
        return [_EVERYONE]
    if message.sender == own:
        return []
    return [*((id, None, None) for id in message.tenants), *message.members]


class _Outbox:
    """A thread that publishes invalidations, and keeps them until Redis has taken them."""

    def __init__(self, client: Client, channel: str, sender: str) -> None:
        self._client, self._channel, self._sender = client, channel, sender
        self._changed = Condition()
        self._unsent: set[_Target] = set()
        self._closing = self._abandoned = False
        self._thread = Thread(target=self._run, name="agentroster-redis-invalidations", daemon=True)
        self._thread.start()

    def add(self, *ids: _Target) -> None:
        with self._changed:
            self._unsent.update(ids)
            if _EVERYONE in self._unsent or len(self._unsent) > _MAX_UNSENT:
                self._unsent = {_EVERYONE}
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
                self._client.publish(self._channel, self._message(ids))
                outage.end()
            except Exception as error:
                outage.note(error)
                self.add(*ids)
                time.sleep(RETRY_AFTER)

    def _message(self, targets: list[_Target]) -> str:
        tenants = [id for id, *member in targets if member == [None, None]]
        members = [target for target in targets if target[1:] != (None, None)]
        return json.dumps({"sender": self._sender, "tenants": tenants, "members": members})

    def _take(self) -> list[_Target]:
        with self._changed:
            self._changed.wait_for(lambda: self._unsent or self._closing)
            ids, self._unsent = self._unsent, set()
        return [] if self._abandoned else list(ids)
