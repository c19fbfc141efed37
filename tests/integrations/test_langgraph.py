import asyncio
import contextvars
import json
import operator
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypedDict
from unittest.mock import MagicMock

import pytest
from dependency_injector import providers
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tracers.context import tracing_v2_enabled
from langgraph.cache.memory import InMemoryCache
from langgraph.cache.sqlite import SqliteCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.store.sqlite.aio import AsyncSqliteStore
from langgraph.types import CachePolicy, Command, RetryPolicy, Send, interrupt

from agentroster import Ref, Registry, Tenant
from agentroster.errors import InvalidDefinition, ScopeError, TypeMismatch
from agentroster.events import GraphChanges, RunTree
from agentroster.integrations.langgraph import adapt, from_runnable_config, to_runnable_config

pytestmark = pytest.mark.anyio

ANN = {"tenant": "acme", "user": "ann", "thread_id": "t"}
OTHERS = [{**ANN, "tenant": "globex"}, {**ANN, "user": "bob"}, {"tenant": "acme", "thread_id": "t"}]
FIXED = {"configurable": {"thread_id": "fixed"}}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def saver(tmp_path):
    async with AsyncSqliteSaver.from_conn_string(str(tmp_path / "db")) as opened:
        yield opened


@pytest.fixture(params=["memory", "sqlite"])
async def store(request):
    if request.param == "memory":
        yield InMemoryStore()
    else:
        async with AsyncSqliteStore.from_conn_string(":memory:") as opened:
            yield opened


@pytest.fixture
def events(shared):
    heard = []
    shared.listeners.register("test", lambda event: heard.append(event), content=True)
    return heard


class State(TypedDict):
    log: Annotated[list[str], operator.add]


def single(node, name="only", **options):
    return StateGraph(State).add_node(name, node, **options).add_edge(START, name)


def ask(state):
    return {"log": [interrupt("sure?")]}


async def invoke(registry, who, input=None, name="flow"):
    async with registry.run(**who):
        return await registry.graphs.invoke(name, input or {"log": []})


async def state_of(registry, who, name="flow"):
    async with registry.run(**who):
        return await (await registry.graphs.aget(name)).aget_state(subgraphs=True)


def payloads(events, kind):
    return [event.model_dump(mode="json")["payload"] for event in events if event.kind == kind]


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("compiled_in", [False, True])
async def test_one_thread_id_gives_nobody_else_the_state_or_the_interrupt(shared, saver, other, nested, compiled_in):
    builder = single(single(ask).compile() if nested else ask)
    shared.stores.register("db", saver)
    source = adapt(builder.compile(saver)) if compiled_in else adapt(builder.compile(), checkpointer="db")
    shared.graphs.register("flow", source)

    assert (await invoke(shared, ANN, {"log": ["private"]}))["__interrupt__"][0].value == "sure?"
    assert (await state_of(shared, other)).values == {}
    assert "private" not in str(await invoke(shared, other, Command(resume="intruder")))

    waiting = await state_of(shared, ANN)
    assert (waiting.next, waiting.config["configurable"]["thread_id"]) == (("only",), "t")
    if nested:
        assert waiting.tasks[0].state.values == {"log": ["private"]}
    assert set((await invoke(shared, ANN, Command(resume="yes")))["log"]) == {"private", "yes"}


async def test_graphs_keep_their_own_threads_also_when_one_invokes_the_other(shared, saver):
    async def outer(state):
        return {"log": [str((await shared.graphs.invoke("inner", {"log": ["in"]}))["log"])]}

    shared.graphs.register("inner", adapt(single(lambda state: {}).compile(saver)))
    shared.graphs.register("flow", adapt(single(outer).compile(saver)))
    await invoke(shared, ANN, {"log": ["out"]})
    assert (await state_of(shared, ANN)).values == {"log": ["out", "['in']"]}
    assert (await state_of(shared, ANN, "inner")).values == {"log": ["in"]}


async def test_a_graph_invoked_from_a_node_gets_nothing_of_the_outer_graph(shared, events):
    async def outer(state):
        return await shared.graphs.invoke("inner", state)

    def inner(state, runtime: Runtime):
        return {"log": [str(runtime.store)]}

    shared.graphs.register("inner", adapt(single(inner, "inner").compile()))
    shared.graphs.register("flow", adapt(single(outer, "outer").compile(store=InMemoryStore())))
    assert await invoke(shared, {"tenant": "acme"}) == {"log": ["None"]}
    assert [started["node"] for started in payloads(events, "graph.node_started")] == ["outer", "inner"]


