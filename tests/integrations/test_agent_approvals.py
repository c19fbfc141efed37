"""An approval is each framework's own pause and resume."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolRuntime, tools_condition
from langgraph.types import Command, interrupt
from pydantic import ValidationError
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, Tool, ToolApproved
from pydantic_ai.capabilities import HandleDeferredToolCalls

from agentroster import AgentModelPolicy, Registry, Tenant
from agentroster.adapters import Decision, Pause, pause_in
from agentroster.errors import ApprovalNeeded, InvalidDefinition
from agentroster.integrations import langgraph
from agentroster.integrations.langchain import ScopedMiddleware, scoped_agent
from agentroster.integrations.pydantic_ai import Prompt, adapt
from tests.integrations.frameworks import FRAMEWORKS
from tests.integrations.lang import gpt, graph_of, listen
from tests.integrations.providers import WORDS, Reply, serving

pytestmark = pytest.mark.anyio

ANSWER = "".join(WORDS)
POLICY = AgentModelPolicy(default_model="main")
NAMES = ["refund", "look", "settle"]
YES = Decision(approved=True, by="ann")
SAMPLES = Path(__file__).parents[1] / "samples"
GRAPHS = ["LangChain", "LangGraph"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def pydantic_agent(registry, own, can_pause=True, **options):
    agent = Agent(tools=own, output_type=[str, DeferredToolRequests] if can_pause else str, **options)
    return adapt(agent, tools=NAMES, model_policy=POLICY)


def langchain_agent(registry, own, can_pause=True):
    saver = InMemorySaver() if can_pause else None
    retry = [ToolRetryMiddleware(initial_delay=0)] if can_pause else []
    return scoped_agent(tools=[*NAMES, *own], model_policy=POLICY, checkpointer=saver, middleware=retry)


def graph(registry, own, can_pause=True, checkpointer=None, **options):
    model = langgraph.ScopedModel(registry, POLICY)

    async def think(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    tools = langgraph.ScopedToolNode(registry, NAMES, native=[tool(each) for each in own], handle_tool_errors=can_pause)
    builder = StateGraph(MessagesState).add_node("think", think).add_node("tools", tools)
    builder.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    return langgraph.adapt(builder.compile(checkpointer or (InMemorySaver() if can_pause else None), **options))


SOURCES = {"Pydantic AI": pydantic_agent, "LangChain": langchain_agent, "LangGraph": graph}


class Desk:
    """`refund` and the agent's own `escalate` need an approval. `look` needs none, and `settle` calls `refund`."""

    def __init__(self, server, name):
        self.server, self.name, self.framework, self.ran = server, name, FRAMEWORKS[name], []
        careful = Tenant(approve={"tools": ["refund", "escalate"]})
        self.registry = registry = Registry({"acme": careful, "globex": careful})
        self.view, self.used = self.framework.view(registry), listen(registry, "approval.used")
        registry.tools.register("refund", self.recording("refund"))
        registry.tools.register("look", self.recording("look"))

        @registry.tools.register
        async def settle(order: int) -> str:
            return await registry.tools.invoke("refund", {"order": order + 100})

        self.build()

    def recording(self, name):
        def function(order: int) -> str:
            """Do it."""
            self.ran.append((name, order))
            return f"{name} done"

        function.__name__ = name
        return function

    def build(self, *own, **options):
        source = SOURCES[self.name](self.registry, [self.recording("escalate"), *own], **options)
        self.view.register("desk", source, replace=True)

    def calls(self, *calls):
        named = [(name, {"order": order}) for name, order in calls]
        self.server.script = lambda request: Reply(calls=() if request.results else named)

    async def invoke(self, input, tenant="acme", streams=False, **options):
        async with self.registry.run(tenant=tenant, user="bob", thread_id="t"):
            if not streams:
                return await self.view.invoke("desk", input, **options)
            async with self.view.stream("desk", input) as stream:
                async for _ in stream:
                    pass
            return stream.result

    async def start(self, **options):
        return await self.invoke(self.framework.input("hi"), **options)

    async def answer(self, result, decide, **options):
        """Through JSON, as in a later request."""
        pause = Pause.model_validate_json(pause_in(result).model_dump_json())
        return await self.invoke(pause.resume({each.id: decide(each) for each in pause.questions}), **options)

    def approvers(self):
        return [event.payload["approved_by"] for event in self.used]


