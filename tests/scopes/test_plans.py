"""The fast path must be invisible. Each test repeats a request until a plan serves it, and then surprises it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from dependency_injector import providers

from agentroster import Ref, RunConfig
from agentroster.errors import ComponentNotFound


class Box:
    def __init__(self, content=None, other=None):
        self.content, self.other = content, other


def warm(registry, name="top", tenant="acme"):
    for _ in range(3):
        with registry.run(tenant=tenant) as run:
            run.stores.get(name)
            table = run._bound.table
    assert f"store:{name}" in table.plans


@pytest.fixture
def chain(shared):
    """Makes top -> middle -> bottom, all "run", on a factory for the bottom."""

    def make(bottom):
        shared.stores.register("bottom", bottom, lifetime="run")
        shared.stores.register("middle", providers.Factory(Box, Ref("store:bottom")), lifetime="run")
        shared.stores.register("top", providers.Factory(Box, other=Ref("store:middle")), lifetime="run")
        warm(shared)

    return make


def test_arguments_arrive_as_declared_and_each_tenant_gets_its_own(shared, chain):
    def bottom(first, /, second, config: RunConfig, *, key):
        return first, second, config.user, key

    chain(providers.Factory(bottom, 1, key=Ref("credential:key"), second=providers.Factory(int, "2")))
    warm(shared, tenant="globex")
    for tenant, key in (("acme", "acme-key-123"), ("globex", "globex-key-456")):
        with shared.run(tenant=tenant, user="u"):
            top = shared.stores["top"]
            assert (top.content, top.other.content) == (None, (1, 2, "u", key))
            assert top.other is shared.stores["middle"]
            with shared.run():
                assert shared.stores["top"] is top


def test_a_lookup_that_a_factory_makes_only_sometimes_is_recorded(shared, chain):
    chain(providers.Factory(lambda: shared.config.user and shared.credentials["key"]))
    with shared.run(tenant="acme", user="u"):
        assert shared.stores["top"].other.content == "acme-key-123"
        with shared.run(credentials={"key": "the child's"}):
            assert shared.stores["top"].other.content == "the child's"


@pytest.mark.parametrize("error", [ZeroDivisionError, ComponentNotFound])
def test_a_failure_has_the_whole_path_and_is_not_cached(shared, chain, error):
    failing = []

    def bottom():
        if failing and failing.pop():
            return 1 / 0 if error is ZeroDivisionError else shared.tools["absent"]
        return "fine"

    chain(providers.Factory(bottom))
    failing.append(True)
    with shared.run(tenant="acme"):
        with pytest.raises(error, match="needed by store:top -> store:middle"):
            shared.stores["top"]
        assert shared.stores["top"].other.content == "fine"


def test_dis_override_and_a_replacement_take_effect(shared, chain):
    shared.stores.register("db", providers.Factory(Box, part := providers.Object("real")), lifetime="app")
    chain(providers.Factory(lambda db: db.content, Ref("store:db")))

    def bottom():
        with shared.run(tenant="acme"):
            return shared.stores["top"].other.content

    with part.override("fake"):
        assert bottom() == "fake"
    warm(shared)
    assert bottom() == "real"
    shared.stores.register("db", Box("new"), replace=True)
    assert bottom() == "new"


def test_racing_threads_still_build_once(shared, chain):
    built, together = [], threading.Barrier(8)
    chain(providers.Factory(lambda: built.append(threading.Event().wait(0.005))))
    built.clear()

    def look(run):
        together.wait()
        return run.stores["top"]

    with shared.run(tenant="acme") as run, ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(look, [run] * 8))) == 1
    assert len(built) == 1
