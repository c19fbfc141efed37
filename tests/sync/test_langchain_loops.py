"""A sync call of LangChain passes middleware on the loop that the middleware's async clients belong to."""

import asyncio
import threading

import pytest
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

from agentroster import AgentModelPolicy, Registry
from agentroster.integrations import langgraph, pydantic_ai


@tool
def look_up(order: int) -> str:
    """Find an order."""
    return "shipped"


@pytest.fixture
def loops():
    return {}


@pytest.fixture
def registry(loops):
    registry = Registry()

    @registry.middleware.register
    async def note_loop(call, next):
        loops[str(call.id)] = asyncio.get_running_loop()
        return await next(call)

    return registry


@pytest.mark.parametrize("caller", ["sync", "async"])
def test_in_the_sync_tool_of_another_frameworks_agent(registry, loops, caller):
    registry.models.register("fast", TestModel())
    registry.tools.register("status", lambda: look_up.invoke({"order": 7}))
    policy = AgentModelPolicy(default_model="fast")
    registry.agents.register("support", pydantic_ai.adapt(Agent(), tools=["status"], model_policy=policy))
    with registry:
        if caller == "sync":
            registry.agents.invoke_sync("support", "Where is it?")
        else:
            asyncio.run(registry.agents.invoke("support", "Where is it?"))
    assert loops["tool:look_up"] is loops["agent:support"]


def test_in_a_sync_node_while_something_else_holds_up_the_loop(registry, loops):
    has_returned = threading.Event()

    def node(state):
        loops["graph:flow"].call_soon_threadsafe(has_returned.wait, 1.3)
        look_up.invoke({"order": 7})
        has_returned.set()

    graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node")
    registry.graphs.register("flow", langgraph.adapt(graph.compile()))
    asyncio.run(registry.graphs.invoke("flow", {"messages": "Where is it?"}))
    assert loops["tool:look_up"] is loops["graph:flow"]
