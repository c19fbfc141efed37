import contextvars
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from dependency_injector import providers

from agentroster import Ref, Registry, RunConfig, Tenant, own_context
from agentroster.errors import ComponentNotFound, ScopeClosed, ScopeError, UnknownTenant


def in_bare_thread(fn):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn).result()


def test_the_innermost_layer_wins(shared):
    shared.credentials.register("key", "app")
    with shared.run():
        assert shared.credentials["key"] == "app"
    with shared.run(tenant="acme"):
        with shared.run(credentials={"key": "run"}):
            assert shared.credentials["key"] == "run"
            assert shared.root.credentials["key"] == "app"
        assert shared.credentials["key"] == "acme-key-123"


def test_a_lost_context_fails_closed(shared):
    shared.credentials.register("key", "the app's")
    shared.tools.register("refund", print)
    with shared.run(tenant="acme", deny={"tools": ["refund"]}) as run:
        for lookup in (shared.credentials.get, shared.credentials.create):
            with pytest.raises(ScopeError, match="outside any run"):
                in_bare_thread(lambda lookup=lookup: lookup("key"))
        with pytest.raises(ScopeError):
            in_bare_thread(lambda: shared.tools.get("refund"))
        assert in_bare_thread(lambda: run.credentials.get("key")) == "acme-key-123"
        with pytest.raises(ComponentNotFound):
            in_bare_thread(lambda: run.tools.get("refund"))


def test_a_factory_reached_through_the_run_in_a_bare_thread_sees_the_run(shared):
    shared.stores.register_factory("x", lambda: (shared.credentials.get("key"), shared.config.user))
    with shared.run(tenant="acme", user="u") as run:
        assert in_bare_thread(lambda: run.stores.get("x")) == ("acme-key-123", "u")


def test_without_tenants_lookups_need_no_run(registry):
    registry.tools.register("x", print)
    assert registry.tools.get("x") is print


@pytest.mark.parametrize("tenant", [None, "", "nobody", 7])
def test_a_missing_or_unknown_tenant_never_falls_back(shared, registry, tenant):
    for each in (shared, registry):
        with pytest.raises(UnknownTenant), each.run(tenant=tenant):
            pass
    with shared.run(tenant="acme"), pytest.raises(UnknownTenant), shared.run(tenant=tenant):
        pass


def test_a_tool_gained_during_a_run_is_seen_by_that_run_and_its_children_only(shared):
    with shared.run(tenant="acme") as other, shared.run(tenant="acme", parent=None) as root:
        with shared.run() as sibling, root.run() as agent, shared.run() as child:
            assert "gained" not in child.tools
            agent.tools.register("gained", print)
            assert ["gained" in run.tools for run in (agent, child, sibling, root, other)] == [1, 1, 0, 0, 0]
    with shared.run(tenant="acme"):
        assert "gained" not in shared.tools


def test_registering_inside_a_run_must_say_for_whom(registry):
    with registry.run():
        with pytest.raises(ScopeError, match=r"run\.tools\.register.*registry\.root"):
            registry.tools.register("x", print)
        registry.root.tools.register("x", print)
        assert "x" in registry.tools
    assert "x" in registry.tools


def test_a_run_inside_a_run_is_a_child(shared):
    with shared.run(tenant="acme", user="u", tools={"x": print}) as parent:
        with shared.run(tenant="acme", user="u") as child, shared.run() as grandchild:
            assert "x" in grandchild.tools
    configs = [run.config for run in (parent, child, grandchild)]
    assert len({config.run_id for config in configs}) == 3
    assert [config.parent_run_id for config in configs] == [None, configs[0].run_id, configs[1].run_id]
    assert {(config.root_run_id, config.tenant) for config in configs} == {(configs[0].run_id, "acme")}


@pytest.mark.parametrize(
    ("options", "tenant", "user"),
    [
        ({"tenant": "globex"}, "globex", None),
        ({"tenant": "acme", "parent": None}, "acme", None),
        ({"parent": None}, None, None),
        ({"user": "other"}, "acme", "other"),
    ],
)
def test_another_tenant_or_user_or_no_parent_starts_a_new_root(shared, options, tenant, user):
    shared.stores.register_factory("session", object, lifetime="run")
    with shared.run(tenant="acme", user="u", tools={"x": print}, tags=["t"], configurable={"mine": 1}) as outer:
        with shared.run(**options) as inner:
            config = inner.config
            assert (config.tenant, config.user, config.parent_run_id, config.tags) == (tenant, user, None, ())
            assert config.root_run_id == config.run_id
            assert "x" not in inner.tools
            assert "mine" not in config.configurable
            assert inner.stores["session"] is not outer.stores["session"]


def test_using_a_run_that_has_ended_raises(shared):
    with shared.run(tenant="acme") as run:
        context = contextvars.copy_context()
        run.credentials.get("key")
    for use in (
        lambda: run.credentials.get("key"),
        lambda: run.tools.register("x", print),
        run.tools.list,
        run.run().__enter__,
        lambda: context.run(shared.credentials.get, "key"),
        lambda: context.run(shared.run().__enter__),
        lambda: context.run(lambda: shared.config),
    ):
        with pytest.raises(ScopeClosed):
            use()
    assert run.config.tenant == "acme"


