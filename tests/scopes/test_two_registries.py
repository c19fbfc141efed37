"""The sharing rule, where a factory of one registry looks into another. `shared` has the tenants."""

import contextvars
import gc
import itertools
import threading
import time
import tracemalloc
import weakref
from contextlib import nullcontext, suppress

import anyio
import pytest
from dependency_injector import providers

from agentroster import Component, Components, Ref, Registry, RegistryContainer, Required, Tenant

KEYS = {"acme": "acme-key-123", "globex": "globex-key-456"}


class Client:
    def __init__(self, key):
        self.key = key


@pytest.fixture
def set_clock(monkeypatch):
    def set_clock(now):
        for module in ("expiry", "visits"):
            monkeypatch.setattr(f"agentroster._scopes.{module}.monotonic", lambda: now)

    set_clock(0)
    return set_clock


@pytest.mark.parametrize("through", ["itself", "a dependent", "the root", "a third registry", "the third's root"])
@pytest.mark.parametrize("lifetime", ["app", "run"])
@pytest.mark.parametrize("own_run", ["none", "outside", "inside", "outside, within acme"])
def test_each_tenant_of_the_other_registry_gets_its_own_key(registry, shared, own_run, lifetime, through):
    if lifetime == "run" and (own_run == "none" or "root" in through):
        lifetime = "call"
    third = Registry()
    registry.stores.register_factory("key", lambda: [shared.credentials.get("key")], lifetime=lifetime)
    registry.stores.register("client", providers.Factory(Client, Ref("store:key")), lifetime=lifetime)
    third.stores.register_factory("near", lambda: registry.stores.get("key"), lifetime="app")
    third.stores.register_factory("far", lambda: registry.root.stores.get("key"), lifetime="app")
    get = {
        "itself": lambda: registry.stores.get("key"),
        "a dependent": lambda: registry.stores.get("client").key,
        "the root": lambda: registry.root.stores.get("key"),
        "a third registry": lambda: third.stores.get("near"),
        "the third's root": lambda: third.stores.get("far"),
    }[through]
    with (
        shared.run(tenant="acme") if "within" in own_run else nullcontext(),
        registry.run() if own_run.startswith("outside") else nullcontext(),
    ):
        for is_warm, (tenant, key) in itertools.product([False, True], KEYS.items()):
            with shared.run(tenant=tenant, parent=None), registry.run() if own_run == "inside" else nullcontext():
                if is_warm:
                    registry.stores.get("key")
                assert (first := get()) == [key]
                assert get() is first or lifetime == "call"


def test_a_nested_container_builds_on_each_tenants_key():
    class Crm(RegistryContainer):
        key = providers.Dependency()
        stores = Components(client=Component(providers.Factory(Client, key), lifetime="app"))

    class App(RegistryContainer):
        credentials = Components(key=Required())
        crm = providers.Container(Crm, key=credentials["key"])
        tenants = providers.Object({name: Tenant(credentials={"key": key}) for name, key in KEYS.items()})

    app = App()
    for tenant, key in KEYS.items():
        with app.registry().run(tenant=tenant):
            assert app.crm.stores["client"]().key == key


def test_a_key_does_not_come_back_through_the_root_of_another_registry(registry, shared):
    registry.stores.register_factory("key", lambda: shared.credentials.get("key"), lifetime="app")
    shared.stores.register_factory("client", lambda: Client(registry.root.stores.get("key")), lifetime="app")
    for tenant, key in KEYS.items():
        with shared.run(tenant=tenant):
            assert registry.stores.get("key") == shared.stores.get("client").key == key


def test_a_run_that_is_not_current_serves_nobody_else(registry, shared):
    runs, keys = [], []
    registry.stores.register_factory("key", lambda: runs[-1].credentials.get("key"), lifetime="app")
    with shared.run(tenant="acme") as acme, shared.run(tenant="globex") as globex:
        for run in (acme, globex):
            runs.append(run)
            keys.append(contextvars.Context().run(registry.stores.get, "key"))
    assert keys == list(KEYS.values())


def test_what_was_built_for_a_run_that_has_ended_is_closed_and_let_go(registry, shared, ledger):
    def client():
        yield from ledger.sync("client")(client=Client(shared.credentials.get("key")))

    registry.stores.register_factory("client", client, lifetime="app")
    clients = []
    for tenant in [*KEYS] * 2:
        with shared.run(tenant=tenant):
            clients.append(weakref.ref(registry.stores.get("client")["client"]))
    assert ledger.closed == ["client"] * 4
    gc.collect()
    assert [each() for each in clients] == [None] * 4


