"""A lost or misplaced context fails closed."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager, contextmanager, nullcontext

import anyio
import pytest
from fastapi import Depends, FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

from agentroster import RunConfig, own_context
from agentroster.errors import InvalidDefinition, ScopeError, TypeMismatch

QUESTIONS = {
    "in": lambda registry: "refund" in registry.tools,
    "list": lambda registry: registry.tools.list(),
    "describe": lambda registry: registry.tools.describe("refund"),
    "resolve": lambda registry: registry.resolve("tool:refund"),
    "config": lambda registry: registry.config,
}


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_question_outside_a_run_raises_and_names_the_root(shared, question):
    shared.tools.register("refund", print)
    with shared.run(tenant="acme", deny={"tools": ["refund"]}), ThreadPoolExecutor(1) as pool:
        with pytest.raises(ScopeError, match=r"registry\.root"):
            pool.submit(QUESTIONS[question], shared).result()
        assert pool.submit(QUESTIONS[question], shared.root).result()


@pytest.mark.parametrize("repeated", ['"deny":{}', '"tenant":"globex"', '"metadata":{"a":1,"a":2}'])
def test_a_repeated_key_in_a_run_config_is_refused(repeated):
    text = RunConfig(tenant="acme", deny={"tools": ["refund"]}).to_json()
    with pytest.raises(InvalidDefinition, match="given twice"):
        RunConfig.from_json(f"{text[:-1]},{repeated}}}")


@contextmanager
def as_tenant(registry, tenant):
    with registry.run(tenant=tenant):
        yield


def delegated(registry):
    with registry.run(tenant="acme"):
        yield


def directly(registry):
    with registry.run(tenant="acme"):
        for number in range(2):
            try:
                raise KeyError
            except KeyError:
                yield number


def through_a_helper(registry):
    with as_tenant(registry, "acme"):
        yield


def through_a_stack(registry):
    with ExitStack() as stack:
        stack.enter_context(registry.run(tenant="acme"))
        yield


def enter(stack, block):
    stack.enter_context(block)


def through_a_helpers_use_of_its_stack(registry):
    with ExitStack() as stack:
        with nullcontext():
            enter(stack, as_tenant(registry, "acme"))
        yield
        stack.close()


def through_another(registry):
    yield from delegated(registry)


def with_a_filter(registry):
    with registry.run(deny={"tools": ["*"]}):
        yield


def with_a_fake(registry):
    with registry.override(credentials={"key": "fake"}):
        yield


@pytest.mark.parametrize(
    "generator",
    [
        directly,
        through_a_helper,
        through_a_stack,
        through_a_helpers_use_of_its_stack,
        through_another,
        with_a_filter,
        with_a_fake,
    ],
)
def test_a_generator_cannot_move_its_consumer(shared, generator):
    with shared.run(tenant="globex"):
        with pytest.raises(ScopeError, match="own_context"):
            next(generator(shared))
        assert shared.credentials["key"] == "globex-key-456"
        for _ in own_context(generator)(shared):
            assert shared.credentials["key"] == "globex-key-456"


@pytest.mark.anyio
async def test_nor_can_an_async_one(shared, ledger):
    async def keys():
        async with shared.run(tenant="acme"):
            await shared.stores.aget("session")
            while True:
                await anyio.sleep(0)
                yield shared.credentials["key"]

    shared.stores.register_factory("session", ledger.later("session"), lifetime="run")
    with pytest.raises(ScopeError, match="own_context"):
        await anext(keys())
    async with shared.run(tenant="globex"), aclosing(own_context(keys)()) as stream:
        for _ in range(2):
            assert (await anext(stream), shared.credentials["key"]) == ("acme-key-123", "globex-key-456")
    assert ledger.closed == ["session"]


@pytest.mark.anyio
async def test_nor_can_a_coroutine_that_uses_an_async_ones_stack(shared):
    async def become(stack, tenant):
        await stack.enter_async_context(shared.run(tenant=tenant))

    async def rows():
        async with AsyncExitStack() as stack:
            await become(stack, "acme")
            yield

    with pytest.raises(ScopeError, match=r"rows\(\) yields"):
        await anext(rows())
    async with asynccontextmanager(rows)():
        assert shared.config.tenant == "acme"


def test_a_helper_may_use_a_stack_that_is_empty_by_the_next_yield(shared):
    def on_its_own_stack():
        with ExitStack() as stack:
            enter(stack, shared.run(tenant="acme"))

    def and_close(stack):
        enter(stack, shared.run(tenant="acme"))
        stack.close()

    def steps():
        with ExitStack() as stack:
            on_its_own_stack()
            yield
            and_close(stack)
            yield
            enter(stack, shared.run(tenant="acme"))
            stack.close()
            yield
            with ExitStack() as inner:
                enter(inner, shared.run(tenant="acme"))
            yield
            enter(stack, shared.run(tenant="acme"))

    with shared.run(tenant="globex"):
        assert [shared.config.tenant for _ in steps()] == ["globex"] * 4


def test_a_generator_may_open_runs_between_its_yields(shared):
    def keys():
        for tenant in ("acme", "globex"):
            with shared.run(tenant=tenant):
                key = shared.credentials["key"]
            yield key

    assert list(keys()) == ["acme-key-123", "globex-key-456"]


@pytest.mark.anyio
async def test_context_managers_keep_working(shared):
    @asynccontextmanager
    async def as_globex():
        with as_tenant(shared, "globex"):
            yield

    with contextmanager(through_another)(shared):
        assert shared.config.tenant == "acme"
        async with as_globex():
            assert shared.config.tenant == "globex"


@pytest.fixture
def in_acme(shared):
    with as_tenant(shared, "acme"):
        yield


@pytest.fixture
async def in_globex(shared):
    async with shared.run(tenant="globex") as run:
        yield run


def test_a_fixture_keeps_working(shared, in_acme):
    assert shared.config.tenant == "acme"


@pytest.mark.anyio
async def test_an_async_fixture_keeps_working(shared, in_globex):
    assert shared.config.tenant == "globex"


def test_a_sync_dependency_is_refused_and_an_async_one_works(shared):
    def sync():
        with shared.run(tenant="acme"):
            yield

    async def later():
        with shared.run(tenant="acme"):
            yield

    app = FastAPI()
    for dependency in (sync, later):
        app.get(f"/{dependency.__name__}", dependencies=[Depends(dependency)])(lambda: shared.config.tenant)
    assert TestClient(app).get("/later").json() == "acme"
    with pytest.raises(ScopeError, match="async def"):
        TestClient(app).get("/sync")


def test_a_sync_stream_keeps_its_run_across_worker_threads(shared):
    @own_context
    def chunks():
        with shared.run(tenant="acme"):
            for _ in range(2):
                yield shared.config.tenant

    app = FastAPI()
    app.get("/")(lambda: StreamingResponse(chunks()))
    assert TestClient(app).get("/").text == "acmeacme"


def test_own_context_is_for_generators():
    with pytest.raises(TypeMismatch, match="generator function"):
        own_context(print)


def test_a_registry_with_tenants_can_be_introspected_outside_a_run(shared):
    assert "tools" in dict(inspect.getmembers(shared))
