import pytest
from pydantic_ai import Agent

from agentroster.events import MemoryLog
from agentroster.integrations.pydantic_ai import Prompt, adapt


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_event_has_a_prompts_question_and_none_of_its_keywords(registry):
    registry.agents.register("support", adapt(Agent("test")))
    registry.events.record(log := MemoryLog(), content=True)
    async with registry.run():
        await registry.agents.invoke("support", Prompt("Where is it?", deps={"pin": "4711"}))

    [started] = [entry.event for entry in (await log.read()).entries if entry.event.kind == "agent.started"]
    assert started.payload["input"] == {"user_prompt": "Where is it?"}