async def test_history_update_and_delete_keep_to_the_callers_thread(shared, saver):
    shared.graphs.register("flow", adapt(single(lambda state: {}).compile(saver)))
    async with shared.run(**ANN):
        flow = await shared.graphs.aget("flow")
        await flow.ainvoke({"log": ["a"]})
    async with shared.run(**OTHERS[0]):
        assert await flow.aget_state_history() == []
        await flow.aupdate_state({"log": ["g"]}, "only")
        assert (await flow.aget_state()).values == {"log": ["g"]}
        await flow.adelete_thread()
        assert (await flow.aget_state()).values == {}
    async with shared.run(**ANN):
        assert [state.values["log"] for state in await flow.aget_state_history(limit=2)] == [["a"], ["a"]]


async def test_a_subgraph_on_a_thread_of_its_own_is_isolated(shared, saver):
    memory = single(lambda state: {}).compile(saver)

    async def node(state):
        return await memory.ainvoke({"log": [shared.config.tenant]}, FIXED)

    shared.graphs.register("flow", adapt(single(node).compile()))
    answers = [(await invoke(shared, {"tenant": tenant}))["log"] for tenant in ("acme", "globex", "acme")]
    assert answers == [["acme"], ["globex"], ["acme", "acme"]]


async def test_a_subgraph_still_works_alone_where_there_are_no_tenants(registry, saver):
    memory = single(lambda state: {}).compile(saver)
    registry.graphs.register("flow", adapt(single(memory).compile()))
    await invoke(registry, {})
    await memory.ainvoke({"log": ["first"]}, FIXED)
    assert await memory.ainvoke({"log": ["second"]}, FIXED) == {"log": ["first", "second"]}


@pytest.mark.parametrize("other", [{"tenant": "globex"}, {"user": "bob"}, {"parent": None}])
@pytest.mark.parametrize("use", ["store", "subgraph", "subgraph on its own thread", "cached subgraph"])
async def test_a_node_cannot_use_its_graphs_storage_in_someone_elses_run(shared, saver, other, use):
    ran, memory = [], InMemoryStore()
    builder = single(lambda state: ran.append(state), cache_policy=CachePolicy())
    inner = builder.compile(saver if "thread" in use else None, cache=InMemoryCache() if "cached" in use else None)

    async def node(state, *, store: BaseStore):
        if "cached" in use:
            await inner.ainvoke(state)
            ran.clear()
        async with shared.run(**other):
            if use == "store":
                await store.aput(("notes",), "k", {"of": "someone else"})
            else:
                await inner.ainvoke(state, FIXED if "thread" in use else None)

    shared.graphs.register("flow", adapt(single(node).compile(store=memory)))
    with pytest.raises(ScopeError, match="another tenant or user"):
        await invoke(shared, ANN)
    assert (ran, memory.list_namespaces(), [saved async for saved in saver.alist(None)]) == ([], [], [])


async def test_a_task_that_is_called_in_someone_elses_run_is_not_cached_for_the_caller(shared):
    @task(cache_policy=CachePolicy())
    async def whose():
        return shared.config.tenant

    @entrypoint(cache=InMemoryCache())
    async def flow(input):
        with suppress(ScopeError):
            async with shared.run(tenant=input):
                return await whose()

    shared.graphs.register("flow", adapt(flow))
    assert [await invoke(shared, ANN, tenant) for tenant in ("globex", "acme")] == [None, "acme"]


async def test_a_node_may_invoke_a_graph_or_a_chain_in_someone_elses_run(shared):
    def remember(state, *, store: BaseStore):
        store.put(("notes",), shared.config.tenant, {})
        return {"log": [item.key for item in store.search(())]}

    async def node(state, *, store: BaseStore):
        await store.aput(("notes",), "acme", {})
        async with shared.run(tenant="globex"):
            return await RunnableLambda(lambda answer: answer).ainvoke(await shared.graphs.invoke("inner", state))

    memory = InMemoryStore()
    shared.graphs.register("inner", adapt(single(remember).compile(store=memory)))
    shared.graphs.register("flow", adapt(single(node).compile(store=memory)))
    assert await invoke(shared, ANN) == {"log": ["globex"]}


