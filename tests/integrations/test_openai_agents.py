"""What the recipe for the OpenAI Agents SDK does beyond the conformance suite."""

import agents
import httpx2
import pytest
from agents.mcp import MCPServerStdio

from agentroster import AgentModelPolicy
from agentroster.web import Access, create_app
from examples.openai_agents import adapt
from tests.integrations.frameworks import FRAMEWORKS
from tests.integrations.providers import WORDS, Reply, serving

pytestmark = pytest.mark.anyio

SDK = FRAMEWORKS["OpenAI Agents"]
POLICY = AgentModelPolicy(default_model="gpt")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def server(registry):
    with serving() as server:
        async with SDK.model(server, "openai", "gpt-4.1", "none") as model:
            registry.models.register("gpt", model, provider="openai", model_id="gpt-4.1")
            yield server


def refund() -> str:
    return "refunded"


UNGATED = {
    "handoff": lambda other: {"handoffs": [other]},
    "agent as a tool": lambda other: {"tools": [other.as_tool("billing", "Refunds.")]},
    "hosted tool": lambda other: {"tools": [agents.WebSearchTool()]},
    "MCP server": lambda other: {"mcp_servers": [MCPServerStdio({"command": "never-started"})]},
}


@pytest.mark.parametrize("kind", UNGATED)
async def test_what_would_get_past_deny_is_refused(registry, server, kind):
    agent = agents.Agent("front", **UNGATED[kind](SDK.sdk_agent([refund])))
    registry.agents.register("a", adapt(agent, model_policy=POLICY))
    with pytest.raises(TypeError, match="only function tools"):
        await registry.agents.invoke("a", "hi")
    assert server.requests == []


async def test_a_model_that_calls_a_denied_tool_is_told_and_goes_on(registry, server):
    server.script = lambda request: Reply() if request.results else Reply(calls=[("refund", {})])
    registry.agents.register("a", adapt(SDK.sdk_agent([refund]), model_policy=POLICY))
    async with registry.run(deny={"tools": ["refund"]}):
        assert (await registry.agents.invoke("a", "hi")).final_output == "".join(WORDS)
    assert "not found" in server.requests[-1].results[0]


@pytest.mark.parametrize("route", ["invoke", "stream"])
async def test_the_http_api_gives_the_final_output_and_not_the_instructions(registry, server, route):
    registry.agents.register("a", adapt(SDK.sdk_agent([], instructions="Private."), model_policy=POLICY))
    app = create_app(registry, lambda request: Access(can_invoke=True, can_stream=True))
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://test") as client:
        answer = await client.post(f"/agents/a/{route}", json={"input": "hi"})
    assert f'"output":"{"".join(WORDS)}"' in answer.text.replace('": "', '":"')
    assert "Private." not in answer.text
