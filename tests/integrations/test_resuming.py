"""A yes serves once, however often a framework makes the call again."""

import asyncio
import json
import uuid
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from pydantic import BaseModel, Field
from pydantic_ai import Agent, DeferredToolRequests, ModelResponse, ToolApproved, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.ui.vercel_ai import VercelAIAdapter

from agentroster import Registry
from agentroster.adapters import pause_in
from agentroster.integrations import langgraph
from agentroster.integrations.langchain import ScopedMiddleware
from agentroster.integrations.pydantic_ai import adapt
from tests.integrations.lang import gpt, graph_of
from tests.integrations.providers import Reply
from tests.integrations.redis_server import running
from tests.integrations.test_agent_approvals import NAMES, YES, anyio_backend, approving, asked, desk, only

__all__ = ["anyio_backend", "desk"]

pytestmark = pytest.mark.anyio


def yes(question):
    return YES


@pytest.mark.parametrize(("name", "ran"), [("refund", ("refund", 7)), ("escalate", ("escalate", 7))])
async def test_a_pause_that_is_resumed_twice_runs_the_tool_once(desk, name, ran):
    desk.calls((name, 7))
    paused = await desk.start()
    await desk.answer(paused, yes)
    await desk.answer(paused, yes)
    assert (desk.ran, desk.approvers()) == ([ran], ["ann"])


async def test_a_second_resume_during_the_first_is_told_that_the_call_has_started(desk):
    started, finish = asyncio.Event(), asyncio.Event()

    async def refund(order: int) -> str:
        desk.ran.append(order)
        if not started.is_set():
            started.set()
            await finish.wait()
        return "done"

    desk.registry.tools.register(refund, replace=True)
    desk.calls(("refund", 7))
    paused = await desk.start()
    first = asyncio.create_task(desk.answer(paused, yes))
    await started.wait()
    second = await desk.answer(paused, yes)
    finish.set()
    assert (pause_in(await first), desk.ran) == (None, [7])
    assert "has started before" in pause_in(second).questions[0].value


@only("Pydantic AI")
async def test_other_arguments_do_not_make_a_yes_serve_again_but_a_new_yes_does(desk):
    desk.calls(("refund", 7))
    paused = await desk.start()
    await desk.invoke(approving(paused))
    again = await desk.invoke(approving(paused, ToolApproved(override_args={"order": 8})))
    assert (asked(again), desk.ran) == ([("refund", {"order": 8})], [("refund", 7)])
    await desk.invoke(approving(again, ToolApproved(override_args={"order": 9})))
    assert desk.ran == [("refund", 7), ("refund", 9)]


@only("Pydantic AI")
async def test_a_yes_serves_once_with_a_history_that_a_client_has_sent(desk):
    desk.calls(("refund", 7))
    paused = await desk.start()
    for _ in range(2):
        history = VercelAIAdapter.load_messages(VercelAIAdapter.dump_messages(paused.all_messages()))
        await desk.invoke(approving(paused, message_history=history, conversation_id=paused.conversation_id))
    assert desk.ran == [("refund", 7)]


@only("LangGraph")
async def test_a_graph_that_is_retried_after_the_approved_tool_has_failed_asks_again(desk):
    def refund(order: int) -> str:
        desk.ran.append(order)
        if len(desk.ran) == 1:
            raise TimeoutError("the bank may have paid")
        return "done"

    desk.registry.tools.register(refund, replace=True)
    desk.build(can_pause=False, checkpointer=InMemorySaver())
    desk.calls(("refund", 7))
    with pytest.raises(TimeoutError):
        await desk.answer(await desk.start(), yes)
    again = await desk.invoke(None)
    assert (asked(again), desk.ran) == ([("refund", {"order": 7})], [7])
    assert (pause_in(await desk.answer(again, yes)), desk.ran) == (None, [7, 7])


@only("LangGraph")
async def test_a_node_that_pauses_after_its_tools_does_not_run_them_again(desk):
    tools = langgraph.ScopedToolNode(desk.registry, NAMES)

    async def node(state):
        for order in (1, 2):
            await tools.ainvoke(
                [AIMessage("", tool_calls=[{"id": f"{order}", "name": "refund", "args": {"order": order}}])]
            )
        desk.ran.append(interrupt("Anything else?"))

    desk.registry.stores.register("threads", InMemorySaver())
    desk.view.register("desk", langgraph.adapt(graph_of(node), checkpointer="threads"), replace=True)
    result = await desk.start()
    for answer in (True, True, "no"):
        result = await desk.invoke(Command(resume=answer))
    assert (pause_in(result), desk.ran) == (None, [("refund", 1), ("refund", 2), "no"])


