"""What a task gets while its run is ending."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import pytest
from dependency_injector import providers

from agentroster import EventFilter, Ref, Registry
from agentroster.errors import ScopeClosed


@dataclass
class Session:
    is_closed: bool = False


def open_session():
    session = Session()
    yield session
    session.is_closed = True


@pytest.fixture
def registry():
    with Registry(teardown_timeout=5) as registry:
        registry.stores.register_factory("session", open_session, lifetime="run")
        yield registry


@pytest.mark.parametrize("lifetime", ["call", "run"])
def test_a_build_that_is_under_way_as_its_run_ends_is_given_no_closed_argument(registry, lifetime):
    token_is_asked_for, session_has_closed, task_has_ended = (asyncio.Event() for _ in range(3))
    was_closed = []

    async def slow_to_close():
        yield
        session_has_closed.set()
        await task_has_ended.wait()

    async def load_token():
        token_is_asked_for.set()
        await session_has_closed.wait()

    def repository(token, session):
        was_closed.append(session.is_closed)

    registry.stores.register_factory("http", slow_to_close, lifetime="run")
    registry.stores.register_factory("token", load_token)
    source = providers.Factory(repository, Ref("store:token"), Ref("store:session"))
    registry.stores.register("repository", source, lifetime=lifetime)

    async def work():
        with suppress(ScopeClosed):
            await registry.stores.aget("repository")
        task_has_ended.set()

    async def request():
        async with registry.run():
            await registry.stores.aget("http")
            registry.stores.get("session")
            task = asyncio.create_task(work())
            await token_is_asked_for.wait()
        await task

    asyncio.run(request())

    assert not any(was_closed)


def test_a_grandchild_that_opens_while_the_root_run_ends_is_served_no_closed_instance(registry):
    root_is_ending, child_is_open, session_has_closed, task_has_ended = (asyncio.Event() for _ in range(4))
    was_closed = []

    async def closes_first():
        yield
        root_is_ending.set()
        await child_is_open.wait()

    async def closes_last():
        yield
        session_has_closed.set()
        await task_has_ended.wait()

    registry.stores.register_factory("first", closes_first, lifetime="run")
    registry.stores.register_factory("last", closes_last, lifetime="run")

    async def work():
        await root_is_ending.wait()
        with suppress(ScopeClosed):
            async with registry.run():
                child_is_open.set()
                await session_has_closed.wait()
                async with registry.run():
                    was_closed.append(registry.stores.get("session").is_closed)
        child_is_open.set()
        task_has_ended.set()

    async def request():
        async with registry.run():
            for name in ("last", "session", "first"):
                await registry.stores.aget(name)
            task = asyncio.create_task(work())
        await task

    asyncio.run(request())

    assert not any(was_closed)


@pytest.mark.parametrize("session_comes_first", [False, True])
def test_what_a_thread_builds_while_the_run_ends_is_served_only_if_its_arguments_are_open(
    registry, session_comes_first
):
    is_building, session_has_closed = threading.Event(), threading.Event()

    def load_token():
        is_building.set()
        assert session_has_closed.wait(10)

    def closes_last():
        yield
        session_has_closed.set()
        building.result()
        assert not registry.stores["repository"]["session"].is_closed

    needs = [("token", Ref("store:token")), ("session", Ref("store:session"))]
    registry.stores.register_factory("last", closes_last, lifetime="run")
    registry.stores.register_factory("token", load_token)
    source = providers.Factory(dict, **dict(reversed(needs) if session_comes_first else needs))
    registry.stores.register("repository", source, lifetime="run")
    with ThreadPoolExecutor(1) as pool, registry.run():
        registry.stores.get("last")
        registry.stores.get("session")
        building = pool.submit(contextvars.copy_context().run, registry.stores.get, "repository")
        assert is_building.wait(10)


def test_what_a_teardown_builds_on_a_new_session_is_built_once(registry):
    def closes_last():
        yield
        got.extend(registry.stores["repository"] for _ in range(2))

    got = []
    registry.stores.register_factory("last", closes_last, lifetime="run")
    registry.stores.register("repository", providers.Factory(dict, session=Ref("store:session")), lifetime="run")
    with registry.run():
        registry.stores.get("last")
        first = registry.stores["session"]
    assert got[0] is got[1]
    assert got[0]["session"] is not first


def test_a_teardown_is_not_given_what_had_looked_up_a_closed_session(registry):
    def closes_last():
        yield
        got.append(registry.stores["repository"][0].is_closed)

    got = []
    registry.stores.register_factory("last", closes_last, lifetime="run")
    registry.stores.register_factory("repository", lambda: [registry.stores["session"]], lifetime="run")
    with registry.run():
        registry.stores.get("last")
        registry.stores.get("repository")
    assert got == [False]


def test_a_child_that_is_left_open_is_not_given_its_own_dependent_of_a_closed_session(registry):
    def closes_last():
        yield
        got.append(in_the_child.run(registry.stores.get, "repository")["session"].is_closed)

    got = []
    registry.stores.register_factory("last", closes_last, lifetime="run")
    source = providers.Factory(dict, session=Ref("store:session"), key=Ref("credential:key"))
    registry.stores.register("repository", source, lifetime="run")
    with registry.run():
        registry.stores.get("last")
        in_the_child = contextvars.copy_context()
        in_the_child.run(registry.run(credentials={"key": "k"}).__enter__)
        in_the_child.run(registry.stores.get, "repository")
    assert got == [False]


def test_a_ttl_that_ends_between_two_teardowns_takes_its_dependents_with_it(registry, monkeypatch):
    def closes_last():
        yield
        monkeypatch.setattr("agentroster._scopes.expiry.monotonic", lambda: 61)
        got.append(registry.stores["client"]["token"])

    got = []
    monkeypatch.setattr("agentroster._scopes.expiry.monotonic", lambda: 0)
    registry.stores.register_factory("last", closes_last, lifetime="run")
    registry.stores.register_factory("token", object, lifetime="run", ttl=60)
    registry.stores.register("client", providers.Factory(dict, token=Ref("store:token")), lifetime="run")
    with registry.run():
        registry.stores.get("last")
        registry.stores.get("session")
        first = registry.stores["client"]["token"]
    assert got != [first]


def test_a_request_that_concludes_between_two_teardowns_starts_afresh(registry):
    def closes_last():
        yield
        block.conclude(None)
        got.append(registry.stores["notes"])

    got, block = [], registry.run()
    registry.stores.register_factory("last", closes_last, lifetime="run")
    registry.stores.register_factory("notes", object, lifetime="run")
    with block:
        first = [registry.stores[name] for name in ("last", "session", "notes")][-1]
    assert got != [first]


def test_what_a_request_has_set_aside_closes_when_it_ends(registry):
    block = registry.run()
    with block:
        session = registry.stores["session"]
        block.conclude(None)
        assert not session.is_closed
    assert session.is_closed


def test_a_runs_listener_keeps_its_session_for_the_events_of_teardowns(registry):
    def closes_last():
        yield
        registry.emit("order.saved")

    def make_listener(session):
        return lambda event: sessions.append((session, session.is_closed))

    sessions = []
    registry.stores.register_factory("last", closes_last, lifetime="run")
    source = providers.Factory(make_listener, Ref("store:session"))
    with registry.run() as run:
        run.listeners.register("audit", source, lifetime="run", filter=EventFilter(kinds=["order.*"]))
        registry.stores.get("last")
        registry.emit("order.made")
    [(first, _), (second, was_closed)] = sessions
    assert second is first
    assert not was_closed


def test_what_is_being_built_as_a_request_settles_is_not_served_on_its_closed_session(registry):
    def load_token():
        is_building.set()
        assert has_settled.wait(10)

    is_building, has_settled, block = threading.Event(), threading.Event(), registry.run()
    registry.stores.register_factory("token", load_token)
    source = providers.Factory(dict, session=Ref("store:session"), token=Ref("store:token"))
    registry.stores.register("repository", source, lifetime="run")
    with ThreadPoolExecutor(1) as pool, block:
        building = pool.submit(contextvars.copy_context().run, registry.stores.get, "repository")
        assert is_building.wait(10)
        block.settle_sync(None)
        has_settled.set()
        building.result()
        assert not registry.stores["repository"]["session"].is_closed
