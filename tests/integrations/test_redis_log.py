import gc
import json
import logging
import os
import subprocess
import sys
import threading
import traceback
import weakref
from pathlib import Path

import anyio
import pytest
import redis

from agentroster.errors import InvalidDefinition, LogUnavailable
from agentroster.integrations.redis import RedisLog
from tests.integrations.redis_server import PASSWORD, PATIENCE, event, fill, ids, running, threads, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def server(tmp_path):
    with running(tmp_path) as server:
        yield server


def stored(server):
    return [each.id for each in server.stored()]


def test_closing_writes_what_is_buffered_and_ends_the_threads(server):
    with RedisLog(server.url) as log:
        anyio.run(lambda: log.read(wait=0.05))
        for number in range(1000):
            log.append(event(number))
    assert (stored(server), log.dropped) == ([str(number) for number in range(1000)], 0)
    assert threads() == []
    log.append(event("late"))
    assert log.dropped == 1
    with pytest.raises(LogUnavailable, match="closed"):
        anyio.run(log.head)


def test_closing_gives_up_on_a_dead_redis_and_counts_what_is_left(server):
    server.kill()
    with RedisLog(server.url, close_timeout=0.05) as log:
        for number in range(300):
            log.append(event(number))
    log.close()
    assert log.dropped == 300
    until(lambda: not threads())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_writes_its_own_events_and_both_flush_at_exit(server):
    program = """
import os, sys
from agentroster import RegistryEvent
from agentroster.integrations.redis import RedisLog

log = RedisLog(sys.argv[1])
def add(id):
    log.append(RegistryEvent(id=id, time="2025-01-01T00:00:00Z", kind="x", level="info"))
add("before")
if os.fork():
    os.wait()
    add("parent")
else:
    add("child")
"""
    done = subprocess.run([sys.executable, "-c", program, server.url], timeout=PATIENCE, capture_output=True)
    assert sorted(stored(server)) == ["before", "child", "parent"]
    assert b"unwritten" not in done.stderr


async def test_old_events_are_trimmed_though_newer_ones_keep_the_stream_alive(server):
    with RedisLog(server.url) as log, RedisLog(server.url, max_age=0.01) as strict:
        start = await log.head()
        await fill(log, 1, 2)
        end = await log.head()
        assert 0 < server.client.ttl("agentroster:events") <= 86_400
        await anyio.sleep(0.03)
        assert await strict.read(start) == ([], end, True)
        assert await strict.read(end) == ([], end, False)
        await fill(log, 3)
        assert [(ids(p), p.gap) for p in (await log.read(start), await log.read(end))] == [
            (["3"], True),
            (["3"], False),
        ]


async def test_an_idle_stream_expires_and_a_reader_that_had_it_all_has_no_gap(server):
    with RedisLog(server.url, max_age=0.05) as log:
        start = await log.head()
        log.append(event(1))
        until(lambda: server.client.hget("agentroster:events:state", "head"))
        until(lambda: not server.client.exists("agentroster:events"))
        page = await log.read(start)
        assert (page.entries, page.gap) == ([], True)
        assert not (await log.read(page.cursor)).gap


async def test_a_waiting_reader_hears_of_an_outage_and_then_of_the_gap(server):
    with RedisLog(server.url) as log:
        cursors = [await log.head()]
        await fill(log, 1)
        cursors.append(await log.head())
        with anyio.fail_after(PATIENCE):
            async with anyio.create_task_group() as group:
                channel = "agentroster:events:0"
                subscribed = lambda: server.client.pubsub_numsub(channel)[0][1]  # noqa: E731
                group.start_soon(anyio.to_thread.run_sync, lambda: until(subscribed) and server.kill())
                with pytest.raises(LogUnavailable):
                    await log.read(cursors[1], wait=1000)
        server.start()
        await fill(log, 2, 3)
        for cursor in cursors:
            page = await log.read(cursor)
            assert (ids(page), page.gap) == (["2", "3"], True)


async def test_going_back_to_a_snapshot_is_a_gap(server):
    with RedisLog(server.url) as log:
        await fill(log, 1)
        server.client.save()
        await fill(log, 2)
        cursor = await log.head()
        server.kill()
        server.start()
        await fill(log, 3, 4)
        page = await log.read(cursor)
        assert (ids(page), page.gap) == (["1", "3", "4"], True)


