"""Answering a paused agent or graph over HTTP."""

from typing import TypedDict

import pytest
from fastapi.testclient import TestClient
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from agentroster.errors import ApprovalNeeded
from agentroster.integrations.langgraph import adapt
from agentroster.web import create_app
from tests.web.servers import as_caller, authorize

AGENTS = ["support", "teller"]


@pytest.fixture
def post(shop):
    def post(who, path, **body):
        path, _, query = path.partition("?")
        return client.post(f"/{path}/invoke?{query}", json=body, headers=as_caller(who))

    with TestClient(create_app(shop.registry, authorize)) as client:
        yield post


def approving(pause, answer=None):
    answers = {question["id"]: answer or {"approved": True} for question in pause["questions"]}
    return {"resume": pause["id"], "answers": answers}


@pytest.mark.parametrize(("agent", "status"), [("support", 200), ("teller", 428)])
def test_an_approval_runs_the_call_once(post, shop, agent, status):
    asked = post("manager", f"agents/{agent}", input="A refund")
    pause = asked.json()["pause"]
    (question,) = pause["questions"]
    assert (asked.status_code, question["tool"], question["arguments"]) == (status, "refund", {"order": 7})
    assert (pause["restarts"], shop.refunds) == (agent == "teller", [])
    assert "Be brief." not in asked.text

    assert "order 7 is refunded" in post("manager", f"agents/{agent}", **approving(pause)).json()["output"]
    assert post("manager", f"agents/{agent}", **approving(pause)).status_code == 404
    assert shop.refunds == [7]


@pytest.mark.parametrize("agent", AGENTS)
def test_only_one_who_may_approve_answers_and_only_for_the_same_user_and_agent(post, shop, agent):
    asked = post("customer", f"agents/{agent}", input="A refund")
    pause, path = asked.json()["pause"], f"agents/{agent}"
    assert "order" not in asked.text  # the tool's arguments
    others = [
        ("customer", path),
        ("manager", path),
        ("operator", f"{path}?tenant=globex&user=u-1"),
        ("operator", "agents/typist?tenant=acme&user=u-1"),
    ]
    assert [post(who, where, **approving(pause)).status_code for who, where in others] == [403, 404, 404, 404]
    assert shop.refunds == []
    assert post("operator", f"{path}?tenant=acme&user=u-1", **approving(pause)).status_code == 200
    assert shop.refunds == [7]


def test_a_bad_answer_is_refused_and_leaves_the_pause(post, shop):
    pause = post("manager", "agents/support", input="A refund").json()["pause"]
    bad = [
        {"resume": pause["id"]},
        {"resume": pause["id"], "answers": {}},
        {**approving(pause), "input": "More"},
        approving(pause, {"approved": "yes"}),
        approving(pause, {"approved": True, "by": "the boss"}),
        {},
    ]
    assert {post("manager", "agents/support", **body).status_code for body in bad} == {422}
    refusal = approving(pause, {"approved": False, "reason": "Too late."})
    assert "Too late." in post("manager", "agents/support", **refusal).json()["output"]
    assert shop.refunds == []


def test_a_graphs_own_question_takes_any_answer_from_one_who_may_approve(post, shop):
    class State(TypedDict):
        colour: str

    builder = StateGraph(State).add_node("ask", lambda state: {"colour": interrupt("Which colour?")})
    shop.registry.graphs.register("paint", adapt(builder.add_edge(START, "ask").compile(InMemorySaver())))
    pause = post("customer", "graphs/paint", input={"colour": ""}, thread_id="t").json()["pause"]
    assert pause["questions"][0]["value"] == "Which colour?"
    assert post("customer", "graphs/paint", **approving(pause, "red")).status_code == 403
    answered = post("operator", "graphs/paint?tenant=acme&user=u-1", **approving(pause, "red"))
    assert answered.json()["output"] == {"colour": "red"}


def test_only_one_who_may_approve_takes_a_graph_past_a_breakpoint(post, shop):
    class State(TypedDict):
        order: int

    builder = StateGraph(State).add_node("pay", lambda state: shop.refunds.append(state["order"]))
    graph = builder.add_edge(START, "pay").compile(InMemorySaver(), interrupt_before=["pay"])
    shop.registry.graphs.register("payment", adapt(graph))
    post("customer", "graphs/payment", input={"order": 7}, thread_id="t").raise_for_status()
    assert (post("customer", "graphs/payment", input=None, thread_id="t").status_code, shop.refunds) == (403, [])
    post("operator", "graphs/payment?tenant=acme&user=u-1", input=None, thread_id="t").raise_for_status()
    assert shop.refunds == [7]


def test_an_agent_that_cannot_pause_is_not_started_again_once_it_has_used_an_approval(post, shop):
    @shop.registry.agents.register
    async def both(input):
        for order in (1, 2):
            await shop.registry.tools.invoke("refund", {"order": order})

    pause = post("manager", "agents/both", input="Refund both").json()["pause"]
    second = post("manager", "agents/both", **approving(pause))
    assert (second.status_code, "pause" in second.json(), shop.refunds) == (428, False, [1])
    assert "needs another approval" in second.text


def test_a_tenant_with_too_many_pauses_loses_only_its_own(post, shop):
    large = "x" * 1_000_000
    shop.registry.middleware.register(ask_always)
    quiet = post("operator", "agents/typist?tenant=globex", input="Hi").json()["pause"]
    noisy = [post("manager", "agents/teller", input=large).json()["pause"] for _ in range(33)]
    refusal = {"approved": False}
    assert post("manager", "agents/teller", **approving(noisy[0], refusal)).status_code == 404
    assert post("manager", "agents/teller", **approving(noisy[-1], refusal)).status_code == 410
    assert post("operator", "agents/typist?tenant=globex", **approving(quiet, refusal)).status_code == 410


async def ask_always(call, next):
    if not call.approval:
        raise ApprovalNeeded("always")
    return await next(call)
