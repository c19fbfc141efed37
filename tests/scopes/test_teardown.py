import asyncio
import contextvars
from contextlib import AsyncExitStack, nullcontext

import anyio
import pytest
from dependency_injector import providers

from agentroster import Ref
from agentroster.errors import ScopeClosed, ScopeError

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["sync", "later"])
def make(request, ledger):
    """A generator factory, sync or async."""
    return getattr(ledger, request.param)


async def test_200_concurrent_requests_get_200_sessions_each_closed_once(shared, ledger, make):
    shared.stores.register_factory("session", make("session"), lifetime="run")
    sessions = []

    async def request():
        async with shared.run(tenant="acme"):
            sessions.append(session := await shared.stores.aget("session"))
            await anyio.lowlevel.checkpoint()
            assert await shared.stores.aget("session") is session

    async with anyio.create_task_group() as group:
        for _ in range(200):
            group.start_soon(request)
    assert len(set(map(id, sessions))) == len(ledger.opened) == len(ledger.closed) == 200


async def test_a_session_stays_open_when_the_child_that_opened_it_ends(registry, ledger, make):
    registry.stores.register_factory("session", make("session"), lifetime="run")
    async with registry.run():
        async with registry.run():
            session = await registry.stores.aget("session")
        assert ledger.closed == []
        assert await registry.stores.aget("session") is session
    assert ledger.closed == ["session"]


async def test_all_close_dependents_first_and_the_errors_come_as_one_group(registry, ledger):
    chain = [ledger.sync("a"), ledger.later("b", OSError()), ledger.sync("c", KeyError()), ledger.later("d")]
    for number, (fn, lifetime) in enumerate(zip(chain, ["run", "call", "run", "run"], strict=True)):
        needs = {"part": Ref(f"store:n{number - 1}")} if number else {}
        registry.stores.register(f"n{number}", providers.Factory(fn, **needs), lifetime=lifetime)
    with pytest.RaisesGroup(KeyError, OSError, match="store:n2, store:n1"):
        async with registry.run():
            await registry.stores.aget("n3")
    assert ledger.closed == ["d", "c", "b", "a"]


@pytest.mark.parametrize("ends_by", ["its block", "its response", "its block, with a listener on the session"])
async def test_a_session_rolls_back_when_the_teardown_of_its_outbox_fails(registry, ledger, make, ends_by):
    error, block = OSError("the flush broke a constraint"), registry.run()
    registry.stores.register_factory("pool", make("pool"), lifetime="app")
    registry.stores.register("session", providers.Factory(make("session"), pool=Ref("store:pool")), lifetime="run")
    registry.stores.register("outbox", providers.Factory(make("outbox", error), session=Ref("store:session")))
    async with registry:
        with pytest.RaisesGroup(pytest.RaisesExc(OSError, check=lambda raised: raised is error)):
            async with block as run:
                await registry.stores.aget("outbox")
                if "listener" in ends_by:
                    source = providers.Factory(lambda session: lambda event: None, Ref("store:session"))
                    run.listeners.register("audit", source, lifetime="run")
                    await registry.listeners.aget("audit")
                if ends_by == "its response":
                    await block.settle(None)
    assert ledger.closed == ["outbox", "session", "pool"]
    assert ledger.errors == [("session", error)]


async def test_a_shared_instance_that_fails_to_close_is_not_shown_to_the_others(shared, ledger, make):
    shared.stores.register_factory("first", make("first"), lifetime="tenant")
    shared.stores.register_factory("second", make("second", OSError()), lifetime="tenant")
    with pytest.RaisesGroup(OSError):
        async with shared, shared.run(tenant="acme"):
            await shared.stores.aget("first")
            await shared.stores.aget("second")
    assert (ledger.closed, ledger.errors) == (["second", "first"], [])


async def test_an_instance_closes_with_the_shortest_scope_that_it_is_tied_to(shared, ledger, make):
    shared.models.register("fast", "app")
    shared.stores.register("free", providers.Factory(make("free")), lifetime="app")
    shared.stores.register("keyed", providers.Factory(make("keyed"), key=Ref("credential:key")), lifetime="app")
    shared.stores.register("tied", providers.Factory(make("tied"), model=Ref("model:fast")), lifetime="app")
    async with shared:
        async with shared.run(tenant="acme"):
            async with shared.run(models={"fast": "child"}):
                for name in ("free", "keyed", "tied"):
                    await shared.stores.aget(name)
            assert ledger.closed == ["tied"]
            shared.tenants.invalidate("acme")
        assert await ledger.asettle() == ["tied", "keyed"]
    assert ledger.closed == ["tied", "keyed", "free"]


