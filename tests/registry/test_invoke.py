import functools
import socket
import threading
from types import SimpleNamespace

import anyio
import pytest
from dependency_injector import providers
from dependency_injector.wiring import Provide
from pydantic import Field, ValidationError

from agentroster import Ref, RunConfig
from agentroster.errors import ComponentNotFound, InvalidSchema, LimitExceeded, ScopeError, TypeMismatch

pytestmark = pytest.mark.anyio


def add(a: int, b: int = 10, c: int = Field(100, gt=0)):
    return a + b + c


async def test_a_tool_is_called_with_validated_keywords(registry):
    registry.tools.register(add)
    assert await registry.tools.invoke("add", {"a": "1"}) == 111
    for bad in ({}, {"a": "s3cret"}, {"a": 1, "c": 0}, {"a": 1, "d": 2}):
        with pytest.raises(ValidationError) as raised:
            await registry.tools.invoke("add", bad)
        assert "s3cret" not in str(raised.value)
    with pytest.raises(TypeMismatch, match="mapping"):
        await registry.tools.invoke("add", [1])


async def test_a_built_tool_is_validated_by_its_own_signature(shared):
    def make(key):
        async def search(limit: int, account: str = key):
            return limit, account

        return search

    shared.tools.register("search", providers.Factory(make, Ref("credential:key")))
    for tenant, key in (("acme", "acme-key-123"), ("globex", "globex-key-456")):
        async with shared.run(tenant=tenant):
            assert await shared.tools.invoke("search", {"limit": "2"}) == (2, key)


async def test_a_tool_without_a_signature_gets_the_input_as_it_is(registry):
    registry.tools.register("echo", dict)
    assert await registry.tools.invoke("echo", {"a": "1"}) == {"a": "1"}


@pytest.mark.parametrize("name", ["db", "config", "key"])
async def test_a_caller_cannot_set_what_is_injected_or_bound(registry, name):
    def search(config: RunConfig, key, db=Provide["db"], **more):
        return config.user, key, more

    registry.tools.register("search", functools.partial(search, key="bound"))
    async with registry.run(user="u"):
        assert await registry.tools.invoke("search", {"q": 1}) == ("u", "bound", {"q": 1})
        with pytest.raises(TypeMismatch, match=name):
            await registry.tools.invoke("search", {name: "mine"})


async def test_a_fake_is_held_to_the_real_signature(registry):
    registry.tools.register(add)
    async with registry.override(tools={"add": lambda a, c: ("fake", a)}):
        assert await registry.tools.invoke("add", {"a": "1"}) == ("fake", 1)
        assert "b" in registry.tools.describe("add").metadata.schema["properties"]
        with pytest.raises(ValidationError):
            await registry.tools.invoke("add", {"a": "x"})


@pytest.mark.parametrize("view", ["agents", "graphs"])
async def test_an_agent_is_called_by_ainvoke_else_invoke_else_itself(registry, view):
    async def ainvoke(input):
        return "ainvoke", input

    view = getattr(registry, view)
    view.register("a", SimpleNamespace(ainvoke=ainvoke, invoke=pytest.fail))
    view.register("b", SimpleNamespace(invoke=lambda input: ("invoke", input)))
    view.register("c", lambda input: ("call", input))
    view.register("d", SimpleNamespace())
    assert [await view.invoke(name, 1) for name in "abc"] == [("ainvoke", 1), ("invoke", 1), ("call", 1)]
    with pytest.raises(TypeMismatch, match="ainvoke"):
        await view.invoke("d", 1)


async def test_an_agent_runs_in_a_child_run_and_a_tool_does_not(shared):
    shared.agents.register("who", lambda input: shared.config)
    shared.tools.register("who", lambda: shared.config)
    async with shared.run(tenant="acme") as run:
        child = await shared.agents.invoke("who", None)
        assert (child.parent_run_id, child.tenant) == (run.config.run_id, "acme")
        assert await shared.tools.invoke("who") is run.config


async def test_sync_code_goes_to_a_worker_thread_and_async_code_does_not(registry):
    async def here():
        return threading.get_ident()

    registry.tools.register("there", lambda: threading.get_ident())
    registry.tools.register(here)
    assert await registry.tools.invoke("there") != threading.get_ident() == await registry.tools.invoke("here")


