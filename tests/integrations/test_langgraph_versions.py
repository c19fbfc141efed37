"""A paused graph resumes on the versions that it paused on."""

import operator
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import CachePolicy, Command, interrupt

from agentroster import AgentModelPolicy, Registry, Release
from agentroster.adapters import offered_tools, pause_in
from agentroster.errors import ComponentNotFound
from agentroster.integrations.langchain import scoped_agent
from agentroster.integrations.langgraph import adapt
from agentroster.testing import FakeCall, FakeModel

pytestmark = pytest.mark.anyio

YES = Command(resume="yes")


@pytest.fixture
def anyio_backend():
    return "asyncio"


class State(TypedDict):
    log: Annotated[list, operator.add]


def flow(registry, version):
    """It asks twice, in nodes that only this version has, and notes the prompt that it sees each time."""

    def ask(state):
        interrupt("Go on?")
        return {"log": [f"{version} {registry.prompts.get('tone')}"]}

    builder = StateGraph(State).add_sequence([(f"first_{version}", ask), (f"second_{version}", ask)])
    return adapt(builder.add_edge(START, f"first_{version}").compile(), checkpointer="threads")


def released(saver):
    registry = Registry()
    registry.stores.register("threads", saver)
    for version, tone in (("1", "brief"), ("2", "kind")):
        registry.graphs.register(f"flow@{version}", flow(registry, version))
        registry.prompts.register(f"tone@{version}", tone)
    release(registry, "1")
    return registry


def release(registry, version):
    registry.graphs.register("flow", Release(version), replace=version != "1")
    registry.prompts.register("tone", Release(version), replace=version != "1")


@pytest.fixture
async def paused():
    """It has paused on version 1, and version 2 has been released since."""
    registry = released(InMemorySaver())
    await invoke(registry, {"log": []})
    release(registry, "2")
    return registry


async def invoke(registry, input, streams=False, **options):
    async with registry.run(thread_id="t", **options):
        if not streams:
            return (await registry.graphs.invoke("flow", input))["log"]
        async with registry.graphs.stream("flow", input) as stream:
            async for _ in stream:
                pass
        return stream.result["log"]


@pytest.mark.parametrize("streams", [False, True])
async def test_every_resume_runs_on_the_old_versions_and_new_input_on_the_new(paused, streams):
    assert await invoke(paused, None, streams) == []
    assert await invoke(paused, YES, streams) == ["1 brief"]
    assert await invoke(paused, YES, streams) == ["1 brief"] * 2
    await invoke(paused, {"log": []}, streams)
    assert await invoke(paused, YES, streams) == ["1 brief", "1 brief", "2 kind"]


async def test_a_version_that_is_denied_or_removed_is_said_to_be_gone_and_the_thread_is_kept(paused):
    with pytest.raises(ComponentNotFound, match=r'version "1".* gone'):
        await invoke(paused, YES, deny={"graphs": ["flow@1"]})
    assert await invoke(paused, YES) == ["1 brief"]
    paused.prompts.remove("tone@1")
    with pytest.raises(ComponentNotFound, match=r'"tone" means version "1".* gone'):
        await invoke(paused, YES)
    paused.graphs.remove("flow@1")
    with pytest.raises(ComponentNotFound, match=r'"flow" means version "1".* gone'):
        await invoke(paused, YES)


async def test_the_state_is_read_and_edited_on_the_old_version(paused):
    async with paused.run(thread_id="t"):
        graph = await paused.graphs.aget("flow")
        assert (await graph.aget_state()).next == ("first_1",)
        await graph.aupdate_state({"log": ["edited"]}, "first_1")
    await invoke(paused, None)
    assert await invoke(paused, YES) == ["edited", "1 brief"]


async def test_an_edit_moves_a_thread_off_a_version_that_is_gone(paused):
    paused.graphs.remove("flow@1")
    async with paused.run(thread_id="t"):
        await (await paused.graphs.aget("flow")).aupdate_state({"log": ["moved"]}, "first_2")
    await invoke(paused, None)
    assert await invoke(paused, YES) == ["moved", "2 kind"]


async def test_a_newer_version_without_a_release_does_not_take_a_paused_thread(registry):
    registry.stores.register("threads", InMemorySaver())
    registry.prompts.register("tone", "plain")
    registry.graphs.register("flow@1", flow(registry, "1"))
    await invoke(registry, {"log": []})
    registry.graphs.register("flow@2", flow(registry, "2"))
    assert await invoke(registry, YES) == ["1 plain"]


async def test_an_approval_runs_the_version_of_the_tool_that_it_was_asked_for(registry):
    for version in "12":
        registry.tools.register(f"shop/refund@{version}", lambda version=version: f"refunded by {version}")
    registry.tools.register("shop/refund", Release("1"))
    registry.models.register("main", FakeModel(FakeCall("shop__refund"), "done"))
    policy = AgentModelPolicy(default_model="main")
    registry.agents.register("desk", scoped_agent(tools=["shop/*"], model_policy=policy, checkpointer=InMemorySaver()))

    async def ask(input):
        async with registry.run(thread_id="t", approve={"tools": ["shop/*"]}):
            return await registry.agents.invoke("desk", input)

    pause = pause_in(await ask("hi"))
    registry.tools.register("shop/refund", Release("2"), replace=True)
    result = await ask(pause.resume({pause.questions[0].id: True}))
    assert result["messages"][-2].text == "refunded by 1"


async def test_a_model_is_offered_the_released_version_under_the_plain_name(registry):
    for version in ("1", "2"):
        registry.tools.register(f"refund@{version}", lambda: "")
    registry.tools.register("refund", Release("1"))
    for names in (["refund"], None):
        assert {name: tool.ref for name, tool in (await offered_tools(registry, names)).items()} == {
            "refund": "refund@1"
        }
    assert [tool.ref for tool in (await offered_tools(registry, ["refund@1", "refund@2"])).values()] == [
        "refund@1",
        "refund@2",
    ]


async def test_a_cached_result_does_not_outlive_the_release_that_it_was_made_under():
    registry = released(InMemorySaver())
    builder = StateGraph(State).add_edge(START, "say")
    builder.add_node("say", lambda state: {"log": [registry.prompts.get("tone")]}, cache_policy=CachePolicy())
    registry.graphs.register("cached", adapt(builder.compile(cache=InMemoryCache())))
    before = await registry.graphs.invoke("cached", {"log": []})
    release(registry, "2")
    assert [before, await registry.graphs.invoke("cached", {"log": []})] == [{"log": ["brief"]}, {"log": ["kind"]}]


async def test_a_thread_whose_versions_were_stored_in_format_1_resumes_on_them(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.executescript((Path(__file__).parents[1] / "samples/checkpoints_versions_v1.sql").read_text())
    async with AsyncSqliteSaver.from_conn_string(str(tmp_path / "db")) as saver:
        release(registry := released(saver), "2")
        assert await invoke(registry, YES) == ["1 brief"]
