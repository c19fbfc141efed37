import contextlib
import contextvars
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from dependency_injector import providers

from agentroster import Component, Ref, Registry, RunConfig, Tenant
from agentroster._names.tables import Table
from agentroster.errors import ComponentNotFound, DependencyCycle, RegistryError, ScopeError, TypeMismatch


class Box:
    def __init__(self, content=None):
        self.content = content


def get_as(registry, tenant, ref="x", **options):
    with registry.run(**({"tenant": tenant} if tenant else {}), **options):
        return registry.agents.get(ref)


def optional(view, name):
    with contextlib.suppress(RegistryError):
        return view.get(name)


LOOKUPS = {
    "argument": lambda r: providers.Factory(Box, Ref("model:fast")),
    "nested argument": lambda r: providers.Factory(Box, providers.List(Ref("model:fast"))),
    "get in the factory": lambda r: providers.Factory(lambda: Box(r.models.get("fast"))),
    "cache hit": lambda r: providers.Factory(Box, Ref("graph:cached")),
    "call in between": lambda r: providers.Factory(lambda: Box(r.graphs.create("cached"))),
    "failed lookup": lambda r: providers.Factory(lambda: Box(optional(r.tools, "extra"))),
    "failed build": lambda r: providers.Factory(lambda: Box(optional(r.graphs, "broken"))),
    "in": lambda r: providers.Factory(lambda: Box("extra" in r.tools)),
    "list": lambda r: providers.Factory(lambda: Box(r.tools.list())),
    "describe": lambda r: providers.Factory(lambda: Box(r.models.describe("fast"))),
}


@pytest.mark.parametrize("order", [("acme", "globex", None), (None, "globex", "acme")])
@pytest.mark.parametrize("how", LOOKUPS)
def test_only_the_tenant_that_changes_a_lookup_gets_its_own_instance(how, order):
    tenants = {"acme": Tenant(models={"fast": "acme's"}, tools={"extra": print}), "globex": Tenant(stores={"y": 1})}
    registry = Registry(tenants=tenants)
    registry.models.register("fast", "the app's")
    registry.graphs.register("cached", providers.Factory(Box, Ref("model:fast")), lifetime="app")
    registry.graphs.register("broken", providers.Factory(Box, Ref("tool:extra")))
    registry.root.graphs.get("cached")
    registry.agents.register("x", LOOKUPS[how](registry), lifetime="app")
    got = {tenant: get_as(registry, tenant) for tenant in order}
    assert got["acme"] is get_as(registry, "acme")
    assert got["acme"] is not got["globex"]
    assert got["globex"] is got[None]


def test_a_deny_list_changes_what_list_finds():
    registry = Registry(tenants={"acme": Tenant(), "globex": Tenant(deny={"tools": ["refund"]})})
    registry.tools.register("refund", print)
    registry.agents.register_factory("x", lambda: Box(len(registry.tools.list())), lifetime="app")
    assert [get_as(registry, tenant).content for tenant in ("globex", "acme", "globex")] == [0, 1, 0]


@pytest.mark.parametrize(
    ("lifetime", "in_run", "in_child", "in_tenant", "across"),
    [("call", 0, 0, 0, 0), ("run", 1, 1, 0, 0), ("tenant", 1, 1, 1, 0), ("app", 1, 1, 1, 1)],
)
@pytest.mark.parametrize("through_app_wide_dependent", [False, True])
def test_lifetime_caps_the_sharing(shared, lifetime, in_run, in_child, in_tenant, across, through_app_wide_dependent):
    shared.agents.register_factory("inner", Box, lifetime=lifetime)
    shared.agents.register("outer", providers.Factory(Box, Ref("agent:inner")), lifetime="app")
    ref = "outer" if through_app_wide_dependent and lifetime != "call" else "inner"
    with shared.run(tenant="acme"):
        child = get_as(shared, None, ref)
        first, again = shared.agents[ref], shared.agents[ref]
    others = [again, child, get_as(shared, "acme", ref), get_as(shared, "globex", ref)]
    assert [other is first for other in others] == [in_run, in_child, in_tenant, across]


