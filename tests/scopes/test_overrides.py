from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from dependency_injector import providers

from agentroster import Component, Ref
from agentroster.errors import ComponentNotFound


def test_a_fake_beats_every_layer_also_those_opened_inside_it(shared):
    shared.credentials.register("key", "app")
    with shared.override(credentials={"key": "fake"}):
        for tenant in ("acme", "globex"):
            with shared.run(tenant=tenant), shared.run(credentials={"key": "run"}):
                assert shared.credentials["key"] == shared.root.credentials["key"] == "fake"
    with shared.run(tenant="acme"):
        assert shared.credentials["key"] == "acme-key-123"


def test_an_override_inside_a_run_reaches_its_registry_and_other_tenants(shared):
    with shared.run(tenant="acme") as run:
        with shared.override(credentials={"key": "fake"}):
            assert run.credentials["key"] == "fake"
            with shared.run(tenant="globex"):
                assert shared.credentials["key"] == "fake"
        assert run.credentials["key"] == "acme-key-123"


def test_the_latest_override_wins(registry):
    registry.stores.register("x", 0)
    with registry.override(stores={"x": 1}):
        with registry.override(stores={"x": 2}, everywhere=True):
            assert registry.stores["x"] == 2
        assert registry.stores["x"] == 1


@pytest.mark.parametrize("name", ["new", "old", "new@1"])
def test_an_override_covers_every_version_and_alias(registry, name):
    registry.stores.register("new@1", 1)
    registry.stores.register("new@2", 2)
    registry.stores.alias("old", "new", reason="")
    with registry.override(stores={name: "fake"}):
        assert {registry.stores[ref] for ref in ("new", "new@1", "new@2", "old", "old@1")} == {"fake"}
        assert [d.id for d in registry.stores.list()] == ["store:new@1", "store:new@2"]


@pytest.mark.parametrize("lists", [{"deny": {"tools": ["refund", "new"]}}, {"allow": {"tools": []}}])
def test_an_override_never_lifts_allow_or_deny(registry, lists):
    registry.tools.register("refund", print)
    with registry.override(tools={"refund": len, "new": len}, create=True), registry.run(**lists):
        assert ("refund" in registry.tools, "new" in registry.tools, registry.tools.list()) == (False, False, [])


def test_a_typo_cannot_leave_the_real_tool_in_place(registry):
    registry.tools.register("refund", print)
    with pytest.raises(ComponentNotFound, match=r'Did you mean "refund".*create=True'):
        registry.override(tools={"refnd": len}).__enter__()
    with registry.override(tools={"refnd": len}, create=True):
        assert registry.tools["refnd"] is len
    assert "refnd" not in registry.tools


def test_a_cached_service_is_rebuilt_on_the_fake_and_the_original_returns(registry, ledger):
    registry.stores.register("db", "real")
    registry.stores.register("repo", providers.Factory(ledger.sync("repo"), db=Ref("store:db")), lifetime="app")
    registry.agents.register("service", providers.Factory(dict, repo=Ref("store:repo")), lifetime="app")
    registry.agents.register_factory("untouched", object, lifetime="app")
    original, untouched = registry.agents["service"], registry.agents["untouched"]
    with registry.override(stores={"db": "fake"}):
        assert registry.agents["service"] is registry.agents["service"]
        assert registry.agents["service"]["repo"]["db"] == "fake"
        assert registry.agents["untouched"] is untouched
    assert ledger.closed == ["repo"]
    assert registry.agents["service"] is original


@pytest.mark.parametrize("lifetime", ["call", "run", "tenant", "app"])
def test_nothing_built_from_a_fake_outlives_it(shared, ledger, lifetime):
    shared.stores.register("db", "real")
    shared.stores.register("x", providers.Factory(ledger.sync("x"), db=Ref("store:db")), lifetime=lifetime)
    fake = Component(providers.Factory(ledger.sync("fake")), lifetime=lifetime)
    with shared.run(tenant="acme"):
        with shared.override(stores={"db": fake}):
            assert shared.stores["x"]["db"] == {"name": "fake"}
        assert ledger.closed == ["x", "fake"]
        assert shared.stores["x"]["db"] == "real"


@pytest.mark.anyio
async def test_only_the_current_task_and_those_it_starts_see_it(registry):
    registry.stores.register("db", "real")
    registry.stores.register("repo", providers.Factory(dict, db=Ref("store:db")), lifetime="app")
    seen, overriding, ended = {}, anyio.Event(), anyio.Event()

    async def look(name, when):
        await when.wait()
        seen[name] = registry.stores["repo"]["db"]

    async with anyio.create_task_group() as group:
        group.start_soon(look, "sibling", overriding)
        async with registry.override(stores={"db": "fake"}):
            assert registry.stores["repo"]["db"] == "fake"
            group.start_soon(look, "child", overriding)
            group.start_soon(look, "child that outlives it", ended)
            overriding.set()
            await anyio.wait_all_tasks_blocked()
        ended.set()
    assert seen == {"sibling": "real", "child": "fake", "child that outlives it": "real"}


def test_everywhere_reaches_other_threads_and_runs_that_are_open(shared):
    shared.tools.register("x", "real")
    with shared.run(tenant="acme") as run, ThreadPoolExecutor(1) as pool:
        assert run.tools["x"] == "real"
        with shared.override(tools={"x": "fake"}, everywhere=True):
            assert pool.submit(run.tools.get, "x").result() == "fake"
        assert pool.submit(run.tools.get, "x").result() == "real"


def test_a_run_opened_inside_an_override_keeps_it_in_a_bare_thread(registry):
    registry.tools.register("x", "real")
    with registry.override(tools={"x": "fake"}), registry.run() as run, ThreadPoolExecutor(1) as pool:
        assert pool.submit(run.tools.get, "x").result() == "fake"


@pytest.mark.anyio
async def test_a_plain_with_leaves_async_teardown_to_the_loop(registry, ledger):
    registry.stores.register("db", "real")
    registry.stores.register("x", providers.Factory(ledger.later("x"), db=Ref("store:db")), lifetime="app")
    async with registry:
        with registry.override(stores={"db": "fake"}):
            await registry.stores.aget("x")
    assert ledger.closed == ["x"]


def test_a_denied_tool_may_be_faked_from_inside_the_run_and_stays_denied(shared):
    shared.tools.register("refund", print)
    with shared.run(tenant="acme", deny={"tools": ["refund"]}), shared.override(tools={"refund": len}):
        assert "refund" not in shared.tools
        with shared.run(tenant="globex"):
            assert shared.tools["refund"] is len
