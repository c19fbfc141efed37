"""What every event log does."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anyio
import pytest

from agentroster.errors import InvalidDefinition
from agentroster.events.log import MemoryLog
from agentroster.integrations.redis import RedisLog
from agentroster.web.mirror import Mirror
from tests.integrations.redis_server import PATIENCE, event, fill, ids, running

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(params=["memory", "redis"])
def new_log(request):
    if request.param == "memory":
        yield MemoryLog
        return
    server, names = request.getfixturevalue("server"), iter("abc")
    server.client.flushall()
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(RedisLog(server.url, name=next(names), **options))


async def test_an_empty_log_gives_a_cursor_for_what_comes(new_log):
    log = new_log()
    empty = await log.read()
    assert empty == ([], await log.head(), False)
    assert await log.read(empty.cursor, wait=0.01) == empty
    await fill(log, 1, 2)
    page = await log.read(empty.cursor)
    assert (ids(page), page.cursor, page.gap) == (["1", "2"], await log.head(), False)


async def test_an_event_comes_back_as_it_was(new_log):
    log, sent = new_log(), event("é", tenant="acme", component="tool:x", payload={"a": [1, {"b": "\n\0☃"}]})
    log.append(sent)
    assert [entry.event for entry in (await log.read(wait=PATIENCE)).entries] == [sent]


async def test_reading_goes_on_from_any_cursor(new_log):
    await fill(log := new_log(), *range(5))
    first = await log.read(limit=2)
    assert ids(first) == ["0", "1"]
    assert ids(await log.read(first.cursor)) == ["2", "3", "4"]
    assert ids(await log.read(first.entries[0].cursor, limit=2)) == ["1", "2"]


async def test_there_is_a_gap_exactly_when_an_unread_event_was_trimmed(new_log):
    log = new_log(max_events=3)
    start = await log.head()
    await fill(log, 1, 2, 3)
    one, two, _ = (entry.cursor for entry in (await log.read()).entries)
    await fill(log, 4, 5)
    pages = [await log.read(cursor) for cursor in (None, start, one, two)]
    assert [ids(page) for page in pages] == [["3", "4", "5"]] * 4
    assert [page.gap for page in pages] == [False, True, True, False]
    assert not (await log.read(pages[1].cursor)).gap
    assert log.dropped == 0


async def test_a_busy_tenant_pushes_out_only_its_own_events(new_log):
    log = new_log(max_events=20)
    await fill(log, "q1", "q2", tenant="quiet")
    await fill(log, "app")
    await fill(log, *range(500), tenant='no"isy')
    page = await log.read()
    assert (ids(page), page.gap) == (["q1", "q2", "app", *map(str, range(483, 500))], False)


async def test_reading_goes_on_across_a_hole_and_the_log_knows_whose_it_is(new_log):
    log = new_log(max_events=5)
    await fill(log, "q1", tenant="quiet")
    cursor = await log.head()
    await fill(log, 1, 2, tenant="noisy")
    await fill(log, "q2", tenant="quiet")
    await fill(log, 3, 4, 5, tenant="noisy")
    page, trimmed = await log.read(cursor, limit=2), await log.trimmed()
    assert (ids(page), page.gap) == (["q2", "3"], True)
    assert [trimmed.concerns(tenant, cursor, page) for tenant in ("quiet", "new", "noisy")] == [False, False, True]
    rest = await log.read(page.cursor)
    assert (ids(rest), rest.gap) == (["4", "5"], False)
    assert trimmed.concerns("quiet", "nonsense", await log.read("nonsense"))


async def test_with_more_tenants_than_room_the_oldest_events_go(new_log):
    log = new_log(max_events=10)
    for number in range(100):
        log.append(event(number, tenant=f"t{number}"))
    await fill(log, "last", tenant="t99")
    assert ids(await log.read()) == [*map(str, range(91, 100)), "last"]
    assert (await log.trimmed()).by_tenant == {}


async def test_the_newest_events_stay_even_if_every_tenants_share_is_small(new_log):
    log = new_log(max_events=100)
    for number in range(100):
        log.append(event(f"old{number}", tenant=f"t{number}"))
    await fill(log, *range(10), tenant="new")
    assert ids(await log.read())[-10:] == [str(number) for number in range(10)]


@pytest.mark.parametrize("seed", range(3))
async def test_under_any_traffic_shares_are_fair_and_a_mirror_holds_what_the_log_does(new_log, seed, monkeypatch):
    monkeypatch.setattr("agentroster.web.mirror._BATCH", 7)
    log, choose, sent = new_log(max_events=30), random.Random(seed), {}
    mirror, count = Mirror(log), 0
    for _ in range(40):
        tenant, numbers = choose.choice("aaabbcd"), range(count, count := count + choose.choice([1, 1, 3, 40]))
        run = {"run_id": tenant, "root_run_id": tenant, "span_id": tenant}
        await fill(log, *numbers, tenant=tenant, run=run)
        sent.setdefault(tenant, []).extend(map(str, numbers))
        entries = (await log.read()).entries
        assert len(entries) == min(count, 30)
        for tenant, held in Counter(entry.event.tenant for entry in entries).items():
            assert [entry.event.id for entry in entries if entry.event.tenant == tenant] == sent[tenant][-held:]
            assert held >= min(len(sent[tenant]), 27 // len(sent))
        index = await mirror.runs()
        for tenant in sent:
            held = index.find((tenant, None), tenant)
            assert list(held.events() if held else ()) == [each for _, each in entries if each.tenant == tenant]


async def test_a_cursor_that_is_not_this_logs_is_a_gap(new_log):
    log, other = new_log(), new_log()
    await fill(log, 1)
    await fill(other, 1)
    head = await log.head()
    own = head.partition("-")[0]
    bad = ["", "$", "+", "0-0", "\udc80", "x\r\nPING", f"{own}-", f"{own}-²-²", f"{own}-{'9' * 5000}", f"{head}\n"]
    for cursor in (await other.head(), f"{head}9", f"{own}-{'9' * 19}-{'9' * 19}", f"{own}-{'9' * 20}-0", *bad):
        page = await log.read(cursor)
        assert (ids(page), page.cursor, page.gap) == (["1"], head, True), cursor


async def test_a_gap_in_an_empty_log_is_told_once(new_log):
    log = new_log()
    with anyio.fail_after(PATIENCE):
        page = await log.read("unknown", wait=1000)
    assert page.gap
    assert not (await log.read(page.cursor)).gap


async def test_an_event_wakes_every_waiting_reader(new_log):
    log, heard = new_log(), []
    head = await log.head()

    async def follow():
        heard.extend(ids(await log.read(head, wait=1000)))

    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as group:
            for _ in range(60):
                group.start_soon(follow)
            await anyio.wait_all_tasks_blocked()
            await log.head()
            await anyio.to_thread.run_sync(log.append, event(1))
    assert heard == ["1"] * 60


async def test_threads_append_at_once_and_each_keeps_its_order(new_log):
    log = new_log()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda thread: [log.append(event(f"{thread}{n}")) for n in range(200)], "abcd"))
    await fill(log, "end")
    found = ids(await log.read())
    for thread in "abcd":
        assert [id for id in found if id[0] == thread] == [f"{thread}{n}" for n in range(200)]


@pytest.mark.parametrize("size", [0, -1, 1.5, "10", True])
def test_a_bad_size_is_refused(new_log, size):
    with pytest.raises(InvalidDefinition, match="max_events"):
        new_log(max_events=size)
