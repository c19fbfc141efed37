"""Several workers as one: an event log on Redis Streams, and tenant invalidation that reaches them all."""

try:
    import redis  # noqa: F401
except ImportError as error:
    raise ImportError('the Redis adapter needs redis-py: install "agentroster[redis]"') from error

from agentroster.integrations.redis.invalidations import share_invalidations
from agentroster.integrations.redis.log import RedisLog

__all__ = ["RedisLog", "share_invalidations"]
