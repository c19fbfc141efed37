"""The log as Redis holds it. Each call is one script, so that it is atomic with trimming and other workers' writes.

The stream's entries each name the one before, so a reader can tell where some are missing. The epoch tells this log
from another, and from itself before Redis lost its data.

Version 2 adds an index by tenant, to trim the tenant that has the most. The index follows from the stream: each write
adds the entries that it lacks, and removes those that are older than the stream's first. That is all the migration
that a log of version 1 needs, and it lets workers of both versions share a log during an upgrade.
"""

from __future__ import annotations

import json
import math
import re
import secrets
from typing import NamedTuple

from agentroster.events.log import RECENT_PART, Trimmed
from agentroster.integrations.redis.client import Client

VERSION = 2

_ID = "([0-9]{1,19})-([0-9]{1,19})"
_CURSOR = re.compile(f"([0-9a-f]{{16}})-({_ID})")
_RECEIPT_SECONDS = 7 * 86_400

_NAMES = f"""
local stream, state, index, shares, oldest, trimmed = unpack(KEYS)
local epoch, head, indexed, version = unpack(redis.call('HMGET', state, 'epoch', 'head', 'indexed', 'version'))
if tonumber(version or 1) > {VERSION} then return redis.error_reply('the log is of a later version') end
"""

_OPEN = """
if not epoch then
    epoch = ARGV[1]
    redis.call('HSET', state, 'epoch', epoch)
end
local newest = redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
head = newest and newest[1] or head or '0-0'
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('XTRIM', stream, 'MINID', string.format('%.0f', math.max(0, now - tonumber(ARGV[2]))))
"""

# A member of the index is the tenant as JSON, which is never the start of another tenant's, and then the entry's id,
# padded so that the members of a tenant sort by age.
_INDEX = """
local function member(tenant, id)
    local ms, number = string.match(id, '(%d+)-(%d+)')
    return tenant .. string.rep('0', 20 - #ms) .. ms .. '-' .. string.rep('0', 20 - #number) .. number
end

local function oldest_of(tenant)
    local found = redis.call('ZRANGEBYLEX', index, '[' .. tenant, '(' .. tenant .. ':', 'LIMIT', 0, 1)[1]
    if not found then return nil end
    local ms, number = string.match(string.sub(found, #tenant + 1), '^0*(%d+)-0*(%d+)$')
    return ms .. '-' .. number, ms
end

local function recount(tenant)
    local id, ms = oldest_of(tenant)
    if id then
        redis.call('ZADD', shares, redis.call('ZLEXCOUNT', index, '[' .. tenant, '(' .. tenant .. ':'), tenant)
        redis.call('ZADD', oldest, ms, tenant)
    else
        redis.call('ZREM', shares, tenant)
        redis.call('ZREM', oldest, tenant)
        redis.call('HDEL', trimmed, tenant)
    end
end

local function forget_what_is_gone()
    local first = redis.call('XRANGE', stream, '-', '+', 'COUNT', 1)[1][1]
    for _, tenant in ipairs(redis.call('ZRANGEBYSCORE', oldest, '-inf', string.match(first, '%d+'))) do
        if redis.call('ZREMRANGEBYLEX', index, '[' .. tenant, '(' .. member(tenant, first)) > 0 then recount(tenant) end
    end
end

local function tenant_of(fields)
    local is_json, event = pcall(cjson.decode, fields[4] or '')
    local is_named = is_json and type(event) == 'table' and type(event.tenant) == 'string'
    return is_named and cjson.encode(event.tenant) or 'null'
end

local function index_all_but(recent)
    if not indexed or redis.call('EXISTS', index) == 0 then indexed = '0-0' end
    local tenants = {}
    repeat
        local due = math.min(200, redis.call('XLEN', stream) - redis.call('ZCARD', index) - recent)
        local entries = due > 0 and redis.call('XRANGE', stream, '(' .. indexed, '+', 'COUNT', due) or {}
        for _, entry in ipairs(entries) do
            local tenant = tenant_of(entry[2])
            indexed, tenants[tenant] = entry[1], true
            redis.call('ZADD', index, 0, member(tenant, indexed))
        end
    until #entries == 0
    for tenant in pairs(tenants) do recount(tenant) end
end

local function trim_fairly(max_events)
    while redis.call('XLEN', stream) > tonumber(max_events) do
        local tenant, count = unpack(redis.call('ZREVRANGE', shares, 0, 0, 'WITHSCORES'))
        if not tenant or tonumber(count) == 1 then
            redis.call('XTRIM', stream, 'MAXLEN', max_events)
            return forget_what_is_gone()
        end
        local id = oldest_of(tenant)
        if id then
            redis.call('XDEL', stream, id)
            redis.call('ZREM', index, member(tenant, id))
            redis.call('HSET', trimmed, tenant, id)
        end
        recount(tenant)
    end
end
"""

