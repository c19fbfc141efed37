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


async def test_a_branch_whose_call_outlasts_a_failed_request_takes_no_further_step(registry):
    has_written, go_on, steps = anyio.Event(), anyio.Event(), []

    def session():
        yield

    async def debit():
        registry.stores.get("session")
        has_written.set()
        await go_on.wait()

    async def branch():
        with pytest.raises(ScopeClosed, match="rolled back"):
            await registry.tools.invoke("debit")
            steps.append("credit")

    registry.stores.register_factory("session", session, lifetime="run")
    registry.tools.register("debit", debit)
    request = registry.run()
    async with request, anyio.create_task_group() as group:
        group.start_soon(branch)
        await has_written.wait()
        await request.settle(OSError())
        go_on.set()
    assert steps == []


@pytest.mark.parametrize("ends_by", ["its block", "its response"])
@pytest.mark.parametrize("session", ["older than the group", "newer than the group"])
async def test_a_task_group_can_wait_for_its_agents_unless_a_session_closes_first(registry, ledger, session, ends_by):
    has_started, is_closing, sessions, outcomes = anyio.Event(), anyio.Event(), [], []

    async def jobs():
        async with anyio.create_task_group() as group:
            yield group
            is_closing.set()

    async def agent(input):
        sessions.append(registry.stores.get("session"))
        registry.stores.get("draft")
        has_started.set()
        await is_closing.wait()
        return await registry.agents.invoke("helper")

    async def job():
        try:
            outcomes.append(await registry.agents.invoke("writer") is sessions[0])
        except ScopeClosed:
            outcomes.append("failed")

    registry.stores.register_factory("jobs", jobs, lifetime="run")
    registry.stores.register_factory("session", ledger.sync("session"), lifetime="run")
    registry.stores.register_factory("draft", ledger.sync("draft"))
    registry.agents.register("writer", agent)
    registry.agents.register("helper", lambda input: registry.stores.get("session"))
    async with settling(registry) if ends_by == "its response" else registry.run():
        if session == "older than the group":
            registry.stores.get("session")
        (await registry.stores.aget("jobs")).start_soon(job)
        await has_started.wait()
    if session == "older than the group":
        assert (outcomes, ledger.closed, ledger.errors) == ([True], ["draft", "session"], [])
    else:
        assert (outcomes, [name for name, _ in ledger.errors]) == (["failed"], ["draft"])


@pytest.mark.parametrize("ends_by", ["its block", "its response"])
async def test_what_an_open_agent_has_built_on_a_session_rolls_back_before_that_commits(registry, ledger, ends_by):
    async def agent(input):
        registry.stores.get("savepoint")
        await go_on.wait()

    async def job():
        with pytest.raises(ScopeClosed):
            await registry.agents.invoke("writer")

    go_on = anyio.Event()
    registry.stores.register_factory("session", ledger.sync("session"), lifetime="run")
    registry.stores.register("savepoint", providers.Factory(ledger.sync("savepoint"), on=Ref("store:session")))
    registry.agents.register("writer", agent)
    async with anyio.create_task_group() as group:
        async with settling(registry) if ends_by == "its response" else registry.run():
            group.start_soon(job)
            await anyio.wait_all_tasks_blocked()
        go_on.set()
    assert (ledger.closed, [name for name, _ in ledger.errors]) == (["savepoint", "session"], ["savepoint"])


async def test_an_agent_that_starts_during_the_commit_does_not_end_as_a_success(registry):
    async def session():
        yield
        group.start_soon(job)
        await anyio.wait_all_tasks_blocked()

    async def agent(input):
        await go_on.wait()

    async def job():
        with pytest.raises(ScopeClosed, match="the request ended first"):
            await registry.agents.invoke("writer")

    go_on, request = anyio.Event(), registry.run()
    registry.stores.register_factory("session", session, lifetime="run")
    registry.agents.register("writer", agent)
    async with request, anyio.create_task_group() as group:
        await registry.stores.aget("session")
        await request.settle(None)
        go_on.set()


@pytest.mark.parametrize("ends_by", ["its block", "its response"])
def test_a_factory_can_yield_inside_a_child_run(registry, ledger, ends_by):
    def as_admin():
        with registry.run(credentials={"key": "admin"}) as run:
            yield run.stores.get("client")

    registry.credentials.register("key", "user")
    registry.stores.register("client", providers.Factory(ledger.sync("client"), key=Ref("credential:key")))
    registry.stores.register_factory("admin", as_admin, lifetime="run")
    registry.stores.register_factory("session", ledger.sync("session"), lifetime="run")
    request = registry.run()
    with request:
        assert registry.stores.get("admin")["key"] == "admin"
        registry.stores.get("session")
        if ends_by == "its response":
            request.settle_sync(None)
    assert (ledger.closed, ledger.errors) == (["session", "client"], [])


@pytest.mark.parametrize("error", [None, OSError()])
def test_a_teardown_before_the_response_gets_the_requests_own_session(registry, ledger, error):
    def outbox():
        try:
            yield
        finally:
            sessions.append(registry.stores.get("session"))
            registry.stores.get("audit")

    sessions, request = [], registry.run()
    registry.stores.register_factory("session", ledger.sync("session"), lifetime="run")
    registry.stores.register_factory("audit", ledger.sync("audit"), lifetime="run")
    registry.stores.register_factory("outbox", outbox, lifetime="run")
    with request:
        first = registry.stores.get("session")
        registry.stores.get("outbox")
        request.settle_sync(error)
        assert sessions[0] is first
        assert (ledger.closed, len(ledger.errors)) == (["audit", "session"], 2 if error else 0)
        assert registry.stores.get("session") is not first
