"""What is said about a resumed graph names the version that runs, and not today's."""

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from agentroster import AgentModelPolicy, Registry, Release
from agentroster.adapters import pause_in
from agentroster.errors import ComponentNotFound
from agentroster.integrations.langchain import scoped_agent
from agentroster.integrations.langgraph import adapt
from agentroster.integrations.sql import Ledger
from agentroster.testing import FakeCall, FakeModel

pytestmark = pytest.mark.anyio

YES = Command(resume="yes")


@pytest.fixture
def anyio_backend():
    return "asyncio"


class FlakySaver(InMemorySaver):
    is_down = False

    async def aget_tuple(self, config):
        if self.is_down:
            raise ConnectionError
        return await super().aget_tuple(config)


@pytest.fixture
async def registry(tmp_path):
    async with Registry(ledger=Ledger(f"sqlite:///{tmp_path}/usage.db")) as registry:
        registry.stores.register("threads", FlakySaver())
        yield registry


@pytest.fixture
async def events(registry):
    """Those after a graph has paused on version 1, and version 2 has been released."""

    async def ask(state):
        interrupt("Go on?")
        return {"messages": await registry.models.invoke("main", "Hi")}

    graph = StateGraph(MessagesState).add_node(ask).add_edge(START, "ask").compile()
    registry.models.register("main", FakeModel("done"))
    for version in "12":
        registry.graphs.register(f"flow@{version}", adapt(graph, checkpointer="threads"))
    registry.graphs.register("flow", Release("1"))
    await invoke(registry, {"messages": []})
    registry.graphs.register("flow", Release("2"), replace=True)
    return heard_by(registry)


def heard_by(registry):
    events = []
    registry.listeners.register("log", lambda event: events.append(event))
    return events


async def invoke(registry, input):
    async with registry.run(thread_id="t"):
        return await registry.graphs.invoke("flow", input)


async def stream(registry, input):
    async with registry.run(thread_id="t"), registry.graphs.stream("flow", input) as chunks:
        return [chunk async for chunk in chunks]


@pytest.mark.parametrize("call", [invoke, stream])
async def test_events_middleware_and_the_ledger_name_the_version_that_paused(registry, events, call):
    called = []

    async def note(call, next):
        called.append(call.id)
        return await next(call)

    registry.middleware.register("note", note)
    await call(registry, YES)

    assert {event.component for event in events if event.kind.startswith("graph.")} == {"graph:flow@1"}
    (started,) = (event for event in events if event.kind == "graph.started")
    assert started.payload["versions"] == {"graph:flow@1": "stable"}
    assert [event.kind for event in events].count("run.started") == 1
    assert called[0] == "graph:flow@1"
    (line,) = await registry.usage.report(by=("agent", "version", "releases"))
    assert (line.agent, line.version, line.releases) == ("graph:flow", "1", '{"graph:flow@1": "stable"}')


async def test_a_version_that_is_gone_is_no_failure_of_the_present_one(registry, events):
    registry.graphs.remove("flow@1")
    with pytest.raises(ComponentNotFound, match="gone"):
        await invoke(registry, YES)
    assert [event for event in events if event.component == "graph:flow@2"] == []


async def test_a_checkpointer_that_is_down_still_fails_the_graph(registry, events):
    registry.stores["threads"].is_down = True
    with pytest.raises(ConnectionError):
        await invoke(registry, YES)
    assert "graph.failed" in [event.kind for event in events]


async def test_an_agent_that_resumes_after_an_approval_is_billed_under_the_version_that_asked(registry):
    registry.tools.register("refund", lambda: "refunded")
    registry.models.register("main", FakeModel(FakeCall("refund"), "done"))
    desk = scoped_agent(tools=["refund"], model_policy=AgentModelPolicy(default_model="main"), checkpointer="threads")

    async def ask(input):
        async with registry.run(thread_id="t", approve={"tools": ["refund"]}):
            return await registry.agents.invoke("desk", input)

    registry.agents.register("desk@1", desk)
    pause = pause_in(await ask("Refund it."))
    registry.agents.register("desk@2", desk)
    events = heard_by(registry)
    await ask(pause.resume({pause.questions[0].id: True}))

    assert {event.component for event in events if event.kind.startswith("agent.")} == {"agent:desk@1"}
    (line,) = await registry.usage.report(by="version")
    assert (line.version, line.requests) == ("1", 2)
