"""The threads of a graph that is not adapted, and is given `to_runnable_config`."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from agentroster import RunConfig
from agentroster.errors import InvalidDefinition
from agentroster.integrations.langgraph import adapt, from_runnable_config, to_runnable_config
from tests.integrations.test_langgraph import ANN, OTHERS, ask, invoke, single

KEY_OF_ANN = '["agentroster",1,"acme","ann",null,"t"]'


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def graph():
    return single(ask).compile(InMemorySaver())


def config_of(who, **options):
    return to_runnable_config(RunConfig(**who), **options)


@pytest.mark.parametrize(
    "other",
    [*OTHERS, {"thread_id": "t"}, {"user": "ann", "thread_id": "t"}, {"thread_id": KEY_OF_ANN}],
)
def test_nobody_else_finds_the_thread(graph, other):
    graph.invoke({"log": ["ann's"]}, config_of(ANN))
    assert graph.get_state(config_of(other)).values == {}
    graph.invoke({"log": ["theirs"]}, config_of(other))
    assert graph.invoke(Command(resume="no"), config_of(other)) == {"log": ["theirs", "no"]}
    assert graph.invoke(Command(resume="yes"), config_of(ANN)) == {"log": ["ann's", "yes"]}


def test_a_run_of_nobody_keeps_its_thread_id(graph):
    graph.invoke({"log": ["stored"]}, {"configurable": {"thread_id": "t"}})
    assert graph.invoke(Command(resume="yes"), config_of({"thread_id": "t"})) == {"log": ["stored", "yes"]}


@pytest.mark.parametrize(("options", "stored"), [({}, "keyed"), ({"plain_thread_id": True}, "plain")])
def test_a_stored_thread_resumes(options, stored):
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as db:
        db.executescript((Path(__file__).parents[1] / "samples/checkpoints_unadapted_v1.sql").read_text())
        graph = single(ask).compile(SqliteSaver(db))
        assert graph.invoke(Command(resume="yes"), config_of(ANN, **options)) == {"log": [stored, "yes"]}


@pytest.mark.parametrize("thread_id", ["t", 'a"],\\é', KEY_OF_ANN])
def test_the_config_of_a_checkpoint_converts_back_to_its_thread(graph, thread_id):
    config = config_of({**ANN, "thread_id": thread_id})
    graph.invoke({"log": []}, config)
    saved = graph.get_state(config).config
    assert from_runnable_config(saved, tenant="acme", user="ann").thread_id == thread_id
    assert graph.get_state(to_runnable_config(from_runnable_config(saved, tenant="globex", user="ann"))).values == {}


@pytest.mark.parametrize("thread_id", [KEY_OF_ANN[:-2], KEY_OF_ANN[:-1] + ",1]", KEY_OF_ANN[:-1] + "}"])
def test_an_id_that_only_starts_like_a_key_stays_as_it_is(thread_id):
    config = from_runnable_config({"configurable": {"thread_id": thread_id}}, tenant="acme", user="ann")
    assert config.thread_id == thread_id


@pytest.mark.anyio
async def test_a_subgraph_of_an_adapted_graph_keeps_its_key_under_this_config(shared):
    async def node(state):
        return await inner.ainvoke(state, to_runnable_config(shared.config))

    inner = single(lambda state: {"log": ["inner"]}).compile(saver := InMemorySaver())
    shared.graphs.register("flow", adapt(single(node).compile()))
    await invoke(shared, ANN)
    assert [json.loads(key) for key in saver.storage] == [["agentroster", 1, "acme", "ann", "flow", "t"]]


def test_the_option_is_no_text():
    with pytest.raises(InvalidDefinition, match="plain_thread_id must be a bool"):
        config_of(ANN, plain_thread_id="no")
