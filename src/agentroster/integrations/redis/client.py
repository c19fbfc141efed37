"""Connecting to Redis, and reporting that it is down. Neither a URL nor an error's message is ever shown."""

from __future__ import annotations

import logging

from redis import ConnectionPool, Redis
from redis.connection import parse_url

from agentroster.errors import InvalidDefinition

TIMEOUT = 2.0
RETRY_AFTER = 0.25

logger = logging.getLogger("agentroster.redis")


def connect(url: str) -> Redis:
    """A client that connects on first use, and leaves retrying to its caller."""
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


def channel(client: Redis, name: str) -> str:
    """Unlike keys, channels are common to all of a server's databases."""
    return f"{name}:{client.connection_pool.connection_kwargs.get('db', 0)}"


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
