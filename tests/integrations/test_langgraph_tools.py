from dataclasses import replace
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, ToolRuntime
from langgraph.types import Command, interrupt

from agentroster.errors import ComponentNotFound, DuplicateComponent, InvalidDefinition, TypeMismatch
from agentroster.integrations.langgraph import (
    ScopedToolNode,
    adapt,
    from_runnable_config,
    scoped_tools,
    to_runnable_config,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@tool
def shout(text: str, state: Annotated[dict, InjectedState], runtime: ToolRuntime) -> str:
    """Say it loudly."""
    return f"{text.upper()} {len(state['messages'])} {runtime.tool_call_id}"


@pytest.fixture
def desk(shared):
    def refund(amount: int) -> dict:
        """Pay it back."""
        return {"amount": amount, "by": shared.config.tenant}

    shared.tools.register("billing/refund", refund)
    return shared


def graph_of(node):
    return StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools").compile()


def calling(name, **args):
    return {"messages": [AIMessage("", tool_calls=[{"name": name, "args": args, "id": "c1"}])]}


async def answer(registry, input, tenant="acme", **options):
    async with registry.run(tenant=tenant, **options):
        return (await registry.graphs.invoke("flow", input))["messages"][-1]


async def test_a_model_is_shown_the_tools_of_the_scope(desk):
    async with desk.run(tenant="acme"):
        shown = [convert_to_openai_tool(one)["function"] for one in await scoped_tools(desk, native=[shout])]
    assert [(one["name"], one["description"], list(one["parameters"]["properties"])) for one in shown] == [
        ("billing__refund", "Pay it back.", ["amount"]),
        ("shout", "Say it loudly.", ["text"]),
    ]
    async with desk.run(tenant="acme", deny={"tools": ["billing/*", "shout"]}):
        assert await scoped_tools(desk, native=[shout]) == []


async def test_a_tool_follows_the_scope_of_the_call_and_not_of_the_listing(desk):
    async with desk.run(tenant="acme"):
        (refund,) = await scoped_tools(desk)
    async with desk.run(tenant="globex"):
        assert await refund.ainvoke({"amount": 1}) == {"amount": 1, "by": "globex"}
        with pytest.raises(TypeMismatch, match="ainvoke"):
            refund.invoke({"amount": 1})
    async with desk.run(tenant="globex", deny={"tools": ["billing/*"]}):
        with pytest.raises(ComponentNotFound):
            await refund.ainvoke({"amount": 1})


async def test_the_node_runs_each_tenants_tool_and_returns_bad_arguments_to_the_model(desk):
    desk.graphs.register("flow", adapt(graph_of(ScopedToolNode(desk, ["billing/*"]))))
    for tenant in ("acme", "globex"):
        message = await answer(desk, calling("billing__refund", amount=3), tenant)
        assert (message.content, message.tool_call_id) == (f'{{"amount":3,"by":"{tenant}"}}', "c1")
    message = await answer(desk, calling("billing__refund", amount="much"))
    assert message.status == "error"
    assert "valid integer" in message.content


@pytest.mark.parametrize(
    ("node", "name"),
    [
        (lambda desk: ScopedToolNode(desk, native=[shout]), "billing__refund"),
        (lambda desk: ScopedToolNode(desk, native=[shout]), "shout"),
        (lambda desk: ToolNode([shout]), "shout"),
        (lambda desk: ToolNode([shout]).with_fallbacks([ToolNode([shout])]).with_retry(), "shout"),
        (lambda desk: graph_of(ToolNode([shout])), "shout"),
    ],
)
async def test_a_denied_tool_is_answered_like_one_that_does_not_exist(desk, node, name):
    desk.graphs.register("flow", adapt(graph_of(node(desk))))
    deny = {"tools": [name.replace("__", "/")]}
    denied = await answer(desk, calling(name, text="a", amount=1), deny=deny)
    unknown = await answer(desk, calling("nothing"), deny=deny)
    assert denied.status == unknown.status == "error"
    assert denied.content == unknown.content.replace("nothing", name)
    assert name not in unknown.content


async def test_a_graphs_own_tool_node_passes_middleware_and_events_and_still_works_alone(desk):
    async def polite(call, next):
        return await next(replace(call, input={"text": "please"}) if call.id.kind == "tool" else call)

    heard = []
    desk.listeners.register("test", lambda event: heard.append(event), content=True)
    desk.middleware.register("polite", polite)
    graph = graph_of(ToolNode([shout]))
    desk.graphs.register("flow", adapt(graph))

    assert (await answer(desk, calling("shout", text="now"))).content == "PLEASE 1 c1"
    node, started = (event for event in heard if event.kind in ("graph.node_started", "tool.started"))
    assert (started.component, started.parent, started.payload["input"]) == ("tool:shout", node.id, {"text": "now"})
    assert graph.invoke(calling("shout", text="now"))["messages"][-1].content == "NOW 1 c1"


async def test_a_tool_can_interrupt_and_be_resumed(desk):
    desk.tools.register("approve", lambda: interrupt("sure?"))
    desk.stores.register("db", InMemorySaver())
    desk.graphs.register("flow", adapt(graph_of(ScopedToolNode(desk)), checkpointer="db"))
    async with desk.run(tenant="acme", thread_id="t"):
        assert (await desk.graphs.invoke("flow", calling("approve")))["__interrupt__"][0].value == "sure?"
    assert (await answer(desk, Command(resume="yes"), thread_id="t")).content == "yes"


async def test_a_sync_call_does_not_get_round_the_gate(desk):
    inner = graph_of(ToolNode([shout]))

    def node(state):
        return inner.invoke(state)

    desk.graphs.register("flow", adapt(graph_of(node)))
    with pytest.raises(TypeMismatch, match="ainvoke"):
        await answer(desk, calling("shout", text="a"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda desk: scoped_tools(["refund"]), "registry must be a Registry, not list"),
        (lambda desk: scoped_tools(desk, native=[print]), "each tool in native must be a BaseTool"),
        (lambda desk: scoped_tools(desk, native=shout), "native is a list of tools"),
        (lambda desk: scoped_tools(desk, native=None), "native is a list of tools"),
        (lambda desk: ScopedToolNode([shout]), "registry must be a Registry, not list"),
        (lambda desk: ScopedToolNode(desk, native=shout), "native is a list of tools"),
        (lambda desk: ScopedToolNode(desk, [shout]), "tools must be a list of strings"),
        (lambda desk: to_runnable_config({}), "config must be a RunConfig, not dict"),
        (lambda desk: from_runnable_config(desk.config), "config must be a Mapping, not RunConfig"),
        (lambda desk: from_runnable_config({"configurable": ["a"]}), "configurable must be a Mapping, not list"),
    ],
)
async def test_an_argument_of_the_wrong_type_is_named(desk, call, message):
    async with desk.run(tenant="acme"):
        with pytest.raises(InvalidDefinition, match=message):
            await call(desk)


async def test_two_tools_under_one_name_are_refused(desk):
    desk.tools.register("shout", lambda: "registered")
    with desk.run(), pytest.raises(DuplicateComponent, match="shout"):
        await scoped_tools(desk, native=[shout])
