"""A generator that `invoke` returns does its work later, and keeps its place until then."""

import contextvars
import gc

import anyio.to_thread
import pytest

from agentroster import Registry
from agentroster.errors import RateLimited
from agentroster.limits import Concurrency, Rate

pytestmark = pytest.mark.anyio


def exporting(*limits):
    registry = Registry(limits=[Concurrency(1, wait=0.01), *limits])
    registry.tools.register("ping", lambda: "pong")

    @registry.tools.register
    def rows():
        yield from (1, 2)

    @registry.tools.register
    async def pings():
        yield await registry.tools.invoke("ping")

    return registry


async def has_room(registry):
    """For a caller that has nothing to do with this one."""
    try:
        return await anyio.to_thread.run_sync(contextvars.Context().run, registry.tools.invoke_sync, "ping") == "pong"
    except RateLimited:
        return False


@pytest.mark.parametrize("end", [list, lambda rows: rows.close(), lambda rows: None], ids=["read", "closed", "dropped"])
async def test_a_sync_generator_keeps_its_place_until_it_ends(end):
    registry = exporting()
    rows = await registry.tools.invoke("rows")
    assert next(rows) == 1
    assert not await has_room(registry)
    end(rows)
    del rows
    gc.collect()
    assert await has_room(registry)


async def test_an_async_generator_keeps_its_place_and_its_own_calls_share_it():
    registry = exporting()
    pings = await registry.tools.invoke("pings")
    assert not await has_room(registry)
    assert [each async for each in pings] == ["pong"]
    assert await has_room(registry)


async def test_its_reader_can_make_calls_meanwhile_which_count_for_a_rate():
    registry = exporting(Rate("3/hour"))
    assert [await registry.tools.invoke("ping") for _ in await registry.tools.invoke("rows")] == ["pong", "pong"]
    with pytest.raises(RateLimited, match="3/hour"):
        await registry.tools.invoke("ping")


def test_a_sync_reader_can_make_calls_meanwhile():
    registry = exporting()
    assert [registry.tools.invoke_sync("ping") for _ in registry.tools.invoke_sync("rows")] == ["pong", "pong"]
    assert [registry.tools.invoke_sync("ping") for _ in registry.tools.invoke_sync("pings")] == ["pong"]


async def test_a_reader_in_another_task_can_make_calls_meanwhile():
    registry, made = exporting(), []

    async def invoke():
        made.append(await registry.tools.invoke("pings"))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(invoke)
    assert [await registry.tools.invoke("ping") async for _ in made[0]] == ["pong"]