def test_a_childs_own_layer_gives_it_its_own_run_instance(registry):
    registry.models.register("fast", "outer")
    registry.agents.register("x", providers.Factory(Box, Ref("model:fast")), lifetime="run")
    with registry.run():
        assert get_as(registry, None, models={"fast": "inner"}).content == "inner"
        assert registry.agents["x"].content == "outer"
        assert get_as(registry, None, tools={"unrelated": print}) is registry.agents["x"]


def take_config(config: RunConfig):
    return Box(config)


def test_each_lifetime_sees_its_own_config(shared):
    for lifetime in ("call", "run", "tenant"):
        shared.agents.register_factory(lifetime, take_config, lifetime=lifetime)
        shared.graphs.register(lifetime, providers.Factory(lambda box: box, Ref("agent:call")), lifetime=lifetime)
    with shared.run(tenant="acme", user="u", thread_id="t", tags=["a"], configurable={"mine": 1}) as root:
        with shared.run() as child:
            for view in (shared.agents, shared.graphs):
                assert view["call"].content is child.config
                assert view["run"].content is root.config
                config = view["tenant"].content
                assert (config.tenant, config.configurable) == ("acme", {"region": "eu"})
                stored = RunConfig.from_json(config.to_json())
                assert (stored.user, stored.thread_id, stored.tags) == (None, None, ())
                assert root.config.run_id not in (config.run_id, config.root_run_id, config.parent_run_id)
    assert shared.root.agents["call"].content.tenant is None


@pytest.mark.parametrize("source", [Ref("graph:call"), "registry.config"])
def test_an_app_wide_build_that_reads_the_config_is_tied_to_the_run(registry, source):
    registry.graphs.register_factory("call", take_config)
    read = source if isinstance(source, Ref) else providers.Factory(lambda: Box(registry.config))
    registry.agents.register("x", providers.Factory(lambda box: Box(box.content.user), read), lifetime="app")
    assert registry.agents["x"].content is None
    with registry.run(user="one"):
        assert registry.agents["x"] is registry.agents["x"]
        assert registry.agents["x"].content == "one"
        assert get_as(registry, None) is not registry.agents["x"]
    assert get_as(registry, None, user="two").content == "two"


def test_a_tenant_build_never_gets_an_instance_that_read_the_requests_config(shared):
    shared.graphs.register_factory("reader", lambda: shared.config.tags, lifetime="app")
    shared.agents.register("x", providers.Factory(Box, Ref("graph:reader")), lifetime="tenant")
    with shared.run(tenant="acme", tags=["u"]):
        assert shared.graphs["reader"] == ("u",)
        first = shared.agents["x"]
    assert first.content == ()
    assert get_as(shared, "acme") is first


@pytest.mark.parametrize("lifetime", ["run", "tenant"])
def test_a_lifetime_needs_its_scope(shared, lifetime):
    shared.agents.register_factory("x", Box, lifetime=lifetime)
    with pytest.raises(ScopeError, match=f"there is no {lifetime}"):
        shared.root.agents.get("x")


def test_a_fallback_from_a_missing_tenant_is_not_shared_with_tenants():
    registry = Registry(tenants={"acme": Tenant()})
    registry.stores.register_factory("crm", Box, lifetime="tenant")
    registry.agents.register_factory("x", lambda: Box(optional(registry.stores, "crm")), lifetime="app")
    assert registry.root.agents["x"].content is get_as(registry, None).content is None
    assert get_as(registry, "acme").content is not None


def test_lookups_through_root_tie_nothing_but_still_follow_replacement(shared):
    shared.credentials.register("key", "old")
    shared.agents.register_factory("x", lambda: Box(shared.root.credentials["key"]), lifetime="app")
    assert get_as(shared, "acme") is get_as(shared, "globex")
    shared.credentials.register("key", "new", replace=True)
    assert get_as(shared, "acme").content == "new"