async def test_an_approved_tool_that_calls_another_asks_once_for_each(desk):
    async def escalate(order: int) -> str:
        return await desk.registry.tools.invoke("refund", {"order": order})

    async def settle(order: int) -> str:
        return await desk.registry.tools.invoke("escalate", {"order": order})

    desk.registry.tools.register(escalate)
    desk.registry.tools.register(settle, replace=True)
    desk.calls(("settle", 7))
    second = await desk.answer(await desk.start(), yes)
    assert asked(second) == [("refund", {"order": 7})]
    assert (pause_in(await desk.answer(second, yes)), desk.ran) == (None, [("refund", 7)])


async def test_a_tool_that_starts_again_does_not_repeat_an_approved_call_unasked(desk):
    async def settle(order: int) -> None:
        for each in (1, 2):
            await desk.registry.tools.invoke("refund", {"order": each})

    desk.registry.tools.register(settle, replace=True)
    desk.calls(("settle", 7))
    result = await desk.answer(await desk.answer(await desk.start(), yes), yes)
    assert (asked(result), desk.ran) == ([("refund", {"order": 1})], [("refund", 1)])


@only("LangChain")
async def test_in_an_agent_that_is_not_adapted_one_yes_does_not_answer_the_next_question(desk):
    async def settle(order: int) -> str:
        return await desk.registry.tools.invoke("escalate", {"order": order})

    desk.registry.tools.register(settle, replace=True)
    desk.registry.tools.register("escalate", lambda order: desk.registry.tools.invoke("refund", {"order": order}))
    desk.calls(("settle", 7))
    middleware, config = [ScopedMiddleware(desk.registry, NAMES)], {"configurable": {"thread_id": "t"}}
    agent = create_agent(gpt(desk.server), middleware=middleware, checkpointer=InMemorySaver())
    async with desk.registry.run(tenant="acme"):
        await agent.ainvoke({"messages": "hi"}, config)
        assert asked(await agent.ainvoke(Command(resume=True), config)) == [("refund", {"order": 7})]
        assert (asked(await agent.ainvoke(None, config)), desk.ran) == ([("refund", {"order": 7})], [])
        await agent.ainvoke(Command(resume=True), config)
    assert desk.ran == [("refund", 7)]


class Payment(BaseModel):
    cents: int
    key: uuid.UUID = Field(default_factory=uuid.uuid4)


async def test_defaults_that_are_new_each_time_ask_once_and_the_rest_must_stay_as_shown(desk):
    def refund(
        payment: Payment,
        fee: Annotated[int, Field(default_factory=lambda: current_fee)],
        key: Annotated[uuid.UUID, Field(default_factory=uuid.uuid4)],
    ) -> None:
        desk.ran.append((payment.cents, fee))

    current_fee = 1
    desk.registry.tools.register(refund, replace=True)
    desk.server.script = lambda request: Reply(calls=() if request.results else [("refund", {"payment": {"cents": 5}})])
    paused = await desk.start()
    current_fee = 2
    again = await desk.answer(paused, yes)
    assert (asked(again)[0][1]["fee"], desk.ran) == (2, [])
    assert (pause_in(await desk.answer(again, yes)), desk.ran) == (None, [(5, 2)])


def refunding(ran, **options):
    """Its model asks for the same refund for ever, under the same id."""

    def model(messages, info):
        return ModelResponse([ToolCallPart("refund", json.dumps({"order": 7}), "call_0")])

    registry = Registry(approve={"tools": ["refund", "pay"]}, **options)
    registry.tools.register("pay", lambda order: ran.append(order))
    registry.tools.register("refund", lambda order: registry.tools.invoke("pay", {"order": order}))
    agent = Agent(FunctionModel(model), output_type=[str, DeferredToolRequests])
    registry.agents.register("desk", adapt(agent, tools=["refund"]))
    return registry


async def approve(registry, result):
    pause = pause_in(result)
    return await registry.agents.invoke("desk", pause.resume({each.id: True for each in pause.questions}))


async def test_the_same_call_in_a_later_response_is_a_new_question():
    registry = refunding(ran := [])
    result = await registry.agents.invoke("desk", "hi")
    for _ in range(4):
        result = await approve(registry, result)
    assert ran == [7, 7]


async def test_workers_that_share_redis_use_a_yes_once_between_them(tmp_path):
    ran = []
    with running(tmp_path) as redis:
        async with refunding(ran, limit_storage=redis.url) as one, refunding(ran, limit_storage=redis.url) as other:
            paused = await approve(other, await one.agents.invoke("desk", "hi"))
            await asyncio.gather(approve(one, paused), approve(other, paused))
    assert ran == [7]
