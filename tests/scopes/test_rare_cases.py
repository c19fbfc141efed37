"""What a plain request never meets: tasks that factories start, crashes, and teardowns that look things up."""

import contextvars
import gc
import sys
import threading
import weakref
from contextlib import nullcontext

import anyio
import pytest
from dependency_injector import providers

from agentroster import Ref, Registry, Tenant
from agentroster.errors import ScopeClosed

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("inner", ["child run", "override"])
def test_a_run_instances_task_never_sees_what_only_its_first_requester_had(registry, inner):
    registry.credentials.register("token", "the root's")
    registry.stores.register_factory("worker", contextvars.copy_context, lifetime="run")
    agent = providers.Factory(lambda worker: registry.credentials["token"], Ref("store:worker"))
    registry.stores.register("agent", agent, lifetime="run")
    with registry.run():
        with (registry.run if inner == "child run" else registry.override)(credentials={"token": "the inner one's"}):
            assert registry.stores["agent"] == "the inner one's"
            assert registry.stores["worker"].run(registry.credentials.get, "token") == "the root's"
        assert registry.stores["worker"].run(registry.credentials.get, "token") == "the root's"


async def test_a_task_that_an_argument_starts_may_wait_for_the_dependent(registry):
    got, release = [], anyio.Event()

    async def ask():
        got.append(await registry.stores.aget("agent"))

    async def let_go():
        await anyio.wait_all_tasks_blocked()
        release.set()

    async def db():
        await release.wait()

    registry.stores.register_factory("worker", lambda: group.start_soon(ask), lifetime="run")
    registry.stores.register_factory("db", db, lifetime="run")
    registry.stores.register("agent", providers.Factory(dict, a=Ref("store:worker"), b=Ref("store:db")), lifetime="run")
    async with registry.run(), anyio.create_task_group() as group:
        group.start_soon(let_go)
        await ask()
    assert got[0] is got[1]


def test_a_tenant_can_build_on_the_apps_version_of_what_needs_it():
    registry = Registry({"acme": Tenant(models={"m": providers.Factory(lambda: registry.root.agents["x"])})})
    registry.models.register("m", "the app's")
    registry.agents.register("x", providers.Factory(dict, model=Ref("model:m")), lifetime="app")
    with registry.run(tenant="acme"):
        assert registry.agents["x"] == {"model": {"model": "the app's"}}


class Connection:
    def __init__(self):
        self.crash, self.has_ended = anyio.Event(), anyio.Event()

    async def pump(self):
        await self.crash.wait()
        raise OSError

    async def crashed(self):
        self.crash.set()
        await self.has_ended.wait()
        await anyio.wait_all_tasks_blocked()


async def connect():
    connection = Connection()
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(connection.pump)
            yield connection
            group.cancel_scope.cancel()
    finally:
        connection.has_ended.set()


@pytest.mark.parametrize("lifetime", ["app", "call"])
async def test_what_is_being_built_on_a_connection_that_crashes_is_not_kept(registry, lifetime):
    seen = []

    async def client(connection):
        seen.append(connection)
        if len(seen) == 1:
            await connection.crashed()
        return connection

    registry.stores.register_factory("connection", connect, lifetime=lifetime)
    registry.stores.register("client", providers.Factory(client, Ref("store:connection")), lifetime="app")
    async with registry:
        assert (await registry.stores.aget("client")).has_ended.is_set()
        assert not (await registry.stores.aget("client")).has_ended.is_set()


async def test_a_crashed_call_component_takes_only_its_own_dependent_with_it(registry):
    registry.stores.register_factory("connection", connect)
    for name in "ab":
        registry.stores.register(name, providers.Factory(lambda it: it, Ref("store:connection")), lifetime="app")
    async with registry:
        a, b = [await registry.stores.aget(name) for name in "ab"]
        await a.crashed()
        assert [await registry.stores.aget(name) is old for name, old in (("a", a), ("b", b))] == [False, True]


async def test_a_shared_generator_keeps_nothing_of_the_run_that_opened_it(shared, ledger):
    class Secret: ...

    shared.stores.register_factory("pool", ledger.later("pool"), lifetime="app")
    gone = weakref.ref(secret := Secret())

    async def request():
        async with shared.run(tenant="acme", credentials={"token": secret}):
            await shared.stores.aget("pool")

    async with shared:
        async with anyio.create_task_group() as group:
            group.start_soon(request)
        secret = None
        gc.collect()
        assert gone() is None


@pytest.fixture(params=["unheard", "heard"])
def closing(request, registry):
    """A run that nobody hears ends in fewer steps."""
    if request.param == "heard":
        registry.listeners.register("ear", lambda event: None)
    return registry


def _after_a_change(registry):
    registry.root.tools.register("new", print, replace=True)
    with registry.run(parent=None):  # so that the new table remembers the name
        registry.stores.get("repo")
    assert "new" in registry.tools
    return nullcontext()


WAYS_TO_GET = {
    "directly": lambda registry: nullcontext(),
    "in a child": lambda registry: registry.run(),
    "in an override": lambda registry: registry.override(),
    "after a change": _after_a_change,
}


