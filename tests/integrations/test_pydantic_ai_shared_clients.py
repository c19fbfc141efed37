"""A run that ends does not close the client that another tenant's run is using."""

import asyncio
import threading

import pytest
from dependency_injector import providers
from pydantic_ai import Agent
from pydantic_ai.embeddings.openai import OpenAIEmbeddingModel
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models.cloudflare import CloudflareChatModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.cloudflare import CloudflareProvider
from pydantic_ai.providers.openai import OpenAIProvider

from agentroster import AgentModelPolicy, Component
from agentroster.integrations.pydantic_ai import RegistryCapability, adapt
from tests.integrations.providers import PATIENCE, Reply, serving

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

MAIN = AgentModelPolicy(default_model="main")


def down(messages, info):
    raise ModelAPIError("down", "overloaded")


async def falling_back(registry):
    policy = AgentModelPolicy(default_model="down", fallback_models=["main"])
    async with registry.run(tenant="globex", agents={"other": adapt(Agent(), model_policy=policy)}):
        await registry.agents.invoke("other", "hi")


async def with_a_model_of_its_own_on_that_provider(registry):
    policy = AgentModelPolicy(default_model="own")
    async with registry.run(tenant="globex", agents={"other": adapt(Agent(), model_policy=policy)}):
        await registry.agents.invoke("other", "hi")


async def choosing_it_first(registry):
    async with registry.run(tenant="globex", agents={"other": adapt(Agent(), model_policy=MAIN)}):
        await registry.agents.invoke("other", "hi")


async def run_directly(registry):
    async with registry.run(tenant="globex"):
        await Agent(capabilities=[RegistryCapability(registry, MAIN)]).run("hi")


OTHER_RUNS = [falling_back, with_a_model_of_its_own_on_that_provider, run_directly]


def add_models(registry, server):
    provider = OpenAIProvider(base_url=server.openai_url, api_key="key")
    provider.client.max_retries = 0
    registry.models.register("main", OpenAIChatModel("main", provider=provider))
    registry.models.register("own", providers.Factory(OpenAIChatModel, "own", provider=provider))
    registry.models.register("down", FunctionModel(down))
    return provider


def add_model_on_provider(registry, server, lifetime, model_lifetime="call"):
    """Returns a list that gets each provider as it is made."""

    def make():
        made.append(OpenAIProvider(base_url=server.openai_url, api_key="key"))
        made[-1].client.max_retries = 0
        return made[-1]

    made = []
    if lifetime == "global":
        provider = make()
    elif lifetime == "singleton":
        provider = providers.Singleton(make)
    else:
        provider = Component(providers.Factory(make), lifetime=lifetime)
    model = providers.Factory(OpenAIChatModel, "main", provider=provider)
    registry.models.register("main", Component(model, lifetime=model_lifetime))
    registry.models.register("down", FunctionModel(down))
    return made


async def embed(registry, provider):
    async with registry.run(tenant="acme"):
        return (await OpenAIEmbeddingModel("small", provider=provider).embed("hi", input_type="query")).embeddings


async def answer(registry, is_streamed):
    async with registry.run(tenant="acme"):
        if not is_streamed:
            return (await registry.agents.invoke("desk", "hi")).output
        async with registry.agents.stream("desk", "hi") as stream:
            return "".join([text async for text in stream.text()])


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("other_run", OTHER_RUNS)
async def test_a_request_that_is_under_way_is_answered(shared, other_run, is_streamed):
    def script(request):
        if not has_arrived.is_set():
            has_arrived.set()
            may_answer.wait(PATIENCE)
        return Reply()

    has_arrived, may_answer = threading.Event(), threading.Event()
    with serving(script) as server:
        provider = add_models(shared, server)
        shared.agents.register("desk", adapt(Agent(), model_policy=MAIN))
        answering = asyncio.create_task(answer(shared, is_streamed))
        await asyncio.to_thread(has_arrived.wait, PATIENCE)
        await other_run(shared)
        may_answer.set()
        assert await answering == "Hello from here"
        async with provider:
            assert not provider.client.is_closed()
        assert provider.client.is_closed()


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("other_run", OTHER_RUNS)
async def test_the_request_after_a_tool_is_answered(shared, other_run, is_streamed):
    async def wait() -> str:
        is_waiting.set()
        await may_go_on.wait()
        return "done"

    def script(request):
        return Reply(calls=[("wait", {})] if request.tools and not request.results else ())

    is_waiting, may_go_on = asyncio.Event(), asyncio.Event()
    with serving(script) as server:
        provider = add_models(shared, server)
        shared.agents.register("desk", adapt(Agent(tools=[wait]), model_policy=MAIN))
        answering = asyncio.create_task(answer(shared, is_streamed))
        await is_waiting.wait()
        await other_run(shared)
        may_go_on.set()
        assert await answering == "Hello from here"
        await provider.client.close()


