"""A paused Pydantic AI agent resumes on the versions that it paused on."""

from pathlib import Path

import pytest
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from agentroster import Registry, Release, Tenant
from agentroster.adapters import Pause, pause_in
from agentroster.errors import ComponentNotFound
from agentroster.integrations.pydantic_ai import Prompt, adapt
from tests.integrations.lang import listen

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


def agent(name, refunds=1):
    """It answers with its own name, its instructions and what the tool has said."""

    def reply(messages, info):
        said = [part.content for message in messages for part in message.parts if part.part_kind == "tool-return"]
        if len(said) < refunds:
            return ModelResponse([ToolCallPart("refund", {})])
        return ModelResponse([TextPart(", ".join([name, info.instructions, *said]))])

    return adapt(Agent(FunctionModel(reply), output_type=[str, DeferredToolRequests]), tools=["refund"], prompt="tone")


def desk_of(refunds=1):
    registry = Registry({"acme": Tenant()}, approve={"tools": ["refund"]})
    for version in "12":
        registry.agents.register(f"desk@{version}", agent(f"desk {version}", refunds))
        registry.prompts.register(f"tone@{version}", f"tone {version}")
        registry.tools.register(f"refund@{version}", (lambda said: lambda: said)(f"refund {version}"))
    release(registry, "1")
    return registry


def release(registry, version):
    for view, name in (registry.agents, "desk"), (registry.prompts, "tone"), (registry.tools, "refund"):
        view.register(name, Release(version), replace=True)


async def invoke(registry, input, name="desk"):
    async with registry.run(tenant="acme"):
        return await registry.agents.invoke(name, input)


def approving(pause):
    pause = Pause.model_validate_json(pause.model_dump_json())
    return pause.resume({question.id: True for question in pause.questions})


async def test_it_resumes_on_its_own_version_and_those_of_releases():
    registry = desk_of(refunds=2)
    pause = pause_in(await invoke(registry, "hi"))
    release(registry, "2")
    started = listen(registry, "agent.started")
    again = pause_in(await invoke(registry, approving(pause)))
    async with registry.run(tenant="acme"), registry.agents.stream("desk", approving(again)) as stream:
        assert "".join([text async for text in stream.text()]) == "desk 1, tone 1, refund 1, refund 1"
    assert [str(event.component) for event in started] == ["agent:desk@1"] * 2


async def test_a_version_that_is_gone_is_named_and_the_app_can_move_on():
    registry = desk_of()
    pause = pause_in(await invoke(registry, "hi"))
    release(registry, "2")
    registry.agents.remove("desk@1")
    with pytest.raises(ComponentNotFound, match='"desk" means version "1"'):
        await invoke(registry, approving(pause))
    asked_again = pause_in(await invoke(registry, approving(pause.model_copy(update={"versions": None}))))
    assert (await invoke(registry, approving(asked_again))).output == "desk 2, tone 2, refund 2"


@pytest.mark.parametrize("offered", ["refund", "*"])
async def test_a_tools_version_that_is_gone_is_named_but_a_denied_tool_is_left_out(offered):
    registry = desk_of()
    registry.agents.register("clerk", adapt(Agent("test", output_type=[str, DeferredToolRequests]), tools=[offered]))
    pause = pause_in(await invoke(registry, "hi", "clerk"))
    release(registry, "2")
    registry.tools.remove("refund@1")
    with pytest.raises(ComponentNotFound, match='"refund" means version "1"'):
        await invoke(registry, approving(pause), "clerk")
    async with registry.run(tenant="acme", deny={"tools": ["refund"]}):
        assert "refund 2" not in (await registry.agents.invoke("clerk", approving(pause))).output


async def test_a_pause_that_is_handed_to_another_agent_runs_that_one():
    registry = desk_of()
    registry.agents.register("manager", agent("manager"))
    pause = pause_in(await invoke(registry, "hi"))
    assert (await invoke(registry, approving(pause), "manager")).output == "manager, tone 1, refund 1"


async def test_a_history_does_not_choose_versions():
    registry = desk_of()
    paused = await invoke(registry, "hi")
    release(registry, "2")
    answers = DeferredToolResults(approvals={paused.output.approvals[0].tool_call_id: False})
    result = await invoke(registry, Prompt(message_history=paused.all_messages(), deferred_tool_results=answers))
    assert result.output.startswith("desk 2, tone 2")


async def test_a_pause_that_was_stored_in_version_2_resumes():
    release(registry := desk_of(), "2")
    pause = Pause.model_validate_json((Path(__file__).parents[1] / "samples/pause_v2.json").read_text())
    assert (await invoke(registry, approving(pause))).output == "desk 1, tone 1, refund 1"
