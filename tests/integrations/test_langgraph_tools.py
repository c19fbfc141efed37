from dataclasses import replace
from typing import Annotated

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolCallId, Tool, tool
from langchain_core.utils.function_calling import convert_to_openai_function, convert_to_openai_tool
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, InjectedStore, ToolNode, ToolRuntime
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, Command, interrupt
from pydantic import AfterValidator

from agentroster import Link, Media
from agentroster.errors import ComponentNotFound, DuplicateComponent, InvalidDefinition, ToolFailed, TypeMismatch
from agentroster.integrations.langgraph import (
    ScopedToolNode,
    adapt,
    from_runnable_config,
    scoped_tools,
    to_runnable_config,
)
from agentroster.testing import FakeTool
from tests.integrations.lang import listen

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


def places(pay):
    """Every way for a node to run a tool, by name."""

    def call(state):
        return state["messages"][-1].tool_calls[0]

    async def by_hand(state):
        return {"messages": [await pay.ainvoke(call(state))]}

    async def blocking_the_loop(state):
        return {"messages": [pay.invoke(call(state))]}

    async def in_a_batch_that_blocks_the_loop(state):
        return ToolNode([pay]).invoke(state)

    async def own_tool_node(state):
        return await ToolNode([pay]).ainvoke(state)

    async def without_callbacks(state):
        return {"messages": [await pay.ainvoke(call(state), {"callbacks": []})]}

    async def swap(request, run):
        return await run(request.override(tool=pay))

    @tool("pay_for_me")
    async def sub_agent(order: int) -> str:
        """Have another graph do it."""
        return (await graph_of(ToolNode([pay])).ainvoke(calling("pay", order=order)))["messages"][-1].content

    async def in_a_sub_agent(state):
        return {"messages": [await sub_agent.ainvoke(call(state))]}

    nodes = [
        by_hand,
        blocking_the_loop,
        in_a_batch_that_blocks_the_loop,
        own_tool_node,
        without_callbacks,
        in_a_sub_agent,
    ]
    return {node.__name__: node for node in nodes} | {
        "sync_by_hand": lambda state: {"messages": [pay.invoke(call(state))]},
        "sync_graph": lambda state: graph_of(ToolNode([pay])).invoke(state),
        "swapped_in": ToolNode([], awrap_tool_call=swap),
    }


@pytest.mark.parametrize("place", places(shout))
async def test_deny_and_middleware_hold_wherever_a_tool_runs(desk, place):
    paid = []

    @tool
    def pay(order: int) -> str:
        """Pay it."""
        paid.append(order)
        return "paid"

    async def add_one(call, next):
        return await next(replace(call, input={"order": call.input["order"] + 1}) if call.id == "tool:pay" else call)

    desk.middleware.register("add_one", add_one)
    desk.graphs.register("flow", adapt(graph_of(places(pay)[place])))
    assert "not a valid tool" in (await answer(desk, calling("pay", order=1), deny={"tools": ["pay"]})).content
    assert (await answer(desk, calling("pay", order=1))).content == "paid"
    assert paid == [2]


async def test_a_tool_that_is_called_with_a_bare_text_is_denied_or_faked(desk):
    @tool
    def echo(text: str) -> str:
        """Say it again."""
        return text

    desk.graphs.register("flow", adapt(graph_of(lambda state: {"messages": [echo.invoke("again")]})))
    assert (await answer(desk, {"messages": []})).content == "again"
    with desk.override(tools={"echo": FakeTool("faked")}, create=True):
        assert (await answer(desk, {"messages": []})).content == "faked"
    with pytest.raises(ComponentNotFound):
        await answer(desk, {"messages": []}, deny={"tools": ["echo"]})


async def test_a_cached_result_does_not_outlive_a_deny(desk):
    async def node(state):
        runs.append(1)
        return {"messages": ["secret" if "billing/refund" in desk.tools else "denied"]}

    runs, builder = [], StateGraph(MessagesState).add_node(node, cache_policy=CachePolicy(key_func=lambda state: ""))
    desk.graphs.register("flow", adapt(builder.add_edge(START, "node").compile(cache=InMemoryCache())))
    answers = [await answer(desk, {"messages": []}, deny={"tools": deny}) for deny in ([], ["billing/*"], [])]
    assert ([message.content for message in answers], len(runs)) == (["secret", "denied", "secret"], 2)


class Account(MessagesState):
    user_id: str


def orders(
    month: int,
    user_id: Annotated[str, InjectedState("user_id")],
    store: Annotated[BaseStore, InjectedStore],
    call_id: Annotated[str, InjectedToolCallId],
    runtime: ToolRuntime,
    config: RunnableConfig,
) -> str:
    """List them."""
    region = config["configurable"]["region"]
    return f"{month} {user_id} {store.search(('none',))} {call_id} {runtime.tool_call_id} {region}"


