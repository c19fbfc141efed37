"""`invoke_sync`: async parts work from sync code, and sync parts stay in the caller's thread."""

import asyncio
import os
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anyio
import anyio.to_thread
import pydantic
import pytest
from dependency_injector import providers

from agentroster import EventFilter, Ref, Registry, Tenant
from agentroster._system.sync_callers import SyncCaller
from agentroster.errors import (
    ApprovalNeeded,
    ComponentNotFound,
    RateLimited,
    ScopeError,
    TenantUnavailable,
    UnknownTenant,
)
from agentroster.limits import Rate
from tests.integrations.redis_server import PATIENCE
from tests.integrations.test_forks import run_program


def test_it_passes_filters_validation_middleware_and_events(shared):
    heard = []
    shared.listeners.register("all", lambda event: heard.append(event.kind), filter=EventFilter("tool.*"))

    @shared.tools.register
    async def refund(order: int):
        await anyio.sleep(0)
        return order, shared.credentials["key"]

    @shared.middleware.register
    async def wrap(call, next):
        return [await next(call)]

    heard.clear()
    with shared.run(tenant="acme") as run:
        assert shared.tools.invoke_sync("refund", {"order": "7"}) == [(7, "acme-key-123")]
        assert heard == ["tool.started", "tool.completed"]
        with pytest.raises(pydantic.ValidationError):
            run.tools.invoke_sync("refund", {"order": "many"})
        with shared.run(deny={"tools": ["refund"]}), pytest.raises(ComponentNotFound):
            shared.tools.invoke_sync("refund", {"order": 7})
    with pytest.raises(ScopeError, match="outside any run"):
        shared.tools.invoke_sync("refund", {"order": 7})


@pytest.mark.parametrize("lifetime", ["run", "call"])
@pytest.mark.parametrize("is_in_a_run", [False, True])
def test_a_connection_that_belongs_to_its_thread_works_from_opening_to_closing(registry, lifetime, is_in_a_run):
    def connect():
        with closing(sqlite3.connect(":memory:")) as connection:
            yield connection

    async def make_agent(db):
        return lambda question: (db.execute(question).fetchone(), threading.current_thread())

    registry.stores.register_factory("db", connect, lifetime=lifetime)
    registry.agents.register("sql", providers.Factory(make_agent, Ref("store:db")))
    with registry.run() if is_in_a_run else registry:
        assert registry.agents.invoke_sync("sql", "select 1") == ((1,), threading.current_thread())


def test_a_sync_tool_can_invoke_another(registry):
    registry.tools.register("inner", lambda: threading.current_thread())
    registry.tools.register("outer", lambda: registry.tools.invoke_sync("inner"))
    assert registry.tools.invoke_sync("outer") is threading.current_thread()


def test_sync_tools_that_are_called_side_by_side_can_wait_for_each_other(registry):
    both = threading.Barrier(2, timeout=PATIENCE)
    registry.tools.register("meet", lambda: both.wait())

    @registry.agents.register
    async def agent(_):
        return await asyncio.gather(registry.tools.invoke("meet"), registry.tools.invoke("meet"))

    assert sorted(registry.agents.invoke_sync("agent")) == [0, 1]


@pytest.mark.parametrize("slow", ["tool", "factory", "generator", "provider", "attributes", "teardown", "aget"])
def test_one_tenants_slow_sync_code_holds_up_no_other(shared, slow):
    is_stuck, may_go = threading.Event(), threading.Event()

    def stall(part):
        if part == slow and shared.config.tenant == "acme":
            is_stuck.set()
            assert may_go.wait(PATIENCE)
        return type("Part", (), {})()

    def session():
        yield stall("generator")
        stall("teardown")

    async def make_agent(*parts):
        await shared.stores.aget("late")
        return lambda _: stall("tool") and shared.config.tenant

    shared.stores.register_factory("session", session)
    shared.stores.register("client", providers.Factory(stall, "factory"))
    shared.stores.register("late", providers.Factory(stall, "aget"))
    shared.stores.register("marked", providers.Factory(stall, "attributes").add_attributes(mark=1))
    parts = [Ref("store:session"), Ref("store:client"), Ref("store:marked"), providers.Factory(stall, "provider")]
    shared.agents.register("agent", providers.Factory(make_agent, *parts))

    def ask(tenant):
        with shared.run(tenant=tenant):
            return shared.agents.invoke_sync("agent")

    with ThreadPoolExecutor(2) as pool:
        acme = pool.submit(ask, "acme")
        assert is_stuck.wait(PATIENCE)
        assert pool.submit(ask, "globex").result(PATIENCE) == "globex"
        assert not acme.done()
        may_go.set()
        assert acme.result() == "acme"


