"""Something wider closes while a run is still open, or is in the middle of its teardowns."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress

import anyio
import pytest
from dependency_injector import providers

from agentroster import Ref, Registry, RegistryContainer
from agentroster.errors import ScopeClosed, ScopeError

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def shutting_down(container):
    yield
    await container.shutdown_resources()


@asynccontextmanager
async def settling(registry):
    block = registry.run()
    async with block:
        yield
        await block.settle(None)


@asynccontextmanager
async def leaving_the_loop(registry):
    with registry:
        async with registry:
            yield


# What closes the pool, and the lifetime that the pool has for that.
AROUND = {
    "the registry": ("app", lambda app: app.registry()),
    "the last async with": ("app", lambda app: leaving_the_loop(app.registry())),
    "the container": ("app", shutting_down),
    "an override": ("app", lambda app: app.registry().override(stores={"url": "fake"})),
    "the parent run": ("run", lambda app: app.registry().run()),
    "the response": ("run", lambda app: settling(app.registry())),
}


@pytest.mark.parametrize(
    ("anyio_backend", "around"),
    [("asyncio", each) for each in AROUND] + [("trio", each) for each in AROUND if each != "the container"],
)
async def test_a_pool_closes_after_the_commit_that_is_under_way(ledger, around):
    is_committing, (lifetime, block) = anyio.Event(), AROUND[around]

    async def session(pool):
        yield
        is_committing.set()
        for _ in range(50):
            await anyio.lowlevel.checkpoint()
        ledger.closed.append("session")

    async def job():
        async with registry.run():
            registry.stores.get("outbox")
            await registry.stores.aget("session")

    registry = (app := RegistryContainer()).registry()
    registry.stores.register("url", "real")
    registry.stores.register("pool", providers.Factory(ledger.sync("pool"), url=Ref("store:url")), lifetime=lifetime)
    registry.stores.register("outbox", providers.Factory(ledger.sync("outbox"), pool=Ref("store:pool")))
    registry.stores.register("session", providers.Factory(session, Ref("store:pool")))
    async with anyio.create_task_group() as group, block(app):
        group.start_soon(job)
        await is_committing.wait()
    assert (ledger.closed, ledger.errors) == (["session", "outbox", "pool"], [])


@pytest.mark.parametrize("lifetime", ["app", "run"])
def test_a_pool_closes_after_the_commit_of_another_thread(registry, ledger, lifetime):
    is_committing, pool_is_closed = threading.Event(), threading.Event()

    def pool():
        yield
        ledger.closed.append("pool")
        pool_is_closed.set()

    def session(pool):
        yield
        is_committing.set()
        pool_is_closed.wait(0.2)
        registry.stores.get("audit")
        ledger.closed.append("session")

    def job():
        with registry.run():
            registry.stores.get("outbox")
            registry.stores.get("session")

    registry.stores.register_factory("pool", pool, lifetime=lifetime)
    registry.stores.register_factory("audit", ledger.sync("audit"))
    registry.stores.register("outbox", providers.Factory(ledger.sync("outbox"), pool=Ref("store:pool")))
    registry.stores.register("session", providers.Factory(session, Ref("store:pool")))
    with ThreadPoolExecutor(1) as threads, registry, registry.run() if lifetime == "run" else nullcontext():
        done = threads.submit(contextvars.copy_context().run, job)
        assert is_committing.wait(10)
    done.result()
    assert (ledger.closed, ledger.errors) == (["session", "audit", "outbox", "pool"], [])


def test_closing_waits_only_so_long_for_a_sync_commit_that_hangs(ledger):
    is_committing, release, registry = threading.Event(), threading.Event(), Registry(teardown_timeout=0.05)

    def session(pool):
        yield
        is_committing.set()
        assert release.wait(30)

    def job():
        with registry.run():
            registry.stores.get("session")

    registry.stores.register_factory("pool", ledger.sync("pool"), lifetime="app")
    registry.stores.register("session", providers.Factory(session, Ref("store:pool")))
    with ThreadPoolExecutor(1) as threads:
        done = threads.submit(job)
        assert is_committing.wait(10)
        registry.close()
        assert ledger.closed == ["pool"]
        release.set()
    done.result()


def test_a_teardown_that_closes_the_registry_does_not_wait_for_itself(ledger):
    def stop():
        yield
        registry.close()

    registry = Registry(teardown_timeout=1e6)
    registry.stores.register_factory("pool", ledger.sync("pool"), lifetime="app")
    registry.stores.register_factory("stop", stop)
    with registry.run():
        registry.stores.get("pool")
        registry.stores.get("stop")
    assert ledger.closed == ["pool"]


async def test_close_names_aclose_while_a_run_is_ending_on_its_loop(registry):
    is_committing, release = anyio.Event(), anyio.Event()

    async def session():
        yield
        is_committing.set()
        await release.wait()

    async def job():
        async with registry.run():
            await registry.stores.aget("session")

    registry.stores.register_factory("session", session)
    async with anyio.create_task_group() as group:
        group.start_soon(job)
        await is_committing.wait()
        with pytest.raises(ScopeError, match="aclose"):
            registry.close()
        release.set()


@pytest.mark.parametrize("session", ["the agent's", "the request's", "without a teardown"])
@pytest.mark.parametrize(
    ("around", "why"),
    [
        ("the registry", "the registry closed before this run had ended"),
        ("the parent run", "the parent run ended first"),
        ("the response", "the request ended first"),
    ],
)
async def test_an_agent_whose_session_was_closed_under_it_does_not_end_as_a_success(ledger, around, why, session):
    has_written, go_on, has_ended, outcomes = anyio.Event(), anyio.Event(), anyio.Event(), []

    async def agent(input):
        registry.stores.get("session")
        has_written.set()
        await go_on.wait()

    async def job():
        try:
            await registry.agents.invoke("writer")
        except ScopeClosed as error:
            outcomes.append(str(error).partition(", so")[0])
        has_ended.set()

    registry = (app := RegistryContainer()).registry()
    factory = dict if session == "without a teardown" else ledger.sync("session")
    registry.stores.register_factory("session", factory, lifetime="call" if session == "the agent's" else "run")
    registry.agents.register("writer", agent)
    async with anyio.create_task_group() as group, AsyncExitStack() as stack:
        if around == "the response":
            await stack.enter_async_context(request := registry.run())
            group.start_soon(job)
            await has_written.wait()
            await request.settle(None)
        else:
            async with AROUND[around][1](app):
                group.start_soon(job)
                await has_written.wait()
        go_on.set()
        await has_ended.wait()
    assert outcomes == ([] if session == "without a teardown" else [why])
    if session == "the agent's":
        assert [type(error) for _, error in ledger.errors] == [ScopeClosed]


@pytest.mark.parametrize("goes_on_by", ["a lookup", "a sync lookup", "a tool", "a child run"])
@pytest.mark.parametrize("kind", ["agents", "tools"])
@pytest.mark.parametrize("request_fails", [True, False])
async def test_a_call_that_outlasts_a_failed_request_cannot_commit_its_second_half(
    registry, ledger, request_fails, kind, goes_on_by
):
    has_written, go_on, has_ended, halves = anyio.Event(), anyio.Event(), anyio.Event(), []

    async def transfer(input=None):
        await registry.stores.aget("session")
        halves.append("debit")
        has_written.set()
        await go_on.wait()
        async with registry.run() if goes_on_by == "a child run" else nullcontext():
            await (registry.tools.invoke("print") if goes_on_by == "a tool" else registry.stores.aget("session"))
        halves.append("credit")

    async def left_running():
        with suppress(ScopeClosed):
            await getattr(registry, kind).invoke("transfer")
        has_ended.set()

    session = ledger.sync if goes_on_by == "a sync lookup" else ledger.later
    registry.stores.register_factory("session", session("session"), lifetime="run")
    registry.tools.register("print", lambda: None)
    getattr(registry, kind).register("transfer", transfer)
    request = registry.run()
    async with anyio.create_task_group() as group, request:
        group.start_soon(left_running)
        await has_written.wait()
        await request.settle(OSError() if request_fails else None)
        go_on.set()
        await has_ended.wait()
        await registry.tools.invoke("print")  # as a background task, which has a session of its own
        await registry.stores.aget("session")
    assert halves == (["debit"] if request_fails else ["debit", "credit"])
    assert len(ledger.errors) == request_fails


@pytest.mark.parametrize("ends_by", ["its block", "its response"])
@pytest.mark.parametrize("session", ["sync", "later"])
async def test_a_run_whose_task_group_has_crashed_rolls_back_what_it_opened_later(registry, ledger, session, ends_by):
    async def fail():
        raise ConnectionError

    async def jobs():
        try:
            async with anyio.create_task_group() as group:
                yield group
        finally:
            has_crashed.set()

    has_crashed = anyio.Event()
    registry.stores.register_factory("jobs", jobs, lifetime="run")
    registry.stores.register_factory("session", getattr(ledger, session)("session"), lifetime="run")
    request = registry.run()
    with pytest.raises(ExceptionGroup, match="store:jobs"):
        async with request:
            (await registry.stores.aget("jobs")).start_soon(fail)
            await has_crashed.wait()
            await registry.stores.aget("session")
            if ends_by == "its response":
                await request.settle(None)
    assert [name for name, _ in ledger.errors] == ["session"]
