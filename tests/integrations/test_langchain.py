import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from dependency_injector import providers
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    SummarizationMiddleware,
)
from langchain_core.messages import HumanMessage
from langchain_core.tools import BaseTool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

from agentroster import AgentModelPolicy, ModelResolverPolicy, Ref, Registry
from agentroster.errors import InvalidDefinition, NoModelAvailable, TypeMismatch
from agentroster.integrations import pydantic_ai
from agentroster.integrations.langchain import ScopedMiddleware, scoped_agent
from agentroster.integrations.langgraph import adapt
from agentroster.testing import FakeCall, FakeModel
from tests.integrations.lang import Refused, claude, gpt, graph_of, listen, refuse_models
from tests.integrations.providers import Reply, serving

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture
def server():
    with serving() as server:
        yield server


@pytest.fixture
def registry():
    return Registry(model_policy=ModelResolverPolicy(default_model="fast"))


@pytest.fixture
def shared(tenants):
    return Registry(tenants, model_policy=ModelResolverPolicy(default_model="fast"))


@tool
def shout(text: str) -> str:
    """Say it loudly."""
    return text.upper()


def refund(order: int) -> str:
    """Pay it back."""
    return f"refunded {order}"


def in_turn(*names):
    return AgentModelPolicy(default_model=names[0], fallback_models=names[1:])


async def ask(registry, input="hi", name="desk", **options):
    async with registry.run(**options):
        return [message.text for message in (await registry.agents.invoke(name, input))["messages"]]


@pytest.mark.parametrize("input", ["hi", HumanMessage("hi"), [("user", "hi")], {"messages": [HumanMessage("hi")]}])
async def test_it_takes_a_prompt_or_langchains_input_and_runs_on_a_fake(registry, input):
    registry.tools.register("billing/refund", refund)
    calls = [FakeCall("billing__refund", {"order": 7}), FakeCall("shout", {"text": "a"})]
    registry.models.register("fast", fake := FakeModel(calls, "done"))
    registry.agents.register("desk", scoped_agent(tools=["billing/*", shout]))
    assert await ask(registry, input) == ["hi", "", "refunded 7", "A", "done"]
    assert fake.calls == ["hi", "hi"]


async def test_each_tenant_has_its_own_key_tools_and_defaults(shared, server):
    source = providers.Factory(gpt, providers.Object(server), key=Ref("credential:key"))
    shared.models.register("fast", source, lifetime="app", request_defaults={"temperature": 0.25, "request_timeout": 9})
    shared.tools.register(refund)
    shared.agents.register("desk", scoped_agent(tools=["refund", shout], system_prompt="Be kind."))
    await ask(shared, tenant="acme")
    await ask(shared, tenant="globex", deny={"tools": ["refund", "shout"]})
    assert [(request.key, request.tools, request.body["temperature"]) for request in server.requests] == [
        ("acme-key-123", ["refund", "shout"], 0.25),
        ("globex-key-456", [], 0.25),
    ]
    assert server.request().body["messages"][0] == {"role": "system", "content": "Be kind."}


async def test_a_failed_model_is_not_tried_again_at_the_next_turn(registry, server):
    calls = [("shout", {"text": "a"})]
    server.script = lambda r: Reply(status=503) if r.model == "down" else Reply(calls=() if r.results else calls)
    registry.models.register("down", gpt(server, "down"))
    registry.models.register("up", claude(server, "up", max_tokens=9))
    registry.agents.register("desk", scoped_agent(tools=[shout], model_policy=in_turn("down", "up")))
    assert (await ask(registry))[-2:] == ["A", "Hello from here"]
    assert [request.model for request in server.requests] == ["down", "up", "up"]


async def test_a_timeout_falls_back_and_the_last_error_is_raised(registry, server):
    server.script = lambda request: Reply(then="stall") if request.model == "slow" else Reply(status=503)
    registry.models.register("slow", gpt(server, "slow"), request_defaults={"request_timeout": 0.2})
    registry.models.register("down", gpt(server, "down"))
    registry.agents.register("desk", scoped_agent(model_policy=in_turn("slow", "down")))
    with pytest.raises(Exception, match="overloaded"):
        await ask(registry)


async def test_a_model_that_fails_in_the_middle_of_its_answer_is_not_replaced(registry, server):
    server.script = lambda request: Reply(then="fail")
    registry.models.register("one", gpt(server))
    registry.models.register("two", gpt(server))
    registry.agents.register("desk", scoped_agent(model_policy=in_turn("one", "two")))
    with pytest.raises(Exception, match="overloaded"):
        async with registry.agents.stream("desk", "hi") as stream:
            _ = [text async for text in stream.text()]
    assert len(server.requests) == 1


