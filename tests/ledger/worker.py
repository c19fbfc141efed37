"""A worker process: 50 runs at once, each of which asks a real client of a provider until the budget is spent."""

import logging
from datetime import UTC, datetime, timedelta

import anyio
from dependency_injector import providers
from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from agentroster import AgentModelPolicy, Component, Registry, Tenant
from agentroster.errors import BudgetExceeded, LimitUnavailable
from agentroster.integrations.pydantic_ai import adapt
from agentroster.integrations.sql import Ledger
from agentroster.testing import deterministic
from tests.ledger.kit import PRICED
from tests.ledger.postgres import PATIENCE

RUNS = 50


async def open_model(url, key):
    async with AsyncOpenAI(base_url=url, api_key=key, max_retries=0) as client:
        yield OpenAIChatModel("priced", provider=OpenAIProvider(openai_client=client))


def app(database, provider, budget, name, lease=PATIENCE):
    """`name` is its key at the provider."""
    ledger = Ledger(database, timeout=PATIENCE, max_wait=PATIENCE, lease=lease)
    registry = Registry({"acme": Tenant(limits=[budget])}, ledger=ledger, catalog=[PRICED])
    model = Component(providers.Factory(open_model, provider, name), lifetime="app", provider="lab", model_id="priced")
    registry.models.register("priced", model)
    agent = Agent(model_settings={"max_tokens": 100})
    registry.agents.register("support", adapt(agent, model_policy=AgentModelPolicy(default_model="priced")))
    return registry


def work(registry_options, name, start, has_met_an_outage, hangs_up=False):
    async def ask():
        async with registry.run(tenant="acme", user=name):
            if not hangs_up:
                await registry.agents.invoke("support", "hi")
                return
            async with registry.agents.stream("support", "hi") as stream:
                await anext(stream.text())

    async def ask_until_refused():
        while True:
            try:
                await ask()
            except BudgetExceeded as refusal:
                assert "is spent" in str(refusal)
                return
            except LimitUnavailable:
                has_met_an_outage.set()
                await anyio.sleep(0.2)
            else:
                if hangs_up:
                    return

    async def main():
        async with registry, anyio.create_task_group() as tasks:
            for _ in range(RUNS):
                tasks.start_soon(ask_until_refused)

    logging.getLogger("agentroster").addHandler(logging.NullHandler())
    registry = app(name=name, **registry_options)
    start.wait(PATIENCE)
    with deterministic(registry, datetime(2027, 1, 1, tzinfo=UTC), timedelta(0)):
        anyio.run(main)