async def test_a_tenants_store_serves_its_other_users_and_a_thread_that_it_is_handed_to(shared):
    async def node(state, *, store: BaseStore):
        async with shared.run(user="bob"):
            await store.aput(("notes",), "k", {"by": "bob"})
        return {"log": [without_context(store.get, ("notes",), "k").value]}

    shared.graphs.register("flow", adapt(single(node).compile(store=InMemoryStore()), store_scope="tenant"))
    assert await invoke(shared, ANN) == {"log": [{"by": "bob"}]}


def without_context(fn, *args):
    with ThreadPoolExecutor() as pool:
        return pool.submit(contextvars.Context().run, fn, *args).result()


async def test_a_graph_is_refused_in_a_thread_that_lacks_the_context(shared):
    shared.graphs.register("flow", adapt(single(lambda state: {}).compile(store=InMemoryStore())))
    async with shared.run(**ANN):
        flow = await shared.graphs.aget("flow")
        with pytest.raises(ScopeError, match="outside any run"):
            without_context(asyncio.run, flow.ainvoke({"log": []}))


@pytest.mark.parametrize("has", ["checkpointer", "store", "cache", "the node's config"])
async def test_a_subgraph_is_refused_in_a_thread_that_lacks_the_context(shared, has):
    def remember(state, runtime: Runtime):
        if runtime.store:
            runtime.store.put(("notes",), "k", state)

    storage = {"checkpointer": InMemorySaver(), "store": InMemoryStore(), "cache": InMemoryCache()}
    inner = single(remember, cache_policy=CachePolicy()).compile(**{has: storage[has]} if has in storage else {})

    def node(state, config: RunnableConfig):
        return without_context(inner.invoke, state, FIXED if has in storage else config)

    shared.graphs.register("flow", adapt(single(node).compile()))
    with pytest.raises(ScopeError, match="lacks the context"):
        await invoke(shared, ANN)


@pytest.mark.parametrize("place", ["stores", "compiled", "subgraph", "subgraph without checkpoints", "closure"])
async def test_cached_node_results_stay_with_their_tenant_and_user(shared, place):
    calls = []

    def who(state):
        calls.append(f"{shared.config.tenant} {shared.config.user}")
        return {"log": [calls[-1]]}

    async def closure(state):
        return await cached.ainvoke(state)

    builder = single(who, cache_policy=CachePolicy())
    cached = builder.compile(False if "without" in place else None, cache=InMemoryCache())
    shared.stores.register("cache", InMemoryCache())
    if place == "stores":
        source = adapt(builder.compile(), cache="cache")
    else:
        source = adapt(cached if place == "compiled" else single(closure if place == "closure" else cached).compile())
    shared.graphs.register("flow", source)

    answers = [(await invoke(shared, caller))["log"][0] for caller in [ANN, *OTHERS] * 2]
    assert calls == ["acme ann", "globex ann", "acme bob", "acme None"]
    assert answers == calls * 2


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("scope", "counts"), [("user", [0, 0, 0, 0, 1]), ("tenant", [0, 0, 1, 2, 3])])
async def test_store_items_stay_with_their_owner(shared, store, nested, scope, counts):
    async def remember(state, *, store: BaseStore):
        found = await store.asearch(())
        assert await store.alist_namespaces() == ([("notes", "a")] if found else [])
        assert {item.namespace for item in found} <= {("notes", "a")}
        await store.aput(("notes", "a"), str(len(found)), {"by": shared.config.tenant})
        assert (await store.aget(("notes", "a"), "0")).value == {"by": shared.config.tenant}
        return {"log": [len(found)]}

    shared.stores.register("memory", store)
    graph = single(single(remember).compile() if nested else remember).compile()
    shared.graphs.register("flow", adapt(graph, store="memory", store_scope=scope))
    assert [(await invoke(shared, caller))["log"][0] for caller in [ANN, *OTHERS, ANN]] == counts


