"""The sharing rule, where a factory of one registry looks into another. `shared` has the tenants."""

import contextvars
import gc
import itertools
import weakref
from contextlib import nullcontext

import anyio
import pytest
from dependency_injector import providers

from agentroster import Component, Components, Ref, Registry, RegistryContainer, Required, Tenant

KEYS = {"acme": "acme-key-123", "globex": "globex-key-456"}


class Client:
    def __init__(self, key):
        self.key = key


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
    assert ledger.settle() == ["client"] * 3
    gc.collect()
    assert [each() is not None for each in clients] == [False, False, False, True]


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
def test_what_is_built_on_the_other_root_is_shared_until_that_changes(registry, shared, monkeypatch, change):
    def token():
        return registry.stores.get("client").key

    def set_clock(now):
        for module in ("expiry", "visits"):
            monkeypatch.setattr(f"agentroster._scopes.{module}.monotonic", lambda: now)

    set_clock(0)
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