async def test_outside_a_run_invoke_opens_one_unless_there_are_tenants(registry, shared, ledger):
    for each in (registry, shared):
        each.stores.register_factory("session", ledger.sync("session"), lifetime="run")
        each.tools.register("use", lambda each=each: each.stores.get("session")["name"])
    assert await registry.tools.invoke("use") == "session"
    assert ledger.closed == ["session"]
    with pytest.raises(ScopeError, match="outside any run"):
        await shared.tools.invoke("use")
    assert await shared.root.tools.invoke("use") == "session"


@pytest.mark.parametrize("kind", ["tools", "agents"])
@pytest.mark.parametrize("is_bound", [False, True])
async def test_a_call_finds_another_registry_in_the_run_that_its_caller_is_in(registry, shared, kind, is_bound):
    getattr(registry, kind).register("key", lambda input=None: shared.credentials.get("key"))
    async with shared.run(tenant="acme"), registry.run() as run, shared.run(tenant="globex"):
        assert await getattr(run if is_bound else registry, kind).invoke("key") == "globex-key-456"


async def test_a_runs_own_registry_invokes_in_that_run_from_inside_another(shared):
    shared.tools.register("key", lambda: shared.credentials.get("key"))
    shared.agents.register("key", lambda input: shared.credentials.get("key"))
    async with shared.run(tenant="acme") as acme, shared.run(tenant="globex"):
        assert await acme.tools.invoke("key") == await acme.agents.invoke("key") == "acme-key-123"
        assert await shared.tools.invoke("key") == "globex-key-456"


async def test_a_denied_tool_never_runs(registry):
    registry.tools.register("refund", pytest.fail)
    async with registry.run(deny={"tools": ["refund"]}):
        with pytest.raises(ComponentNotFound):
            await registry.tools.invoke("refund")


@pytest.mark.parametrize("view", ["agents", "tools"])
@pytest.mark.parametrize(("options", "limit"), [({}, 25), ({"recursion_limit": 3}, 3)])
async def test_the_recursion_limit_is_enforced(registry, view, options, limit):
    calls = []

    async def again(input=None):
        calls.append(1)
        async with registry.run():
            await getattr(registry, view).invoke("again")

    getattr(registry, view).register(again)
    async with registry.run(**options):
        with pytest.raises(LimitExceeded, match=f"recursion_limit is {limit}"):
            await getattr(registry, view).invoke("again")
    assert len(calls) == limit


async def test_the_recursion_limit_holds_across_continued_runs(registry):
    async def hop(input):
        async with registry.run(parent=RunConfig.from_json(registry.config.to_json())):
            await registry.agents.invoke("hop")

    registry.agents.register(hop)
    with pytest.raises(LimitExceeded):
        await registry.agents.invoke("hop")


async def test_max_concurrency_counts_direct_invocations_and_nested_ones_take_no_slot(registry):
    running, release = [], anyio.Event()

    async def inner():
        running.append(1)
        await release.wait()

    async def outer():
        await registry.tools.invoke("inner")

    registry.tools.register(inner)
    registry.tools.register(outer)
    async with registry.run(max_concurrency=2), anyio.create_task_group() as group:
        for _ in range(5):
            group.start_soon(registry.tools.invoke, "outer")
        await anyio.wait_all_tasks_blocked()
        assert len(running) == 2
        release.set()
    assert len(running) == 5


async def test_a_schema_that_is_given_is_enforced_without_showing_values(registry):
    schema = {"properties": {"n": {"$ref": "#/$defs/small"}}, "$defs": {"small": {"enum": ["a"]}}, "required": ["n"]}
    registry.tools.register("x", dict, schema=schema)
    assert await registry.tools.invoke("x", {"n": "a"}) == {"n": "a"}
    for bad, message in (({}, "'n' is a required"), ({"n": "s3cret"}, "must meet enum")):
        with pytest.raises(ValidationError, match=message) as raised:
            await registry.tools.invoke("x", bad)
        assert "s3cret" not in str(raised.value) + raised.value.json()


async def test_a_remote_ref_is_refused_and_never_fetched(registry):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        registry.tools.register("x", dict, schema={"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/s.json"})
        with pytest.raises(InvalidSchema, match="never fetched"):
            await registry.tools.invoke("x")
        assert [type(problem) for problem in registry.validate()] == [InvalidSchema]
        with pytest.raises(BlockingIOError):
            server.accept()
