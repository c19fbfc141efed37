"""Requests without a cap on output, which is what OpenAI's clients send by default."""

from contextlib import AsyncExitStack

import pytest
from langchain_openai.data._profiles import _PROFILES

from agentroster import AgentModelPolicy, Registry
from agentroster.adapters import ModelGate
from agentroster.integrations.sql import Ledger
from agentroster.limits import Budget


@pytest.mark.anyio
async def test_eighty_of_them_fit_at_once_in_fifty_dollars(tmp_path):
    ledger = Ledger(f"sqlite:///{tmp_path}/usage.db", max_wait=0, timeout=90)
    async with Registry(limits=[Budget(usd="50", per="month")], ledger=ledger) as registry:
        registry.models.register("main", "a client", provider="openai", model_id="gpt-4.1")
        async with registry.run(), AsyncExitStack() as under_way:
            gate = ModelGate(registry, AgentModelPolicy(default_model="main"))
            for _ in range(80):
                await under_way.enter_async_context(gate.request(await gate.choose(), None, prompt="hi"))
            (budget,) = await registry.usage.budgets()
    assert 0 < budget.held < 50


def test_no_model_is_held_for_less_output_than_its_profile_allows():
    catalog = Registry().catalog
    known = {id: info.max_output_tokens for id in _PROFILES if (info := catalog.entry("openai", id))}
    assert known["gpt-4.1"] == 32_768
    assert [id for id, most in known.items() if most and most < _PROFILES[id]["max_output_tokens"]] == []
