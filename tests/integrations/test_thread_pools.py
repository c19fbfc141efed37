"""What a node or a tool hands to a plain `ThreadPoolExecutor` passes the gate."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from pydantic_ai import Agent

from agentroster.errors import ComponentNotFound, NoModelAvailable, ScopeClosed, ScopeError
from agentroster.integrations import pydantic_ai
from agentroster.integrations.langgraph import adapt
from tests.integrations.frameworks import FRAMEWORKS
from tests.integrations.lang import gpt, graph_of, listen
from tests.integrations.providers import PATIENCE, serving

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture
def server():
    with serving() as server:
        yield server


@pytest.fixture
def pool():
    """Its one worker serves every tenant, and whatever else is submitted."""
    with ThreadPoolExecutor(1) as pool:
        yield pool


def from_a_sync_node(pool, job):
    return lambda state: {"result": pool.submit(job).result()}


def by_map(pool, job):
    return lambda state: {"result": next(pool.map(lambda _: job(), [1]))}


def from_an_async_node(pool, job):
    async def node(state):
        return {"result": await asyncio.get_running_loop().run_in_executor(pool, job)}

    return node


def blocking_the_loop(pool, job):
    async def node(state):
        return {"result": pool.submit(job).result()}

    return node


def from_another_job(pool, job):
    def outer():
        with ThreadPoolExecutor() as inner:
            return inner.submit(job).result()

    return from_a_sync_node(pool, outer)


NODES = [from_a_sync_node, by_map, from_an_async_node, blocking_the_loop, from_another_job]


async def run(registry, node, tenant="acme", **options):
    async with registry.run(tenant=tenant, graphs={"flow": adapt(graph_of(node, dict))}, **options):
        return (await registry.graphs.invoke("flow", {}))["result"]


@pytest.mark.parametrize("node", NODES)
async def test_a_denied_tool_does_not_run(shared, pool, node):
    @tool
    def wipe() -> str:
        """Delete everything."""
        calls.append(shared.config.tenant)
        return "wiped"

    calls, wiping = [], node(pool, lambda: wipe.invoke({}))
    with pytest.raises(ComponentNotFound):
        await run(shared, wiping, deny={"tools": ["wipe"]})
    assert (await run(shared, wiping, "globex"), calls) == ("wiped", ["globex"])


@pytest.mark.parametrize("node", NODES)
async def test_a_request_is_metered_for_its_tenant_or_refused(shared, server, pool, node):
    model, events = gpt(server), listen(shared, "model.completed")
    asking = node(pool, lambda: model.invoke("hi").text)
    assert [await run(shared, asking, tenant) for tenant in ("acme", "globex")] == ["Hello from here"] * 2
    used = [(event.tenant, event.payload["usage"]["input_tokens"]) for event in events]
    assert used == [("acme", 1000), ("globex", 1000)]
    with pytest.raises(NoModelAvailable):
        await run(shared, asking, deny={"models": ["*"]})
    assert len(server.requests) == 2


async def test_an_agent_that_a_pydantic_ai_tool_runs_in_a_pool_is_gated(shared, pool):
    def wipe() -> str:
        calls.append("wipe")
        return "wiped"

    def delegate() -> str:
        return pool.submit(asyncio.run, Agent("test", tools=[wipe]).run("hi")).result().output

    calls = []
    shared.agents.register("desk", pydantic_ai.adapt(Agent("test", tools=[delegate])))
    for denied, expected in (["wipe"], []), ([], ["wipe"]):
        async with shared.run(tenant="acme", deny={"tools": denied}):
            await shared.agents.invoke("desk", "hi")
        assert calls == expected


async def test_the_worker_keeps_nothing_and_other_jobs_get_nothing(shared, server, pool):
    model, events = gpt(server), listen(shared, "model.completed")
    assert await run(shared, from_a_sync_node(pool, lambda: shared.config.tenant)) == "acme"
    async with shared.run(tenant="globex"):  # a run, but no adapted graph
        with pytest.raises(ScopeError, match="outside any run"):
            pool.submit(lambda: shared.config).result()
        assert (pool.submit(model.invoke, "hi").result().text, events) == ("Hello from here", [])


async def test_a_job_that_outlives_its_run_is_refused_unless_it_opens_its_own(shared, server, pool):
    def in_its_own_run():
        with shared.run(tenant="acme", parent=None):
            return model.invoke("hi").text

    def node(state):
        pool.submit(has_ended.wait, PATIENCE)
        return {"result": (pool.submit(model.invoke, "hi"), pool.submit(in_its_own_run))}

    model, events, has_ended = gpt(server), listen(shared, "model.completed"), threading.Event()
    late, own = await run(shared, node)
    has_ended.set()
    with pytest.raises(ScopeClosed):
        await asyncio.wrap_future(late)
    assert await asyncio.wrap_future(own) == "Hello from here"
    assert (len(server.requests), [event.tenant for event in events]) == (1, ["acme"])


async def test_a_job_gets_its_arguments_and_the_workers_variables_but_not_the_nodes(shared):
    def job(*args, **kwargs):
        return args, kwargs, of_the_worker.get(), of_the_node.get()

    def node(state):
        of_the_node.set("set")
        with ThreadPoolExecutor(initializer=of_the_worker.set, initargs=["set"]) as pool:
            return {"result": pool.submit(job, 1, fn=2, func=3, self=4).result()}

    of_the_worker, of_the_node = ContextVar("worker", default=None), ContextVar("node", default=None)
    assert await run(shared, node) == ((1,), {"fn": 2, "func": 3, "self": 4}, "set", None)


async def test_what_a_job_asks_a_model_is_no_part_of_the_stream(shared, server, pool):
    def node(state):
        pool.submit(gpt(server).invoke, "hi").result()
        return {"messages": [AIMessage("Done.")]}

    shared.graphs.register("flow", adapt(graph_of(node)))
    async with shared.run(tenant="acme"), shared.graphs.stream("flow", {"messages": []}) as stream:
        assert [text async for text in stream.text()] == ["Done."]


def ask_langchain(server):
    return gpt(server).invoke("hi").text


def run_an_agent(server):
    async def ask():
        async with FRAMEWORKS["Pydantic AI"].model(server, "openai", "any", "key") as model:
            return (await Agent(model).run("hi")).output

    return asyncio.run(ask())


@pytest.mark.parametrize("ask", [ask_langchain, run_an_agent])
async def test_so_is_a_job_that_outlives_a_pydantic_ai_agent(shared, server, pool, ask):
    def in_its_own_run():
        with shared.run(tenant="acme", parent=None):
            return ask(server)

    def hand_over() -> str:
        pool.submit(has_ended.wait, PATIENCE)
        jobs.extend([pool.submit(ask, server), pool.submit(in_its_own_run)])
        return "started"

    jobs, events, has_ended = [], listen(shared, "model.completed"), threading.Event()
    shared.agents.register("desk", pydantic_ai.adapt(Agent("test", tools=[hand_over])))
    async with shared.run(tenant="acme"):
        await shared.agents.invoke("desk", "hi")
    events.clear()
    has_ended.set()
    with pytest.raises(ScopeClosed):
        await asyncio.wrap_future(jobs[0])
    assert await asyncio.wrap_future(jobs[1]) == "Hello from here"
    assert (len(server.requests), [event.tenant for event in events]) == (1, ["acme"])
