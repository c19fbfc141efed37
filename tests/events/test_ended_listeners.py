"""A listener that has ended is freed, and the kinds that only it wanted are no longer reported."""

import gc
import weakref

import pytest

from agentroster import Component, EventFilter, Registry, Tenant


class Ear:
    def __init__(self):
        self.kinds = []

    def __call__(self, event):
        self.kinds.append(event.kind)


def use(registry, tenant="acme", **options):
    with registry.run(tenant=tenant, **options):
        registry.stores.get("db")


def of_a_run(registry, tenants, listener):
    use(registry, listeners={"ear": listener})


def of_a_tenant(registry, tenants, listener):
    tenants["brief"] = Tenant(listeners={"ear": listener})
    use(registry, "brief")
    del tenants["brief"]
    registry.tenants.invalidate("brief")


def of_an_override(registry, tenants, listener):
    with registry.override(listeners={"ear": listener}, create=True):
        use(registry)


def of_an_override_everywhere(registry, tenants, listener):
    with registry.override(listeners={"ear": listener}, create=True, everywhere=True):
        use(registry)


def removed(registry, tenants, listener):
    registry.listeners.register("ear", listener)
    use(registry, "idle")
    registry.listeners.remove("ear")


def replaced(registry, tenants, listener):
    registry.listeners.register("ear", listener)
    use(registry, "idle")
    registry.listeners.register("ear", print, filter=EventFilter("nothing"), replace=True)


@pytest.mark.parametrize("life", [of_a_run, of_a_tenant, of_an_override, of_an_override_everywhere, removed, replaced])
def test_an_ended_listener_costs_nothing_and_is_freed(life, monkeypatch):
    tenants = {"acme": Tenant(), "idle": Tenant()}
    registry, ear, drafts = Registry(tenants=tenants), Ear(), []
    registry.stores.register_factory("db", object, lifetime="app")
    gc.disable()  # the saving must not wait for the collector
    try:
        life(registry, tenants, Component(ear, filter=EventFilter(min_level="trace")))
        assert "registry.lookup_started" in ear.kinds
        use(registry)
        monkeypatch.setattr("agentroster._reporting.reporter.ScopedDraft", lambda *parts: drafts.append(parts))
        use(registry)
    finally:
        gc.enable()
    freed = weakref.ref(ear)
    del ear
    gc.collect()
    assert (drafts, freed()) == ([], None)


def test_a_live_listener_keeps_hearing_when_one_with_the_same_filter_ends():
    ear, filter = Ear(), EventFilter("my.event")
    registry = Registry(tenants={"acme": Tenant(listeners={"ear": Component(ear, filter=filter)})})
    with registry.run(listeners={"other": Component(Ear(), filter=filter)}):
        pass
    for _ in range(2):
        registry.emit("my.event")
        with registry.run(tenant="acme"):
            registry.emit("my.event")
    assert ear.kinds == ["my.event"] * 2


def test_the_apps_listener_hears_again_when_the_registry_is_opened_again(registry):
    registry.listeners.register("ear", ear := Ear(), filter=EventFilter("my.event", tags=["wanted"]))
    registry.close()
    registry.emit("my.event")
    with registry, registry.run(tags=["wanted"]):
        registry.emit("my.event")
    assert ear.kinds == ["my.event"]


def test_runs_with_filters_of_their_own_leave_none_behind(registry):
    def filters():
        gc.collect()
        return sum(type(each) is EventFilter for each in gc.get_objects())

    before = filters()
    for number in range(200):
        with registry.run(listeners={"ear": Component(Ear(), filter=EventFilter(f"my.{number}"))}):
            pass
    assert filters() - before < 5
