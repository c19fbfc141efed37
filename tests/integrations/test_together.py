"""One request through all three frameworks."""

import sys
from contextlib import nullcontext

import anyio
import pytest
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import CachePolicy, Command, interrupt
from pydantic_ai import Agent, ModelResponse, RetryPromptPart, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from typing_extensions import TypedDict

from agentroster import AgentModelPolicy, Ref
from agentroster.errors import InvalidDefinition, ScopeError
from agentroster.events import RunTree
from agentroster.integrations import langgraph, mcp, pydantic_ai
from agentroster.sources import AgentFolder

pytestmark = pytest.mark.anyio

SERVER = """
import os
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("crm")

@server.tool()
def find(text: str) -> str:
    if text == "nothing":
        raise ToolError("no such customer")
    return f"{text} in {os.environ['TOKEN'].partition('-')[0]}'s CRM"

server.run()
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


class State(TypedDict):
    text: str


def relays_to(tool):
    async def respond(messages, info):
        if isinstance(last := messages[-1].parts[-1], ToolReturnPart | RetryPromptPart):
            return ModelResponse([TextPart(last.content)])
        return ModelResponse([ToolCallPart(tool, {"text": last.content})])

    return FunctionModel(respond)


async def test_200_requests_give_200_correct_trees_and_leak_nothing(shared):
    async def delegate(text: str) -> str:
        return (await shared.agents.invoke("helper", text)).output

    async def research(text: str) -> str:
        return (await shared.graphs.invoke("research", {"text": text}))["text"]

    async def look(state):
        return {"text": await shared.tools.invoke("crm/find", state)}

    async def request(number):
        async with slots, shared.run(tenant=tenants[number % 2], user=str(number // 2), thread_id="same"):
            replies[number] = (await shared.agents.invoke("lead", f"ticket {number}")).output

    tenants, replies, slots, events = ["acme", "globex"], {}, anyio.Semaphore(50), []
    shared.credentials.register("key", "app-key-789")
    shared.stores.register(
        "crm", mcp.stdio(sys.executable, "-c", SERVER, env={"TOKEN": Ref("credential:key")}, shared_by="tenant")
    )
    shared.stores.register("checkpoints", InMemorySaver())
    graph = StateGraph(State).add_node(look).add_edge(START, "look").compile()
    shared.graphs.register("research", langgraph.adapt(graph, checkpointer="checkpoints"))
    for name, tool in (("lead", delegate), ("helper", research)):
        shared.models.register(name, relays_to(tool.__name__))
        policy = AgentModelPolicy(default_model=name)
        shared.agents.register(name, pydantic_ai.adapt(Agent(tools=[tool]), model_policy=policy))
    async with shared:
        await mcp.add_tools(shared, "crm")
        shared.listeners.register("all", events.append, content=True)
        async with anyio.create_task_group() as group:
            for number in range(200):
                group.start_soon(request, number)

    assert replies == {number: f"ticket {number} in {tenants[number % 2]}'s CRM" for number in range(200)}
    roots = RunTree(event for event in events if event.run).roots
    assert len(roots) == 200
    for root in roots:
        assert outline(root) == [
            "run",
            " agent:lead",
            "  model:lead",
            "  tool:delegate",
            "   agent:helper",
            "    model:helper",
            "    tool:research",
            "     graph:research",
            "      graph.node graph:research",
            "       tool:crm/find",
            "    model:helper",
            "  model:lead",
        ]
        inside = [event for node in root.walk() for event in (node.started, node.ended, *node.events)]
        assert {(event.tenant, event.user) for event in inside} == {(root.started.tenant, root.started.user)}
        text = "".join(event.model_dump_json() for event in inside)
        assert "-key-" not in text
        assert {name for name in tenants if name in text} == {root.started.tenant}


def outline(node, depth=0):
    assert node.status == "completed"
    return [" " * depth + node.name, *(line for child in node.children for line in outline(child, depth + 1))]


async def test_a_manifest_agent_uses_its_mcp_server_with_the_tenants_credential(shared, tmp_path):
    (folder := tmp_path / "helper").mkdir()
    (folder / "crm.txt").write_text(SERVER)
    server = f"{{command: '{sys.executable}', args: ['{folder / 'crm.txt'}'], env: {{TOKEN: {{credential: key}}}}}}"
    (folder / "manifest.yaml").write_text(f"id: helper\nname: H\nmodels: m\nmcp_servers:\n  crm: {server}")
    shared.models.register("m", relays_to("crm__find"))
    assert AgentFolder(shared, tmp_path, pydantic_ai.build_agent, trusted=True).refresh().problems == []
    async with shared:
        for tenant in ("acme", "globex"):
            async with shared.run(tenant=tenant):
                assert (await shared.agents.invoke("helper", "x")).output == f"x in {tenant}'s CRM"
                assert "no such customer" in (await shared.agents.invoke("helper", "nothing")).output


async def test_a_tool_that_interrupts_its_graph_has_not_failed(registry):
    async def approve():
        return interrupt("Approve?")

    async def ask(state):
        return {"text": await registry.tools.invoke("approve")}

    registry.tools.register(approve)
    graph = StateGraph(State).add_node(ask).add_edge(START, "ask").compile(InMemorySaver())
    registry.graphs.register("g", langgraph.adapt(graph))
    registry.listeners.register("all", (events := []).append)
    async with registry.run(thread_id="t"):
        await registry.graphs.invoke("g", {"text": ""})
        assert await registry.graphs.invoke("g", Command(resume="yes")) == {"text": "yes"}
    assert [event.payload.get("interrupted") for event in events if event.kind == "tool.completed"] == [True, None]
    assert [event.kind for event in events if event.kind.endswith("failed")] == []


@pytest.mark.parametrize("config", [None, {"configurable": {"thread_id": "memo"}}, {"configurable": {"x": 1}}])
async def test_a_graph_that_langgraph_cannot_discover_shares_no_storage_between_tenants(shared, config):
    def note(state):
        return {"text": state.get("text") or shared.config.tenant}

    async def call(state):
        return await hidden["graph"].ainvoke({}, config)

    inner = StateGraph(State).add_node(note, cache_policy=CachePolicy()).add_edge(START, "note")
    hidden = {"graph": inner.compile(InMemorySaver(), cache=InMemoryCache())}
    shared.graphs.register("g", langgraph.adapt(StateGraph(State).add_node(call).add_edge(START, "call").compile()))
    for tenant in ("acme", "globex"):
        async with shared.run(tenant=tenant, thread_id="t"):
            own_thread = config and "thread_id" in config["configurable"]
            with pytest.raises(ScopeError, match="thread_id of its own") if own_thread else nullcontext():
                assert await shared.graphs.invoke("g", {}) == {"text": tenant}


def test_an_mcp_timeout_must_be_a_number():
    with pytest.raises(InvalidDefinition, match="timeout"):
        mcp.stdio("server", timeout="30")
