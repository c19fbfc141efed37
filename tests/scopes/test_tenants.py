import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anyio
import pytest
from dependency_injector import providers

from agentroster import Component, Ref, Registry, Tenant
from agentroster.errors import InvalidDefinition, ScopeError, UnknownTenant


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("agentroster._scopes.tenants.monotonic", lambda: clock.now)
    return clock


class Directory:
    """A function for `tenants` that makes new objects at each call, as one that reads a database does."""

    def __init__(self, ledger):
        self.keys, self.loads, self.open = {"acme": "a", "globex": "g", "initech": "i"}, [], ledger.sync("crm")

    def __call__(self, id):
        self.loads.append(id)
        if id not in self.keys:
            return None
        crm = Component(providers.Factory(self.open, key=Ref("credential:key")), lifetime="tenant")
        return Tenant(credentials={"key": self.keys[id]}, stores={"crm": crm}, deny={"tools": ["x"]})


@pytest.fixture
def directory(ledger):
    return Directory(ledger)


def crm(registry, tenant):
    with registry.run(tenant=tenant):
        return registry.stores.get("crm")


def test_the_defaults():
    tenants = Registry()._app.tenants
    assert (tenants.max_age, tenants.max_tenants) == (300, 1000)


def test_a_tenant_reloads_after_max_age_and_keeps_its_instances_if_unchanged(directory, ledger, clock):
    registry = Registry(tenants=directory)
    first = crm(registry, "acme")
    clock.now = 299
    assert (crm(registry, "acme") is first, directory.loads) == (True, ["acme"])
    clock.now = 300
    assert (crm(registry, "acme") is first, directory.loads) == (True, ["acme"] * 2)
    directory.keys["acme"], clock.now = "rotated", 600
    assert (crm(registry, "acme")["key"], ledger.settle()) == ("rotated", ["crm"])


def test_invalidate_loads_afresh_while_runs_in_flight_keep_what_they_have(directory, ledger):
    registry = Registry(tenants=directory)
    with registry.run(tenant="acme") as old:
        first = old.stores["crm"]
        directory.keys["acme"] = "rotated"
        registry.tenants.invalidate("acme")
        with registry.run(tenant="acme", parent=None) as new:
            assert new.stores["crm"]["key"] == "rotated"
        with registry.run() as child:
            assert child.stores["crm"] is first
        assert ledger.settle() == []
    assert ledger.settle() == ["crm"]


def test_a_deleted_tenant_is_unknown_and_never_the_app(directory, ledger, clock):
    registry = Registry(tenants=directory)
    registry.stores.register("crm", "the app's")
    crm(registry, "acme")
    del directory.keys["acme"]
    clock.now = 300
    with pytest.raises(UnknownTenant):
        crm(registry, "acme")
    assert (registry.tenants.loaded(), ledger.settle()) == ([], ["crm"])


def test_a_change_to_a_dict_of_tenants_counts_at_the_next_run(shared, tenants):
    for tenant in tenants:
        with shared.run(tenant=tenant):
            pass
    tenants["globex"] = Tenant(credentials={"key": "rotated"})
    del tenants["acme"]
    with shared.run(tenant="globex"):
        assert shared.credentials["key"] == "rotated"
    with pytest.raises(UnknownTenant), shared.run(tenant="acme"):
        pass


def test_the_least_recently_used_tenant_is_evicted_beyond_max_tenants(directory, ledger):
    registry = Registry(tenants=directory, max_tenants=2)
    for tenant in ("acme", "globex", "acme", "initech"):
        crm(registry, tenant)
    assert (registry.tenants.loaded(), ledger.settle()) == (["acme", "initech"], ["crm"])


def test_an_idle_tenant_is_evicted_and_a_busy_one_is_not(directory, ledger, clock):
    registry = Registry(tenants=directory, max_idle=60)
    crm(registry, "acme")
    with registry.run(tenant="globex"):
        clock.now = 61
        crm(registry, "initech")
    assert (registry.tenants.loaded(), ledger.settle()) == (["globex", "initech"], ["crm"])