# A script is not rolled back, so what can fail comes first: a key of the wrong type, and lack of memory, for which
# Redis refuses only a script's first write.
_WRITE = f"""
{_NAMES}
local receipt = KEYS[7]
if tonumber(redis.call('GET', receipt) or 0) >= tonumber(ARGV[5]) then return end
redis.call('XLEN', stream)
redis.call('HLEN', trimmed)
for _, key in ipairs({{index, shares, oldest}}) do redis.call('ZCARD', key) end
redis.call('SET', receipt, ARGV[5], 'EX', {_RECEIPT_SECONDS})
{_OPEN}
{_INDEX}
for i = 6, #ARGV do
    head = redis.call('XADD', stream, '*', 'previous', head, 'event', ARGV[i])
end
forget_what_is_gone()
index_all_but(math.floor(ARGV[3] / {RECENT_PART}))
trim_fairly(ARGV[3])
redis.call('HSET', state, 'head', head, 'indexed', indexed, 'version', {VERSION})
for _, key in ipairs({{stream, index, shares, oldest, trimmed}}) do redis.call('PEXPIRE', key, ARGV[2]) end
redis.pcall('PUBLISH', ARGV[4], '')
"""

_READ = f"""
{_NAMES}
{_OPEN}
local start = ARGV[3] == epoch and '(' .. ARGV[4] or '-'
return {{epoch, head, redis.call('XRANGE', stream, start, '+', 'COUNT', ARGV[5])}}
"""

_TRIMMED = f"""
{_NAMES}
{_OPEN}
local first = redis.call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
return {{epoch, first and first[2][2] or head, redis.call('HGETALL', trimmed)}}
"""

_SECRET = f"""
{_NAMES}
{_OPEN}
if redis.call('HEXISTS', state, 'secret') == 0 then redis.call('HSET', state, 'secret', ARGV[3]) end
return redis.call('HGET', state, 'secret')
"""


class Slice(NamedTuple):
    entries: list[tuple[str, bytes]]
    """Each one's cursor and JSON."""
    cursor: str
    """Where to go on from."""
    gap: bool
    restarted: bool = False
    """Whether the given cursor is not of this log's history, so that it starts with the oldest entry."""


class Stream:
    def __init__(self, client: Client, name: str, max_events: int, max_age: float) -> None:
        self.key = f"{name}:events"
        self.channel = client.channel(self.key)
        """Gets an empty message after each write."""
        self._keys = [self.key, *(f"{self.key}:{part}" for part in ("state", "index", "shares", "oldest", "trimmed"))]
        self._max_events, self._max_age_ms = max_events, math.ceil(max_age * 1000)
        self._write, self._read, self._trimmed, self._secret = map(client.script, (_WRITE, _READ, _TRIMMED, _SECRET))

    def write(self, writer: str, number: int, events: list[bytes]) -> None:
        """Add a writer's batch, unless it has been added before: a write may succeed and its answer be lost."""
        keys = [*self._keys, f"{self.key}:writer:{writer}"]
        self._write(keys, [*self._opening(), self._max_events, self.channel, number, *events])

    def head(self) -> str:
        epoch, head, _ = self._read(self._keys, [*self._opening(), "", "", 1])
        return _cursor(epoch, head)

    def read(self, after: str | None, limit: int) -> Slice:
        """At least one entry, if there is any."""
        known_epoch, last = (match[1], match[2]) if (match := _CURSOR.fullmatch(after or "")) else ("", "")
        epoch, head, found = self._read(self._keys, [*self._opening(), known_epoch, last, max(limit, 1)])
        entries = {id: dict(zip(fields[::2], fields[1::2], strict=True)) for id, fields in found}
        has_place = known_epoch == epoch.decode()
        # What each entry follows, and what it should follow. Without entries, the head stands for the next one's.
        follows = [fields.get(b"previous") for fields in entries.values()] or [head]
        expected = [last.encode() if has_place else None, *entries]
        if has_place and _is_older(follows[0], last.encode()):  # Redis has gone back to before the cursor
            return self.read("", limit)
        has_hole = any(None not in pair and pair[0] != pair[1] for pair in zip(follows, expected, strict=False))
        restarted = after is not None and not has_place
        stored = [(_cursor(epoch, id), fields.get(b"event", b"")) for id, fields in entries.items()]
        cursor = stored[-1][0] if stored else _cursor(epoch, head)
        return Slice(stored, cursor, restarted or (has_hole and after is not None), restarted)

    def trimmed(self) -> Trimmed:
        epoch, of_all, marks = self._trimmed(self._keys, self._opening())
        by_tenant = {json.loads(tenant): _cursor(epoch, id) for tenant, id in zip(marks[::2], marks[1::2], strict=True)}
        return Trimmed(_cursor(epoch, of_all), by_tenant)

    def secret(self) -> bytes:
        """The first worker that asks makes it. Workers that do not know of it leave it alone."""
        return bytes.fromhex(self._secret(self._keys, [*self._opening(), secrets.token_hex(32)]).decode())

    def _opening(self) -> list[str | int]:
        """The arguments of `_OPEN`: the epoch to use if the log has none, and the age at which entries go."""
        return [secrets.token_hex(8), self._max_age_ms]


def _cursor(epoch: bytes, id: bytes) -> str:
    return f"{epoch.decode()}-{id.decode(errors='replace')}"


def _is_older(id: bytes | None, than: bytes) -> bool:
    one, other = (re.fullmatch(_ID.encode(), each or b"") for each in (id, than))
    return bool(one and other and (int(one[1]), int(one[2])) < (int(other[1]), int(other[2])))