@pytest.mark.anyio
async def test_the_other_registrys_tenants_do_not_build_in_turns(registry, shared):
    building, go_on = [], anyio.Event()

    async def connect():
        building.append(1)
        if len(building) > 1:
            await go_on.wait()
        return shared.credentials.get("key")

    async def request(tenant):
        async with shared.run(tenant=tenant):
            assert await registry.stores.aget("key") == KEYS[tenant]

    registry.stores.register_factory("key", connect, lifetime="app")
    await request("acme")
    async with anyio.create_task_group() as group:
        for tenant in KEYS:
            group.start_soon(request, tenant)
        await anyio.wait_all_tasks_blocked()
        count = len(building)
        go_on.set()
    assert count == 3


@pytest.mark.parametrize("change", ["ttl", "replace", "override", "override everywhere", "DI override"])
def test_what_is_built_on_the_other_root_is_shared_until_that_changes(registry, shared, set_clock, change):
    def token():
        return registry.stores.get("client").key

    secret = providers.Factory(iter(["first", "second"]).__next__)
    shared.credentials.register("secret", secret, lifetime="app", ttl=60)
    shared.credentials.register("token", providers.Factory(str, Ref("credential:secret")))
    registry.stores.register_factory("client", lambda: Client(shared.root.credentials.get("token")), lifetime="app")
    first = registry.stores.get("client")
    shared.stores.register("unrelated", 1)
    with shared.run(tenant="acme"), registry.run():
        assert registry.stores.get("client") is first
    if "override" in change:
        everywhere = "everywhere" in change
        with (
            secret.override("fake")
            if "DI" in change
            else shared.override(credentials={"secret": "fake"}, everywhere=everywhere)
        ):
            assert token() == "fake"
        assert registry.stores.get("client") is first
    elif change == "ttl":
        set_clock(61)
        assert token() == "second"
    else:
        shared.credentials.register("secret", "new", replace=True)
        assert token() == "new"


@pytest.mark.anyio
async def test_agents_under_two_runs_of_another_registry_share_nothing_that_has_read_it(registry, shared):
    async def agent(input):
        return registry.stores.get("key")

    registry.agents.register("desk", agent)
    registry.stores.register_factory("key", lambda: shared.credentials.get("key"), lifetime="run")
    async with registry.run():
        for tenant, key in (("acme", "acme-key-123"), ("globex", "globex-key-456")):
            async with shared.run(tenant=tenant):
                assert await registry.agents.invoke("desk") == key


@pytest.mark.parametrize("through", ["itself", "a shared client"])
def test_a_ttl_in_the_other_registry_gives_a_run_no_second_transaction(registry, shared, ledger, set_clock, through):
    def token():
        return shared.root.credentials.get("token")

    def session():
        yield from ledger.sync("session")(token=token() if through == "itself" else registry.stores.get("client").key)

    shared.credentials.register_factory("token", iter(["first", "second"]).__next__, lifetime="app", ttl=60)
    registry.stores.register_factory("client", lambda: Client(token()), lifetime="app")
    registry.stores.register_factory("session", session, lifetime="run")
    registry.stores.register("users", providers.Factory(Client, Ref("store:session")), lifetime="app")
    with registry.run():
        first = registry.stores.get("session")
        set_clock(61)
        assert registry.stores.get("session") is first
        assert registry.stores.get("users") is registry.stores.get("users")
        assert registry.stores.get("client").key == "second"
    with registry.run():
        assert registry.stores.get("session")["token"] == "second"


def test_the_runs_of_a_registry_that_nobody_looked_into_change_nothing(registry, shared):
    vault = Registry()
    vault.credentials.register("secret", "of the app")
    registry.stores.register_factory("client", lambda: Client(vault.root.credentials.get("secret")), lifetime="app")
    clients = []
    for tenant in KEYS:
        with shared.run(tenant=tenant):
            clients.append(registry.stores.get("client"))
    assert clients[0] is clients[1] is registry.stores.get("client")


@pytest.mark.parametrize("asker", ["the tenants' registry", "a third"])
def test_a_key_does_not_come_back_through_a_call_with_arguments(registry, shared, asker):
    asking = Registry() if asker == "a third" else shared
    registry.stores.register_factory("key", lambda: shared.credentials.get("key"), lifetime="app")
    registry.stores.register("headers", providers.Factory(dict, key=Ref("store:key")))
    client = providers.Factory(lambda: registry.root.stores.create("headers", accept="json"))
    asking.stores.register("client", client, lifetime="app")
    for tenant, key in KEYS.items():
        with shared.run(tenant=tenant):
            assert registry.stores.get("key") == asking.stores.get("client")["key"] == key


