"""What becomes of the model that the scope has chosen for an adapted agent."""

import pytest
from dependency_injector import providers
from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from agentroster import AgentModelPolicy, Component
from agentroster.integrations.pydantic_ai import adapt
from tests.integrations.frameworks import FRAMEWORKS
from tests.integrations.providers import Reply, serving

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

POLICY = AgentModelPolicy(default_model="main", fallback_models=["spare"])


@pytest.mark.parametrize(
    ("lifetime", "is_closed"), [(None, False), ("app", False), ("tenant", False), ("run", True), ("call", True)]
)
async def test_its_client_is_closed_unless_other_runs_share_it(shared, lifetime, is_closed):
    def make():
        made.append(OpenAIChatModel("any", provider=OpenAIProvider(base_url=server.openai_url, api_key="key")))
        return made[-1]

    made = []
    with serving() as server:
        shared.models.register("main", Component(providers.Factory(make), lifetime=lifetime) if lifetime else make())
        shared.agents.register("desk", adapt(Agent(), model_policy=POLICY))
        async with shared.run(tenant="acme"):
            await shared.agents.invoke("desk", "hi")
        assert [model.client.is_closed() for model in made] == [is_closed]
        await made[0].client.close()


async def test_an_overridden_agent_needs_no_registered_model(registry):
    agent = Agent()
    registry.agents.register("desk", adapt(agent, model_policy=POLICY))
    with agent.override(model=FunctionModel(lambda *_: ModelResponse([TextPart("overridden")]))):
        assert (await registry.agents.invoke("desk", "hi")).output == "overridden"


async def test_each_later_step_has_the_fallback_with_its_settings_and_instructions(registry):
    def down(messages, info):
        asked.append("main")
        raise ModelAPIError("main", "down")

    def spare(messages, info):
        asked.append((info.instructions, info.model_settings))
        return ModelResponse([ToolCallPart("ping", {}) if len(asked) < 4 else TextPart("done")])

    asked = []
    registry.tools.register("ping", lambda: "pong")
    registry.models.register("main", FunctionModel(down, settings={"seed": 1}), request_defaults={"top_p": 1})
    registry.models.register("spare", FunctionModel(spare, model_name="spare"), request_defaults={"temperature": 0})
    agent = Agent(instructions=lambda ctx: ctx.model.model_name)
    registry.agents.register("desk", adapt(agent, tools=["ping"], model_policy=POLICY))
    result = await registry.agents.invoke("desk", "hi")
    assert asked == ["main", *[("spare", {"temperature": 0})] * 3]
    assert (result.output, result.usage.requests, result.response.failed_attempts or []) == ("done", 3, [])


async def test_a_stream_stays_with_the_fallback_too(registry):
    def script(request):
        return Reply(status=503) if request.model == "down" else Reply(calls=() if request.results else [("ping", {})])

    model = FRAMEWORKS["Pydantic AI"].model
    with serving(script) as server:
        async with model(server, "openai", "down", "key") as main, model(server, "openai", "up", "key") as spare:
            registry.tools.register("ping", lambda: "pong")
            registry.models.register("main", main)
            registry.models.register("spare", spare)
            registry.agents.register("desk", adapt(Agent(), tools=["ping"], model_policy=POLICY))
            async with registry.agents.stream("desk", "hi") as stream:
                assert "".join([text async for text in stream.text()]) == "Hello from here"
    assert [request.model for request in server.requests] == ["down", "up", "up"]