async def test_a_call_generator_closes_with_its_dependent_else_with_the_current_run(shared, ledger, make):
    shared.stores.register_factory("part", make("part"))
    shared.stores.register("whole", providers.Factory(make("whole"), part=Ref("store:part")), lifetime="tenant")
    async with shared:
        async with shared.run(tenant="acme"):
            await shared.stores.aget("whole")
            async with shared.run():
                await shared.stores.aget("part")
            assert ledger.closed == ["part"]
        assert ledger.closed == ["part"]
    assert ledger.closed == ["part", "whole", "part"]


async def test_a_call_generator_outside_a_run_raises_before_it_opens(registry, ledger, make):
    registry.stores.register_factory("x", make("x"))
    with pytest.raises(ScopeError, match="nothing would close it"):
        await registry.stores.aget("x")
    assert ledger.opened == []


async def test_a_failed_build_closes_what_it_had_opened(registry, ledger, make):
    registry.stores.register_factory("part", make("part"))
    registry.stores.register("x", providers.Factory(lambda part: 1 / 0, Ref("store:part")), lifetime="run")
    async with registry.run():
        with pytest.raises(ZeroDivisionError):
            await registry.stores.aget("x")
        assert ledger.closed == ["part"]


async def test_a_runs_generators_see_its_exception_and_shared_ones_do_not(registry, ledger, make):
    registry.stores.register_factory("session", make("session"), lifetime="run")
    registry.stores.register_factory("pool", make("pool"), lifetime="app")
    error = ValueError()
    async with registry:
        with pytest.raises(ValueError) as raised:
            async with registry.run():
                await registry.stores.aget("session")
                await registry.stores.aget("pool")
                raise error
    assert raised.value is error
    assert ledger.errors == [("session", error)]
    assert not hasattr(error, "__notes__")


async def test_a_generator_can_neither_suppress_nor_replace_the_runs_exception(registry, ledger, make, caplog):
    def swallow():
        try:  # noqa: SIM105
            yield
        except ValueError:
            pass

    registry.stores.register_factory("swallow", swallow)
    registry.stores.register_factory("replace", make("replace", OSError("https://db.test/?key=s3cret")))
    with pytest.raises(ValueError, match="teardown failed for store:replace"):
        async with registry.run():
            await registry.stores.aget("swallow")
            await registry.stores.aget("replace")
            raise ValueError
    assert "closing store:replace raised OSError" in caplog.text
    assert "s3cret" not in caplog.text


async def test_teardown_is_shielded_from_cancellation(registry, ledger):
    registry.stores.register_factory("a", ledger.later("a"))
    registry.stores.register_factory("b", ledger.later("b"))
    with anyio.CancelScope() as scope:
        async with registry.run():
            await registry.stores.aget("a")
            await registry.stores.aget("b")
            scope.cancel()
            await anyio.sleep_forever()
    assert scope.cancelled_caught
    assert ledger.closed == ["b", "a"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_teardown_survives_asyncios_own_cancel(registry, ledger):
    closing, release = asyncio.Event(), asyncio.Event()

    async def slow(part):
        yield
        closing.set()
        await release.wait()
        ledger.closed.append("slow")

    async def request():
        async with registry.run():
            await registry.stores.aget("slow")

    registry.stores.register_factory("part", ledger.sync("part"))
    registry.stores.register("slow", providers.Factory(slow, Ref("store:part")))
    task = asyncio.create_task(request())
    await closing.wait()
    task.cancel()
    await anyio.wait_all_tasks_blocked()
    release.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert ledger.closed == ["slow", "part"]


@pytest.mark.parametrize("lifetime", ["run", "tenant", "app"])
@pytest.mark.parametrize("fails", [False, True])
async def test_a_client_that_holds_a_task_group_closes_cleanly_from_another_task(shared, ledger, lifetime, fails):
    async def client():
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep_forever)
            try:
                yield "client"
            finally:
                ledger.closed.append("client")
                group.cancel_scope.cancel()

    async def use():
        with anyio.fail_after(5):
            assert await shared.stores.aget("client") == "client"

    shared.stores.register_factory("client", client, lifetime=lifetime)
    async with shared:
        try:
            async with shared.run(tenant="acme"):
                async with anyio.create_task_group() as group:
                    group.start_soon(use)
                if fails:
                    raise KeyError
        except KeyError as error:
            assert not hasattr(error, "__notes__")
    assert ledger.closed == ["client"]


