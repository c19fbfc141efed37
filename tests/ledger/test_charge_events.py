"""A cost that a tool reports is in the run's events, so that they add up to what the ledger has."""

from decimal import Decimal

import pytest

from agentroster import Registry
from agentroster.events import Usage
from agentroster.integrations.sql import Ledger


@pytest.mark.anyio
@pytest.mark.parametrize("tool", ["awaiting", "blocking", "on_the_loop"])
async def test_a_runs_events_add_up_to_its_rows(tmp_path, tool):
    registry, usage = Registry(ledger=Ledger(f"sqlite:///{tmp_path}/usage.db")), Usage()
    registry.listeners.register("usage", usage)

    @registry.tools.register
    async def awaiting():
        await registry.usage.acharge("0.25")

    @registry.tools.register
    def blocking():
        registry.usage.charge("0.25")

    @registry.tools.register
    async def on_the_loop():
        registry.usage.charge("0.25")

    async with registry:
        await registry.tools.invoke(tool)
    async with registry:  # closing has written every row
        (line,) = await registry.usage.report(by="run")
    assert usage.by_run[line.run].cost == line.cost == Decimal("0.25")
    assert usage.total.complete