async def test_langchains_retry_and_fallback_do_not_get_past_a_refusal(registry, server):
    async def refuse_the_first(call, next):
        return await (refuse_models(call, next) if call.id == "model:one" else next(call))

    registry.middleware.register("refuse", refuse_the_first)
    registry.models.register("one", gpt(server))
    registry.models.register("two", two := gpt(server))
    middleware = [ModelRetryMiddleware(initial_delay=0), ModelFallbackMiddleware(two)]
    registry.agents.register("desk", scoped_agent(model_policy=in_turn("one", "two"), middleware=middleware))
    with pytest.raises(Refused):
        await ask(registry)
    assert server.requests == []


async def test_its_own_model_is_used_unless_the_scope_restricts_models(registry, server):
    registry.agents.register("desk", scoped_agent(model=gpt(server)))
    assert await ask(registry) == ["hi", "Hello from here"]
    with pytest.raises(NoModelAvailable):
        await ask(registry, allow={"models": []})


async def test_a_conversation_is_its_owners_and_not_that_of_a_graph_with_the_same_name(shared):
    shared.models.register("fast", FakeModel("ok"))
    shared.stores.register("db", InMemorySaver())
    shared.agents.register("desk", scoped_agent(checkpointer="db"))
    shared.graphs.register("desk", adapt(graph_of(lambda state: {}), checkpointer="db"))
    await ask(shared, "first", tenant="acme", thread_id="t")
    assert await ask(shared, "other", tenant="globex", thread_id="t") == ["other", "ok"]
    assert await ask(shared, "second", tenant="acme", thread_id="t") == ["first", "ok", "second", "ok"]
    async with shared.run(tenant="acme", thread_id="t"):
        assert (await (await shared.graphs.aget("desk")).aget_state()).values == {}


async def test_a_person_approves_a_registered_tool(registry):
    registry.tools.register(refund)
    registry.models.register("fast", FakeModel(FakeCall("refund", {"order": 7}), "done"))
    approvals = HumanInTheLoopMiddleware({"refund": True})
    registry.agents.register(
        "desk", scoped_agent(tools=["refund"], middleware=[approvals], checkpointer=InMemorySaver())
    )
    assert await ask(registry, thread_id="t") == ["hi", ""]
    approved = Command(resume={"decisions": [{"type": "approve"}]})
    assert await ask(registry, approved, thread_id="t") == ["hi", "", "refunded 7", "done"]


async def test_structured_output(registry):
    class Verdict(BaseModel):
        fine: bool

    registry.models.register("fast", FakeModel(FakeCall("Verdict", {"fine": True})))
    registry.agents.register("desk", scoped_agent(response_format=Verdict))
    assert (await registry.agents.invoke("desk", "hi"))["structured_response"] == Verdict(fine=True)


async def test_a_sub_agent_inherits_the_model(registry):
    async def delegate() -> str:
        return (await registry.agents.invoke("expert", "help"))["messages"][-1].text

    registry.tools.register(delegate)
    registry.models.register("a", FakeModel("wrong"))
    registry.models.register("b", FakeModel(FakeCall("delegate"), "inherited", "done"))
    registry.agents.register("expert", scoped_agent(model_policy=AgentModelPolicy(inherit_parent_model=True)))
    registry.agents.register(
        "desk",
        scoped_agent(tools=["delegate"], model_policy=AgentModelPolicy(default_model="b", inherit_parent_model=True)),
    )
    assert (await ask(registry))[-2:] == ["inherited", "done"]


async def test_the_middleware_works_by_itself(shared, server):
    calls = [("refund", {"order": 7}), ("shout", {"text": "a"})]
    server.script = lambda request: Reply(calls=() if request.results else calls)
    shared.tools.register(refund)
    shared.models.register("fast", gpt(server))
    agent = create_agent(
        gpt(server, "own"), [shout], middleware=[ScopedMiddleware(shared, ["refund"], in_turn("fast"))]
    )
    events = listen(shared, "model.completed", "tool.completed")
    async with shared.run(tenant="acme", deny={"tools": ["shout"]}):
        await agent.ainvoke({"messages": "hi"})
        with pytest.raises(TypeMismatch, match="ainvoke"):
            agent.invoke({"messages": "hi"})
    assert [(request.model, request.tools) for request in server.requests] == [("gpt-4.1", ["refund"])] * 2
    assert server.request(1).results == ["refunded 7", "Error: shout is not a valid tool, try one of [refund]."]
    assert [event.component for event in events] == ["model:fast", "tool:refund", "model:fast"]


async def test_adapt_takes_a_provider_of_a_graph(shared, server):
    source = providers.Factory(gpt, providers.Object(server), key=Ref("credential:key"))
    shared.models.register("fast", source, lifetime="app")
    shared.graphs.register("desk", adapt(providers.Factory(create_agent, Ref("model:fast"))), lifetime="app")
    shared.graphs.register("wrong", adapt(providers.Factory(dict)))
    for tenant in ("acme", "globex"):
        async with shared.run(tenant=tenant, deny={"models": ["big"]}):
            await shared.graphs.invoke("desk", {"messages": "hi"})
            with pytest.raises(TypeMismatch, match="not a compiled graph"):
                await shared.graphs.invoke("wrong", {})
    assert [request.key for request in server.requests] == ["acme-key-123", "globex-key-456"]