def test_dependency_injectors_async_providers_work_as_arguments(registry):
    async def resource():
        yield "resource"

    async def make():
        return "made"

    parts = providers.List(providers.Resource(resource), providers.Singleton(make), providers.Coroutine(make))
    registry.tools.register("tool", providers.Factory(lambda parts: lambda: parts, parts))
    assert registry.tools.invoke_sync("tool") == ["resource", "made", "made"]


def test_an_async_client_is_built_once_used_on_its_own_loop_and_closed_with_the_registry(registry):
    loops = []

    async def client():
        loops.append(asyncio.get_running_loop())
        async with anyio.create_task_group():
            yield loops[0]
        loops.append(asyncio.get_running_loop())

    @registry.tools.register
    async def use():
        return await registry.stores.aget("client") is asyncio.get_running_loop()

    registry.stores.register_factory("client", client, lifetime="app")
    with registry, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(registry.tools.invoke_sync, ["use"] * 20))
        assert len(loops) == 1
    assert loops == [loops[0]] * 2


def test_a_plain_with_closes_the_runs_async_generators_and_raises_their_failure(registry, ledger):
    registry.stores.register_factory("db", ledger.later("db", fail=OSError("commit")), lifetime="run")
    registry.tools.register("use", providers.Factory(lambda db: lambda: db["name"], Ref("store:db")))
    with pytest.raises(ExceptionGroup) as raised, registry.run():
        assert registry.tools.invoke_sync("use") == "db"
        assert ledger.closed == []
    assert ledger.closed == ["db"]
    assert raised.group_contains(OSError, match="commit")


@pytest.mark.parametrize("reads", [0, 1, 3])
def test_an_async_generator_comes_back_as_a_sync_one_that_stays_in_its_run(shared, reads):
    made, heard = [], []

    @shared.tools.register
    async def count():
        with anyio.fail_after(PATIENCE):  # which must be left by the task that entered it
            for number in range(2):
                made.append(number)
                yield number, shared.config.tenant

    shared.listeners.register("all", lambda event: heard.append(event.kind), filter=EventFilter("tool.*"))
    with shared.run(tenant="acme"):
        with closing(shared.tools.invoke_sync("count")) as items, shared.run(tenant="globex"):
            read = [item for _, item in zip(range(reads), items, strict=False)]
        assert read == [(0, "acme"), (1, "acme")][:reads]
        assert made == [0, 1][:reads]
        assert len(heard) == 2


def test_an_async_generators_error_reaches_its_reader(registry):
    @registry.tools.register
    async def broken():
        yield 1
        raise OSError

    items = registry.tools.invoke_sync("broken")
    assert next(items) == 1
    with pytest.raises(OSError):
        next(items)


def test_async_listeners_hear_it_and_closing_waits_for_them(registry):
    heard = []

    @registry.listeners.register(filter=EventFilter("tool.completed"))
    async def listener(event):
        await anyio.sleep(0.001)
        heard.append(event.component)

    registry.tools.register("tool", lambda: None)
    with registry:
        for _ in range(20):
            registry.tools.invoke_sync("tool")
    assert heard == ["tool:tool"] * 20


def test_a_plain_with_waits_for_an_async_tenant_loader():
    async def load(id):
        await (anyio.sleep_forever() if id == "hangs" else anyio.sleep(0))
        return Tenant(credentials={"key": id}) if id == "acme" else None

    with Registry(load) as registry:
        for _ in range(2):
            with registry.run(tenant="acme"):
                assert registry.credentials["key"] == "acme"
        with pytest.raises(UnknownTenant), registry.run(tenant="nobody"):
            pass
    with pytest.raises(TenantUnavailable), Registry(load, load_timeout=0.01).run(tenant="hangs"):
        pass


@pytest.mark.anyio
async def test_it_is_refused_on_a_loop_and_uses_that_loop_from_a_thread(registry):
    @registry.tools.register
    async def where():
        return threading.current_thread()

    with pytest.raises(ScopeError, match="await"):
        registry.tools.invoke_sync("where")
    here = threading.current_thread()
    assert await anyio.to_thread.run_sync(registry.tools.invoke_sync, "where") is here
    async with registry:
        with ThreadPoolExecutor(1) as pool:
            assert await anyio.to_thread.run_sync(pool.submit(registry.tools.invoke_sync, "where").result) is here