async def test_a_shared_client_that_crashes_is_evicted_with_its_dependents(registry, caplog):
    crash, crashed = anyio.Event(), anyio.Event()

    async def fail():
        await crash.wait()
        raise ConnectionError

    async def client():
        try:
            async with anyio.create_task_group() as group:
                if not crash.is_set():
                    group.start_soon(fail)
                yield object()
        finally:
            crashed.set()

    registry.stores.register_factory("client", client, lifetime="app")
    registry.agents.register("x", providers.Factory(dict, client=Ref("store:client")), lifetime="app")
    async with registry:
        first = await registry.agents.aget("x")
        crash.set()
        await crashed.wait()
        assert (await registry.agents.aget("x"))["client"] is not first["client"]
    assert "ConnectionError" in caplog.text


@pytest.mark.parametrize(
    ("lifetime", "fix"),
    [("app", "`async with registry`"), ("tenant", "`async with registry`"), ("run", "registry.run")],
)
async def test_an_async_generator_needs_something_that_can_close_it(shared, ledger, lifetime, fix):
    shared.stores.register_factory("x", ledger.later("x"), lifetime=lifetime)
    with shared.run(tenant="acme"), pytest.raises(ScopeError, match=fix):
        await shared.stores.aget("x")
    assert ledger.opened == []


@pytest.mark.parametrize(("lifetime", "sees"), [("app", ScopeError), ("tenant", ("acme", (), "acme-key-123", False))])
async def test_a_shared_clients_task_and_teardown_see_nothing_of_the_first_request(shared, lifetime, sees):
    seen, look, request_id = [], anyio.Event(), contextvars.ContextVar("request_id", default=None)

    def note():
        try:
            found = shared.config.tenant, shared.config.tags, shared.credentials.get("key"), "mine" in shared.tools
        except ScopeError:
            found = ScopeError
        seen.append((found, request_id.get()))

    async def background():
        await look.wait()
        note()

    async def client():
        async with anyio.create_task_group() as group:
            group.start_soon(background)
            yield
        note()

    shared.stores.register_factory("client", client, lifetime=lifetime)
    async with shared, shared.run(tenant="acme", tags=["u"], credentials={"key": "the user's"}, tools={"mine": print}):
        request_id.set(17)
        await shared.stores.aget("client")
        look.set()
        await anyio.wait_all_tasks_blocked()
    assert seen == [(sees, None)] * 2


async def test_a_task_that_is_still_building_keeps_its_client_from_being_shared(shared):
    release, keys = anyio.Event(), []

    async def late_key():
        await release.wait()
        return shared.credentials.get("key")

    async def client():
        async def warm_up():
            keys.append(await shared.stores.aget("late_key"))

        group.start_soon(warm_up)
        await anyio.wait_all_tasks_blocked()
        return object()

    shared.stores.register_factory("late_key", late_key)
    shared.stores.register_factory("client", client, lifetime="app")
    async with shared.run(tenant="acme") as acme, shared.run(tenant="globex"), anyio.create_task_group() as group:
        first = await acme.stores.aget("client")
        release.set()
        assert await shared.stores.aget("client") is not first


@pytest.mark.parametrize("change", ["replace", "remove"])
async def test_old_instances_close_when_the_runs_then_open_have_ended(registry, ledger, make, change):
    registry.stores.register_factory("db", make("old"), lifetime="app")
    registry.stores.register("repo", providers.Factory(make("repo"), db=Ref("store:db")), lifetime="app")
    registry.stores.register_factory("other", make("other"), lifetime="app")
    async with registry:
        later = registry.run(parent=None)
        async with registry.run():
            await registry.stores.aget("repo")
            await registry.stores.aget("other")
            if change == "remove":
                registry.root.stores.remove("db")
                assert "db" not in registry.stores
            else:
                registry.root.stores.register("db", "new", replace=True)
                assert (await registry.stores.aget("repo"))["db"] == "new"
            contextvars.Context().run(later.__enter__)
            assert await ledger.asettle() == []
        assert await ledger.asettle() == ["repo", "old"]
        later.__exit__(None, None, None)