def test_a_batch_whose_answer_is_lost_is_not_written_twice(server, monkeypatch):
    evalsha, answers = redis.Redis.evalsha, []

    def lossy(*arguments):
        answers.append(evalsha(*arguments))
        if len(answers) == 1:
            raise redis.ConnectionError

    monkeypatch.setattr(redis.Redis, "evalsha", lossy)
    with RedisLog(server.url) as log:
        log.append(event(1))
        until(lambda: answers)
        log.append(event(2))
    assert (stored(server), len(answers), log.dropped) == (["1", "2"], 3, 0)


async def test_a_full_redis_is_still_read_and_gets_the_events_later(server, caplog):
    with RedisLog(server.url) as log:
        await fill(log, 1)
        server.client.config_set("maxmemory", 1)
        log.append(event(2))
        until(lambda: "OutOfMemoryError" in caplog.text)
        assert ids(await log.read()) == ["1"]
        server.client.config_set("maxmemory", 0)
    assert stored(server) == ["1", "2"]


async def test_entries_that_are_not_events_are_skipped(server, caplog):
    with RedisLog(server.url) as log:
        await fill(log, 1)
        cursor = await log.head()
        for fields in ({"event": b"\xff"}, {"event": '{"version": 2}'}, {"other": "x"}):
            server.client.xadd("agentroster:events", fields)
        assert await log.read(cursor) == ([], await log.head(), False)
        await fill(log, 2, 3)
        pages = [first := await log.read(limit=2), await log.read(first.cursor, limit=2)]
        assert [[entry.event.id for entry in page.entries] for page in pages] == [["1", "2"], ["3"]]
    assert caplog.text.count("skipped") == 1


def test_an_event_without_a_json_form_is_dropped_alone(server):
    with RedisLog(server.url) as log:
        for each in (event(1), event(2, payload={"x": object()}), event(3)):
            log.append(each)
    assert (stored(server), log.dropped) == (["1", "3"], 1)


def test_killing_redis_under_load_fails_no_run_and_every_event_is_delivered_or_counted(server, shared):
    shared.tools.register("double", lambda n: n * 2)
    emitted, alive, results, stop = [], [], [], threading.Event()

    class Watched(RedisLog):
        def append(self, event):
            emitted.append(event.id)
            alive.append(weakref.ref(event))
            super().append(event)

    async def work():
        while not stop.is_set() and len(results) < 50_000:
            async with shared.run(tenant="acme"):
                results.append(await shared.tools.invoke("double", {"n": 2}))

    with Watched(server.url, buffer=100, max_events=10**6) as log:
        shared.events.record(log)
        (load := threading.Thread(target=anyio.run, args=(work,))).start()
        try:
            until(lambda: server.client.xlen("agentroster:events") > 100)
            server.client.client_pause(PATIENCE * 1000, all=False)  # so that what dies with Redis is known
            before = stored(server)
            server.kill()
            dropped = log.dropped
            until(lambda: log.dropped > dropped + 2000)
            made = list(alive)
            gc.collect()
            assert sum(ref() is not None for ref in made) < 150
            server.start()
            until(lambda: server.client.xlen("agentroster:events") > 400)
            assert load.is_alive()
        finally:
            stop.set()
            load.join()
    delivered = before + stored(server)
    assert (set(results), shared.events.failures) == ({4}, 0)
    assert len(delivered) + log.dropped == len(emitted)
    once = set(delivered)
    assert delivered == [id for id in emitted if id in once]


def restore(server, version):
    """Put a sample log into Redis."""
    sample = json.loads((Path(__file__).parents[1] / f"samples/redis_log_v{version}.json").read_bytes())
    for key, typed in sample["keys"].items():
        for id, fields in typed.get("stream", {}).items():
            server.client.xadd(key, fields, id)
        for kind, store in {"string": server.client.set, "zset": server.client.zadd}.items():
            if kind in typed:
                store(key, typed[kind])
        if "hash" in typed:
            server.client.hset(key, mapping=typed["hash"])
    return sample