@pytest.mark.parametrize("way", WAYS_TO_GET)
def test_a_teardown_is_never_given_an_instance_that_has_closed(closing, ledger, way):
    def audit():
        yield
        with WAYS_TO_GET[way](closing):
            assert closing.stores["repo"]["db"] is not first

    closing.stores.register_factory("audit", audit, lifetime="run")
    closing.stores.register_factory("db", ledger.sync("db"), lifetime="run")
    closing.stores.register("repo", providers.Factory(dict, db=Ref("store:db")), lifetime="run")
    for _ in range(2):  # the second finds the names remembered
        with closing.run():
            closing.stores.get("audit")
            first = closing.stores["repo"]["db"]
    assert ledger.closed == ["db"] * (6 if way == "after a change" else 4)


def test_a_child_that_is_left_open_is_not_given_what_its_parent_has_closed(closing, ledger):
    def audit():
        yield
        assert in_the_child.run(closing.stores.get, "db") is not first

    closing.stores.register_factory("audit", audit, lifetime="run")
    closing.stores.register_factory("db", ledger.sync("db"), lifetime="run")
    with closing.run():
        closing.stores.get("audit")
        first, in_the_child = closing.stores.get("db"), contextvars.copy_context()
        in_the_child.run(closing.run().__enter__)
    assert ledger.closed == ["db", "db"]


async def test_an_async_teardown_is_never_given_an_instance_that_has_closed(closing, ledger):
    async def audit():
        yield
        assert (await closing.stores.aget("repo"))["db"] is not first
        assert await closing.stores.aget("notes") is notes

    closing.stores.register_factory("audit", audit, lifetime="run")
    closing.stores.register_factory("db", ledger.later("db"), lifetime="run")
    closing.stores.register("repo", providers.Factory(dict, db=Ref("store:db")), lifetime="run")
    closing.stores.register_factory("notes", list, lifetime="run")
    for _ in range(2):
        async with closing.run():
            await closing.stores.aget("audit")
            first, notes = (await closing.stores.aget("repo"))["db"], closing.stores["notes"]
    assert ledger.closed == ["db"] * 4


def test_a_teardown_gets_the_instance_that_is_still_open(closing, ledger):
    def audit(session):
        yield
        assert closing.stores["session"] is session

    closing.stores.register_factory("connection", ledger.sync("connection"))
    session = providers.Factory(ledger.sync("session"), on=Ref("store:connection"))
    closing.stores.register("session", session, lifetime="run")
    closing.stores.register("audit", providers.Factory(audit, Ref("store:session")), lifetime="run")
    with closing.run():
        closing.stores.get("audit")
        closing.stores.get("connection")
    assert ledger.closed == ["connection", "session", "connection"]


def test_what_a_teardown_gets_closes_before_what_that_uses(closing, ledger):
    def audit():
        yield
        closing.stores.get("mailer")

    closing.stores.register_factory("db", ledger.sync("db"), lifetime="run")
    closing.stores.register_factory("audit", audit, lifetime="run")
    closing.stores.register("mailer", providers.Factory(ledger.sync("mailer"), db=Ref("store:db")), lifetime="run")
    with closing.run():
        closing.stores.get("db")
        closing.stores.get("audit")
    assert ledger.closed == ["mailer", "db"]


def test_two_teardowns_that_get_each_other_come_to_an_end(registry):
    def gets(other):
        yield
        registry.stores.get(other)

    for name, other in ("ab", "ba"):
        registry.stores.register(name, providers.Factory(gets, other))
    with pytest.RaisesGroup(ScopeClosed), registry.run():
        registry.stores.get("a")


@pytest.mark.parametrize("provider", [providers.ContextLocalSingleton, providers.ThreadLocalSingleton])
def test_what_di_keeps_for_each_thread_inherits_no_lifetime(provider):
    registry, got = Registry({"acme": Tenant(stores={"s": provider(object)})}), []
    registry.stores.register_factory("s", object, lifetime="app")

    def request():
        with registry.run(tenant="acme"):
            got.append(registry.stores["s"])

    for _ in range(2):
        (thread := threading.Thread(target=request)).start()
        thread.join()
    assert got[0] is not got[1]


def test_a_replacement_of_several_versions_takes_the_narrowest_lifetime():
    registry, got = Registry({"acme": Tenant(stores={"s": providers.Factory(object)})}), []
    registry.stores.register_factory("s@1", object, lifetime="run")
    registry.stores.register_factory("s@2", object, lifetime="app")
    for _ in range(2):
        with registry.run(tenant="acme"):
            got.append(registry.stores["s@1"])
    assert got[0] is not got[1]


@pytest.fixture
def switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def test_no_teardown_is_lost_when_a_factorys_thread_races_its_end(registry, ledger, switching):
    def worker(steps):
        thread = threading.Thread(target=contextvars.copy_context().run, args=(registry.stores.get, "part"))
        thread.start()
        for _ in range(next(steps)):
            pass
        return thread

    registry.stores.register_factory("part", ledger.sync("part"))
    registry.stores.register("worker", providers.Factory(worker, iter(range(600))), lifetime="run")
    for _ in range(600):
        with registry.run():
            registry.stores["worker"].join()
    assert len(ledger.closed) == 600


def test_evicted_tenants_whose_last_runs_end_together_all_close(ledger, switching):
    registry, together = Registry(dict.fromkeys("abcd", Tenant())), threading.Barrier(4)
    registry.stores.register_factory("client", ledger.sync("client"), lifetime="tenant")

    def request(tenant):
        with registry.run(tenant=tenant):
            registry.stores.get("client")
            registry.tenants.invalidate(tenant)
            together.wait(5)

    for done in range(1, 100):
        threads = [threading.Thread(target=request, args=tenant) for tenant in "abcd"]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        assert len(ledger.settle()) == 4 * done