def test_a_run_is_entered_once_and_cannot_close_the_registry(registry):
    block = registry.run()
    with block as run:
        for misuse in (block.__enter__, run.close, run.lock):
            with pytest.raises(ScopeError):
                misuse()


def test_a_run_entered_in_one_context_and_left_in_another_closes(shared, ledger):
    shared.stores.register_factory("session", ledger.sync("session"), lifetime="run")
    block = shared.run(tenant="acme")
    run = block.__enter__()
    shared.stores.get("session")
    contextvars.Context().run(block.__exit__, None, None, None)
    assert ledger.closed == ["session"]
    with pytest.raises(ScopeClosed):
        run.stores.get("session")
    with shared.run(tenant="acme") as later:  # this context is not stuck in the run that ended
        assert later.config.parent_run_id is None


def test_a_generator_that_ends_its_run_late_does_not_disturb_the_current_one(shared):
    @own_context
    def stream():
        with shared.run(tenant="acme"):
            yield

    generator = stream()
    next(generator)
    with shared.run(tenant="globex"):
        generator.close()
        assert shared.credentials.get("key") == "globex-key-456"
    with pytest.raises(ScopeError):
        shared.credentials.get("key")


@pytest.mark.anyio
async def test_an_async_generator_can_end_its_run_in_another_task(shared, ledger):
    shared.stores.register_factory("session", ledger.later("session"), lifetime="run")

    @own_context
    async def stream():
        async with shared.run(tenant="acme") as run:
            yield await run.stores.aget("session")

    generator = stream()
    for step in (generator.__anext__, generator.aclose):
        async with anyio.create_task_group() as group:

            async def take(step=step):
                await step()

            group.start_soon(take)
    assert ledger.closed == ["session"]


@pytest.mark.anyio
async def test_concurrent_runs_see_their_own_tenant(shared):
    shared.stores.register("crm", providers.Factory(list, providers.List(Ref("credential:key"))), lifetime="app")
    replies = []

    async def request(tenant):
        async with shared.run(tenant=tenant):
            await anyio.lowlevel.checkpoint()
            replies.append((tenant, await anyio.to_thread.run_sync(shared.stores.get, "crm")))

    async with anyio.create_task_group() as group:
        for tenant in ["acme", "globex"] * 25:
            group.start_soon(request, tenant)
    assert len(replies) == 50
    assert all(crm[0].startswith(tenant) for tenant, crm in replies)


def test_two_registries_keep_their_own_runs(tenants):
    one, other = Registry(tenants=tenants), Registry(tenants={"initech": Tenant(credentials={"key": "i"})})
    with one.run(tenant="acme"), other.run(tenant="initech"), one.run():
        assert (one.credentials["key"], other.credentials["key"]) == ("acme-key-123", "i")


def test_naming_the_user_later_keeps_the_requests_filters(shared):
    shared.tools.register("refund", print)
    with shared.run(tenant="acme", deny={"tools": ["refund"]}), shared.run(user="u") as run:
        assert ("refund" in shared.tools, run.config.parent_run_id) == (False, None)
        assert run.config.deny == {"tools": ("refund",)}


def test_the_requests_filters_hold_through_every_change_of_user_and_a_users_own_do_not(shared):
    for name in ("refund", "export"):
        shared.tools.register(name, print)
    with shared.run(tenant="acme", deny={"tools": ["refund"]}), shared.run(user="ada", deny={"tools": ["export"]}):
        with shared.run(user="bob"), shared.run(), shared.run(user="cy"):
            assert ("refund" in shared.tools, "export" in shared.tools) == (False, True)
        with shared.run(tenant="globex", user="bob"):
            assert "refund" in shared.tools


@pytest.mark.parametrize("other", [{"user": "worker"}, {"tenant": "globex"}])
def test_a_continued_run_cannot_shed_its_parent_by_naming_someone_else(shared, other):
    with pytest.raises(ScopeError, match="parent=None"), shared.run(parent=RunConfig(tenant="acme"), **other):
        pass


def test_a_pinned_version_does_not_get_past_a_tenants_own(shared):
    shared.credentials.register("key@2", "the app's")
    with shared.run(tenant="acme"):
        assert shared.credentials["key@2"] == "acme-key-123"
        assert ("key@3" in shared.credentials, len(shared.credentials.list())) == (False, 1)


def test_generators_that_take_turns_stay_apart_through_their_runs(shared):
    @own_context
    def stream(tenant):
        with shared.run(tenant=tenant, parent=None) as run:
            for _ in range(2):
                yield run.credentials["key"]

    assert list(zip(stream("acme"), stream("globex"), strict=True)) == [("acme-key-123", "globex-key-456")] * 2


def test_only_a_config_can_be_continued(registry):
    class NoConfig:
        tenant = None

    registry.tools.register("search", print)
    with pytest.raises(TypeError, match="not NoConfig"):
        registry.run(parent=NoConfig())
    with pytest.raises(TypeError, match="not NoConfig"):
        registry.resolve("tool:search", NoConfig())