def test_with_no_run_open_a_replaced_instance_closes_at_once(registry, ledger):
    registry.stores.register_factory("db", ledger.sync("db"), lifetime="app")
    registry.stores.get("db")
    registry.stores.register("db", "new", replace=True)
    assert ledger.settle() == ["db"]


async def test_a_child_that_outlives_its_parent_is_closed_first_and_told_why(registry, ledger):
    registry.stores.register_factory("session", ledger.sync("session"), lifetime="run")
    registry.stores.register("cursor", providers.Factory(ledger.sync("cursor"), on=Ref("store:session")))
    ended = anyio.Event()

    async def stray():
        with pytest.raises(ScopeClosed, match="the parent run ended first"):
            async with registry.run():
                registry.stores.get("cursor")
                await ended.wait()
                with pytest.raises(ScopeClosed):
                    registry.stores.get("session")

    async with anyio.create_task_group() as group:
        async with registry.run():
            group.start_soon(stray)
            await anyio.wait_all_tasks_blocked()
        ended.set()
    assert ledger.closed == ["cursor", "session"]
    assert [(name, type(error)) for name, error in ledger.errors] == [("cursor", ScopeClosed)]


async def test_an_instance_that_is_finished_after_its_run_has_ended_is_closed(registry, ledger):
    release = anyio.Event()

    async def slow():
        await release.wait()
        try:
            yield
        finally:
            ledger.closed.append("slow")

    async def stray():
        with pytest.raises(ScopeClosed):
            await registry.stores.aget("slow")

    registry.stores.register_factory("slow", slow, lifetime="run")
    async with anyio.create_task_group() as group:
        async with registry.run():
            group.start_soon(stray)
            await anyio.wait_all_tasks_blocked()
        release.set()
    assert ledger.closed == ["slow"]


def test_closing_the_registry_closes_once_and_entering_opens_it_again(shared, ledger):
    shared.stores.register_factory("pool", ledger.sync("pool"), lifetime="app")
    shared.stores.register("crm", providers.Factory(ledger.sync("crm"), pool=Ref("store:pool")), lifetime="tenant")
    for rounds in (1, 2):
        with shared:
            with shared, shared.run(tenant="acme"):
                shared.stores.get("crm")
            assert len(ledger.closed) == 2 * (rounds - 1)
        shared.close()
        assert ledger.closed == ["crm", "pool"] * rounds
        for use in (lambda: shared.root.stores.get("pool"), shared.run(tenant="acme").__enter__):
            with pytest.raises(ScopeClosed):
                use()


async def test_close_names_aclose_where_it_cannot_do_the_work(registry, ledger):
    registry.stores.register_factory("x", ledger.later("x"), lifetime="app")
    async with registry:
        await registry.stores.aget("x")
        with pytest.raises(ScopeError, match="aclose"):
            registry.close()
        await registry.aclose()
        assert ledger.closed == ["x"]


@pytest.mark.anyio
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("is_heard", [False, True])
async def test_a_runs_teardown_may_get_a_component_with_a_teardown(registry, ledger, is_heard, is_async):
    def session():
        yield
        registry.stores.get("audit")

    if is_heard:
        registry.listeners.register("ear", lambda event: None)
    registry.stores.register_factory("audit", ledger.sync("audit"))
    registry.stores.register_factory("session", session, lifetime="run")
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(registry.run()) if is_async else stack.enter_context(registry.run())
        registry.stores.get("session")
    assert ledger.closed == ["audit"]


@pytest.mark.anyio
@pytest.mark.parametrize("lifetime", ["run", "tenant", "app"])
async def test_a_dependency_waits_for_a_dependent_that_is_closing_in_the_background(shared, ledger, lifetime):
    shared.stores.register_factory("conn", ledger.sync("conn"), lifetime=lifetime)
    repo = providers.Factory(ledger.later("repo"), conn=Ref("store:conn"), flag=Ref("store:flag"))
    shared.stores.register("repo", repo, lifetime=lifetime)
    shared.stores.register("flag", "real")
    async with shared:
        with shared.override(stores={"flag": "fake"}) if lifetime != "run" else nullcontext():
            async with shared.run(tenant="acme"):
                with shared.override(stores={"flag": "fake"}) if lifetime == "run" else nullcontext():
                    await shared.stores.aget("repo")
        shared.tenants.invalidate("acme") if lifetime == "tenant" else shared.stores.remove("conn")
    assert ledger.closed == ["repo", "conn"]