async def test_a_tool_name_that_no_layer_has_is_reported_and_the_agents_own_is_not(registry):
    registry.models.register("fast", FakeModel("ok"))
    registry.agents.register("desk", scoped_agent(tools=["refnud", shout]))
    assert registry.agents.describe("desk").metadata.tools == ("refnud", "shout")
    (problem,) = registry.validate()
    assert "refnud" in str(problem)
    events = listen(registry, "*")
    await ask(registry)
    assert [event.component for event in events if event.level == "warn"] == ["tool:refnud"]


async def test_mistakes_are_named(registry):
    with pytest.raises(InvalidDefinition, match="a list of names"):
        scoped_agent(tools="refund")
    with pytest.raises(InvalidDefinition, match="model_policy"):
        scoped_agent(model_policy=3)
    with pytest.raises(InvalidDefinition, match="model_policy"):
        ScopedMiddleware(registry, model_policy=3)
    with pytest.raises(InvalidDefinition, match="registry must be a Registry"):
        ScopedMiddleware(["refund"])
    code = "import sys; sys.modules['langchain'] = None; import agentroster.integrations.langchain"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert 'install "agentroster[langchain]"' in result.stderr


async def test_an_agent_of_the_other_framework_is_gated_inside_a_tool(registry, server):
    async def ask_langchain() -> str:
        """Ask a LangChain model."""
        return (await gpt(server).ainvoke("hi")).text

    async def ask_pydantic_ai() -> str:
        """Ask a Pydantic AI agent."""
        return (await Agent(TestModel()).run("hi")).output

    registry.tools.register("add", shout)
    registry.agents.register("a", pydantic_ai.adapt(Agent(TestModel(), tools=[ask_langchain]), tools=["add"]))
    registry.models.register("fast", FakeModel(FakeCall("ask_pydantic_ai"), "done"))
    registry.agents.register("desk", scoped_agent(tools=[ask_pydantic_ai]))
    events = listen(registry, "model.completed")
    assert '"add":"A"' in (await registry.agents.invoke("a", "hi")).output
    await ask(registry)
    models = ["test/test", "openai/gpt_4_1", "test/test", "fast", "test/test", "fast"]
    assert [event.component for event in events] == [f"model:{name}" for name in models]


async def test_a_model_may_be_registered_by_name_and_another_middlewares_request_is_gated(
    registry, server, monkeypatch
):
    monkeypatch.setenv("OPENAI_BASE_URL", server.openai_url)
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    registry.models.register("fast", "openai:gpt-4.1")
    registry.models.register("small", small := gpt(server, "gpt-4.1-mini"))
    summaries = SummarizationMiddleware(small, trigger=("messages", 2), keep=("messages", 1))
    registry.agents.register("desk", scoped_agent(middleware=[summaries]))
    events = listen(registry, "model.completed")
    async with registry.agents.stream("desk", [("user", "a"), ("assistant", "b"), ("user", "c")]) as stream:
        assert "".join([text async for text in stream.text()]) == "Hello from here"
    assert [event.component for event in events] == ["model:small", "model:fast"]


@pytest.mark.parametrize(("called", "last"), [(["direct"], "7"), (["direct", "shout"], "Done."), (["shout"], "Done.")])
async def test_the_agent_ends_after_registered_tools_that_return_directly(registry, server, called, last):
    @tool(return_direct=True)
    def direct(text: str) -> str:
        """Say it as it is."""
        return text

    calls = [(name, {"text": "7"}) for name in called]
    server.script = lambda request: Reply(["Done."], calls=() if request.results else calls)
    registry.models.register("fast", gpt(server))
    registry.tools.register("direct", direct)
    registry.tools.register("shout", shout)
    registry.agents.register("desk", scoped_agent(tools=["direct", "shout"]))
    assert (await registry.agents.invoke("desk", "hi"))["messages"][-1].text == last
    assert server.request().tools == ["direct", "shout"]


class WhereAmI(BaseTool):
    name: str = "where"
    description: str = "Name the thread."

    def _run(self) -> str:
        return threading.current_thread().name


@tool
def where() -> str:
    """Name the thread."""
    return threading.current_thread().name


@pytest.mark.parametrize("sync_tool", [where, WhereAmI()], ids=["decorated", "subclass"])
@pytest.mark.parametrize("is_registered", [True, False])
async def test_a_sync_tool_takes_no_thread_from_the_pool_that_all_tenants_share(shared, sync_tool, is_registered):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(thread_name_prefix="everyone"))
    shared.models.register("fast", FakeModel(FakeCall("where", {}), "Done."))
    if is_registered:
        shared.tools.register("where", sync_tool)
    shared.agents.register("desk", scoped_agent(tools=["where" if is_registered else sync_tool]))
    async with shared.run(tenant="acme"):
        result = (await shared.agents.invoke("desk", "hi"))["messages"][2]
    assert (result.status, result.text.startswith("everyone")) == ("success", False)