def test_an_evicted_tenant_leaves_nothing_behind():
    class Key: ...

    keys = weakref.WeakSet()

    def load(id):
        keys.add(key := Key())
        return Tenant(credentials={"key": key})

    registry = Registry(tenants=load, max_tenants=1)
    registry.stores.register("crm", providers.Factory(dict, key=Ref("credential:key")), lifetime="app")
    for number in range(20):
        crm(registry, str(number))
    gc.collect()
    assert len(keys) == 1


def test_an_evicted_tenants_failing_teardown_does_not_fail_anothers_run(ledger, caplog):
    registry = Registry(tenants=lambda id: Tenant(), max_tenants=1)
    registry.stores.register_factory("crm", ledger.sync("crm", OSError()), lifetime="tenant")
    crm(registry, "acme")
    with registry.run(tenant="globex"):
        ledger.settle()
        assert "OSError" in caplog.text


def test_racing_threads_load_a_tenant_once(directory):
    together = threading.Barrier(8)

    def slow(id):
        threading.Event().wait(0.02)
        return directory(id)

    def request(_):
        together.wait()
        return id(crm(registry, "acme"))

    registry = Registry(tenants=slow)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(request, range(8)))) == 1
    assert directory.loads == ["acme"]


@pytest.mark.anyio
@pytest.mark.parametrize("invalidated", [False, True])
async def test_racing_tasks_load_once_unless_it_is_invalidated_meanwhile(directory, invalidated):
    release, keys = anyio.Event(), []

    async def load(id):
        tenant = directory(id)
        await release.wait()
        return tenant

    async def request():
        async with registry.run(tenant="acme"):
            keys.append(registry.credentials["key"])

    registry = Registry(tenants=load)
    async with anyio.create_task_group() as group:
        for _ in range(5):
            group.start_soon(request)
        await anyio.wait_all_tasks_blocked()
        if invalidated:
            directory.keys["acme"] = "rotated"
            registry.tenants.invalidate("acme")
        release.set()
    assert (keys, len(directory.loads)) == ((["rotated"] * 5, 2) if invalidated else (["a"] * 5, 1))


@pytest.mark.anyio
async def test_an_async_loader_needs_async_with_whether_or_not_the_tenant_is_loaded():
    async def load(id):
        return Tenant()

    registry = Registry(tenants=load)
    for _ in range(2):
        with pytest.raises(ScopeError, match="async with"), registry.run(tenant="acme"):
            pass
        async with registry.run(tenant="acme"):
            with registry.run() as child:
                assert child.config.tenant == "acme"


def test_a_loader_that_fails_is_tried_again(clock):
    answers = [Tenant(), {"credentials": {}}]
    registry = Registry(tenants=lambda id: answers.pop())
    with pytest.raises(InvalidDefinition, match="not a Tenant"), registry.run(tenant="acme"):
        pass
    clock.now = 1
    with registry.run(tenant="acme"):
        assert registry.tenants.loaded() == ["acme"]


def test_a_loader_does_not_run_inside_the_callers_tenant():
    def load(id):
        with pytest.raises(ScopeError, match="outside any run"):
            registry.config.tenant  # noqa: B018
        return Tenant()

    registry = Registry(tenants=load)
    with registry.run(tenant="acme"), registry.run(tenant="globex"):
        assert registry.tenants.loaded() == ["acme", "globex"]


def test_invalidate_here_tells_no_other_worker(shared):
    told = []
    shared._app.tenants.on_invalidate.append(lambda tenant, user, thread_id: told.append(tenant))
    for invalidate in (shared.tenants.invalidate_here, shared.tenants.invalidate):
        with shared.run(tenant="acme"):
            invalidate("acme")
        assert shared.tenants.loaded() == []
    assert told == ["acme"]


def test_an_evicted_tenant_closes_only_after_the_last_of_its_runs(shared, ledger):
    shared.stores.register_factory("client", ledger.sync("client"), lifetime="tenant")
    with shared.run(tenant="acme") as slow:
        client = slow.stores["client"]
        with shared.run(tenant="acme", parent=None):
            shared.tenants.invalidate("acme")
        assert ledger.settle() == []
        assert slow.stores["client"] is client
    assert ledger.settle() == ["client"]