def test_a_tenant_can_wrap_the_apps_component():
    wrapper = Component(providers.Factory(lambda: Box(registry.root.agents["x"])), lifetime="tenant")
    registry = Registry(tenants={"acme": Tenant(agents={"x": wrapper})})
    registry.agents.register_factory("x", Box, lifetime="app")
    assert get_as(registry, "acme").content is get_as(registry, None)
    assert get_as(registry, "acme") is get_as(registry, "acme")


@pytest.mark.parametrize("how", ["child run", "override", "run's registry", "other registry", "thread", "snapshot"])
def test_a_factory_cannot_smuggle_a_tenants_key_into_a_shared_instance(shared, tenants, how):
    other, runs = Registry(tenants=tenants), []

    def smuggle():
        if how == "child run":
            with shared.run():
                return shared.credentials["key"]
        if how == "snapshot":
            return shared.snapshot().tenant
        if how == "override":
            with shared.override(tools={"x": 1}, create=True):
                return shared.credentials["key"]
        if how == "thread":
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(contextvars.copy_context().run, shared.credentials.get, "key").result()
        return (other if how == "other registry" else runs[-1]).credentials["key"]

    shared.agents.register_factory("x", smuggle, lifetime="app")
    for tenant in ("acme", "globex"):
        with other.run(tenant=tenant), shared.run(tenant=tenant) as run, shared.run():
            runs.append(run)
            assert shared.agents["x"].startswith(tenant)


@pytest.mark.anyio
async def test_a_factory_that_invokes_a_tool_is_not_shared(shared):
    async def make():
        return await shared.tools.invoke("key")

    shared.tools.register("key", lambda: shared.credentials["key"])
    shared.agents.register_factory("x", make, lifetime="app")
    for tenant in ("acme", "globex"):
        async with shared.run(tenant=tenant):
            assert (await shared.agents.aget("x")).startswith(tenant)


def test_a_shared_instance_keeps_nothing_of_the_request_that_built_it(shared, ledger):
    shared.agents.register("x", providers.Factory(ledger.sync("x"), part=Ref("graph:y")), lifetime="app")
    shared.graphs.register_factory("y", ledger.sync("y"))
    secret = Box()
    get_as(shared, "acme", configurable={"secret": secret}, tools={"mine": secret})
    gone, secret = weakref.ref(secret), None
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize("lifetime", ["run", "tenant", "app"])
def test_racing_threads_build_once(shared, lifetime):
    built, together = [], threading.Barrier(8)

    def slow():
        built.append(1)
        threading.Event().wait(0.02)
        return Box()

    def look(run):
        together.wait()
        return run.agents.get("x")

    shared.agents.register_factory("x", slow, lifetime=lifetime)
    with shared.run(tenant="acme") as run, ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(look, [run] * 8))) == 1
    assert built == [1]


class Slow:
    """An async factory that waits to be released."""

    def __init__(self):
        self.calls, self.release, self.failures = 0, anyio.Event(), []

    async def __call__(self, *parts):
        self.calls += 1
        await self.release.wait()
        if self.failures:
            raise self.failures.pop()
        return Box(parts)


@pytest.mark.anyio
async def test_racing_tenants_build_an_untouched_component_once(shared):
    shared.agents.register_factory("x", slow := Slow(), lifetime="app")
    got = []

    async def request(tenant):
        async with shared.run(tenant=tenant):
            got.append(await shared.agents.aget("x"))

    async with anyio.create_task_group() as group:
        for tenant in ["acme", "globex"] * 5:
            group.start_soon(request, tenant)
        await anyio.wait_all_tasks_blocked()
        slow.release.set()
    assert (slow.calls, len(got), len(set(got))) == (1, 10, 1)


