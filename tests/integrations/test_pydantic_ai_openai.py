"""Streaming, usage and fallback through Pydantic AI's real OpenAI client."""

import os
from decimal import Decimal

import anyio
import pytest
from dependency_injector import providers
from openai import AsyncOpenAI
from pydantic_ai import Agent, ModelHTTPError
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from agentroster import (
    AgentModelPolicy,
    CatalogEntry,
    Component,
    EventFilter,
    ModelResolverPolicy,
    Prices,
    Ref,
    Registry,
)
from agentroster.integrations.pydantic_ai import RegistryCapability, adapt
from examples.support_desk.__main__ import main
from tests.integrations.providers import WORDS, serving

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
PRICES = Prices(input=Decimal(2), output=Decimal(10), cache_read=Decimal(1))


@pytest.fixture
def server():
    with serving() as server:
        yield server


async def open_model(url, name, key):
    async with AsyncOpenAI(base_url=url, api_key=key, max_retries=0) as client:
        yield OpenAIChatModel(name, provider=OpenAIProvider(openai_client=client))


def app(tenants, url, *names, **options):
    """An agent that prefers the models in the order given, and the events that a listener of all kinds would get."""
    registry = Registry(tenants, catalog=[CatalogEntry(provider="local", model_id="up", prices=PRICES)])
    for name in names:
        source = providers.Factory(open_model, url, name, Ref("credential:key"))
        registry.models.register(
            name.rpartition("/")[2], Component(source, lifetime="app", provider="local", model_id=name, **options)
        )
    first, *rest = (name.rpartition("/")[2] for name in names)
    registry.agents.register(
        "a", adapt(Agent(), model_policy=AgentModelPolicy(default_model=first, fallback_models=rest))
    )
    return registry


async def streamed(registry, prompt="hi"):
    async with registry.agents.stream("a", prompt) as stream:
        text = "".join([text async for text in stream.text()])
    assert text == stream.result.output
    return stream.result


def listen(registry, *kinds):
    events = []
    registry.listeners.register("all", events.append, content=True, filter=EventFilter(kinds=kinds))
    return events


@pytest.mark.parametrize("streams", [True, False])
async def test_usage_cost_and_text_are_reported_and_a_listener_never_makes_it_stream(tenants, server, streams):
    registry = app(tenants, server.openai_url, "up", request_defaults={"temperature": 0.25})
    events = listen(registry, "model.completed", "model.delta")
    async with registry, registry.run(tenant="acme"):
        result = await streamed(registry) if streams else await registry.agents.invoke("a", "hi")
    assert result.output == "Hello from here"
    *deltas, completed = events
    assert [event.payload["delta"] for event in deltas] == (WORDS if streams else ["".join(WORDS)])
    assert [(r.streamed, r.body["temperature"]) for r in server.requests] == [(streams, 0.25)]
    assert completed.payload["usage"] == {"input_tokens": 1000, "output_tokens": 200, "cache_read_tokens": 400}
    assert Decimal(completed.payload["cost"]) == Decimal("0.0036")  # 600 at 2, 400 at 1 and 200 at 10, per million
    assert completed.payload["resolved_model"]["name"] == "up"


@pytest.mark.parametrize("kinds", [["model.*"], ["model.failed", "model.completed"]])
async def test_a_failing_provider_gives_way_to_the_next_allowed_model(tenants, server, kinds):
    registry = app(tenants, server.openai_url, "down", "denied", "up")
    events = listen(registry, *kinds)
    async with registry, registry.run(tenant="acme", model_policy=ModelResolverPolicy(denied_models=["denied"])):
        await registry.agents.invoke("a", "hi")
    assert [request.model for request in server.requests] == ["down", "up"]
    failed, completed = (event for event in events if event.kind in ("model.failed", "model.completed"))
    assert (failed.component, completed.component) == ("model:down", "model:up")
    assert completed.payload["resolved_model"]["fallback_from"] == "down"


async def test_when_every_model_fails_the_last_error_is_raised(tenants, server):
    async with app(tenants, server.openai_url, "down", "down2") as registry, registry.run(tenant="acme"):
        with pytest.raises(ModelHTTPError, match="down2"):
            await registry.agents.invoke("a", "hi")
    assert len(server.requests) == 2


async def test_a_native_stream_follows_the_policy_and_reports_its_usage(tenants, server):
    registry = app(tenants, server.openai_url, "down", "up")
    events, agent = listen(registry, "model.completed"), Agent(capabilities=[RegistryCapability(registry, "a")])
    async with registry, registry.run(tenant="acme"), agent.run_stream("hi") as stream:
        assert await stream.get_output() == "Hello from here"
    assert [(event.tenant, event.payload["usage"]["output_tokens"]) for event in events] == [("acme", 200)]


async def test_each_request_carries_its_own_tenants_key(tenants, server):
    async def ask(tenant):
        async with registry.run(tenant=tenant), slots:
            await registry.agents.invoke("a", tenant)

    registry, slots = app(tenants, server.openai_url, "up"), anyio.Semaphore(4)
    events = listen(registry, "*")
    async with registry, anyio.create_task_group() as group:
        for tenant in ["acme", "globex"] * 10:
            group.start_soon(ask, tenant)
    sent = {(request.body["messages"][-1]["content"], request.key) for request in server.requests}
    assert sent == {("acme", "acme-key-123"), ("globex", "globex-key-456")}
    assert not any("-key-" in event.model_dump_json() for event in events)


async def test_the_desk_runs_on_a_named_model(server, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_BASE_URL", server.openai_url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    assert await anyio.to_thread.run_sync(main, ["--model", "openai-chat:up"]) == 0
    printed = capsys.readouterr().out
    assert (printed.count("-> Hello from here"), "stand" in printed) == (6, False)
    offers = {frozenset(request.tools) for request in server.requests}
    assert {offer - {"lookup_order", "search_faq"} for offer in offers} == {
        frozenset(["refund"]),
        frozenset(["escalate"]),
    }


@pytest.mark.skipif("AGENTROSTER_TEST_URL" not in os.environ, reason="set AGENTROSTER_TEST_URL to try a real model")
async def test_a_real_model_streams_reports_usage_and_is_fallen_back_to(tenants, server):
    name = os.environ.get("AGENTROSTER_TEST_MODEL", "real")
    registry = app(tenants, server.openai_url, "down", "real")
    key = os.environ.get("AGENTROSTER_TEST_KEY", "none")
    source = providers.Factory(open_model, os.environ["AGENTROSTER_TEST_URL"], name, key)
    registry.models.register("real", source, lifetime="app", request_defaults={"temperature": 0}, replace=True)
    events = listen(registry, "model.delta", "model.failed", "model.completed")
    async with registry, registry.run(tenant="acme"):
        result = await streamed(registry, "What is the capital of France? Answer in one sentence.")
    failed, *deltas, completed = events
    print(result.output, len(deltas), completed.payload["usage"])
    assert (failed.component, completed.component) == ("model:down", "model:real")
    assert len(deltas) > 1
    assert "".join(event.payload["delta"] for event in deltas) == result.output
    assert min(completed.payload["usage"].values()) > 0
