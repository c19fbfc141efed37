"""What the recipe for the OpenAI Agents SDK does beyond the conformance suite."""

from decimal import Decimal
from functools import partial

import agents
import httpx2
import pytest
from agents.mcp import MCPServerStdio
from openai.types.responses import ResponseOutputMessage, ResponseOutputText

from agentroster import AgentModelPolicy, Link, Media
from agentroster.adapters import agent_source
from agentroster.events import Usage
from agentroster.web import Access, create_app
from examples.openai_agents import run
from tests.integrations.frameworks import FRAMEWORKS, client
from tests.integrations.lang import listen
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


@pytest.fixture
async def responses(registry, server):
    """The same server, through the Responses API."""
    async with client(server, "openai", "none") as opened:
        model = agents.OpenAIResponsesModel("gpt-4.1", opened)
        registry.models.register("gpt", model, provider="openai", model_id="gpt-4.1", replace=True)
        yield server


def adapt(agent, **options):
    return agent_source(partial(run, agent), **options)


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


async def test_images_and_files_reach_the_model_as_such_and_data_as_json(registry, responses):
    png, pdf = Media(data=b"png", mime_type="image/png"), Link(url="https://a.test/b.pdf", embed=True)
    registry.tools.register("chart", lambda: ["The chart:", png, pdf])
    registry.tools.register("row", lambda: {"paid": True})
    responses.script = lambda request: Reply(calls=() if request.results else [("chart", {}), ("row", {})])
    registry.agents.register("a", adapt(SDK.sdk_agent([]), tools=["chart", "row"], model_policy=POLICY))
    await registry.agents.invoke("a", "hi")
    chart = [
        {"type": "input_text", "text": "The chart:"},
        {"type": "input_image", "image_url": "data:image/png;base64,cG5n"},
        {"type": "input_file", "file_url": pdf.url},
    ]
    assert responses.requests[-1].results == [chart, '{"paid":true}']


@pytest.mark.parametrize("streams", [False, True])
async def test_the_responses_api_is_priced_by_the_model_and_the_tier_that_answered(registry, responses, streams):
    responses.script = lambda request: Reply(model="gpt-5", service_tier="flex")
    events = listen(registry, "model.completed")
    registry.agents.register("a", adapt(SDK.sdk_agent([]), model_policy=POLICY))
    if streams:
        async with registry.agents.stream("a", "hi") as stream:
            assert [text async for text in stream.text()] == WORDS
    else:
        await registry.agents.invoke("a", "hi")
    total = Usage(events).total
    assert (total.cost, total.complete) == (Decimal("0.0014"), True)


async def test_a_model_with_another_client_is_an_estimate(registry):
    class Other(agents.Model):
        stream_response = None

        async def get_response(self, **asked):
            text = ResponseOutputText(type="output_text", text="word " * 80, annotations=[])
            said = ResponseOutputMessage(id="1", type="message", role="assistant", status="completed", content=[text])
            return agents.ModelResponse([said], agents.Usage(), None)

    registry.models.register("gpt", Other(), provider="openai", model_id="gpt-4.1")
    events = listen(registry, "model.completed")
    registry.agents.register("a", adapt(SDK.sdk_agent([]), model_policy=POLICY))
    await registry.agents.invoke("a", "hi")
    total = Usage(events).total
    assert (total.tokens["output_tokens"] >= 100, total.complete) == (True, False)


@pytest.mark.parametrize(("text", "reason"), [("{", "not JSON"), ("[]", "a JSON object")])
async def test_a_model_is_told_that_its_arguments_cannot_be_read(registry, text, reason):
    async def call_both(turn, input):
        return [await turn.call_tool("refund", input), await turn.gated("own", refund)(None, input)]

    registry.tools.register(refund)
    registry.agents.register("a", agent_source(call_both))
    assert [reason in told for told in await registry.agents.invoke("a", text)] == [True, True]
