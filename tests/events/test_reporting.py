"""Which events the registry emits, and where they belong."""

import contextlib
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from dependency_injector import providers
from pydantic import ValidationError

from agentroster import EventFilter, ObservedStore, RegistryEvent, RunConfig
from agentroster.errors import ComponentNotFound
from agentroster.events import RunTree, StreamedText

pytestmark = pytest.mark.anyio


def kinds(events):
    return [event.kind for event in events]


def test_changes_to_the_registry_are_events(registry, hear):
    events = hear(registry)
    registry.tools.register("a", print)
    registry.tools.register("a", len, replace=True)
    registry.models.register("new", "handle")
    registry.models.alias("old", "new", reason="renamed")
    registry.models.get("old")
    registry.models.remove("new")
    registry.validate()
    registry.listeners.register("other", lambda event: None)
    registry.listeners.remove("other")
    assert [f"{event.kind} {event.component}" for event in events] == [
        "registry.component_registered tool:a",
        "tool.registered tool:a",
        "registry.component_replaced tool:a",
        "tool.registered tool:a",
        "registry.component_registered model:new",
        "model.registered model:new",
        "model.alias_registered model:new",
        "registry.alias_resolved model:new",
        "registry.component_removed model:new",
        "registry.validation_failed None",
        "registry.component_registered listener:other",
        "listener.registered listener:other",
        "registry.component_removed listener:other",
        "listener.removed listener:other",
    ]


def test_lookups_are_traced_for_those_who_ask(registry, hear):
    registry.stores.register_factory("db", dict, lifetime="app")
    usual, traced = hear(registry, "usual"), hear(registry, filter=EventFilter(kinds="registry.*", min_level="trace"))
    usual.clear()
    registry.stores.get("db")
    registry.stores.get("db")
    registry.resolve("store:db")
    with pytest.raises(ComponentNotFound):
        registry.stores.get("absent")
    lookup = ["lookup_started", "lookup_completed"]
    assert [kind.removeprefix("registry.") for kind in kinds(traced)] == [
        *["lookup_started", "instantiate_started", "instantiate_completed", "lookup_completed"],
        *[*lookup, "resolve_started", "resolve_completed", *lookup],
    ]
    assert (traced[2].payload["shared_by"], traced[-1].payload["error"], usual) == ("app", "ComponentNotFound", [])


async def test_an_envelope_says_who_did_what_under_which_parent(shared, hear):
    shared.tools.register("work", lambda: shared.emit("tool.progress", "tool:work", {"percent": 50}))
    shared.agents.register("support", lambda input: anyio.from_thread.run(shared.tools.invoke, "work"))
    events = hear(shared)
    async with shared.run(
        tenant="acme", user="u", thread_id="t", tags=["a"], local_tags=["b"], metadata={"c": 1}
    ) as run:
        await shared.agents.invoke("support", "hello")
    assert kinds(events) == [
        *["run.started", "agent.started", "tool.started", "tool.progress"],
        *["tool.completed", "agent.completed", "run.completed"],
    ]
    root, agent, tool = events[:3]
    assert [event.parent for event in events] == [None, root.id, agent.id, tool.id, tool.id, agent.id, root.id]
    assert (agent.run.parent_run_id, tool.run.run_id) == (run.config.run_id, agent.run.run_id)
    assert {(e.tenant, e.user, e.run.thread_id, e.run.root_run_id, e.metadata["c"]) for e in events} == {
        ("acme", "u", "t", run.config.run_id, 1)
    }
    assert (root.tags, agent.tags, events[3].level, events[3].payload) == (("a", "b"), ("a",), "debug", {"percent": 50})
    assert all(RegistryEvent.model_validate_json(event.model_dump_json()) == event for event in events)
    with pytest.raises(ValidationError):
        root.kind = "other"
    with pytest.raises(TypeError):
        agent.payload["input"]["size"] = 0


@pytest.mark.parametrize("view", ["tools", "agents", "graphs"])
@pytest.mark.parametrize("ending", ["returns", "raises", "cancelled", "cannot be built"])
async def test_every_started_gets_exactly_one_end(registry, hear, view, ending):
    async def work(input=None):
        if ending == "cancelled":
            scope.cancel()
            await anyio.sleep_forever()
        return 1 / (ending == "returns")

    view = getattr(registry, view)
    view.register("work", providers.Factory(lambda: 1 / 0) if ending == "cannot be built" else work)
    events = hear(registry)
    try:
        with anyio.CancelScope() as scope:
            await view.invoke("work")
    except ZeroDivisionError:
        assert ending in ("raises", "cannot be built")
    end = "completed" if ending == "returns" else "failed"
    assert kinds(events) == ["run.started", f"{view.kind}.started", f"{view.kind}.{end}", f"run.{end}"]
    assert events[2].payload.get("cancelled", False) == (ending == "cancelled")


def test_a_run_whose_teardown_fails_has_failed(registry, hear, ledger):
    registry.stores.register_factory("session", ledger.sync("session", OSError()))
    events = hear(registry)
    with pytest.RaisesGroup(OSError), registry.run():
        registry.stores.get("session")
    assert (kinds(events), events[-1].payload["error"]) == (["run.started", "run.failed"], "OSError")


def test_spans_nest_carry_payloads_and_end_even_after_their_run(registry, hear):
    events = hear(registry)
    with registry.run():
        with registry.span("graph:flow", {"node": "a"}, kind="graph.node"), registry.span("model:fast") as span:
            span.payload["usage"] = {"input_tokens": 3}
        late = registry.span("tool:stray").__enter__()
    late.__exit__(None, None, None)
    assert RunTree(events).text(times=False).splitlines() == [
        "run completed",
        "├─ graph.node graph:flow a completed",
        "│  └─ model:fast completed cost unknown",
        "└─ tool:stray completed",
    ]
    assert events[3].payload == {"usage": {"input_tokens": 3}}


