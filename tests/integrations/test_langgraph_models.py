"""Any LangChain model that is called inside an adapted graph passes the gate."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from decimal import Decimal

import anyio
import pytest
from dependency_injector import providers
from langchain_core.caches import InMemoryCache
from langchain_core.globals import set_llm_cache
from langchain_core.language_models import BaseChatModel, FakeListChatModel, FakeListLLM, FakeStreamingListLLM
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableConfig
from langgraph.types import RetryPolicy
from pydantic import BaseModel

from agentroster import AgentModelPolicy, ModelResolverPolicy, Ref
from agentroster.errors import NoModelAvailable, ScopeError, TypeMismatch
from agentroster.events import Usage
from agentroster.integrations.langgraph import ScopedModel, adapt
from agentroster.testing import FakeCall, FakeModel
from tests.integrations.lang import Refused, claude, gpt, graph_of, listen, refuse_models
from tests.integrations.providers import PATIENCE, Reply, Tokens, serving

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
    pytest.mark.filterwarnings("ignore::langchain_core._api.LangChainBetaWarning"),
]
ASK = {"messages": "hi"}
GPT = {"provider": "openai", "model_id": "gpt-4.1"}


@pytest.fixture
def server():
    with serving() as server:
        yield server


def said(text):
    return {"messages": [AIMessage(str(text))]}


async def ainvoke(model):
    return (await model.ainvoke("hi")).text


async def astream(model):
    return "".join([chunk.text async for chunk in model.astream("hi")])


async def astream_events(model):
    return (await (await model.astream_events("hi", version="v3"))).text


async def without_callbacks(model):
    return (await model.ainvoke("hi", {"callbacks": []})).text


async def blocking_the_loop(model):
    return model.invoke("hi").text


async def agenerate(model):
    return (await model.agenerate(messages=[[HumanMessage("hi")]])).generations[0][0].text


def invoke(model):
    return model.invoke("hi").text


def stream(model):
    return "".join(chunk.text for chunk in model.stream("hi"))


def stream_events(model):
    return model.stream_events("hi", version="v3").output.text


WAYS = [
    ainvoke,
    astream,
    astream_events,
    without_callbacks,
    blocking_the_loop,
    agenerate,
    invoke,
    stream,
    stream_events,
]


def asking(model, way=ainvoke, **options):
    async def later(state):
        return said(await way(model))

    return adapt(graph_of(later if asyncio.iscoroutinefunction(way) else lambda state: said(way(model)), **options))


async def run(registry, source, **options):
    registry.graphs.register("flow", source, replace=True)
    async with registry.run(**options):
        return (await registry.graphs.invoke("flow", ASK))["messages"][-1].text


@pytest.mark.parametrize("way", WAYS)
async def test_a_request_passes_middleware_once_and_reports_its_cost_under_its_node(shared, server, way):
    seen = []

    async def note(call, next):
        result = await next(call)
        if call.id.kind == "model":
            seen.append((call.id, call.config.tenant, call.input.max_output_tokens, call.input.usage.cost))
        return result

    shared.middleware.register("note", note)
    shared.models.register("fast", model := gpt(server, max_tokens=50), **GPT)
    events = listen(shared, "graph.node_started", "model.*")
    assert await run(shared, asking(model, way), tenant="acme") == "Hello from here"
    node, started, *deltas, completed = events
    assert seen == [("model:fast", "acme", 50, Decimal("0.0030"))]  # 600 at 2, 400 at 0.5 and 200 at 8, per million
    assert (started.parent, completed.kind, completed.payload["estimated"]) == (node.id, "model.completed", False)
    assert "".join(delta.payload["delta"] for delta in deltas) == "Hello from here"


@pytest.mark.parametrize("way", WAYS)
async def test_middleware_refuses_before_anything_is_sent(registry, server, way):
    registry.middleware.register("refuse", refuse_models)
    with pytest.raises(Refused):
        await run(registry, asking(gpt(server), way))
    assert server.requests == []


@pytest.mark.parametrize("way", [ainvoke, astream, invoke, stream])
async def test_a_model_that_the_scope_may_not_use_is_not_asked(shared, server, way):
    shared.models.register("fast", gpt(server), **GPT)
    shared.models.register("big", big := gpt(server, "gpt-5"))
    for model in (big, gpt(server, "gpt-5"), shared.root.models.get("fast").bind(model="gpt-5")):
        with pytest.raises(NoModelAvailable):
            await run(shared, asking(model, way), tenant="acme", deny={"models": ["big"]})
    assert server.requests == []
    assert await run(shared, asking(gpt(server), way), tenant="acme", deny={"models": ["big"]})


async def test_a_model_that_a_factory_built_is_known_by_its_name(shared, server):
    async def node(state):
        return said(await ainvoke((await shared.models.aget("fast")).bind(temperature=0)))

    shared.models.register("fast", providers.Factory(gpt, providers.Object(server), key=Ref("credential:key")))
    events = listen(shared, "model.completed")
    await run(shared, adapt(graph_of(node)), tenant="acme", model_policy=ModelResolverPolicy(denied_models=["big"]))
    assert [(event.component, event.payload["cost"]) for event in events] == [("model:fast", "0.0030")]


async def test_no_fallback_or_retry_gets_past_a_refusal(registry, server):
    refusals = [Refused()]

    async def refuse_once(call, next):
        if call.id.kind == "model" and refusals:
            raise refusals.pop()
        return await next(call)

    registry.middleware.register("refuse", refuse_once)
    model = gpt(server).with_retry(wait_exponential_jitter=False).with_fallbacks([claude(server)])
    source = asking(model, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    with pytest.raises(Refused):
        await run(registry, source)
    assert server.requests == []
    assert await run(registry, source) == "Hello from here"


async def test_each_of_langchains_own_fallbacks_is_a_request(registry, server):
    events = listen(registry, "model.failed", "model.completed")
    await run(registry, asking(gpt(server, "down").with_fallbacks([gpt(server)])))
    assert [(event.kind, Decimal(event.payload["cost"])) for event in events] == [
        ("model.failed", 0),
        ("model.completed", Decimal("0.0030")),
    ]


async def test_a_batch_that_blocks_the_loop_still_passes_middleware(registry, server):
    async def batch(model):
        return len(model.batch(["a", "b"]))

    async def note(call, next):
        seen.append(call.id.kind)
        return await next(call)

    seen = []
    registry.middleware.register("note", note)
    assert await run(registry, asking(gpt(server), batch)) == "2"
    assert seen == ["graph", "model", "model"]


@pytest.mark.parametrize("kept", [False, True])
async def test_a_stream_that_a_node_leaves_is_an_estimate(registry, server, kept):
    async def first_word(model):
        chunks = model.astream("hi")
        streams.extend([chunks] if kept else [])
        async for chunk in chunks:
            if chunk.text:
                return chunk.text
        return None

    server.script, streams = (lambda request: Reply(then="stall")), []
    events = listen(registry, "model.*")
    assert await run(registry, asking(gpt(server), first_word)) == "Hello "
    assert (events[-1].payload["estimated"], events[-1].payload["usage"]["output_tokens"]) == (True, 2)
    streams.clear()
    assert await anyio.to_thread.run_sync(server.request().disconnected.wait, PATIENCE)


@pytest.mark.parametrize("way", [astream, stream])
async def test_a_stream_that_fails_reports_what_it_had_used(registry, server, way):
    server.script = lambda request: Reply(then="fail")
    events = listen(registry, "model.failed")
    with pytest.raises(Exception, match="overloaded"):
        await run(registry, asking(gpt(server), way))
    assert [(event.payload["estimated"], event.payload["usage"]["output_tokens"]) for event in events] == [(True, 4)]


async def test_a_stream_without_usage_is_not_free(registry, server):
    server.script = lambda request: Reply(usage=None)
    events = listen(registry, "*")
    await run(registry, asking(gpt(server), astream))
    total = Usage(events).total
    assert (total.complete, total.cost > 0) == (False, True)


async def test_a_streamed_write_for_an_hour_is_priced_as_one_and_marked(registry, server):
    block = {"type": "text", "text": "hi", "cache_control": {"type": "ephemeral", "ttl": "1h"}}

    async def both(model):
        await model.ainvoke([HumanMessage([block])])
        return [chunk async for chunk in model.astream([HumanMessage([block])])]

    server.script = lambda request: Reply(usage=Tokens(cache_write=500, cache_write_1h=500))
    events = listen(registry, "model.completed")
    await run(registry, asking(claude(server), both))
    whole, streamed = (event.payload for event in events)
    assert (streamed["cost"], whole["estimated"], streamed["estimated"]) == (whole["cost"], False, True)


async def test_an_answer_from_langchains_cache_costs_nothing(registry, server):
    events, source = listen(registry, "model.completed"), asking(gpt(server, cache=InMemoryCache()))
    assert await run(registry, source) == await run(registry, source)
    assert [Decimal(event.payload["cost"]) for event in events] == [Decimal("0.0030"), 0]


class Wrapper(BaseChatModel):
    inner: BaseChatModel
    times: int = 1
    _llm_type = "wrapper"

    def _generate(self, messages, *args, **kwargs):
        answers = [self.inner.invoke(messages) for _ in range(self.times)]
        return ChatResult(generations=[ChatGeneration(message=answers[-1])])


@pytest.mark.parametrize("way", [ainvoke, astream])
@pytest.mark.parametrize("times", [1, 2])
async def test_a_model_inside_a_model_is_not_counted_twice(registry, server, way, times):
    events = listen(registry, "model.completed")
    await run(registry, asking(Wrapper(inner=gpt(server), times=times), way))
    assert [(event.payload["usage"]["output_tokens"], event.payload["estimated"]) for event in events] == [
        (200, times > 1)
    ]


async def test_a_denied_model_stays_denied_inside_an_allowed_one(registry, server):
    registry.models.register("big", big := gpt(server))
    registry.models.register("wrapper", wrapper := Wrapper(inner=big))
    registry.models.register("chain", big | StrOutputParser())

    async def node(state):
        await registry.models.invoke("chain", "hi")

    for source in (asking(wrapper), adapt(graph_of(node))):
        with pytest.raises(NoModelAvailable):
            await run(registry, source, deny={"models": ["big"]})
    assert server.requests == []


async def test_a_model_that_is_invoked_through_the_registry_is_one_exact_request(registry, server):
    async def node(state):
        return {"messages": [await registry.models.invoke("fast", "hi")]}

    registry.models.register("fast", gpt(server), **GPT)
    events = listen(registry, "model.completed")
    await run(registry, adapt(graph_of(node)))
    await registry.models.invoke("fast", "hi")
    assert [(event.payload["cost"], event.payload["estimated"]) for event in events] == [("0.0030", False)] * 2


async def test_a_model_of_plain_text_passes_the_gate_too(registry):
    async def node(state):
        model = FakeStreamingListLLM(responses=["one"])
        return said([await model.ainvoke("a"), await model.abatch(["a", "b"]), *[t async for t in model.astream("a")]])

    events = listen(registry, "model.completed")
    await run(registry, adapt(graph_of(node)))
    assert [event.payload["output"] for event in events] == ["one", "oneone", "one"]


async def test_outside_an_adapted_graph_a_model_is_left_alone(registry, server):
    registry.middleware.register("refuse", refuse_models)
    async with registry.run():
        assert await ainvoke(gpt(server)) == await astream(gpt(server)) == "Hello from here"


async def test_a_thread_that_has_the_config_but_not_the_context_is_refused(registry, server):
    def node(state, config: RunnableConfig):
        with ThreadPoolExecutor() as pool:
            pool.submit(Context().run, gpt(server).invoke, "hi", config).result()

    with pytest.raises(ScopeError, match="lacks the context"):
        await run(registry, adapt(graph_of(node)))
    assert server.requests == []


async def test_a_node_gets_the_scopes_model_with_its_defaults_or_a_fake(shared, server):
    async def node(state):
        model = ScopedModel(shared, AgentModelPolicy(default_model="fast"))
        return {"messages": [await model.ainvoke(state["messages"])]}

    source = providers.Factory(gpt, providers.Object(server), key=Ref("credential:key"))
    shared.models.register("fast", source, request_defaults={"temperature": 0.25, "max_tokens": 9})
    events, flow = listen(shared, "model.completed"), adapt(graph_of(node))
    await run(shared, flow, tenant="acme")
    sent = server.request()
    assert (sent.key, sent.body["temperature"], sent.body["max_completion_tokens"]) == ("acme-key-123", 0.25, 9)
    with shared.override(models={"fast": FakeModel("faked")}):
        assert await run(shared, flow, tenant="acme") == "faked"
    assert [event.payload["resolved_model"]["name"] for event in events] == ["fast", "fast"]
    with shared.override(models={"fast": 3}), pytest.raises(TypeMismatch, match="not a LangChain chat model"):
        await run(shared, flow, tenant="acme")


@pytest.mark.parametrize("way", [ainvoke, astream])
async def test_a_scoped_model_falls_back_and_passes_the_gate_even_outside_a_graph(registry, server, way):
    registry.models.register("down", gpt(server, "down"))
    registry.models.register("up", gpt(server))
    events = listen(registry, "model.failed", "model.completed")
    async with registry.run():
        model = ScopedModel(registry, AgentModelPolicy(default_model="down", fallback_models=["up"]))
        assert await way(model) == "Hello from here"
    assert [(event.component, event.payload["estimated"]) for event in events] == [
        ("model:down", False),
        ("model:up", False),
    ]


async def test_a_scoped_model_gives_structured_output(registry):
    class Verdict(BaseModel):
        fine: bool

    registry.models.register("fast", FakeModel(FakeCall("Verdict", {"fine": True})))
    model = ScopedModel(registry, AgentModelPolicy(default_model="fast")).with_structured_output(Verdict)
    async with registry.run():
        assert await model.ainvoke("hi") == Verdict(fine=True)


@pytest.mark.parametrize("way", [ainvoke, astream])
async def test_a_timeout_in_middleware_closes_the_request(registry, server, way):
    async def give_up(call, next):
        if call.id.kind != "model":
            return await next(call)
        async with asyncio.timeout(None) as timeout:
            server.script = lambda request: stall(timeout)
            return await next(call)

    def stall(timeout):
        loop.call_soon_threadsafe(timeout.reschedule, 0)
        return Reply(then="stall")

    loop = asyncio.get_running_loop()
    registry.middleware.register("give_up", give_up)
    with pytest.raises(TimeoutError):
        await run(registry, asking(gpt(server), way))
    assert await anyio.to_thread.run_sync(server.request().disconnected.wait, PATIENCE)


async def test_a_sync_node_that_leaves_a_stream_or_is_cancelled_pays_an_estimate(registry, server):
    def first_word(model):
        return next(chunk.text for chunk in model.stream("hi") if chunk.text)

    server.script = lambda request: Reply(then="stall")
    events = listen(registry, "model.completed", "model.failed")
    assert await run(registry, asking(gpt(server), first_word)) == "Hello "
    task = asyncio.create_task(run(registry, asking(gpt(server), invoke)))
    await anyio.to_thread.run_sync(server.request, 1)
    task.cancel()
    await asyncio.wait([task])
    assert [(event.kind, event.payload["estimated"]) for event in events] == [
        ("model.completed", True),
        ("model.failed", True),
    ]


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("client", [gpt, claude])
@pytest.mark.parametrize("method", ["ainvoke", "astream"])
async def test_a_reader_who_leaves_amid_the_chunks_closes_the_request(registry, server, no_collector, client, method):
    async def node(state):
        if method == "ainvoke":
            await model.ainvoke("hi")
        else:
            async for _ in model.astream("hi"):
                pass

    model = client(server)
    registry.graphs.register("ask", adapt(graph_of(node)))
    server.script = lambda request: Reply(["word "] * 20, then="stall")
    for steps in range(4):  # the client takes several steps of the loop for each chunk
        async with registry.graphs.stream("ask", ASK) as stream:
            await anext(stream.text())
            for _ in range(steps):
                await asyncio.sleep(0)
        assert await anyio.to_thread.run_sync(server.request(steps).disconnected.wait, PATIENCE / 2)


@pytest.fixture(params=["its own", "the global"])
def cache_option(request):
    class Later(InMemoryCache):
        """Defined after the adapter was imported."""

        async def alookup(self, prompt, llm_string):
            return self._cache.get((prompt, llm_string))

    if request.param == "its own":
        yield Later()
    else:
        set_llm_cache(InMemoryCache())
        yield None
        set_llm_cache(None)


@pytest.mark.parametrize("kind", [FakeListChatModel, FakeListLLM])
@pytest.mark.parametrize("is_sync", [False, True])
async def test_a_cached_answer_serves_only_its_own_tenant_and_user(shared, cache_option, kind, is_sync):
    async def node(state):
        return said(await asyncio.to_thread(chain.invoke, "hi") if is_sync else await chain.ainvoke("hi"))

    async def ask(tenant, user=None):
        async with shared.run(tenant=tenant, user=user):
            return (await shared.graphs.invoke("ask", ASK))["messages"][-1].text

    chain = kind(responses=list("abcde"), cache=cache_option) | StrOutputParser()
    shared.graphs.register("ask", adapt(graph_of(node)))
    assert chain.invoke("hi") == "a"
    for _ in range(2):
        assert [await ask("acme"), await ask("globex"), await ask("acme", "ann")] == ["b", "c", "d"]
    assert chain.invoke("hi") == "a"


async def test_a_cached_answer_of_a_registered_model_serves_only_its_own_tenant(shared):
    shared.models.register("fast", FakeListChatModel(responses=list("abc"), cache=InMemoryCache()))
    for tenant, answer in [("acme", "a"), ("globex", "b"), ("acme", "a")]:
        async with shared.run(tenant=tenant):
            assert (await shared.models.invoke("fast", "hi")).text == answer
