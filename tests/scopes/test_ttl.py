from datetime import timedelta
from types import SimpleNamespace

import anyio
import pytest
from dependency_injector import providers

from agentroster import Ref
from agentroster.errors import InvalidDefinition

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("agentroster._scopes.expiry.monotonic", lambda: clock.now)
    return clock


class Thing:
    expires_in = 60

    def __init__(self, *parts):
        self.parts = parts


def run_of(registry, user="ada"):
    return registry.run(tenant="acme", user=user, thread_id="1", parent=None)


def get(registry, name, user="ada"):
    with run_of(registry, user):
        return registry.stores.get(name)


@pytest.mark.parametrize("lifetime", ["app", "tenant", "user", "thread", "run"])
@pytest.mark.parametrize("ttl", [60, timedelta(minutes=1), lambda token: token.expires_in])
def test_the_next_lookup_after_the_ttl_builds_anew_and_dependents_follow(shared, clock, lifetime, ttl):
    stores = shared.stores
    stores.register("token", providers.Factory(Thing), lifetime=lifetime, ttl=ttl)
    stores.register("taker", providers.Factory(Thing, Ref("store:token")), lifetime="app")
    stores.register("finder", providers.Factory(lambda: Thing(stores.get("token"))), lifetime="app")
    stores.register("above", providers.Factory(Thing, Ref("store:finder")), lifetime="thread")
    names, seen = ["above", "finder", "taker", "token"], []
    with run_of(shared):
        for clock.now in (0, 59, 60, 119, 120):
            above, finder, taker, token = got = [stores.get(name) for name in names]
            assert above.parts == (finder,) and finder.parts == taker.parts == (token,)
            seen.append(got)
    assert seen[0] == seen[1] and seen[2] == seen[3]
    assert len({thing for got in seen for thing in got}) == 3 * len(names)


@pytest.mark.parametrize("lifetime", ["app", "tenant", "user", "thread", "run"])
def test_a_child_run_notices_the_end_of_a_ttl(shared, clock, lifetime):
    shared.stores.register("token", providers.Factory(Thing), lifetime=lifetime, ttl=60)
    with run_of(shared), shared.run():
        old = [shared.stores.get("token") for _ in range(3)]
        clock.now = 60
        assert len(set(old)) == 1 and shared.stores.get("token") not in old


def test_the_old_ones_close_after_their_own_runs_with_dependents_first(shared, clock, ledger):
    shared.stores.register("token", providers.Factory(ledger.sync("token")), lifetime="user", ttl=60)
    shared.stores.register("client", providers.Factory(ledger.sync("client"), on=Ref("store:token")), lifetime="thread")
    with run_of(shared, "someone else"):
        with run_of(shared):
            old = shared.stores.get("client")
            clock.now = 60
            assert get(shared, "token") is not old["on"]
            assert ledger.settle() == []
        assert ledger.settle() == ["client", "token"]


def test_each_user_has_their_own_time(shared, clock):
    shared.stores.register("token", providers.Factory(Thing), lifetime="user", ttl=60)
    of_ada = get(shared, "token")
    clock.now = 30
    of_bob = get(shared, "token", "bob")
    clock.now = 60
    assert get(shared, "token") is not of_ada and get(shared, "token", "bob") is of_bob


def test_a_run_keeps_its_transaction_when_the_pool_under_it_expires(shared, clock):
    shared.stores.register("pool", providers.Factory(Thing), lifetime="app", ttl=60)
    shared.stores.register("transaction", providers.Factory(Thing, Ref("store:pool")), lifetime="run")
    with run_of(shared):
        transaction = shared.stores.get("transaction")
        clock.now = 60
        pool = shared.stores.get("pool")
        assert shared.stores.get("transaction") is transaction and transaction.parts != (pool,)
    assert get(shared, "transaction").parts == (pool,)


async def test_many_lookups_after_the_ttl_lead_to_one_build(shared, clock):
    built = []

    async def token():
        await anyio.lowlevel.checkpoint()
        built.append(Thing())
        return built[-1]

    async def request():
        async with run_of(shared):
            assert (await shared.stores.aget("client")).parts == (built[-1],)

    shared.stores.register("token", providers.Factory(token), lifetime="user", ttl=60)
    shared.stores.register("client", providers.Factory(Thing, Ref("store:token")), lifetime="app")
    for clock.now in (0, 60):
        async with anyio.create_task_group() as tasks:
            for _ in range(20):
                tasks.start_soon(request)
    assert len(built) == 2


def test_what_was_being_built_when_the_ttl_ended_serves_only_its_own_run(shared, clock):
    def slow(token):
        if clock.now == 0:
            clock.now = 60
            get(shared, "token")
        return Thing(token)

    shared.stores.register("token", providers.Factory(Thing), lifetime="user", ttl=60)
    shared.stores.register("client", providers.Factory(slow, Ref("store:token")), lifetime="user")
    assert get(shared, "client").parts != (get(shared, "token"),)
    assert get(shared, "client").parts == (get(shared, "token"),)


@pytest.mark.parametrize(("seconds", "instances"), [(None, 1), (0, 3), (-5, 3)])
def test_a_function_may_say_never_or_already(shared, seconds, instances):
    shared.stores.register("token", providers.Factory(Thing), lifetime="user", ttl=lambda token: seconds)
    assert len({get(shared, "token") for _ in range(3)}) == instances


@pytest.mark.parametrize(
    ("ttl", "error"), [(lambda token: "soon", InvalidDefinition), (lambda token: 1 / 0, Exception)]
)
def test_an_instance_whose_ttl_cannot_be_told_is_closed_and_not_kept(shared, ledger, ttl, error):
    shared.stores.register("token", providers.Factory(ledger.sync("token")), lifetime="user", ttl=ttl)
    for _ in range(2):
        with pytest.raises(error):
            get(shared, "token")
    assert ledger.closed == ["token", "token"]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (providers.Factory(Thing), {"ttl": 60}, "needs a lifetime"),
        (providers.Factory(Thing), {"ttl": 60, "lifetime": "call"}, "needs a lifetime"),
        (providers.Singleton(Thing), {"ttl": 60, "lifetime": "app"}, "cannot be built anew"),
        ("plain", {"ttl": 60, "lifetime": "app"}, "cannot be built anew"),
        *((providers.Factory(Thing), {"ttl": bad, "lifetime": "app"}, "positive number") for bad in (0, "60", True)),
    ],
)
def test_a_ttl_that_cannot_work_is_refused(registry, source, options, message):
    with pytest.raises(InvalidDefinition, match=message):
        registry.stores.register("token", source, **options)