@pytest.mark.anyio
async def test_one_tenants_slow_build_does_not_hold_up_anothers(shared):
    shared.stores.register("crm", providers.Factory(slow := Slow(), Ref("credential:key")), lifetime="tenant")
    shared.agents.register("x", providers.Factory(Box, Ref("store:crm")), lifetime="app")

    async def request(tenant):
        async with shared.run(tenant=tenant):
            assert (await shared.agents.aget("x")).content.content[0].startswith(tenant)

    async with anyio.create_task_group() as group:
        for tenant in ["acme", "globex"] * 3:
            group.start_soon(request, tenant)
        await anyio.wait_all_tasks_blocked()
        assert slow.calls == 2
        slow.release.set()
    assert slow.calls == 2


@pytest.mark.anyio
@pytest.mark.parametrize("ending", ["cancelled", "fails"])
@pytest.mark.parametrize("is_generator", [False, True])
async def test_when_the_first_of_five_waiters_is_lost_the_others_get_an_instance(registry, ending, is_generator):
    slow, got, first = Slow(), [], anyio.CancelScope()

    async def generator():
        yield await slow()

    async def look(scope):
        with scope, contextlib.suppress(OSError):
            got.append(await registry.agents.aget("x"))

    registry.agents.register_factory("x", generator if is_generator else slow, lifetime="app")
    async with registry, anyio.create_task_group() as group:
        for scope in [first, *(anyio.CancelScope() for _ in range(4))]:
            group.start_soon(look, scope)
            await anyio.wait_all_tasks_blocked()
        if ending == "cancelled":
            first.cancel()
            await anyio.wait_all_tasks_blocked()
        else:
            slow.failures.append(OSError())
        slow.release.set()
    assert (len(got), len(set(got)), slow.calls) == (4, 1, 2)


@pytest.mark.anyio
async def test_a_cycle_that_two_tasks_enter_from_both_ends_raises_and_does_not_hang(registry):
    release, errors = anyio.Event(), []

    async def needs(name):
        await release.wait()
        return await registry.agents.aget(name)

    async def look(name):
        with pytest.raises(DependencyCycle) as raised:
            await registry.agents.aget(name)
        errors.append(raised.value)

    registry.agents.register("a", providers.Factory(needs, "b"), lifetime="app")
    registry.agents.register("b", providers.Factory(needs, "a"), lifetime="app")
    with anyio.fail_after(5):
        async with anyio.create_task_group() as group:
            group.start_soon(look, "a")
            group.start_soon(look, "b")
            await anyio.wait_all_tasks_blocked()
            release.set()
    assert len(errors) == 2


@pytest.mark.anyio
async def test_get_never_blocks_the_loop_on_a_build_that_needs_the_loop(registry):
    registry.stores.register_factory("slow", slow := Slow(), lifetime="app")
    registry.agents.register("x", providers.Factory(Box, Ref("store:slow")), lifetime="app")
    async with anyio.create_task_group() as group:
        group.start_soon(registry.agents.aget, "x")
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(TypeMismatch, match="aget"):
            registry.agents.get("x")
        slow.release.set()


@pytest.mark.anyio
async def test_a_build_that_a_replacement_overtakes_is_not_kept(registry):
    registry.models.register("fast", "old")
    registry.agents.register("x", providers.Factory(slow := Slow(), Ref("model:fast")), lifetime="app")

    async def request():
        async with registry.run():
            assert (await registry.agents.aget("x")).content == ("old",)

    async with anyio.create_task_group() as group:
        group.start_soon(request)
        await anyio.wait_all_tasks_blocked()
        registry.models.register("fast", "new", replace=True)
        slow.release.set()
    assert (await registry.agents.aget("x")).content == ("new",)
    registry.models.remove("fast")
    with pytest.raises(ComponentNotFound):
        await registry.agents.aget("x")


@pytest.mark.parametrize("lifetime", ["call", "run", "tenant"])
def test_a_tenant_stops_waiting_for_a_build_as_soon_as_it_turns_out_to_be_anothers(shared, lifetime):
    started, narrow, finish = threading.Event(), threading.Event(), threading.Event()

    def make():
        started.set()
        assert narrow.wait(5)
        tenant = shared.graphs["inner"].content.tenant
        assert tenant == "globex" or finish.wait(5)
        return tenant

    shared.graphs.register_factory("inner", take_config, lifetime=lifetime)
    shared.agents.register_factory("x", make, lifetime="app")
    with ThreadPoolExecutor(2) as pool:
        acme = pool.submit(get_as, shared, "acme")
        assert started.wait(5)
        globex = pool.submit(get_as, shared, "globex")
        narrow.set()
        assert globex.result(5) == "globex"
        finish.set()
        assert acme.result(5) == "acme"


