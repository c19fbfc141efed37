import asyncio
import operator
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

from agentroster import AgentModelPolicy
from agentroster.errors import InvalidDefinition
from agentroster.integrations.langgraph import ScopedModel, adapt
from agentroster.testing import FakeCall, FakeModel
from tests.integrations.lang import graph_of, listen

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


class Shown(TypedDict):
    log: Annotated[list[str], operator.add]


class State(Shown):
    scratch: int


def counting():
    def count(state):
        get_stream_writer()("written")
        return {"log": ["counted"], "scratch": 1}

    builder = StateGraph(State, output_schema=Shown).add_node("inner", graph_of(count, State)).add_node(count)
    return builder.add_edge(START, "inner").add_edge("inner", "count").compile()


async def read(registry, input, **options):
    async with registry.graphs.stream("flow", input, **options) as stream:
        return [item async for item in stream], stream.result


def without_task_ids(item):
    return (len(item[0]), *item[1:]) if isinstance(item, tuple) and isinstance(item[0], tuple) else item


@pytest.mark.parametrize("subgraphs", [False, True])
@pytest.mark.parametrize("mode", ["values", "updates", "custom", ["custom", "updates"]])
async def test_the_items_are_langgraphs_own_and_the_result_is_that_of_invoke(registry, mode, subgraphs):
    registry.graphs.register("flow", adapt(counting()))
    items, result = await read(registry, {"log": []}, stream_mode=mode, subgraphs=subgraphs)
    bare = [item async for item in counting().astream({"log": []}, stream_mode=mode, subgraphs=subgraphs)]
    assert list(map(without_task_ids, items)) == list(map(without_task_ids, bare))
    assert result == await registry.graphs.invoke("flow", {"log": []}) == {"log": ["counted", "counted"]}


@pytest.mark.parametrize("functional", [False, True])
async def test_an_interrupt_is_the_result_and_a_stream_resumes_it(shared, functional):
    def ask(state):
        return {"log": [interrupt("sure?")]}

    shared.stores.register("db", InMemorySaver())
    shared.graphs.register("flow", adapt(entrypoint()(ask) if functional else graph_of(ask, Shown), checkpointer="db"))
    async with shared.run(tenant="acme", thread_id="t"):
        _, paused = await read(shared, {"log": []})
        assert [each.value for each in paused["__interrupt__"]] == ["sure?"]
        assert (await read(shared, Command(resume="yes")))[1] == {"log": ["yes"]}


@pytest.mark.parametrize("subgraphs", [False, True])
async def test_the_text_is_the_answer_without_what_tools_and_their_models_say(registry, subgraphs):
    async def ask(state):
        return {"messages": [await ScopedModel(registry, policy).ainvoke(state["messages"])]}

    @tool
    async def research() -> str:
        """Ask around."""
        await ask({"messages": "directly"})
        return (await graph_of(ask).ainvoke({"messages": "through a graph"}))["messages"][-1].text

    def sign(state):
        return {"messages": [AIMessage(" Bye")]}

    policy = AgentModelPolicy(default_model="only")
    registry.models.register("only", FakeModel(FakeCall("research"), "private", "private", "Two words."))
    steps = [("first", ask), ("tools", ToolNode([research])), ("second", ask), ("sign", sign)]
    registry.graphs.register(
        "flow", adapt(StateGraph(MessagesState).add_sequence(steps).add_edge(START, "first").compile())
    )
    async with registry.graphs.stream("flow", {"messages": "hi"}, subgraphs=subgraphs) as stream:
        assert [text async for text in stream.text()] == ["Two ", "words.", " Bye"]


async def test_leaving_cancels_the_node_and_ends_every_span(registry):
    async def node(state):
        get_stream_writer()("begun")
        await asyncio.Event().wait()

    registry.graphs.register("flow", adapt(graph_of(node)))
    events = listen(registry, "graph.node_failed", "graph.failed")
    async with registry.graphs.stream("flow", {"messages": []}, stream_mode="custom") as stream:
        assert await anext(aiter(stream)) == "begun"
    assert [(event.kind, event.payload["cancelled"]) for event in events] == [
        ("graph.node_failed", True),
        ("graph.failed", True),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"stream_mode": "tokens"}, "one of values"), ({"stream_mode": []}, "one of"), ({"context": 1}, "no 'context'")],
)
async def test_a_wrong_option_is_named(registry, options, message):
    registry.graphs.register("flow", adapt(counting()))
    with pytest.raises(InvalidDefinition, match=message):
        await read(registry, {"log": []}, **options)
