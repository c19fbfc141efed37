"""No tenant waits for another's trouble."""

import asyncio
import contextvars
import os
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import anyio
import pytest
from dependency_injector import providers

from agentroster import Ref, Registry, Tenant
from agentroster.errors import TeardownTimeout, TenantUnavailable, UnknownTenant

pytestmark = pytest.mark.anyio


@pytest.fixture
def stuck():
    """Sync code hangs on this until the test has ended."""
    stuck = threading.Event()
    yield stuck
    stuck.set()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("agentroster._scopes.tenants.monotonic", lambda: clock.now)
    return clock


async def key_of(registry, tenant):
    async with registry.run(tenant=tenant):
        return registry.credentials["key"]


@pytest.mark.parametrize("how", ["invalidated", "replaced", "evicted"])
async def test_a_hung_teardown_holds_up_no_request_and_no_other_tenants_teardown(tenants, stuck, how):
    closing = {"acme": threading.Event(), "globex": threading.Event()}

    def client():
        tenant = registry.config.tenant
        yield
        closing[tenant].set()
        if tenant == "acme":
            assert stuck.wait(10)

    registry = Registry(tenants, max_tenants=1 if how == "evicted" else 9)
    registry.stores.register_factory("client", client, lifetime="tenant")
    async with registry.run(tenant="acme"):
        registry.stores.get("client")
    if how == "invalidated":
        registry.tenants.invalidate("acme")
    elif how == "replaced":
        registry.stores.register_factory("client", client, lifetime="tenant", replace=True)
    async with registry.run(tenant="globex"):
        assert closing["acme"].wait(5)
        registry.stores.get("client")
        registry.tenants.invalidate("globex")
    assert closing["globex"].wait(5)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("lifetime", ["run", "tenant"])
async def test_a_teardown_that_takes_too_long_is_reported_and_the_next_still_run(
    tenants, ledger, stuck, caplog, lifetime, is_async
):
    def sync(db):
        yield
        stuck.wait(10)

    async def later(db):
        yield
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    registry, cancelled = Registry(tenants, teardown_timeout=0.1), anyio.Event()
    registry.stores.register_factory("db", ledger.sync("db"), lifetime=lifetime)
    registry.stores.register("http", providers.Factory(later if is_async else sync, Ref("store:db")), lifetime=lifetime)
    async with registry:
        with pytest.RaisesGroup(TeardownTimeout) if lifetime == "run" else nullcontext():
            async with registry.run(tenant="acme"):
                registry.stores.get("db")
                await (
                    registry.stores.aget("http") if is_async else anyio.to_thread.run_sync(registry.stores.get, "http")
                )
                registry.tenants.invalidate("acme")
    assert ledger.closed == ["db"]
    assert lifetime == "run" or "did not finish within 0.1 s" in caplog.text
    if is_async:
        with anyio.fail_after(5):
            await cancelled.wait()


async def test_a_sync_teardown_runs_on_the_loop_only_if_it_was_opened_there(registry):
    def session():
        yield
        threads.append(threading.current_thread())

    threads = []
    registry.stores.register_factory("session", session)
    async with registry.run():
        registry.stores.get("session")
        await anyio.to_thread.run_sync(registry.stores.get, "session")
    assert [thread is threading.current_thread() for thread in threads] == [False, True]


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_failed_load_is_shared_and_then_backs_off(clock, is_async):
    calls, fail, errors = [], threading.Event(), []

    def sync(id):
        calls.append(id)
        assert fail.wait(5)
        raise ConnectionError

    async def later(id):
        await anyio.to_thread.run_sync(sync, id)

    async def request():
        with pytest.raises(ConnectionError) as raised:
            await key_of(registry, "acme")
        errors.append(raised.value)

    registry = Registry(later if is_async else sync)
    async with anyio.create_task_group() as group:
        for _ in range(20):
            group.start_soon(request)
        await anyio.wait_all_tasks_blocked()
        fail.set()
    assert (len(calls), len(errors)) == (1, 20)
    for clock.now, expected in [(0.2, 1), (0.3, 2), (0.7, 2), (0.9, 3), (100, 4)]:
        await request()
        assert len(calls) == expected
    registry.tenants.invalidate("acme")
    await request()
    assert len(calls) == 5


async def test_an_unknown_tenant_does_not_back_off(tenants):
    registry = Registry(lambda id: tenants.get(id))
    with pytest.raises(UnknownTenant):
        await key_of(registry, "new")
    tenants["new"] = Tenant(credentials={"key": "k"})
    assert await key_of(registry, "new") == "k"


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_hung_load_has_a_deadline_and_holds_up_no_other_tenant(tenants, stuck, is_async):
    def sync(id):
        return tenants.get(id) or stuck.wait(10)

    async def later(id):
        return tenants.get(id) or await anyio.sleep_forever()

    async def hung():
        with pytest.raises(TenantUnavailable, match=r"within 0\.5 s"):
            await key_of(registry, "slow")
        order.append("slow")

    registry, order = Registry(later if is_async else sync, load_timeout=0.5), []
    await key_of(registry, "acme")
    async with anyio.create_task_group() as group:
        group.start_soon(hung)
        await anyio.wait_all_tasks_blocked()
        order.append(await key_of(registry, "acme"))
    assert order == ["acme-key-123", "slow"]


