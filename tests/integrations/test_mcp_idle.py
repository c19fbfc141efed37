"""The bounds on idle children and connections."""

import math
import sys

import anyio
import pytest

from agentroster.integrations.mcp import add_tools, connections, http, limit_idle, manifest_tools, pool, stdio
from tests.integrations.mcp_http import serving
from tests.integrations.mcp_kit import TINY, Gateway, is_running, until, web

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def frequent_checks(monkeypatch):
    monkeypatch.setattr(connections, "_IDLE_CHECK_SECONDS", 0.01)


async def job(registry, number, **more):
    """The process of a manifest's server whose settings differ by `number`."""
    server = {"command": sys.executable, "args": ["-S", TINY], "env": {"JOB": str(number)}, **more}
    async with manifest_tools(registry, {"hub": server}):
        return int(await registry.tools.invoke("hub/pid"))


async def test_an_idle_child_ends_and_the_next_call_starts_another(registry):
    registry.stores.register("hub", stdio(sys.executable, "-S", TINY, max_idle=0.05))
    async with registry:
        await add_tools(registry, "hub")
        first = int(await registry.tools.invoke("hub/pid"))
        await until(lambda: not is_running(first))
        assert int(await registry.tools.invoke("hub/pid")) != first


async def test_no_bound_closes_a_connection_under_a_call(registry):
    async def slowly(message, headers, forward, send):
        await anyio.sleep(0.2)
        await forward()

    gateway = Gateway(web(), older=True)
    gateway.rules["tools/call"] = slowly
    limit_idle(registry, http=0)
    with serving(gateway) as url:
        registry.stores.register("hub", http(url, max_idle=0.01))
        async with registry:
            assert await (await registry.stores.aget("hub")).call_tool("add", {"a": 1, "b": 2}) == 3
            await until(lambda: "DELETE" in gateway.seen)
    assert gateway.seen.count("initialize") == 1


async def test_the_least_recently_used_children_end_but_not_those_in_use_or_pinned(registry):
    limit_idle(registry, stdio=2)
    async with registry:
        pinned = await job(registry, "pinned", max_idle=math.inf)
        async with registry.run():
            in_use = await job(registry, "in use")
            others = []
            for number in range(5):
                async with registry.run(parent=None):
                    others.append(await job(registry, number))
            await until(lambda: not any(map(is_running, others[:3])))
            assert all(map(is_running, [pinned, in_use, *others[3:]]))
        await until(lambda: not is_running(in_use))
        assert is_running(pinned)


async def test_only_so_many_settings_are_remembered(registry, monkeypatch):
    monkeypatch.setattr(pool, "MAX_SERVERS", 2)
    async with registry:
        first, second, _, third = [await job(registry, number, max_idle="inf") for number in (1, 2, 1, 3)]
        await until(lambda: not is_running(second))
        assert is_running(first) and is_running(third)
