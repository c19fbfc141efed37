"""The same agent in each framework, on the providers' real clients. The conformance suite and a benchmark use it."""

from contextlib import asynccontextmanager
from functools import partial

import agents
import httpx2
from anthropic import AsyncAnthropic
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from agentroster.adapters import agent_source
from agentroster.integrations import langchain, langgraph, pydantic_ai
from examples import openai_agents
from tests.integrations.lang import claude, gpt


def client(server, provider, key):
    http = httpx2.AsyncClient(verify=False)  # the server speaks plain HTTP, and loading certificates is slow
    if provider == "openai":
        return AsyncOpenAI(base_url=server.openai_url, api_key=key, max_retries=0, http_client=http)
    return AsyncAnthropic(base_url=server.anthropic_url, api_key=key, max_retries=0, http_client=http)


class Framework:
    """Each also has `model`, `text` for that of a result, and `agent`, which gives a source for `view`.

    An agent's `names` are registered tools, and `own` are functions that it brings itself.
    """

    kind = "agent"
    providers = ("openai", "anthropic")

    def view(self, registry):
        return getattr(registry, f"{self.kind}s")

    def input(self, prompt):
        return prompt


class PydanticAI(Framework):
    @asynccontextmanager
    async def model(self, server, provider, name, key):
        async with client(server, provider, key) as opened:
            if provider == "openai":
                yield OpenAIChatModel(name, provider=OpenAIProvider(openai_client=opened))
            else:
                yield AnthropicModel(
                    name, provider=AnthropicProvider(anthropic_client=opened), settings={"max_tokens": 999}
                )

    def agent(self, registry, names, own, policy):
        return pydantic_ai.adapt(Agent(tools=own), tools=names, model_policy=policy)

    def text(self, result):
        return result.output


class LangChain(Framework):
    @asynccontextmanager
    async def model(self, server, provider, name, key):
        yield (gpt if provider == "openai" else claude)(server, name, key, max_tokens=999)

    def agent(self, registry, names, own, policy):
        return langchain.scoped_agent(tools=[*names, *own], model_policy=policy)

    def text(self, result):
        return result["messages"][-1].text


class LangGraph(LangChain):
    kind = "graph"

    def agent(self, registry, names, own, policy):
        model, native = langgraph.ScopedModel(registry, policy), [tool(function) for function in own]

        async def think(state):
            tools = await langgraph.scoped_tools(registry, names, native=native)
            return {"messages": [await (model.bind_tools(tools) if tools else model).ainvoke(state["messages"])]}

        return langgraph.adapt(loop_of(think, langgraph.ScopedToolNode(registry, names, native=native)))

    def input(self, prompt):
        return {"messages": prompt}


def loop_of(think, tools):
    builder = StateGraph(MessagesState).add_node("think", think).add_node("tools", tools)
    builder.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    return builder.compile()


class OpenAIAgents(Framework):
    providers = ("openai",)

    def __init__(self):
        agents.set_tracing_disabled(True)  # or the SDK sends its traces to OpenAI

    @asynccontextmanager
    async def model(self, server, provider, name, key):
        async with client(server, provider, key) as opened:
            yield agents.OpenAIChatCompletionsModel(name, opened)

    def sdk_agent(self, own, **options):
        settings = agents.ModelSettings(include_usage=True)  # the SDK asks only OpenAI's own server for it
        return agents.Agent(
            "desk", tools=[agents.function_tool(each) for each in own], model_settings=settings, **options
        )

    def agent(self, registry, names, own, policy):
        return agent_source(partial(openai_agents.run, self.sdk_agent(own)), tools=names, model_policy=policy)

    def text(self, result):
        return result.final_output


FRAMEWORKS = {
    "Pydantic AI": PydanticAI(),
    "LangChain": LangChain(),
    "LangGraph": LangGraph(),
    "OpenAI Agents": OpenAIAgents(),
}