@pytest.mark.parametrize(
    "query",
    [{"max_depth": 1}, {"prefix": ("a",)}, {"suffix": ("b",)}, {"suffix": ("*", "b")}, {"prefix": ("*", "c")}],
)
async def test_namespaces_are_listed_as_by_the_bare_store(shared, store, query):
    async def listing(state, *, store: BaseStore):
        for namespace in [("b",), ("a", "b"), ("a", "c", "d")]:
            await store.aput(namespace, "k", {})
        return {"log": sorted(await store.alist_namespaces(**query))}

    shared.graphs.register("flow", adapt(single(listing).compile(store=store)))
    assert await invoke(shared, ANN) == await listing({}, store=InMemoryStore())


async def test_no_credential_or_run_setting_is_in_the_database(shared, saver, tmp_path):
    def leaky(state, config: RunnableConfig):
        assert config["configurable"]["hidden"] == "configured-value"
        raise ConnectionError(f"refused {shared.credentials.get('key')}")

    shared.graphs.register("flow", adapt(single(single(leaky).compile()).compile(saver)))
    settings = {"configurable": {"hidden": "configured-value"}, "metadata": {"note": "noted-value"}, "tags": ["tagged"]}
    with pytest.raises(ConnectionError, match="acme-key-123"):
        await invoke(shared, ANN | settings, {"log": ["in-the-state"]})
    async with shared.run(**ANN, **settings):  # and without the adapter
        await single(lambda state: {}).compile(saver).ainvoke({"log": []}, to_runnable_config(shared.config))

    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"in-the-state" in stored
    assert b"ConnectionError" in stored
    assert [word for word in (b"acme-key-123", b"configured-value", b"noted-value", b"tagged") if word in stored] == []


@pytest.mark.parametrize("own", [None, {"callbacks": []}, {"metadata": {"a": 1}}, {"callbacks": [], "metadata": {}}])
async def test_configurable_reaches_the_nodes_and_no_tracer(shared, own):
    hidden = {"dsn": "hidden-1", "model": "hidden-2", "assistant_id": "hidden-3", "pin": 8675309123}

    async def node(state, config: RunnableConfig):
        assert hidden.items() <= config["configurable"].items()
        await RunnableLambda(lambda text: text).ainvoke("traced-input", own)
        await single(lambda state: {}).compile().ainvoke(state, own)

    shared.graphs.register("flow", adapt(single(node).compile().with_config(configurable={"dsn": "default"})))
    with tracing_v2_enabled(client=(client := MagicMock())):
        await invoke(shared, ANN | {"configurable": hidden})
    sent = repr(client.mock_calls)
    assert "traced-input" in sent
    assert [value for value in hidden.values() if str(value) in sent] == []


async def test_keys_are_those_of_version_1_and_no_two_owners_share_one(saver, tmp_path):
    samples = json.loads((Path(__file__).parents[1] / "samples/checkpoint_keys_v1.json").read_text())
    assert await stored_keys([sample["owner"] for sample in samples], saver, tmp_path) == samples
    for key in ("thread", "cache"):
        assert len({sample[key] for sample in samples}) == len(samples)