@pytest.fixture(params=SOURCES)
async def desk(request):
    with serving() as server:
        async with FRAMEWORKS[request.param].model(server, "openai", "gpt-4.1", "key") as model:
            desk = Desk(server, request.param)
            desk.registry.models.register("main", model)
            yield desk


def only(*names):
    return pytest.mark.parametrize("desk", names, indirect=True)


def asked(result):
    return [(question.tool, question.arguments) for question in pause_in(result).questions]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("name", ["refund", "escalate"])
async def test_a_tool_waits_for_its_approval_and_then_runs_once(desk, name, streams):
    desk.calls((name, 7))
    paused = await desk.start(streams=streams)
    assert (asked(paused), desk.ran) == ([(name, {"order": 7})], [])
    result = await desk.answer(paused, lambda question: YES, streams=streams)
    assert (pause_in(result), desk.framework.text(result)) == (None, ANSWER)
    assert (desk.ran, desk.approvers(), len(desk.server.requests)) == ([(name, 7)], ["ann"], 2)


async def test_the_model_is_told_why_a_call_was_refused(desk):
    desk.calls(("refund", 7))
    result = await desk.answer(await desk.start(), lambda question: Decision(approved=False, reason="Too old."))
    assert (desk.framework.text(result), desk.ran) == (ANSWER, [])
    assert "denied. Too old." in str(desk.server.requests[-1].results)


async def test_of_several_calls_each_gets_its_own_answer_and_none_runs_twice(desk):
    desk.calls(("refund", 1), ("look", 2), ("refund", 3), ("escalate", 4))
    result, seen = await desk.start(), []
    while pause_in(result):
        seen += [arguments["order"] for _, arguments in asked(result)]
        result = await desk.answer(result, lambda question: question.arguments["order"] != 3)
    assert (sorted(seen), sorted(desk.ran)) == ([1, 3, 4], [("escalate", 4), ("look", 2), ("refund", 1)])
    assert ["done" in told for told in sorted(desk.server.requests[-1].results)] == [False, True, True, True]


async def test_a_tool_that_another_calls_is_asked_about_by_its_own_name_and_arguments(desk):
    desk.calls(("settle", 7))
    paused = await desk.start()
    assert asked(paused) == [("refund", {"order": 107})]
    assert pause_in(await desk.answer(paused, lambda question: YES)) is None
    assert desk.ran == [("refund", 107)]


async def test_middleware_asks_on_a_condition_and_an_approval_is_only_for_the_arguments_shown(desk):
    async def convert(call, next):
        if call.id == "tool:look":
            call = replace(call, input={"order": call.input["order"] * rate})
        return await next(call)

    async def ask(call, next):
        if call.id == "tool:look" and not call.approval:
            raise ApprovalNeeded("a large sum")
        return await next(call)

    rate = 2
    desk.registry.middleware.register("convert", convert)
    desk.registry.middleware.register("ask", ask)
    desk.calls(("look", 7))
    paused = await desk.start()
    assert (asked(paused), pause_in(paused).questions[0].value) == ([("look", {"order": 14})], "a large sum")
    rate = 3
    again = await desk.answer(paused, lambda question: YES)
    assert (asked(again), desk.ran) == ([("look", {"order": 21})], [])
    await desk.answer(again, lambda question: YES)
    assert desk.ran == [("look", 21)]


async def test_a_credential_among_the_arguments_is_neither_shown_nor_saved(desk):
    async def add_key(call, next):
        return await next(replace(call, input={"order": "secret-key-123"}) if call.id == "tool:refund" else call)

    desk.registry.credentials.register("key", "secret-key-123")
    desk.registry.tools.register("refund", lambda order: "", replace=True)
    desk.registry.middleware.register("add_key", add_key)
    desk.calls(("refund", 7))
    paused = await desk.start()
    assert "secret-key-123" not in pause_in(paused).model_dump_json() + repr(paused)


