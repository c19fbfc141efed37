"""Runs that bring the same filters and names share what was worked out for them, and nothing else."""

import gc
import weakref
from contextlib import ExitStack

import pytest
from dependency_injector import providers

from agentroster import Ref, Registry, Tenant
from agentroster._names.tables import MAX_FILTERED, MAX_VARIANTS, Table


@pytest.fixture
def registry():
    registry = Registry(lambda id: Tenant(credentials={"key": f"{id}-key"}))
    for name in ("crm", "mail"):
        registry.stores.register(name, providers.Factory(lambda key: [key], Ref("credential:key")), lifetime="run")
    return registry


def visible(run):
    return [name for name in ("crm", "mail", "own") if name in run.stores]


def tables():
    gc.collect()
    return sum(type(each) is Table for each in gc.get_objects())


def test_each_run_has_its_own_filter_however_often_it_was_seen(registry):
    cases = [
        ({"allow": {"stores": ["crm"]}}, ["crm"]),
        ({"deny": {"stores": ["crm"]}}, ["mail"]),
        ({"deny": {"tools": ["crm"]}}, ["crm", "mail"]),
        ({"allow": {"stores": []}}, []),
        ({"allow": {}}, ["crm", "mail"]),
        ({"allow": {"stores": ["crm"]}, "deny": {"stores": ["crm"]}}, []),
        ({"deny": {"stores": ["crm"]}, "stores": {"own": 1}}, ["mail", "own"]),
        ({"stores": {"own": 1}}, ["crm", "mail", "own"]),
        ({}, ["crm", "mail"]),
    ]
    for options, expected in cases * 2:
        with registry.run(tenant="acme", **options) as run, run.run() as child:
            assert visible(run) == visible(child) == expected
        with registry.run(tenant="acme") as run, run.run(**options) as child:
            assert (visible(run), visible(child)) == (["crm", "mail"], expected)


def test_runs_with_one_filter_work_out_their_names_once(registry):
    with ExitStack() as stack:
        counts = []
        for _ in range(3):
            run = stack.enter_context(registry.run(tenant="acme", parent=None, deny={"stores": ["mail"]}))
            assert run.stores["crm"] == ["acme-key"]
            counts.append(tables())
    assert len(set(counts)) == 1


def test_runs_with_one_filter_share_no_value_and_no_change(registry):
    options = {"tenant": "acme", "parent": None, "deny": {"stores": ["mail"]}}
    with (
        registry.run(credentials={"key": "ada's"}, **options) as ada,
        registry.run(credentials={"key": "bob's"}, **options) as bob,
    ):
        ada.stores.register("own", 1)
        assert (ada.stores["crm"], bob.stores["crm"]) == (["ada's"], ["bob's"])
        assert (visible(ada), visible(bob)) == (["crm", "own"], ["crm"])


def test_a_filter_that_was_seen_before_follows_the_apps_changes(registry):
    with registry.run(tenant="acme", deny={"stores": ["mail"]}) as run:
        assert visible(run) == ["crm"]
        registry.root.stores.register("own", 1)
        assert visible(run) == ["crm", "own"]
    with registry.run(tenant="acme", deny={"stores": ["mail"]}) as run:
        assert visible(run) == ["crm", "own"]


def test_ever_new_filters_take_bounded_memory_and_disturb_no_open_run(registry):
    tenants = 2 * MAX_FILTERED // MAX_VARIANTS
    before = tables()
    with registry.run(tenant="acme", deny={"stores": ["mail"]}) as run:
        crm = run.stores["crm"]
        for number in range(2 * MAX_FILTERED):
            with registry.run(tenant=f"t{number % tenants}", deny={"stores": [f"s{number}"]}):
                pass
        assert run.stores["crm"] is crm
        assert visible(run) == ["crm"]
    assert tables() - before <= MAX_FILTERED + tenants + 10


def test_a_filter_keeps_nothing_of_an_evicted_tenant():
    class Key:
        pass

    registry = Registry(lambda id: Tenant(credentials={"key": Key()}))
    with registry.run(tenant="acme", deny={"stores": ["mail"]}) as run:
        key = weakref.ref(run.credentials["key"])
    registry.tenants.invalidate("acme")
    del run
    gc.collect()
    assert key() is None