@pytest.mark.parametrize(("names", "by_span"), [("ab", False), ("aa", True)])
def test_generators_that_hold_spans_keep_their_own_events_and_leave_nothing_current(registry, hear, names, by_span):
    def stream(name, text):
        with registry.span(f"model:{name}") as span:
            for _ in range(2):
                yield span.emit("model.delta", text) if by_span else registry.emit("model.delta", f"model:{name}", text)

    events = hear(registry, content=True)
    with registry.run() as run:
        list(itertools.zip_longest(*map(stream, names, "xy")))
        registry.emit("my.event")
    assert list(StreamedText(events).by_span.values()) == ["xx", "yy"]
    assert events[-2].parent == run.config.run_id


def test_a_run_emits_from_a_thread_without_the_context(shared, hear):
    events = hear(shared, filter=EventFilter(kinds=["my.*"]))
    with shared.run(tenant="acme") as run, ThreadPoolExecutor(1) as pool:
        pool.submit(run.emit, "my.event").result()
    assert [(event.tenant, event.parent) for event in events] == [("acme", run.config.run_id)]


def test_an_event_that_nobody_hears_is_never_built(registry, hear):
    class Payload(dict):
        def items(self):
            pytest.fail("the payload was read")

    hear(registry, filter=EventFilter(kinds=["tool.*"], component_names=["other"]))
    registry.events.signal("model.delta").connect(pytest.fail, sender="model:other")
    with registry.run():
        for kind, component in (("my.event", None), ("tool.progress", "tool:x"), ("model.delta", "model:x")):
            registry.emit(kind, component, Payload())
    assert registry.events.failures == 0


def test_emitting_in_a_factory_does_not_stop_it_being_shared(shared):
    shared.listeners.register("nosy", lambda event: shared.config.user)
    shared.stores.register_factory("x", lambda: shared.emit("my.event") or object(), lifetime="app")
    with shared.run(tenant="acme") as acme, shared.run(tenant="globex") as globex:
        assert acme.stores["x"] is globex.stores["x"]


def test_a_continued_run_joins_the_same_tree(registry, hear):
    events = hear(registry)
    with registry.run() as run:
        text = run.config.to_json()
    with registry.run(parent=RunConfig.from_json(text)):
        pass
    assert RunTree(events).text(times=False) == "run completed\n└─ run completed"


async def test_200_parallel_runs_give_200_correct_trees_from_json_alone(shared):
    lines = []

    def work(number: int):
        shared.emit("tool.progress", "tool:work", {"number": number})

    async def helper(number):
        async with anyio.create_task_group() as group:
            for _ in range(2):
                group.start_soon(shared.tools.invoke, "work", {"number": number})

    async def support(number):
        await shared.tools.invoke("work", {"number": number})
        await shared.agents.invoke("helper", number)

    async def request(number):
        async with shared.run(tenant=["acme", "globex"][number % 2], user=str(number)):
            await shared.agents.invoke("support", number)

    shared.tools.register(work)
    shared.agents.register(helper)
    shared.agents.register(support)
    shared.listeners.register("log", lambda event: lines.append(event.model_dump_json()))
    async with anyio.create_task_group() as group:
        for number in range(200):
            group.start_soon(request, number)
    random.Random(0).shuffle(lines)
    roots = RunTree(map(RegistryEvent.model_validate_json, lines)).roots
    assert sorted(int(root.started.user) for root in roots) == list(range(200))
    for root in roots:
        number = int(root.started.user)
        assert root.text(times=False).splitlines() == [
            f"run tenant={['acme', 'globex'][number % 2]} user={number} completed",
            "└─ agent:support completed",
            "   ├─ tool:work completed",
            "   │  └─ tool.progress",
            "   └─ agent:helper completed",
            "      ├─ tool:work completed",
            "      │  └─ tool.progress",
            "      └─ tool:work completed",
            "         └─ tool.progress",
        ]
        progress = [event for node in root.walk() for event in node.events if event.kind == "tool.progress"]
        assert [event.payload["number"] for event in progress] == [number] * 3


async def test_an_observed_store_reports_reads_writes_and_failures(registry, hear):
    class Memory(dict):
        async def aget(self, key):
            return self[key]

        def remember(self, key):
            self[key] = True

        def describe(self):
            return "not a read or a write"

    registry.stores.register("memory", providers.Factory(ObservedStore, Memory(), writes=["remember"]), lifetime="app")
    events = hear(registry, filter=EventFilter(kinds=["store.*"]))
    store = registry.stores.get("memory", Memory)
    store["a"] = "private"
    store.remember("b")
    assert (await store.aget("a"), "b" in store, len(store), store.describe()[:3]) == ("private", True, 2, "not")
    with pytest.raises(KeyError):
        await store.aget("absent")
    assert [(event.kind, event.payload["operation"]) for event in events] == [
        *[("store.write", "__setitem__"), ("store.write", "remember")],
        *[("store.read", "aget"), ("store.read", "__contains__"), ("store.failed", "aget")],
    ]
    assert not any("private" in event.model_dump_json() for event in events)


def test_an_observed_store_can_be_entered_and_reports_a_stream_that_fails(registry, hear):
    class Index(contextlib.AbstractContextManager):
        def __exit__(self, *details): ...

        def search(self):
            yield 1
            raise OSError

    registry.stores.register("index", providers.Factory(ObservedStore, Index()))
    events = hear(registry, filter=EventFilter(kinds=["store.*"]))
    with registry.stores["index"] as index, pytest.raises(OSError):
        list(index.search())
    assert kinds(events) == ["store.read", "store.failed"]
