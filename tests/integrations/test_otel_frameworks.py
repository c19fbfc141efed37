"""Traces of real agents and graphs, whose providers' clients talk to a loopback server."""

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from openai import AsyncOpenAI, DefaultAsyncHttpxClient, DefaultHttpxClient
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as conventions
from opentelemetry.trace import StatusCode
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from agentroster.integrations import langgraph, pydantic_ai
from agentroster.integrations.langchain import scoped_agent
from agentroster.integrations.otel import tracing
from tests.integrations.lang import gpt, graph_of
from tests.integrations.providers import Reply, serving
from tests.integrations.traces import Traces, parsed

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture
def traces(registry, caplog):
    traces = Traces()
    registry.listeners.register("otel", tracing(traces.provider, content=True))
    yield traces
    assert not [record for record in caplog.get_records("call") if record.levelname in ("WARNING", "ERROR")]


@pytest.fixture
def server():
    def script(request):
        calls = [("find", {"order": 7})] if request.tools and not request.results else []
        return Reply(calls=calls, model="gpt-4.1-2025-04-14")

    with serving(script) as server:
        yield server


@pytest.fixture
async def http(traces):
    """An async client that makes a span for each request, as an instrumented one does."""

    async def mark(request):
        traces.mark("POST")

    async with DefaultAsyncHttpxClient(event_hooks={"request": [mark]}) as client:
        yield client


def pydantic_agent(server, http):
    client = AsyncOpenAI(base_url=server.openai_url, api_key="key", http_client=http)
    model = OpenAIChatModel("gpt-4.1", provider=OpenAIProvider(openai_client=client))
    return pydantic_ai.adapt(Agent(model, model_settings={"max_tokens": 50}, instructions="Be brief"), tools=["find"])


@pytest.mark.parametrize("framework", ["Pydantic AI", "LangChain"])
@pytest.mark.parametrize("is_streamed", [False, True])
async def test_an_agents_requests_and_tools_are_traced(registry, traces, server, http, framework, is_streamed):
    def find(order: int):
        """Finds an order."""
        traces.mark("SELECT")
        return "shipped"

    registry.tools.register(find)
    if framework == "Pydantic AI":
        agent, ask, model_node, tool_node = pydantic_agent(server, http), "Where is 7?", "", ""
    else:
        model = gpt(server, http_async_client=http, max_tokens=50)
        agent, ask = scoped_agent(model=model, tools=["find"]), {"messages": "Where is 7?"}
        model_node, tool_node = "graph.node model > ", "graph.node tools > "
    registry.agents.register("desk", agent)
    async with registry.run():
        if is_streamed:
            async with registry.agents.stream("desk", ask) as stream:
                async for _ in stream:
                    traces.mark("reader")
        else:
            await registry.agents.invoke("desk", ask)

    assert traces.leaves() - {"run > reader"} == {
        f"run > invoke_agent desk > {model_node}chat gpt-4.1 > POST",
        f"run > invoke_agent desk > {tool_node}execute_tool find > SELECT",
    }
    known = {value for name, value in vars(conventions).items() if name.startswith("GEN_AI_")}
    assert {key for span in traces.finished() for key in span.attributes if key.startswith("gen_ai.")} <= known

    first, second = traces.named("chat gpt-4.1")
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-4.1",
        "gen_ai.request.max_tokens": 50,
        "gen_ai.request.stream": is_streamed or None,
        "gen_ai.response.model": "gpt-4.1-2025-04-14",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 1000,
        "gen_ai.usage.cache_read.input_tokens": 400,
        "gen_ai.usage.output_tokens": 200,
        "agentroster.cost": 0.003,
    }
    for name, value in expected.items():
        assert (name, second.attributes.get(name), type(second.attributes.get(name))) == (name, value, type(value))

    call_id = traces.one("execute_tool find").attributes["gen_ai.tool.call.id"]
    call = {"type": "tool_call", "id": call_id, "name": "find", "arguments": {"order": 7}}
    question = {"role": "user", "parts": [{"type": "text", "content": "Where is 7?"}]}
    answer = {"role": "assistant", "parts": [{"type": "text", "content": "Hello from here"}], "finish_reason": "stop"}
    assert parsed(first, "gen_ai.output.messages") == [
        {"role": "assistant", "parts": [call], "finish_reason": "tool_call"}
    ]
    assert parsed(second, "gen_ai.input.messages") == [
        question,
        {"role": "assistant", "parts": [call]},
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": call_id, "response": "shipped"}]},
    ]
    desk = traces.one("invoke_agent desk")
    assert desk.attributes["gen_ai.provider.name"] == "openai"
    assert parsed(desk, "gen_ai.input.messages") == [question]
    assert parsed(desk, "gen_ai.output.messages") == parsed(second, "gen_ai.output.messages") == [answer]
    if framework == "Pydantic AI":
        assert first.attributes["gen_ai.response.id"].startswith("chatcmpl-")
        assert parsed(first, "gen_ai.system_instructions") == [{"type": "text", "content": "Be brief"}]


async def test_parallel_nodes_are_each_current_in_their_own_code(registry, traces):
    def in_thread(state):
        traces.mark("a")

    async def on_loop(state):
        traces.mark("b")

    builder = StateGraph(MessagesState).add_node(in_thread).add_node(on_loop)
    registry.graphs.register(
        "g", langgraph.adapt(builder.add_edge(START, "in_thread").add_edge(START, "on_loop").compile())
    )
    await registry.graphs.invoke("g", {"messages": "hi"})
    assert traces.leaves() == {
        "run > invoke_workflow g > graph.node in_thread > a",
        "run > invoke_workflow g > graph.node on_loop > b",
    }


@pytest.mark.parametrize("way", ["invoke", "stream", "astream"])
async def test_a_node_that_reads_a_model_stays_in_its_own_span(registry, traces, server, http, way):
    def invoke(state):
        model.invoke("hi")
        traces.mark("reader")

    def stream(state):
        for _ in model.stream("hi"):
            traces.mark("reader")

    async def astream(state):
        async for _ in model.astream("hi"):
            traces.mark("reader")

    with DefaultHttpxClient(event_hooks={"request": [lambda request: traces.mark("POST")]}) as sync_http:
        model = gpt(server, http_client=sync_http, http_async_client=http)
        node = {"invoke": invoke, "stream": stream, "astream": astream}[way]
        registry.graphs.register("g", langgraph.adapt(graph_of(node)))
        await registry.graphs.invoke("g", {"messages": "hi"})
    inside = "run > invoke_workflow g > graph.node only"
    assert traces.leaves() == {f"{inside} > reader", f"{inside} > chat gpt-4.1 > POST"}


async def test_a_pause_for_a_person_is_no_error(registry, traces):
    builder = StateGraph(MessagesState).add_node("ask", lambda state: interrupt("Sure?")).add_edge(START, "ask")
    registry.graphs.register("g", langgraph.adapt(builder.compile(checkpointer=InMemorySaver())))
    async with registry.run(thread_id="t"):
        await registry.graphs.invoke("g", {"messages": "hi"})
    assert traces.one("graph.node ask").attributes["agentroster.interrupted"] is True
    assert {span.status.status_code for span in traces.finished()} == {StatusCode.UNSET}