async def test_what_cannot_pause_raises_and_takes_the_approval_from_its_caller(desk):
    desk.build(can_pause=False)
    desk.calls(("refund", 7))
    with pytest.raises(ApprovalNeeded) as raised:
        await desk.start()
    assert desk.framework.text(await desk.start(approval=raised.value.approve(by="ann"))) == ANSWER
    assert desk.ran == [("refund", 7)]


@only("LangGraph")
async def test_a_pause_takes_exactly_its_answers(desk):
    desk.calls(("refund", 7))
    pause = pause_in(await desk.start())
    for answers in ({}, {"other": True}, {pause.questions[0].id: "no"}, {pause.questions[0].id: {"approved": 1}}):
        with pytest.raises(InvalidDefinition):
            pause.resume(answers)


def approving(paused, answer=True, **options):
    approvals = {call.tool_call_id: answer for call in paused.output.approvals}
    results = DeferredToolResults(approvals=approvals, answered_by=dict.fromkeys(approvals, "ann"))
    return Prompt(**{"message_history": paused.all_messages(), "deferred_tool_results": results} | options)


@only("Pydantic AI")
async def test_pydantic_ais_own_resume_approves_for_that_tenant_alone(desk):
    desk.calls(("refund", 7))
    paused = await desk.start()
    assert asked(await desk.invoke(approving(paused), tenant="globex")) == [("refund", {"order": 7})]
    assert desk.ran == []
    assert (await desk.invoke(approving(paused))).output == ANSWER
    assert (desk.ran, desk.approvers()) == ([("refund", 7)], ["ann"])


@only("Pydantic AI")
async def test_an_approver_may_set_other_arguments(desk):
    desk.calls(("refund", 7))
    await desk.invoke(approving(await desk.start(), ToolApproved(override_args={"order": 8})))
    assert desk.ran == [("refund", 8)]


@only("Pydantic AI")
async def test_a_registered_tool_that_requires_approval_itself_asks_once(desk):
    desk.registry.tools.register("refund", Tool(desk.recording("refund"), requires_approval=True), replace=True)
    desk.calls(("refund", 7))
    assert (await desk.invoke(approving(await desk.start()))).output == ANSWER
    assert desk.ran == [("refund", 7)]


@only("Pydantic AI")
async def test_a_handler_approves_within_the_run(desk):
    handler = HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))
    desk.build(can_pause=False, capabilities=[handler])
    desk.calls(("refund", 7), ("settle", 8))
    assert ((await desk.start()).output, sorted(desk.ran)) == (ANSWER, [("refund", 7), ("refund", 108)])


@only(*GRAPHS)
async def test_langgraphs_own_resume_takes_only_a_decision(desk):
    desk.calls(("refund", 7))
    await desk.start()
    with pytest.raises(ValidationError):
        await desk.invoke(Command(resume="no"))
    assert desk.ran == []
    assert desk.framework.text(await desk.invoke(Command(resume={"approved": True, "by": "ann"}))) == ANSWER
    assert (desk.ran, desk.approvers()) == ([("refund", 7)], ["ann"])


@only("LangGraph")
async def test_one_yes_does_not_answer_the_next_question(desk):
    desk.calls(("refund", 1), ("refund", 2), ("refund", 3))
    await desk.start()
    assert asked(await desk.invoke(Command(resume=True))) == [("refund", {"order": 2})]
    second = await desk.invoke(None)
    assert asked(second) == [("refund", {"order": 2})]
    assert asked(await desk.answer(second, lambda question: False)) == [("refund", {"order": 3})]
    assert desk.ran == [("refund", 1)]


@only("LangGraph")
async def test_a_yes_that_comes_before_the_question_approves_nothing(desk):
    desk.build(interrupt_before=["tools"])
    desk.calls(("refund", 7))
    await desk.start()
    assert asked(await desk.invoke(Command(resume=True))) == [("refund", {"order": 7})]
    assert (asked(await desk.invoke(None)), desk.ran) == ([("refund", {"order": 7})], [])