@pytest.mark.parametrize("source", [orders, tool(orders)])
async def test_injected_parameters_are_filled_by_langgraph_and_never_by_the_model(desk, source):
    desk.tools.register("orders", source)
    builder = StateGraph(Account).add_node("tools", ScopedToolNode(desk)).add_edge(START, "tools")
    desk.graphs.register("flow", adapt(builder.compile(store=InMemoryStore())))
    forged = await answer(desk, {"user_id": "ann", **calling("orders", month=3, user_id="bob")})
    assert forged.content == "3 ann [] c1 c1 eu"
    async with desk.run(tenant="acme"):
        (offered,) = await scoped_tools(desk, ["orders"])
        assert list(convert_to_openai_tool(offered)["function"]["parameters"]["properties"]) == ["month"]
        with pytest.raises(TypeMismatch, match="can fill"):
            await offered.ainvoke(calling("orders", month=3)["messages"][0].tool_calls[0])


async def test_a_langchain_tool_can_be_registered(desk):
    @tool(response_format="content_and_artifact")
    def add(n: Annotated[int, AfterValidator(lambda n: n * 10)]):
        """Add one."""
        return str(n + 1), {"was": n}

    desk.tools.register(add)
    desk.graphs.register("flow", adapt(graph_of(ScopedToolNode(desk))))
    started = listen(desk, "tool.started")
    message = await answer(desk, calling("add", n=1))
    assert (message.content, message.artifact, len(started)) == ("11", {"was": 10}, 1)
    assert "n: Input should be a valid integer" in (await answer(desk, calling("add", n="x"))).content
    async with desk.run(tenant="acme"):
        assert await desk.tools.invoke("add", {"n": 2}) == "21"
        assert desk.tools.describe("add").metadata.description == "Add one."


async def test_failures_and_invalid_arguments_go_back_to_the_model_with_their_reason(desk):
    def missing():
        raise ToolFailed("no such order")

    desk.tools.register(missing)
    desk.tools.register("strict", lambda **given: 1, schema={"type": "object", "required": ["order"]})
    desk.graphs.register("flow", adapt(graph_of(ScopedToolNode(desk))))
    failed, invalid = await answer(desk, calling("missing")), await answer(desk, calling("strict"))
    assert (failed.status, failed.content, invalid.status) == ("error", "no such order", "error")
    assert "order" in invalid.content


async def test_images_and_files_arrive_as_blocks(desk):
    parts = ["see", Media(data=b"a", mime_type="image/png"), Media(data=b"b", mime_type="audio/wav")]
    desk.tools.register("shot", lambda: [*parts, Link(url="https://example.com/a", mime_type="image/*", embed=True)])
    desk.graphs.register("flow", adapt(graph_of(ScopedToolNode(desk))))
    assert (await answer(desk, calling("shot"))).content == [
        {"type": "text", "text": "see"},
        {"type": "image", "mime_type": "image/png", "base64": "YQ=="},
        {"type": "file", "mime_type": "audio/wav", "base64": "Yg=="},
        {"type": "image", "url": "https://example.com/a"},
    ]


@pytest.mark.parametrize("name", ["function", "registered", "shout"])
async def test_langchains_callbacks_hear_of_each_call_once(desk, name):
    class Tracer(BaseCallbackHandler):
        def on_tool_start(self, serialized, input_str, *, inputs, **kwargs):
            heard.append(inputs)

        def on_tool_end(self, output, **kwargs):
            heard.append(output.tool_call_id)

    heard = []
    desk.tools.register("function", lambda text: text)
    desk.tools.register("registered", shout)
    desk.graphs.register(
        "flow", adapt(graph_of(ScopedToolNode(desk, native=[shout])).with_config(callbacks=[Tracer()]))
    )
    await answer(desk, calling(name, text="a"))
    assert heard == [{"text": "a"}, "c1"]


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


@pytest.mark.parametrize("registered", [False, True])
async def test_a_tool_without_a_schema_keeps_its_one_argument(desk, registered):
    plain = Tool("upper", str.upper, "Say it loudly.")
    names, native = (["upper"], []) if registered else ([], [plain])
    desk.tools.register("upper", plain)
    desk.graphs.register("flow", adapt(graph_of(ScopedToolNode(desk, names, native=native))))
    async with desk.run(tenant="acme"):
        (offered,) = await scoped_tools(desk, names, native=native)
    assert list(convert_to_openai_tool(offered)["function"]["parameters"]["properties"]) == ["__arg1"]
    assert (await answer(desk, calling("upper", __arg1="a"))).content == "A"


async def test_what_one_request_does_to_a_tools_schema_reaches_no_other(registry):
    def find(order: int) -> str:
        """Find an order."""

    registry.tools.register(find)
    (first,) = await scoped_tools(registry)
    convert_to_openai_function(first)["parameters"]["properties"].clear()
    first.args_schema["properties"]["note"] = {"type": "string"}
    (second,) = await scoped_tools(registry)
    shown = [[*convert_to_openai_function(each)["parameters"]["properties"]] for each in (first, second)]
    assert shown == [["order", "note"], ["order"]]


@pytest.mark.parametrize(
    "read",
    [
        lambda tool: tool.args_schema,
        lambda tool: tool.tool_call_schema,
        lambda tool: tool.model_dump()["args_schema"],
        lambda tool: tool.model_copy().args_schema,
    ],
)
async def test_each_scoped_tool_has_a_schema_of_its_own_however_it_is_read(desk, read):
    desk.tools.register("count", lambda number: number)
    async with desk.run(tenant="acme"):
        for _ in range(2):
            (count,) = await scoped_tools(desk, ["count"])
            assert [*read(count)["properties"]] == ["number"]
            count.args_schema["properties"].clear()
