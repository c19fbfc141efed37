"""A call that waits for a person has not been made, and its line must not say that it has."""

import pytest

from agentroster import Registry
from agentroster.errors import ApprovalNeeded
from agentroster.events import RunTree


@pytest.mark.anyio
async def test_a_call_that_waits_for_approval_reads_as_paused():
    registry, tree = Registry(approve={"tools": ["refund"]}), RunTree()
    registry.tools.register("refund", lambda: "refunded")
    registry.listeners.register("tree", tree)
    async with registry, registry.run():
        with pytest.raises(ApprovalNeeded):
            await registry.tools.invoke("refund")

    assert "tool:refund paused" in tree.text()