@only(*GRAPHS)
async def test_an_approved_tool_may_interrupt_with_a_question_of_its_own(desk):
    async def refund(order: int) -> str:
        desk.ran.append(interrupt("To which account?"))
        return "done"

    desk.registry.tools.register(refund, replace=True)
    desk.calls(("refund", 7))
    paused = await desk.answer(await desk.start(), lambda question: YES)
    assert [(each.tool, each.value) for each in pause_in(paused).questions] == [(None, "To which account?")]
    assert (pause_in(await desk.answer(paused, lambda question: "savings")), desk.ran) == (None, ["savings"])


@only("LangChain")
async def test_the_middleware_pauses_an_agent_that_is_not_adapted(desk):
    desk.calls(("refund", 7))
    middleware, config = [ScopedMiddleware(desk.registry, NAMES)], {"configurable": {"thread_id": "t"}}
    agent = create_agent(gpt(desk.server), middleware=middleware, checkpointer=InMemorySaver())
    async with desk.registry.run(tenant="acme"):
        assert asked(await agent.ainvoke({"messages": "hi"}, config)) == [("refund", {"order": 7})]
        await agent.ainvoke(Command(resume=True), config)
    assert desk.ran == [("refund", 7)]


@only("LangGraph")
@pytest.mark.parametrize("streams", [False, True])
async def test_an_agent_that_is_a_node_of_a_graph_pauses_that_graph(desk, streams):
    agent = create_agent(gpt(desk.server), middleware=[ScopedMiddleware(desk.registry, NAMES)])
    desk.registry.stores.register("threads", InMemorySaver())
    desk.view.register("desk", langgraph.adapt(graph_of(agent), checkpointer="threads"), replace=True)
    desk.calls(("refund", 1), ("look", 2), ("refund", 3))
    paused = await desk.start(streams=streams)
    assert sorted(arguments["order"] for _, arguments in asked(paused)) == [1, 3]
    result = await desk.answer(paused, lambda question: question.arguments["order"] == 3, streams=streams)
    assert (desk.framework.text(result), desk.ran) == (ANSWER, [("look", 2), ("refund", 3)])


@only("LangGraph")
async def test_a_command_that_another_call_has_returned_outlasts_the_pause(desk):
    def note(order: int, runtime: ToolRuntime) -> Command:
        """Note it."""
        desk.ran.append(("note", order))
        return Command(update={"messages": [ToolMessage("noted", tool_call_id=runtime.tool_call_id)]})

    desk.build(note)
    desk.calls(("note", 1), ("refund", 2))
    await desk.answer(await desk.start(), lambda question: YES)
    assert (desk.ran, desk.server.request(1).results) == ([("note", 1), ("refund", 2)], ["noted", "refund done"])


@only("LangGraph")
async def test_a_node_that_calls_a_tool_itself_fails_and_is_resumed_with_the_approval(desk):
    async def node(state):
        await desk.registry.tools.invoke("refund", {"order": 7})

    desk.registry.stores.register("threads", InMemorySaver())
    desk.view.register("desk", langgraph.adapt(graph_of(node), checkpointer="threads"), replace=True)
    with pytest.raises(ApprovalNeeded) as raised:
        await desk.start()
    await desk.invoke(None, approval=raised.value.approve(by="ann"))
    assert desk.ran == [("refund", 7)]


# In both samples the model has called look(1) and refund(7) for bob of acme, and the first of those has run.


@only("LangGraph")
async def test_a_thread_that_paused_for_an_approval_in_version_1_resumes(desk, tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.executescript((SAMPLES / "checkpoints_approval_v1.sql").read_text())
    async with AsyncSqliteSaver.from_conn_string(str(tmp_path / "db")) as saver:
        desk.build(checkpointer=saver)
        await desk.invoke(Command(resume=True))
    assert (desk.ran, desk.server.request().results) == ([("refund", 7)], ["look done", "refund done"])


@only("Pydantic AI")
async def test_a_pause_that_was_stored_in_version_1_resumes_for_its_tenant(desk):
    pause = Pause.model_validate_json((SAMPLES / "pause_v1.json").read_text())
    resume = pause.resume({pause.questions[0].id: YES})
    assert pause_in(await desk.invoke(resume, tenant="globex"))
    await desk.invoke(resume)
    assert (desk.ran, desk.server.request().results) == ([("refund", 7)], ["look done", "refund done"])
