"""No fallback or retry of a framework's own gets past a limit that has refused a model's request."""

from contextlib import AsyncExitStack

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, ModelRetryMiddleware
from langgraph.types import RetryPolicy
from pydantic_ai import Agent, ModelRequest, direct
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.fallback import FallbackModel

from agentroster import AgentModelPolicy, Registry
from agentroster.errors import BudgetExceeded, RateLimited
from agentroster.integrations import langgraph, pydantic_ai
from agentroster.integrations.langchain import ScopedMiddleware, scoped_agent
from agentroster.testing import FakeCall, FakeModel
from tests.integrations.frameworks import FRAMEWORKS
from tests.integrations.lang import graph_of
from tests.integrations.providers import serving

pytestmark = pytest.mark.anyio

ASK = [ModelRequest.user_text_prompt("hi")]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def in_a_node(runnable, **options):
    async def node(state):
        return {"messages": [await runnable.ainvoke("hi")]}

    return langgraph.adapt(graph_of(node, **options))


def in_a_tool(registry, send):
    async def look() -> str:
        return str(await send())

    registry.models.register("outer", FakeModel(FakeCall("look"), "done"))
    return pydantic_ai.adapt(Agent(tools=[look]), model_policy=AgentModelPolicy(default_model="outer"))


def not_adapted(registry, model, middleware):
    agent = create_agent(model, middleware=[ScopedMiddleware(registry), middleware])

    async def run(input):
        return await agent.ainvoke(input)

    return run


def on_anything(main, spare):
    return FallbackModel(main, spare, fallback_on=(Exception,))


def retrying():
    return ModelRetryMiddleware(initial_delay=0, retry_on=(Exception,))


WAYS = {
    "Pydantic AI": {
        "FallbackModel": lambda registry, *models: pydantic_ai.adapt(Agent(on_anything(*models))),
        "ModelFallback": lambda registry, main, spare: pydantic_ai.adapt(
            Agent(main, capabilities=[ModelFallback(spare, fallback_on=(Exception,))])
        ),
        "direct": lambda registry, *models: in_a_tool(
            registry, lambda: direct.model_request(on_anything(*models), ASK)
        ),
        "request": lambda registry, *models: in_a_tool(
            registry, lambda: on_anything(*models).request(ASK, None, ModelRequestParameters())
        ),
    },
    "LangChain": {
        "ModelRetryMiddleware": lambda registry, main, spare: scoped_agent(model=main, middleware=[retrying()]),
        "ModelFallbackMiddleware": lambda registry, main, spare: scoped_agent(
            model=main, middleware=[ModelFallbackMiddleware(spare)]
        ),
        "not adapted": lambda registry, main, spare: not_adapted(registry, main, ModelFallbackMiddleware(spare)),
        "with_fallbacks": lambda registry, main, spare: in_a_node(main.with_fallbacks([spare])),
        "with_retry": lambda registry, main, spare: in_a_node(main.with_retry(wait_exponential_jitter=False)),
        "RetryPolicy": lambda registry, main, spare: in_a_node(
            main, retry_policy=RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)
        ),
    },
}


@pytest.mark.parametrize("refusal", [BudgetExceeded, RateLimited])
@pytest.mark.parametrize(("framework", "way"), [(name, way) for name, ways in WAYS.items() for way in ways])
async def test_one_refusal_ends_the_invocation_even_if_the_next_request_would_pass(framework, way, refusal):
    async def refuse_once(call, next):
        if call.id.kind == "model" and call.input.model_id == "gpt-4.1" and not refused:
            refused.append(refusal("no more"))
            raise refused[0]
        return await next(call)

    registry, refused = Registry(), []
    registry.middleware.register("refuse_once", refuse_once)
    async with AsyncExitStack() as stack:
        server = stack.enter_context(serving())
        opening = (FRAMEWORKS[framework].model(server, "openai", name, "key") for name in ("gpt-4.1", "gpt-5"))
        models = [await stack.enter_async_context(each) for each in opening]
        source = WAYS[framework][way](registry, *models)
        view = registry.graphs if way in ("with_fallbacks", "with_retry", "RetryPolicy") else registry.agents
        view.register("desk", source)
        with pytest.raises(refusal):
            await view.invoke("desk", "hi" if framework == "Pydantic AI" else {"messages": "hi"})
    assert server.requests == []