async def test_a_runs_own_client_is_closed_after_a_hang_up(shared):
    with serving(lambda request: Reply(then="stall")) as server:
        made = add_model_on_provider(shared, server, "call")
        shared.agents.register("desk", adapt(Agent(), model_policy=MAIN))
        async with shared.run(tenant="acme"), shared.agents.stream("desk", "hi") as stream:
            await anext(stream.text())
        assert [provider.client.is_closed() for provider in made] == [True]


@pytest.mark.parametrize("run", [falling_back, run_directly])
async def test_a_shared_model_keeps_its_connections_until_the_app_closes_it(shared, run):
    with serving() as server:
        provider = add_models(shared, server)
        await run(shared)
        assert not provider.client.is_closed()
        async with provider:
            await run(shared)
        assert provider.client.is_closed()


@pytest.mark.parametrize("run", [choosing_it_first, falling_back, run_directly])
@pytest.mark.parametrize("lifetime", ["call", "run"])
async def test_a_provider_that_is_made_for_the_run_is_closed_with_it(shared, lifetime, run):
    with serving() as server:
        made = add_model_on_provider(shared, server, lifetime)
        await run(shared)
        assert [provider.client.is_closed() for provider in made] == [True]


@pytest.mark.parametrize("run", [choosing_it_first, falling_back, run_directly])
@pytest.mark.parametrize("model_lifetime", ["call", "run"])
@pytest.mark.parametrize("lifetime", ["global", "singleton", "app", "tenant"])
async def test_a_shared_provider_outlives_a_model_that_is_made_for_the_run(shared, lifetime, model_lifetime, run):
    with serving() as server:
        made = add_model_on_provider(shared, server, lifetime, model_lifetime)
        await run(shared)
        [provider] = made
        assert await embed(shared, provider) == [[0.5]]
        async with provider:
            await run(shared)
        assert provider.client.is_closed()


@pytest.mark.parametrize("run", [choosing_it_first, falling_back, run_directly])
@pytest.mark.parametrize(("provider_lifetime", "model_lifetime"), [("app", "app"), ("app", "run"), ("run", "run")])
async def test_a_provider_that_the_model_wraps_closes_only_with_its_own_run(
    shared, provider_lifetime, model_lifetime, run
):
    def make():
        made.append(CloudflareProvider(base_url=server.openai_url, api_key="key"))
        return made[-1]

    with serving() as server:
        made, provider = [], Component(providers.Factory(make), lifetime=provider_lifetime)
        model = providers.Factory(CloudflareChatModel, "main", provider=provider)
        shared.models.register("main", model, lifetime=model_lifetime)
        shared.models.register("down", FunctionModel(down))
        await run(shared)
        assert [each.client.is_closed for each in made] == [provider_lifetime == "run"]
        await made[0].client.aclose()


@pytest.mark.parametrize("run", [choosing_it_first, falling_back, run_directly])
async def test_embeddings_that_are_under_way_are_answered(shared, run):
    def script(request):
        if request.format == "embeddings":
            loop.call_soon_threadsafe(has_arrived.set)
            may_answer.wait()
        return Reply()

    loop, has_arrived, may_answer = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
    with serving(script) as server:
        [provider] = add_model_on_provider(shared, server, "global")
        embedding = asyncio.create_task(embed(shared, provider))
        try:
            await has_arrived.wait()
            await run(shared)
        finally:
            may_answer.set()
        assert await embedding == [[0.5]]
        await provider.client.close()


async def test_of_a_models_members_only_the_runs_own_is_closed(shared):
    def make():
        own.append(OpenAIProvider(base_url=server.openai_url, api_key="key"))
        return FallbackModel(OpenAIChatModel("main", provider=own[0]), OpenAIChatModel("spare", provider=common))

    own = []
    with serving() as server:
        common = OpenAIProvider(base_url=server.openai_url, api_key="key")
        shared.models.register("main", providers.Factory(make))
        await choosing_it_first(shared)
        assert (own[0].client.is_closed(), common.client.is_closed()) == (True, False)
        await common.client.close()


@pytest.mark.parametrize("run", [choosing_it_first, falling_back, run_directly])
async def test_the_provider_of_a_model_that_is_only_named_is_closed(shared, run, monkeypatch):
    async def enter(provider):
        used.append(provider)
        return await original(provider)

    used, original = [], OpenAIProvider.__aenter__
    monkeypatch.setattr(OpenAIProvider, "__aenter__", enter)
    with serving() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.openai_url)
        monkeypatch.setenv("OPENAI_API_KEY", "key")
        shared.models.register("main", "openai-chat:main")
        shared.models.register("down", FunctionModel(down))
        await run(shared)
        assert {provider.client.is_closed() for provider in used} == {True}
