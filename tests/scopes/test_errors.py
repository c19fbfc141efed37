import pickle
import traceback

import pytest
from dependency_injector import providers

from agentroster import Component, Ref, Required
from agentroster.errors import (
    ComponentNotFound,
    DependencyCycle,
    MissingDependency,
    ScopeError,
    TypeMismatch,
    UnknownTenant,
)


async def later():
    pass


def chain(registry):
    registry.stores.register("top", providers.Factory(list, Ref("store:middle")))
    registry.stores.register("middle", providers.Factory(list, Ref("store:bottom")))


@pytest.mark.parametrize(
    ("bottom", "error"),
    [(None, ComponentNotFound), (Required(), MissingDependency), (providers.Factory(lambda: later()), TypeMismatch)],
)
def test_an_error_carries_what_was_asked_for_its_path_and_the_tenant(shared, bottom, error):
    chain(shared)
    if bottom:
        shared.stores.register("bottom", bottom)
    with shared.run(tenant="acme"), pytest.raises(error) as raised:
        shared.stores.get("top")
    for each in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert (each.id, each.path, each.tenant) == ("store:bottom", ("store:top", "store:middle"), "acme")


@pytest.mark.parametrize("lifetime", ["run", "tenant"])
def test_so_does_a_missing_scope(registry, lifetime):
    chain(registry)
    registry.stores.register("bottom", Component(providers.Factory(list), lifetime=lifetime))
    with pytest.raises(ScopeError, match="needed by store:top -> store:middle") as raised:
        registry.stores.get("top")
    assert (raised.value.id, raised.value.path) == ("store:bottom", ("store:top", "store:middle"))


@pytest.mark.parametrize("lifetime", ["call", "run", "app"])
def test_a_cycle_carries_its_way_round(registry, lifetime):
    for name, needed in ("ab", "bc", "ca"):
        registry.stores.register(name, providers.Factory(list, Ref(f"store:{needed}")), lifetime=lifetime)
    with registry.run(), pytest.raises(DependencyCycle) as raised:
        registry.stores.get("a")
    assert (raised.value.id, raised.value.path) == ("store:a", ("store:a", "store:b", "store:c"))


def test_an_unknown_tenant_carries_its_id(shared):
    with pytest.raises(UnknownTenant) as raised, shared.run(tenant="nobody"):
        pass
    assert raised.value.tenant == "nobody"


def test_a_traceback_names_each_component_and_shows_the_generated_line(registry):
    chain(registry)
    registry.stores.register_factory("bottom", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError) as raised:
        registry.stores.get("top")
    steps = [(step.name, step.line) for step in traceback.extract_tb(raised.value.__traceback__)]
    assert steps[-2] == ("build_node store:bottom", "value = target()")
    assert steps[-3][0] == "build_node store:middle"


def test_a_keyword_stays_text_in_the_generated_code(registry):
    keyword = "x=1); raise SystemExit #'\"\n{await}"
    registry.stores.register("odd", providers.Factory(dict, **{keyword: 1}))
    assert registry.stores.get("odd") == {keyword: 1}