async def test_a_thread_that_was_stored_in_version_1_resumes(shared, tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.executescript((Path(__file__).parents[1] / "samples/checkpoints_v1.sql").read_text())
    async with AsyncSqliteSaver.from_conn_string(str(tmp_path / "db")) as saver:
        shared.graphs.register("flow", adapt(single(single(ask).compile()).compile(saver)))
        assert await invoke(shared, ANN, Command(resume="yes")) == {"log": ["stored", "stored", "yes"]}


async def test_a_checkpointer_that_takes_no_task_path_works(shared):
    class Older(InMemorySaver):
        async def aput_writes(self, config, writes, task_id):
            self.put_writes(config, writes, task_id)

    shared.graphs.register("flow", adapt(single(ask).compile(Older())))
    await invoke(shared, ANN)
    assert await invoke(shared, ANN, Command(resume="yes")) == {"log": ["yes"]}


async def test_a_node_with_a_comma_in_its_name_is_cached_in_sqlite(shared):
    answers = iter(["first", "second"])
    builder = single(lambda state: {"log": [next(answers)]}, "a, b", cache_policy=CachePolicy())
    shared.graphs.register("flow", adapt(builder.compile(cache=SqliteCache(path=":memory:"))))
    assert await invoke(shared, ANN) == await invoke(shared, ANN) == {"log": ["first"]}


async def stored_keys(owners, saver, folder):
    def node(state, *, store: BaseStore):
        store.put(("n",), "k", {})

    class Cache(InMemoryCache):
        async def aset(self, pairs):
            keys["cache"] = next(iter(pairs))[0][0]

    found = []
    for owner in owners:
        keys = {"owner": owner}
        for scope in ("user", "tenant"):
            registry, memory = Registry(tenants=lambda id: Tenant()), InMemoryStore()
            graph = single(node, cache_policy=CachePolicy()).compile(saver, store=memory, cache=Cache())
            registry.graphs.register(owner["graph"], adapt(graph, store_scope=scope))
            who = {name: value for name, value in owner.items() if value and name != "graph"}
            await invoke(registry, who, name=owner["graph"])
            keys[f"{scope}_store"] = memory.list_namespaces()[0][0]
        with closing(sqlite3.connect(folder / "db")) as db:
            (keys["thread"],) = db.execute("SELECT thread_id FROM checkpoints ORDER BY rowid DESC").fetchone()
        found.append(keys)
    return found


def routed():
    def choose(state):
        return "go"

    builder = StateGraph(State).add_node("first", lambda state: {"log": ["1"]}).add_node("ask", ask)
    builder.add_edge(START, "first").add_edge("ask", END)
    return builder.add_conditional_edges("first", choose, {"go": "ask", "stop": END})


async def test_every_graph_event_is_reported_and_an_interrupt_is_no_failure(shared, saver, events):
    shared.graphs.register("flow", adapt(routed().compile(saver)))
    paused = await invoke(shared, ANN)
    assert await invoke(shared, ANN, Command(resume="yes")) == {"log": ["1", "yes"]}

    kinds = [event.kind.removeprefix("graph.") for event in events if event.kind.startswith("graph.")]
    assert [kind for kind in kinds if kind != "checkpoint_saved"] == [
        "registered",
        *["started", "step_started", "node_started", "route_selected", "node_completed"],
        *["step_started", "node_started", "node_completed", "interrupted", "completed"],
        *["started", "step_started", "node_started", "node_completed", "completed"],
    ]
    assert payloads(events, "graph.route_selected") == [{"node": "first", "route": "choose", "targets": ["ask"]}]
    assert [saved["step"] for saved in payloads(events, "graph.checkpoint_saved")] == [-1, 0, 1, 2]
    (interrupted,) = payloads(events, "graph.interrupted")
    assert interrupted["interrupts"] == [{"id": paused["__interrupt__"][0].id, "value": "sure?"}]
    assert payloads(events, "graph.node_completed") == [
        {"node": "first", "update": {"log": ["1"]}},
        {"node": "ask", "update": None, "interrupted": True},
        {"node": "ask", "update": {"log": ["yes"]}},
    ]
    assert [change.node for change in GraphChanges(events).changes] == ["first", "ask", "ask"]


async def test_a_static_interrupt_is_reported_and_resumed_with_none(shared, events):
    graph = single(lambda state: {"log": ["ran"]}).compile(InMemorySaver(), interrupt_before=["only"])
    shared.graphs.register("flow", adapt(graph))
    await invoke(shared, ANN)
    assert [event["interrupts"] for event in payloads(events, "graph.interrupted")] == [[]]
    async with shared.run(**ANN):
        assert await shared.graphs.invoke("flow", None) == {"log": ["ran"]}


async def test_routes_from_the_start_from_sends_and_from_commands_are_reported(shared, events):
    inner = StateGraph(State).add_node("a", lambda state: Command(goto="b", update={"log": ["a"]}))
    inner.add_node("b", lambda state: Command(graph=Command.PARENT, goto="last"))
    inner.add_conditional_edges(START, lambda state: [Send("a", state)])
    shared.graphs.register("flow", adapt(single(inner.compile()).add_node("last", lambda state: {}).compile()))
    await invoke(shared, ANN)
    assert [tuple(route.values()) for route in payloads(events, "graph.route_selected")] == [
        (START, "condition", ["a"]),
        ("a", None, ["b"]),
        ("b", None, ["last"]),
        ("only", None, ["last"]),
    ]
    assert payloads(events, "graph.node_completed")[0] == {"node": "a", "update": {"log": ["a"]}}
    assert payloads(events, "graph.node_failed") == []


def shape(node):
    return {node.started.payload.get("node", node.name): {k: v for c in node.children for k, v in shape(c).items()}}


async def test_calls_nest_under_their_own_node_in_parallel_and_in_subgraphs(shared, events):
    together = asyncio.Barrier(4)

    def calling(view, name):
        async def node(state):
            await together.wait()
            return {"log": [await view.invoke(name, {})]}

        return node

    shared.tools.register("search", lambda: shared.config.tenant)
    shared.agents.register("writer", lambda input: shared.config.tenant)
    builder = single(calling(shared.tools, "search"), "left")
    builder.add_node("right", single(calling(shared.agents, "writer"), "deep").compile()).add_edge(START, "right")
    builder.add_node("join", lambda state: {}).add_edge(["left", "right"], "join")
    shared.graphs.register("flow", adapt(builder.compile()))

    results = await asyncio.gather(invoke(shared, ANN), invoke(shared, OTHERS[0]))
    assert results == [{"log": ["acme"] * 2}, {"log": ["globex"] * 2}]
    nodes = {"left": {"tool:search": {}}, "right": {"deep": {"agent:writer": {}}}, "join": {}}
    for tenant in ("acme", "globex"):
        (root,) = RunTree(event for event in events if event.tenant == tenant).roots
        assert shape(root) == {"run": {"graph:flow": nodes}}
        assert {node.status for node in root.walk()} == {"completed"}


async def test_a_failing_node_fails_the_graph_and_cancels_its_sibling(shared, events):
    waiting = asyncio.Event()

    async def slow(state):
        waiting.set()
        await asyncio.Event().wait()

    async def broken(state):
        await waiting.wait()
        raise ValueError("no")

    shared.graphs.register("flow", adapt(single(slow).add_node(broken).add_edge(START, "broken").compile()))
    with pytest.raises(ValueError, match="no"):
        await invoke(shared, ANN)
    failures = [(event.kind, event.payload["error"]) for event in events if event.kind.endswith("failed")]
    assert failures == [
        ("graph.node_failed", "ValueError"),
        ("graph.node_failed", "CancelledError"),
        ("graph.failed", "ValueError"),
        ("run.failed", "ValueError"),
    ]


async def test_each_attempt_of_a_node_is_a_span_and_a_failed_thread_goes_on(shared, saver, events):
    faults = [ConnectionError() for _ in range(3)]

    async def flaky(state):
        if faults:
            raise faults.pop()
        return {"log": ["done"]}

    retry = RetryPolicy(max_attempts=2, initial_interval=0, jitter=False)
    shared.graphs.register("flow", adapt(single(flaky, retry_policy=retry, timeout=60).compile(saver)))
    with pytest.raises(ConnectionError):
        await invoke(shared, ANN)
    assert (await state_of(shared, ANN)).tasks[0].error == "ConnectionError"
    async with shared.run(**ANN):
        assert await shared.graphs.invoke("flow", None) == {"log": ["done"]}
    nodes = [node for root in RunTree(events).roots for node in root.walk() if node.name.startswith("graph.node")]
    assert [node.status for node in nodes] == ["failed", "failed", "failed", "completed"]


async def test_cancelling_the_caller_ends_every_span(shared, saver, events):
    waiting = asyncio.Event()

    async def slow(state):
        waiting.set()
        await asyncio.Event().wait()

    shared.graphs.register("flow", adapt(single(single(slow).compile()).compile(saver)))
    call = asyncio.create_task(invoke(shared, ANN))
    await waiting.wait()
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    (root,) = RunTree(event for event in events if event.run).roots
    assert [node.status for node in root.walk()] == ["cancelled"] * 4


async def test_an_entrypoint_is_isolated_and_is_one_node(shared, saver, events):
    @task
    async def double(number):
        return number * 2

    @entrypoint(checkpointer=saver)
    async def total(number, *, previous=None):
        return (previous or 0) + await double(number)

    shared.graphs.register("flow", adapt(total))
    assert [await invoke(shared, who, 1) for who in (ANN, OTHERS[0], ANN)] == [2, 2, 4]
    assert [started["node"] for started in payloads(events, "graph.node_started")] == ["total"] * 3


def test_metadata_describes_the_graph(registry):
    registry.graphs.register("flow", adapt(routed().compile(), checkpointer="db"))
    graph = json.loads(json.dumps(registry.graphs.describe("flow").metadata.graph))
    assert list(graph.pop("input_schema")["properties"]) == list(graph.pop("output_schema")["properties"]) == ["log"]
    assert graph == {
        "nodes": ["first", "ask"],
        "edge_count": 4,
        "routes": [{"name": "choose", "source": "first", "targets": [END, "ask"]}],
        "start": ["first"],
        "requires_checkpoints": True,
        "can_interrupt": None,
    }
    assert 'store "db" is not registered' in str(registry.validate()[0])


def test_a_graph_is_known_to_interrupt_only_by_a_static_interrupt(registry):
    registry.graphs.register("static", adapt(routed().compile(interrupt_before=["ask"])))
    registry.graphs.register("dynamic", adapt(routed().compile()))
    found = [registry.graphs.describe(name).metadata.graph["can_interrupt"] for name in ("static", "dynamic")]
    assert found == [True, None]


async def test_context_is_built_for_the_caller(shared):
    @dataclass
    class Context:
        key: str

    def node(state, runtime: Runtime):
        return {"log": [runtime.context.key]}

    context = providers.Factory(Context, Ref("credential:key"))
    shared.graphs.register("flow", adapt(single(node).compile(), context=context))
    assert [(await invoke(shared, who))["log"] for who in (ANN, OTHERS[0])] == [["acme-key-123"], ["globex-key-456"]]


async def test_configs_convert_both_ways(shared):
    def node(state, config: RunnableConfig):
        assert from_runnable_config(config) is shared.config
        with pytest.raises(ScopeError, match="another tenant"):
            from_runnable_config(config, tenant="globex")
        return {"log": [config["configurable"][name] for name in ("thread_id", "region", "tone")] + config["tags"]}

    shared.graphs.register("flow", adapt(single(node).compile()))
    foreign = {"tags": ["vip"], "configurable": {"thread_id": 7, "tone": "dry", "checkpoint_id": "x"}}
    parent = from_runnable_config(foreign, tenant="acme")
    assert (parent.tenant, parent.configurable) == ("acme", {"tone": "dry"})
    assert await invoke(shared, {"parent": parent}) == {"log": ["7", "eu", "dry", "vip"]}


async def test_mistakes_are_named(shared):
    with pytest.raises(InvalidDefinition, match="compile"):
        adapt(routed())
    with pytest.raises(InvalidDefinition, match="a name in stores"):
        adapt(routed().compile(), checkpointer=InMemorySaver())
    with pytest.raises(InvalidDefinition, match="store_scope"):
        adapt(routed().compile(), store_scope="all")
    shared.stores.register("db", InMemoryStore())
    shared.graphs.register("wrong", adapt(routed().compile(), checkpointer="db"))
    with pytest.raises(TypeMismatch, match="not a BaseCheckpointSaver"):
        await invoke(shared, ANN, name="wrong")
    shared.graphs.register("flow", adapt(routed().compile(InMemorySaver())))
    with pytest.raises(ScopeError, match="thread_id"):
        await invoke(shared, {"tenant": "acme"})


def test_importing_without_langgraph_says_what_to_install():
    code = "import sys; sys.modules['langgraph'] = None; import agentroster.integrations.langgraph"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert 'install "agentroster[langgraph]"' in result.stderr


async def test_sync_nodes_routers_and_tasks_take_no_thread_from_the_pool_that_all_tenants_share(shared):
    def note(state):
        names.append(threading.current_thread().name)

    def route(state):
        note(state)
        return "second"

    async def second(state):
        await task(note)(state)

    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(thread_name_prefix="everyone"))
    builder = StateGraph(dict).add_node(note).add_node(second).add_edge(START, "note")
    graph = builder.add_conditional_edges("note", route).compile()
    shared.graphs.register("where", adapt(graph))
    names = []
    async with shared.run(tenant="acme"):
        await shared.graphs.invoke("where", {})
    await graph.ainvoke({})
    assert [name.startswith("everyone") for name in names] == [False] * 3 + [True] * 3