def test_threads_that_switch_constantly_never_get_each_others_instances(shared):
    for lifetime in ("call", "run", "tenant"):
        shared.graphs.register_factory(lifetime, take_config, lifetime=lifetime)
        shared.agents.register(lifetime, providers.Factory(Box, Ref(f"graph:{lifetime}")), lifetime="app")

    def requests(number):
        tenant = ["acme", "globex"][number % 2]
        for turn in range(300):
            with shared.run(tenant=tenant, user=f"{number} {turn}") as run:
                assert shared.agents["call"].content.content is shared.agents["run"].content.content is run.config
                assert shared.agents["tenant"].content.content.tenant == tenant
            if turn % 10 == 0:
                shared.tenants.invalidate(tenant)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(requests, range(8)))
    finally:
        sys.setswitchinterval(interval)


def falls_back(registry):
    with contextlib.suppress(ScopeError):
        registry.stores.get("of_the_user")


@pytest.mark.anyio
@pytest.mark.parametrize(
    "ties",
    [
        lambda registry: registry.tools.invoke("vault"),
        lambda registry: registry.agents.invoke("vault"),
        lambda registry: anyio.to_thread.run_sync(registry.snapshot),
        lambda registry: anyio.to_thread.run_sync(falls_back, registry),
    ],
)
async def test_a_requests_session_does_not_commit_with_the_agent_that_asked_first(shared, ledger, ties):
    async def address():
        await ties(shared)

    async def agent(input):
        return await shared.stores.aget("session")

    shared.tools.register("vault", lambda: "address")
    shared.agents.register("vault", lambda input: "address")
    shared.agents.register("desk", agent)
    shared.stores.register_factory("of_the_user", object, lifetime="user")
    shared.stores.register_factory("address", address, lifetime="tenant")
    shared.stores.register(
        "session", providers.Factory(ledger.sync("session"), at=Ref("store:address")), lifetime="run"
    )
    with pytest.raises(KeyError) as raised:
        async with shared.run(tenant="acme"):
            assert await shared.agents.invoke("desk") is await shared.stores.aget("session")
            raise KeyError
    assert ledger.errors == [("session", raised.value)]


@pytest.mark.anyio
@pytest.mark.parametrize(
    "adds",
    [{"configurable": {"zone": "b"}}, {"credentials": {"key": "b"}}, {"thread_id": "b"}, {"tools": {"b": print}}],
)
async def test_what_an_agent_has_tied_stays_in_the_child_run_that_adds_something(shared, adds):
    async def client():
        return [await shared.tools.invoke("vault")]

    async def agent(input):
        return await shared.stores.aget("client")

    shared.tools.register("vault", lambda: "address")
    shared.agents.register("desk", agent)
    shared.stores.register_factory("client", client, lifetime="run")
    async with shared.run(tenant="acme"):
        async with shared.run(**adds):
            assert (inner := await shared.agents.invoke("desk")) is await shared.stores.aget("client")
        assert await shared.agents.invoke("desk") is not inner


