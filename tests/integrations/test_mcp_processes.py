"""The bounds on child processes that are in use."""

import math
import sys
from contextlib import AsyncExitStack

import pytest

from agentroster import Ref, Registry, Tenant
from agentroster.errors import InvalidDefinition, RateLimited
from agentroster.integrations.mcp import ServerUnavailable, limit_processes, stdio
from tests.integrations.mcp_kit import TINY, is_running

pytestmark = pytest.mark.anyio


def hub(**options):
    registry = Registry(lambda id: Tenant())
    registry.stores.register("hub", stdio(sys.executable, "-S", TINY, **options))
    return registry


async def pid_in(registry):
    return int(await (await registry.stores.aget("hub")).call_tool("pid"))


async def visit(registry, tenant, user):
    async with registry.run(tenant=tenant, user=user, parent=None):
        return await pid_in(registry)


async def stay(stack, registry, tenant, user, **options):
    await stack.enter_async_context(registry.run(tenant=tenant, user=user, parent=None, **options))
    return await pid_in(registry)


async def test_by_default_a_tenants_26th_active_user_is_refused_and_another_tenant_is_served():
    async with hub() as registry, AsyncExitStack() as stack:
        pids = [await stay(stack, registry, "acme", str(user)) for user in range(25)]
        with pytest.raises(RateLimited, match='"hub" cannot be started: a tenant may have 25 child processes'):
            await visit(registry, "acme", "one more")
        assert await visit(registry, "globex", "ada") not in pids
        assert await visit(registry, "acme", "0") == pids[0]
        assert all(map(is_running, pids))


async def test_a_tenants_least_recently_used_idle_process_has_ended_before_its_next_starts():
    async with hub() as registry:
        limit_processes(registry, per_tenant=2)
        other = await visit(registry, "globex", "ada")
        first, second, _, third = [await visit(registry, "acme", user) for user in "abac"]
        assert [is_running(pid) for pid in (other, first, second, third)] == [True, True, False, True]
        assert await visit(registry, "acme", "b") != second


async def test_the_total_refuses_only_while_all_are_in_use():
    async with hub() as registry:
        limit_processes(registry, total=2)
        async with AsyncExitStack() as stack:
            pids = [await stay(stack, registry, tenant, "ada") for tenant in ("acme", "globex")]
            with pytest.raises(RateLimited, match="the app may have 2"):
                await visit(registry, "initech", "ada")
        await visit(registry, "initech", "ada")
        assert list(map(is_running, pids)) == [False, True]


async def test_a_process_that_is_to_be_kept_does_not_make_way():
    async with hub(max_idle=math.inf) as registry:
        limit_processes(registry, per_tenant=1)
        kept = await visit(registry, "acme", "a")
        with pytest.raises(RateLimited):
            await visit(registry, "acme", "b")
        assert is_running(kept)


async def test_processes_that_differ_by_a_runs_credential_count_for_its_tenant():
    async with hub(env={"TOKEN": Ref("credential:token")}, shared_by="app") as registry, AsyncExitStack() as stack:
        limit_processes(registry, per_tenant=1)
        await stay(stack, registry, "acme", "a", credentials={"token": "a's"})
        await stay(stack, registry, "globex", "b", credentials={"token": "b's"})
        with pytest.raises(RateLimited):
            await stay(stack, registry, "acme", "c", credentials={"token": "c's"})


async def test_a_server_that_cannot_start_keeps_no_place(registry):
    registry.stores.register("hub", stdio("no-such-command-here"))
    limit_processes(registry, total=1)
    async with registry, registry.run():
        for _ in range(3):
            with pytest.raises(ServerUnavailable):
                await pid_in(registry)


@pytest.mark.parametrize("limit", [0, -1, 1.5, True])
def test_a_limit_is_a_positive_whole_number(registry, limit):
    with pytest.raises(InvalidDefinition):
        limit_processes(registry, per_tenant=limit)
