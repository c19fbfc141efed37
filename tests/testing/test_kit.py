from datetime import UTC, datetime

import pytest

from agentroster import Registry
from agentroster.testing import EventRecorder, FakeAgent, FakeGraph, FakeModel, FakeTool, deterministic

pytestmark = pytest.mark.anyio


async def record():
    registry = Registry()
    registry.tools.register("crm/search@2", FakeTool("found"))
    registry.agents.register("support", FakeAgent(lambda input: registry.tools.invoke("crm/search", {"q": input})))
    registry.tools.alias("old", "crm/search", reason="")
    registry.lock()
    with EventRecorder(registry) as recorder:
        await registry.agents.invoke("support", "x")
    registry.emit("my.late_event")
    return recorder


async def test_saw_chains_in_order():
    recorder = await record()
    found = recorder.saw("agent.started", "support").saw("tool.*", "tool:crm/search").saw("tool.completed")
    assert found.never("*.failed").never("my.*").event.component == "tool:crm/search@2"
    assert recorder.saw("run.started").event is recorder.events[0]


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (lambda r: r.saw("tool.started", "refund"), "saw no tool.started of refund"),
        (lambda r: r.saw("tool.started", "agent:crm/search"), "saw no tool.started of agent"),
        (lambda r: r.saw("tool.completed").saw("tool.started"), "after tool.completed, only before it"),
        (lambda r: r.saw("tool.started").saw("tool.started"), "only before it"),
        (lambda r: r.never("tool.started", "old"), "but saw 1"),
        (lambda r: r.never("tool.started", "search"), "but saw 1"),
        (lambda r: r.never("tool.*"), "expected no tool.*, but saw 2"),
    ],
)
async def test_a_failed_check_prints_the_run_tree(check, message):
    with pytest.raises(AssertionError) as raised:
        check(await record())
    assert message in str(raised.value)
    assert "└─ agent:support completed\n   └─ tool:crm/search@2 completed" in str(raised.value)


async def test_never_refuses_a_mistyped_kind():
    with pytest.raises(ValueError, match=r'Did you mean "tool\.started"'):
        (await record()).never("tool.start")


async def test_a_snapshot_is_the_same_each_time():
    snapshot = (await record()).snapshot()
    assert snapshot == (await record()).snapshot()
    assert snapshot[0] == {"id": 1, "kind": "run.started", "run_id": 1, "root_run_id": 1, "span_id": 1}


def test_ids_and_time_can_be_made_deterministic(registry):
    with EventRecorder(registry) as recorder:
        with deterministic(registry), registry.run():
            pass
        with registry.run():
            pass
    assert [(event.id, event.time) for event in recorder.events[:2]] == [
        ("id-1", datetime(2000, 1, 1, tzinfo=UTC)),
        ("id-2", datetime(2000, 1, 1, 0, 0, 0, 1000, tzinfo=UTC)),
    ]
    assert (len(recorder.events[2].id), recorder.events[2].time.year > 2000) == (32, True)


async def test_a_fake_tool_gives_its_results_in_turn_and_records_its_calls():
    fake = FakeTool("first", KeyError("second"), lambda *args, n: n + 1)
    assert fake(n=1) == "first"
    with pytest.raises(KeyError):
        fake()
    assert (fake(n=3), fake("a", n=4)) == (4, 5)
    assert fake.calls == [{"n": 1}, {}, {"n": 3}, {0: "a", "n": 4}]
    assert await FakeTool("later", is_async=True)() == "later"


async def test_fake_agents_graphs_and_models_record_their_inputs(registry):
    agent, graph, model = FakeAgent("reply"), FakeGraph(), FakeModel("two words")
    async with registry.run(agents={"x": agent}, graphs={"x": graph}, models={"x": model}):
        results = [await view.invoke("x", "in") for view in (registry.agents, registry.graphs, registry.models)]
    assert results == ["reply", "in", "two words"]
    assert agent.calls == graph.calls == model.calls == ["in"]
    assert list(model.stream("a")) == [word async for word in model.astream("b")] == ["two ", "words"]