@pytest.mark.anyio
@pytest.mark.parametrize("by", ["tenant", "user", "credential", "invocation"])
async def test_those_whose_instances_are_known_to_differ_do_not_build_in_turns(by):
    registry, building, go_on = Registry(lambda id: Tenant(credentials={"key": id})), [], anyio.Event()

    async def connect():
        building.append(1)
        registry.stores.get("region")
        if len(building) > 1:
            await go_on.wait()
        assert "session" in registry.stores
        return await registry.tools.invoke("key") if by == "invocation" else registry.credentials.get("key")

    def token(config: RunConfig):
        return config.user

    async def request(name):
        options = {"tenant": {}, "user": {"user": name}, "credential": {"credentials": {"key": name}}, "invocation": {}}
        async with registry.run(tenant=name if by in ("tenant", "invocation") else "acme", **options[by]):
            assert (await registry.agents.aget("desk")).content == name

    if by == "user":
        registry = Registry({"acme": Tenant(stores={"region": "eu"})})
        registry.credentials.register_factory("key", token, lifetime="user")
    registry.stores.register("region", "us")
    registry.tools.register("key", lambda: registry.credentials.get("key"))
    registry.stores.register_factory("session", Box, lifetime="run")
    registry.stores.register_factory("crm", connect, lifetime="app")
    registry.agents.register("desk", providers.Factory(Box, Ref("store:crm")), lifetime="app")
    await request("first")
    async with anyio.create_task_group() as group:
        for name in "aabbcc":
            group.start_soon(request, name)
        with anyio.fail_after(10):
            while len(building) < (expected := 4 if by in ("tenant", "user") else 7):
                await anyio.sleep(0.001)
        go_on.set()
    assert len(building) == expected


@pytest.mark.anyio
@pytest.mark.parametrize("arrives", ["before the lookup", "after the lookup"])
async def test_a_tenant_with_its_own_key_does_not_wait_for_the_first_build_on_the_apps(arrives):
    registry, keys = Registry({"own": Tenant(credentials={"key": "own"}), "a": Tenant(), "b": Tenant()}), []
    may_look_up, may_finish, served = anyio.Event(), anyio.Event(), []

    async def connect():
        await may_look_up.wait()
        keys.append(key := registry.credentials.get("key"))
        await (may_finish.wait() if key == "app" else anyio.lowlevel.checkpoint())
        return key

    async def request(tenant):
        async with registry.run(tenant=tenant):
            served.append(await registry.stores.aget("crm"))

    registry.credentials.register("key", "app")
    registry.stores.register_factory("crm", connect, lifetime="app")
    if arrives == "after the lookup":
        may_look_up.set()
    async with anyio.create_task_group() as group:
        for tenant in ("a", "own", "own", "b"):
            group.start_soon(request, tenant)
            await anyio.wait_all_tasks_blocked()
        may_look_up.set()
        await anyio.wait_all_tasks_blocked()
        may_finish.set()
    assert (served, keys) == (["own", "own", "app", "app"], ["app", "own"])


@pytest.mark.anyio
async def test_tenants_that_replace_nothing_build_once_although_another_has_its_own():
    registry, slow, got = Registry({"own": Tenant(stores={"url": "own"}), "a": Tenant(), "b": Tenant()}), Slow(), []

    async def connect():
        if registry.stores.get("url") != "own":
            await slow()
        return Box()

    async def request(tenant):
        async with registry.run(tenant=tenant):
            got.append(await registry.stores.aget("crm"))

    registry.stores.register("url", "the app's")
    registry.stores.register_factory("crm", connect, lifetime="app")
    await request("own")
    async with anyio.create_task_group() as group:
        for tenant in "ab":
            group.start_soon(request, tenant)
        await anyio.wait_all_tasks_blocked()
        slow.release.set()
    assert (slow.calls, len(set(got))) == (1, 2)


def test_a_tenants_first_build_does_not_look_up_the_names_of_all_earlier_tenants(monkeypatch):
    def client(config: RunConfig):
        return f"key_{config.tenant}" in registry.credentials

    registry, answer, asked = Registry(lambda id: Tenant()), Table.answer, []
    monkeypatch.setattr(Table, "answer", lambda table, question: asked.append(question) or answer(table, question))
    registry.stores.register_factory("client", client, lifetime="tenant")
    for number in range(10):
        asked.clear()
        with registry.run(tenant=f"t{number}"):
            registry.stores.get("client")
    assert {each for each in asked if "key_" in each} == {"credential:key_t8", "credential:key_t9"}