async def test_invalidate_frees_those_who_wait_and_the_late_answer_is_dropped(stuck):
    answers = iter(["revoked", "new"])

    def load(id):
        if (key := next(answers)) == "revoked":
            stuck.wait(10)
        return Tenant(credentials={"key": key})

    async def request():
        keys.append(await key_of(registry, "acme"))

    registry, keys = Registry(load), []
    async with anyio.create_task_group() as group:
        group.start_soon(request)
        group.start_soon(request)
        await anyio.wait_all_tasks_blocked()
        registry.tenants.invalidate("acme")
    stuck.set()
    for thread in [thread for thread in threading.enumerate() if thread.name == "agentroster-tenants"]:
        thread.join(5)
    await request()
    assert keys == ["new"] * 3


async def test_cancelling_the_first_waiter_does_not_cancel_the_load(tenants, ledger):
    release, first, calls, keys = anyio.Event(), anyio.CancelScope(), [], []

    async def load(id):
        calls.append(id)
        await release.wait()
        return tenants[id]

    async def request(scope):
        with scope:
            async with registry.run(tenant="acme"):
                keys.append(registry.stores["crm"]["key"])

    registry = Registry(load)
    registry.stores.register("crm", providers.Factory(ledger.sync("crm"), key=Ref("credential:key")), lifetime="app")
    async with anyio.create_task_group() as group:
        for scope in (first, anyio.CancelScope()):
            group.start_soon(request, scope)
            await anyio.wait_all_tasks_blocked()
        first.cancel()
        await anyio.wait_all_tasks_blocked()
        release.set()
    registry.tenants.invalidate("acme")
    assert (calls, keys, await ledger.asettle()) == (["acme"], ["acme-key-123"], ["crm"])


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("ends_by", ["time", "invalidate", "deletion"])
async def test_max_stale_serves_a_loaded_tenant_through_an_outage(tenants, clock, caplog, ends_by, is_async):
    def load(id):
        if is_down:
            raise ConnectionError
        return tenants.get(id)

    async def key():
        if is_async:
            return await key_of(registry, "acme")
        with registry.run(tenant="acme"):
            return registry.credentials["key"]

    registry, is_down = Registry(load, max_age=10, max_stale=100), False
    await key()
    is_down = True
    for clock.now in (11, 11.1, 50):
        assert await key() == "acme-key-123"
    for thread in [thread for thread in threading.enumerate() if thread.name == "agentroster-tenants"]:
        thread.join(5)
    assert "served stale" in caplog.text
    if ends_by == "deletion":
        is_down, clock.now = False, 60
        del tenants["acme"]
        with pytest.raises(UnknownTenant), registry.run(tenant="acme"):
            pass
        return
    if ends_by == "time":
        clock.now = 110
    else:
        registry.tenants.invalidate("acme")
    with pytest.raises(ConnectionError):
        await key()


async def test_by_default_nothing_is_served_stale(tenants, clock):
    answers = [tenants["acme"]]
    registry = Registry(lambda id: answers.pop())
    await key_of(registry, "acme")
    clock.now = 300
    with pytest.raises(IndexError):
        await key_of(registry, "acme")


async def test_one_tenants_sync_tools_leave_threads_for_others_and_for_the_app(tenants, stuck):
    registry, running = Registry(tenants, max_threads=3), threading.Semaphore(0)
    registry.tools.register("slow", lambda: running.release() or stuck.wait(10))
    registry.tools.register("quick", lambda: "done")

    async def call(tenant, tool):
        async with registry.run(tenant=tenant):
            return await registry.tools.invoke(tool)

    async with anyio.create_task_group() as group:
        for _ in range(50):
            group.start_soon(call, "acme", "slow")
        for _ in range(3):
            assert await anyio.to_thread.run_sync(running.acquire, True, 5)
        assert await call("globex", "quick") == "done"
        assert (running.acquire(False), anyio.to_thread.current_default_thread_limiter().borrowed_tokens) == (False, 0)
        stuck.set()


async def test_a_sync_tool_may_invoke_another_when_every_thread_is_taken():
    registry = Registry(max_threads=1)
    registry.tools.register("inner", lambda: "done")
    registry.tools.register("outer", lambda: anyio.from_thread.run(registry.tools.invoke, "inner"))
    assert await registry.tools.invoke("outer") == "done"


def test_max_concurrency_holds_across_threads_and_loops(registry):
    inside, most = [], []

    @registry.tools.register
    async def slow():
        inside.append(1)
        await asyncio.sleep(0.01)
        most.append(len(inside))
        inside.pop()

    def work():
        asyncio.run(asyncio.wait_for(registry.tools.invoke("slow"), 5))

    with registry.run(max_concurrency=1), ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(contextvars.copy_context().run, work) for _ in range(4)]:
            future.result()
    assert most == [1] * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform cannot fork")
@pytest.mark.parametrize("busy_with", ["runs", "a load", "a build"])
def test_a_forked_child_does_not_wait_for_its_parents_threads(tenants, stuck, ledger, busy_with):
    parent, is_busy = os.getpid(), threading.Event()

    def pause(where):
        if os.getpid() == parent and where == busy_with:
            is_busy.set()
            stuck.wait(0 if where == "runs" else 10)

    def request():
        with registry.run(tenant="acme"):
            registry.stores.get("session")
            registry.stores.get("pool")
            pause("runs")

    def serve():
        while not stuck.is_set():
            request()

    registry = Registry(lambda id: pause("a load") or tenants[id])
    registry.stores.register_factory("pool", lambda: pause("a build"), lifetime="app")
    registry.stores.register_factory("session", ledger.sync("session"), lifetime="run")
    (thread := threading.Thread(target=serve)).start()
    assert is_busy.wait(5)
    for _ in range(10 if busy_with == "runs" else 1):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child == 0:
            signal.alarm(5)
            try:
                ledger.closed.clear()
                request()
                registry.close()
                os._exit(ledger.closed != ["session"])  # its own, and not that of the parent's open run
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    stuck.set()
    thread.join()