def test_a_client_from_before_the_apps_loop_started_is_not_used_on_it(registry):
    async def client():
        return asyncio.get_running_loop()

    @registry.tools.register
    async def use():
        return await registry.stores.aget("client") is asyncio.get_running_loop()

    async def serve():
        async with registry:
            return await registry.tools.invoke("use")

    registry.stores.register_factory("client", client, lifetime="app")
    assert registry.tools.invoke_sync("use")
    assert asyncio.run(serve())


def test_a_loop_that_is_not_running_is_an_error_and_no_hang(registry):
    registry.tools.register("tool", lambda: None)
    with asyncio.Runner() as runner:
        runner.run(registry.__aenter__())
        with pytest.raises(ScopeError, match="not running"):
            registry.tools.invoke_sync("tool")
        runner.run(registry.aclose())


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs signals")
def test_an_interrupt_cancels_the_call_and_waits_for_it_to_unwind():
    program = """
import anyio, os, signal
from agentroster import Registry

registry = Registry()

@registry.tools.register
async def wait():
    try:
        os.kill(os.getpid(), signal.SIGUSR1)
        await anyio.sleep_forever()
    finally:
        print("unwound")

signal.signal(signal.SIGUSR1, signal.default_int_handler)
try:
    registry.tools.invoke_sync("wait")
except KeyboardInterrupt:
    print("interrupted")
"""
    assert run_program(program) == ["unwound", "interrupted"]


@pytest.mark.parametrize("has_started", [False, True])
def test_so_does_an_interrupt_while_the_call_is_being_handed_to_the_loop(registry, monkeypatch, has_started):
    started, unwound, hand_over = threading.Event(), [], SyncCaller._start

    @registry.tools.register
    async def wait():
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            unwound.append(True)

    def interrupted(caller, work):
        if has_started:
            hand_over(caller, work)
            assert started.wait(60)
        raise KeyboardInterrupt

    monkeypatch.setattr(SyncCaller, "_start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        registry.tools.invoke_sync("wait")
    assert bool(unwound) == has_started


def test_a_sync_tool_that_exits_leaves_the_loop_to_others(registry):
    @registry.tools.register
    def leave():
        raise SystemExit

    @registry.tools.register
    async def loop():
        return asyncio.get_running_loop()

    @registry.agents.register
    async def agent(_):
        await asyncio.create_task(registry.tools.invoke("leave"))

    before = registry.tools.invoke_sync("loop")
    with pytest.raises(SystemExit):
        registry.agents.invoke_sync("agent")
    assert registry.tools.invoke_sync("loop") is before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_a_loop_and_async_clients_of_its_own():
    program = """
import os
from agentroster import Registry

registry = Registry()

async def generator():
    yield (pid := os.getpid())
    print("closed-own" if pid == os.getpid() else "closed-parents", flush=True)

async def coroutine():
    return os.getpid()

@registry.tools.register
async def use():
    return [await registry.stores.aget(name) == os.getpid() for name in ("generator", "coroutine")]

registry.stores.register_factory("generator", generator, lifetime="app")
registry.stores.register_factory("coroutine", coroutine, lifetime="app")
with registry:
    registry.tools.invoke_sync("use")
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
    print(*registry.tools.invoke_sync("use"), flush=True)
"""
    assert run_program(program) == ["True", "True", "closed-own"] * 2


def test_limits_and_approvals_apply():
    registry = Registry({"acme": Tenant(approve={"tools": ["refund"]}, limits=[Rate("1/day", on="tool:refund")])})
    registry.tools.register("refund", lambda order: order)
    with registry.run(tenant="acme"):
        with pytest.raises(ApprovalNeeded) as needed:
            registry.tools.invoke_sync("refund", {"order": 7})
        approval = needed.value.approve(by="a manager")
        assert registry.tools.invoke_sync("refund", {"order": 7}, approval=approval) == 7
        with pytest.raises(RateLimited):
            registry.tools.invoke_sync("refund", {"order": 7}, approval=approval)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_half_read_generator_holds_up_neither_an_exit_nor_a_forked_child():
    program = """
import os
from agentroster import Registry

registry = Registry()

@registry.tools.register
async def count():
    yield 1
    yield 2

items = registry.tools.invoke_sync("count")
print(next(items), flush=True)
if child := os.fork():
    print(os.waitpid(child, 0)[1])
else:
    del items
"""
    assert run_program(program) == ["1", "0"]
