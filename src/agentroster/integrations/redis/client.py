"""Staying connected to the primary, and reporting that it is down. Neither a URL nor an error's message is shown."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from redis import ConnectionPool, ReadOnlyError, Redis
from redis.client import PubSub
from redis.connection import parse_url

from agentroster.errors import InvalidDefinition

T = TypeVar("T")

TIMEOUT = 2.0
RETRY_AFTER = 0.25
RECONNECT_AFTER = 30.0

logger = logging.getLogger("agentroster.redis")


class Client:
    """Talks to the primary that the URL's name leads to now. It connects on first use.

    In a failover the name moves, while open connections stay with the old server, which may go on answering.
    So connections are given up after any error, and every `RECONNECT_AFTER` seconds. Every call includes a write,
    which a replica refuses.
    """

    def __init__(self, url: str) -> None:
        self._redis = _connect(url)
        self._reconnect_at = time.monotonic() + RECONNECT_AFTER

    def channel(self, name: str) -> str:
        """Unlike keys, channels are common to all of a server's databases."""
        return f"{name}:{self._redis.connection_pool.connection_kwargs.get('db', 0)}"

    def script(self, source: str) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
        """A function of keys and arguments. A server that does not know the script is sent it."""
        script = self._redis.register_script(source)
        return lambda keys, arguments: self._call(partial(script, keys, arguments))

    def publish(self, channel: str, message: str) -> None:
        """On a new connection: a server that has lost the name may not know it yet, and would tell nobody."""
        self.reconnect()
        self._call(partial(self._on_primary, channel, "PUBLISH", channel, message))

    def has_subscriber(self, channel: str) -> bool:
        """Whether someone has subscribed on the primary itself."""
        return bool(self._call(partial(self._on_primary, channel, "PUBSUB NUMSUB", channel))[0][1])

    def pubsub(self) -> PubSub:
        self.reconnect()
        return self._redis.pubsub()

    def reconnect(self) -> None:
        """Have the next call look the name up again."""
        self._reconnect_at = time.monotonic() + RECONNECT_AFTER
        self._redis.connection_pool.disconnect(inuse_connections=False)

    def close(self) -> None:
        self._redis.connection_pool.disconnect()

    def _call(self, command: Callable[[], T]) -> T:
        if time.monotonic() >= self._reconnect_at:
            self.reconnect()
        try:
            try:
                return command()
            except ReadOnlyError:
                self.reconnect()
                return command()
        except Exception:
            self.reconnect()
            raise

    def _on_primary(self, unused_key: str, *command: str) -> Any:
        """For a command that a replica would accept too. A primary may refuse the write, as when its disk is full."""
        pipeline = self._redis.pipeline(transaction=False)
        pipeline.execute_command(*command)  # type: ignore[no-untyped-call]
        pipeline.persist(unused_key)
        answer, written = pipeline.execute(raise_on_error=False)
        if isinstance(written, ReadOnlyError):
            raise written
        if isinstance(answer, Exception):
            raise answer
        return answer


def _connect(url: str) -> Redis:
    try:
        options = {
            "socket_timeout": TIMEOUT,
            "socket_connect_timeout": TIMEOUT,
            **parse_url(url),  # type: ignore[no-untyped-call]
            "protocol": 2,
            "decode_responses": False,
        }
        pool = ConnectionPool(**options)
        pool.connection_class(**pool.connection_kwargs)  # refuses an unknown option now, and not at every retry
        return Redis(connection_pool=pool)
    except Exception:
        pass  # not even as `__context__`: its message may quote a part of the password
    raise InvalidDefinition(
        "the Redis URL is not valid: it takes redis://, rediss:// or unix://, "
        "a percent-encoded password, and only the options of redis-py"
    )


class Outage:
    """Logs when a job starts to fail and when it works again, and not each attempt."""

    def __init__(self, job: str) -> None:
        self._job = job
        self._ongoing = False

    def note(self, error: Exception) -> None:
        if not self._ongoing:
            logger.warning("%s failed with %s, and will be retried", self._job, type(error).__name__)
        self._ongoing = True

    def end(self) -> None:
        if self._ongoing:
            logger.info("%s works again", self._job)
        self._ongoing = False