@pytest.mark.parametrize("asker", ["the first", "a third"])
def test_a_fake_does_not_stay_in_what_was_built_on_a_cached_instance_of_another_registry(registry, shared, asker):
    asking = shared if asker == "the first" else Registry()
    shared.stores.register("url", "real")
    registry.stores.register_factory("pool", lambda: shared.root.stores.get("url"), lifetime="app")
    asking.stores.register_factory("client", lambda: registry.root.stores.get("pool"), lifetime="app")
    with shared.override(stores={"url": "fake"}):
        assert registry.root.stores.get("pool") == asking.root.stores.get("client") == "fake"
    assert asking.root.stores.get("client") == "real"


@pytest.mark.parametrize("ends_by", ["its block", "its response", "an error"])
@pytest.mark.parametrize(("own_run", "lifetime"), [(False, "app"), (True, "app"), (True, "run"), (True, "call")])
def test_what_is_tied_to_a_run_of_the_other_registry_closes_with_it(
    registry, shared, ledger, own_run, lifetime, ends_by
):
    def client():
        yield from ledger.sync("client")(client=Client(shared.stores.get("session")))

    shared.stores.register_factory("session", ledger.sync("session"), lifetime="run")
    registry.stores.register_factory("client", client, lifetime=lifetime)
    with registry.run() if own_run else nullcontext():
        request = shared.run(tenant="acme")
        with suppress(OSError), request:
            first = weakref.ref(registry.stores.get("client")["client"])
            if ends_by == "an error":
                raise OSError
            if ends_by == "its response":
                request.settle_sync(None)
                assert registry.stores.get("client")["client"].key is shared.stores.get("session")
        assert ledger.closed == ["client", "session"] * (2 if ends_by == "its response" else 1)
        assert [name for name, _ in ledger.errors] == (["client", "session"] if ends_by == "an error" else [])
        ledger.errors.clear()
        del request
        gc.collect()
        assert first() is None


def test_a_long_run_of_the_other_registry_keeps_nothing_of_the_runs_inside_it(registry, shared):
    registry.stores.register_factory("client", lambda: Client(shared.credentials.get("key")), lifetime="run")
    with shared.run(tenant="acme"):
        with registry.run():
            client = weakref.ref(registry.stores.get("client"))
        gc.collect()
        assert client() is None


def test_a_long_run_lets_go_of_what_it_built_on_runs_that_were_not_current(registry, shared):
    clients = []
    registry.stores.register_factory("client", lambda: Client(run.credentials.get("key")), lifetime="run")
    with registry.run():
        for tenant in KEYS:
            context, block = contextvars.Context(), shared.run(tenant=tenant)
            run = context.run(block.__enter__)
            clients.append(weakref.ref(registry.stores.get("client")))
            context.run(block.__exit__, None, None, None)
        gc.collect()
        assert [each() is not None for each in clients] == [False, True]


@pytest.mark.parametrize("change", ["ttl", "replace"])
@pytest.mark.parametrize("lifetime", ["call", "app"])
def test_a_change_to_what_the_other_registrys_factory_has_looked_up_applies(
    registry, shared, set_clock, lifetime, change
):
    secret = "first" if change == "replace" else providers.Factory(iter(["first", "second"]).__next__)
    shared.credentials.register("secret", secret, **({} if change == "replace" else {"lifetime": "app", "ttl": 60}))
    shared.credentials.register_factory("token", lambda: shared.root.credentials.get("secret"), lifetime=lifetime)
    registry.stores.register_factory("client", lambda: Client(shared.root.credentials.get("token")), lifetime="app")
    shared.root.credentials.get("token")
    assert registry.stores.get("client") is registry.stores.get("client")
    if change == "ttl":
        set_clock(61)
    else:
        shared.credentials.register("secret", "second", replace=True)
    assert registry.stores.get("client").key == "second"


def test_many_paths_to_one_lookup_in_another_registry_take_no_more_memory_than_their_nodes(registry):
    other = Registry()
    other.stores.register_factory("client", object, lifetime="app")
    for side in "ab":
        registry.stores.register_factory(f"{side}0", lambda: other.root.stores.get("client"), lifetime="run")
    for depth, side in itertools.product(range(15), "ab"):
        pair = providers.Factory(lambda *both: None, Ref(f"store:a{depth}"), Ref(f"store:b{depth}"))
        registry.stores.register(f"{side}{depth + 1}", pair, lifetime="run")
    with registry.run():
        registry.stores.get("a15")
    tracemalloc.start()
    try:
        with registry.run():
            registry.stores.get("a15")
            assert tracemalloc.get_traced_memory()[1] < 300_000
    finally:
        tracemalloc.stop()