@pytest.mark.parametrize("version", [1, 2])
async def test_a_stored_log_opens_whole_keeps_its_cursors_and_is_then_trimmed_fairly(server, version):
    sample = restore(server, version)
    written = [json.loads(fields["event"]) for fields in sample["keys"]["agentroster:events"]["stream"].values()]
    with RedisLog(server.url, max_events=8, max_age=1e9) as log:
        entries = (await log.read()).entries
        assert [entry.event.model_dump(mode="json") for entry in entries] == written
        assert [entry.cursor for entry in entries] == sample["cursors"]
        assert await log.read(sample["cursors"][-3]) == (entries[-2:], sample["cursors"][-1], False)
        await fill(log, *range(20), tenant="acme")
        others = [entry for entry in entries if entry.event.tenant != "acme"]
        assert (await log.read()).entries[: len(others)] == others
        assert {entry.event.tenant for entry in others} == {"zoë", None}
    assert (len(stored(server)), server.client.hget("agentroster:events:state", "version")) == (8, b"2")


async def test_a_worker_of_the_first_version_can_write_to_the_same_log(server):
    with RedisLog(server.url, max_events=6) as log:
        await fill(log, 1, 2, 3, tenant="gone")
        for number in range(4, 10):  # as that version writes, trimming the oldest
            previous = (await log.head()).partition("-")[2]
            fields = {"previous": previous, "event": event(number, tenant="old").model_dump_json()}
            server.client.xadd("agentroster:events", fields, maxlen=6, approximate=False)
        await fill(log, *range(10, 20), tenant="new")
        assert [entry.event.tenant for entry in (await log.read()).entries] == ["old"] * 3 + ["new"] * 3
    assert server.client.zrange("agentroster:events:shares", 0, -1, withscores=True) == [(b'"new"', 3), (b'"old"', 3)]


async def test_a_log_of_a_later_version_is_left_alone(server):
    server.client.hset("agentroster:events:state", "version", 3)
    with RedisLog(server.url, close_timeout=0.1) as log:
        log.append(event(1))
        with pytest.raises(LogUnavailable):
            await log.read()
    assert (server.client.keys(), log.dropped) == ([b"agentroster:events:state"], 1)


async def test_tenants_that_have_left_the_log_leave_nothing_in_redis(server):
    with RedisLog(server.url, max_events=10) as log:
        for number in range(600):
            log.append(event(number, tenant=f"t{number // 6}"))
        await fill(log, "last")
    for part in ("index", "shares", "oldest"):
        assert 0 < server.client.zcard(f"agentroster:events:{part}") <= 10
        assert server.client.ttl(f"agentroster:events:{part}") > 0
    assert server.client.hlen("agentroster:events:trimmed") <= 10


def test_while_redis_is_down_a_busy_tenant_drops_its_own_events_and_that_is_logged(server, caplog):
    server.kill()
    with RedisLog(server.url, buffer=10) as log:
        log.append(event("in hand"))
        until(lambda: "will be retried" in caplog.text)
        log.append(event("quiet", tenant="quiet"))
        for number in range(100):
            log.append(event(number, tenant="noisy"))
        server.start()
    assert stored(server) == ["in hand", "quiet", *map(str, range(91, 100))]
    assert caplog.text.count("dropped an event, as its buffer of 10 is full") == 2


async def test_a_password_is_never_shown(server, caplog):
    caplog.set_level(logging.DEBUG)
    with RedisLog(server.url.replace("@", "-wrong@"), close_timeout=0.01) as log:
        log.append(event(1))
        with pytest.raises(LogUnavailable) as caught:
            await log.read()
        until(lambda: "AuthenticationError" in caplog.text)
    assert PASSWORD not in f"{log!r} {caplog.text} {traceback.format_exception(caught.value)}"


@pytest.mark.parametrize("url", ["http://:{}@127.0.0.1", "redis://:{}/x@127.0.0.1", "redis://127.0.0.1?{}=1"])
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(InvalidDefinition, match="URL is not valid") as caught:
        RedisLog(url.format(PASSWORD))
    assert PASSWORD not in str(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.parametrize("option", ["max_age", "buffer", "close_timeout"])
@pytest.mark.parametrize("value", [0, None, float("inf"), float("nan")])
def test_a_bad_limit_is_refused(option, value):
    with pytest.raises(InvalidDefinition, match=option):
        RedisLog("redis://127.0.0.1", **{option: value})


def test_importing_without_redis_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    monkeypatch.delitem(sys.modules, "agentroster.integrations.redis")
    with pytest.raises(ImportError, match=r'install "agentroster\[redis\]"'):
        import agentroster.integrations.redis  # noqa: F401
