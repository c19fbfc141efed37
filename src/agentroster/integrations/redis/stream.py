"""The log as Redis holds it. Each call is one script, so that it is atomic with trimming and other workers' writes.

The stream's entries each name the one before. So a cursor has lost nothing exactly if its entry is still there, or
is the one that the oldest names. The epoch tells this log from another, and from itself before Redis lost its data.
"""

from __future__ import annotations

import math
import re
import secrets
from typing import NamedTuple

from redis import Redis

from agentroster.integrations.redis.client import channel

_CURSOR = re.compile(r"([0-9a-f]{16})-([0-9]{1,19}-[0-9]{1,19})")
_RECEIPT_SECONDS = 7 * 86_400

_OPEN = """
local stream, state, max_age = KEYS[1], KEYS[2], tonumber(ARGV[2])
local epoch, head = unpack(redis.call('HMGET', state, 'epoch', 'head'))
if not epoch then
    epoch = ARGV[1]
    redis.call('HSET', state, 'epoch', epoch)
end
local newest = redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
head = newest and newest[1] or head or '0-0'
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('XTRIM', stream, 'MINID', string.format('%.0f', math.max(0, now - max_age)))
"""

# A script is not rolled back, so what can fail comes first: a key of the wrong type, and lack of memory, for which
# Redis refuses only a script's first write.
_WRITE = f"""
if tonumber(redis.call('GET', KEYS[3]) or 0) >= tonumber(ARGV[5]) then return end
redis.call('XLEN', KEYS[1])
redis.call('HLEN', KEYS[2])
redis.call('SET', KEYS[3], ARGV[5], 'EX', {_RECEIPT_SECONDS})
{_OPEN}
for i = 6, #ARGV do
    head = redis.call('XADD', stream, 'MAXLEN', ARGV[3], '*', 'previous', head, 'event', ARGV[i])
end
redis.call('HSET', state, 'head', head)
redis.call('PEXPIRE', stream, ARGV[2])
redis.pcall('PUBLISH', ARGV[4], '')
"""

_READ = f"""
{_OPEN}
local after, known = ARGV[4], false
if ARGV[3] == epoch then
    local oldest = redis.call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
    known = after == (oldest and oldest[2][2] or head) or #redis.call('XRANGE', stream, after, after) == 1
end
local entries = ARGV[5] ~= '0' and redis.call('XRANGE', stream, known and '(' .. after or '-', '+', 'COUNT', ARGV[5])
return {{epoch, head, known and 1 or 0, entries or {{}}}}
"""


class Slice(NamedTuple):
    entries: list[tuple[str, bytes]]
    """Each one's cursor and JSON."""
    head: str
    follows: bool
    """Whether it goes on from the given cursor. If not, it starts with the oldest entry."""


class Stream:
    def __init__(self, client: Redis, name: str, max_events: int, max_age: float) -> None:
        self.key = f"{name}:events"
        self.channel = channel(client, self.key)
        """Gets an empty message after each write."""
        self._keys = [self.key, f"{self.key}:state"]
        self._max_events, self._max_age_ms = max_events, math.ceil(max_age * 1000)
        self._write, self._read = client.register_script(_WRITE), client.register_script(_READ)

    def write(self, writer: str, number: int, events: list[bytes]) -> None:
        """Add a writer's batch, unless it has been added before: a write may succeed and its answer be lost."""
        self._write(
            [*self._keys, f"{self.key}:writer:{writer}"],
            [secrets.token_hex(8), self._max_age_ms, self._max_events, self.channel, number, *events],
        )

    def read(self, after: str | None, limit: int) -> Slice:
        place = match.groups() if (match := _CURSOR.fullmatch(after or "")) else ("", "")
        epoch, head, known, entries = self._read(self._keys, [secrets.token_hex(8), self._max_age_ms, *place, limit])

        def cursor(id: bytes) -> str:
            return f"{epoch.decode()}-{id.decode()}"

        found = [(cursor(id), dict(zip(f[::2], f[1::2], strict=True)).get(b"event", b"")) for id, f in entries]
        return Slice(found, cursor(head), bool(known))