def closing(log, name, needs=lambda: None):
    def factory():
        needs()
        try:
            yield object()
        finally:
            time.sleep(0.02 if name != "pool" else 0)  # so that a teardown which does not wait gets ahead
            log.append(name)

    return factory


@pytest.mark.parametrize("how", ["expires", "is replaced", "is a fake", "closes with its registry"])
@pytest.mark.parametrize("is_noticed", [False, True])
def test_what_is_built_through_another_registrys_root_closes_first(set_clock, how, is_noticed):
    platform, plugin, log = Registry(), Registry(), []
    pool = closing(log, "pool")
    platform.stores.register_factory("pool", pool, lifetime="app", ttl=10)
    exporter = closing(log, "exporter", lambda: platform.root.stores.get("pool"))
    plugin.stores.register_factory("exporter", exporter, lifetime="app")
    batcher = closing(log, "batcher", lambda: plugin.stores.get("exporter"))
    plugin.stores.register_factory("batcher", batcher, lifetime="app")
    fake = platform.override(everywhere=True, stores={"pool": providers.Factory(pool)})
    with plugin, platform, fake if how == "is a fake" else nullcontext(), plugin.run():
        plugin.stores.get("batcher")
        if how == "expires":
            set_clock(11)
        elif how == "is replaced":
            platform.stores.register_factory("pool", pool, lifetime="app", replace=True)
        platform.stores.get("pool")
        if is_noticed:
            plugin.stores.get("batcher")
        time.sleep(0.1)
        assert log == []
    counts = [[log[:end].count(name) for name in ("batcher", "exporter", "pool")] for end in range(len(log) + 1)]
    assert all(batchers >= exporters for batchers, exporters, _ in counts)
    assert log.index("exporter") < log.index("pool")
    assert counts[-1][1] == (2 if is_noticed and how in ("expires", "is replaced") else 1)


def test_what_has_waited_for_another_registrys_run_closes_when_that_ends():
    platform, plugin, has_closed = Registry(), Registry(), threading.Event()

    def pool():
        yield
        has_closed.set()

    platform.stores.register_factory("pool", pool, lifetime="app")
    plugin.stores.register_factory("session", lambda: platform.root.stores.get("pool"), lifetime="run")
    with plugin.run():
        plugin.stores.get("session")
        platform.stores.register("pool", "another", replace=True)
        assert not has_closed.wait(0.1)
    assert has_closed.wait(10)


@pytest.mark.anyio
@pytest.mark.parametrize("asker", ["a factory", "an agent"])
async def test_a_connection_for_another_registrys_factory_closes_after_what_that_has_built(shared, asker):
    plugin, log = Registry(), []
    shared.stores.register_factory("pool", closing(log, "pool"))
    exporter = closing(log, "exporter", lambda: shared.stores.get("pool"))
    plugin.stores.register_factory("exporter", exporter, lifetime="run")
    shared.stores.register_factory("service", lambda: plugin.stores.get("exporter"), lifetime="run")
    shared.agents.register("agent", lambda input: plugin.stores.get("exporter"))
    async with plugin.run(), shared.run(tenant="acme"):
        await (shared.stores.aget("service") if asker == "a factory" else shared.agents.invoke("agent"))
    assert log == ["exporter", "pool"]


@pytest.mark.anyio
@pytest.mark.parametrize("lifetime", ["user", "thread", "run"])
@pytest.mark.parametrize("asks", ["itself", "through a helper"])
async def test_one_tenants_narrow_key_does_not_make_the_others_build_apart(lifetime, asks):
    async def client():
        built.append(registry.get("credential:key" if asks == "itself" else "store:helper"))
        await anyio.sleep(0.01)

    async def request(tenant, user):
        async with registry.run(tenant=tenant, user=user, thread_id="t"):
            await registry.stores.aget("client")

    narrow = Component(providers.Factory(lambda: "narrow-key"), lifetime=lifetime)
    tenants = {"narrow": Tenant(credentials={"key": narrow}), "own": Tenant(credentials={"key": "own-key"})}
    for others, key in (["a", "b"], "app-key"), (["own"], "own-key"):
        registry, built = Registry({**tenants, "a": Tenant(), "b": Tenant()}), []
        registry.credentials.register("key", "app-key")
        registry.stores.register_factory("client", client, lifetime="app")
        registry.stores.register_factory("helper", lambda of=registry: of.credentials.get("key"))
        await request("narrow", "u")
        async with anyio.create_task_group() as group:
            for tenant, user in itertools.product(others, "uvw"):
                group.start_soon(request, tenant, user)
        assert built == ["narrow-key", key]
