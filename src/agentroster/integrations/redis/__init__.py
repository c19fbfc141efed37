"""Several workers as one: an event log on Redis Streams, and tenant invalidation that reaches them all."""

from agentroster._system.extras import needs_extra

with needs_extra("redis"):
    import redis  # noqa: F401

from agentroster.integrations.redis.invalidations import share_invalidations
from agentroster.integrations.redis.log import RedisLog

__all__ = ["RedisLog", "share_invalidations"]
