"""The three ways to listen, their queues, and what happens when they fail."""

import gc
import threading
import weakref

import anyio
import blinker
import pytest
from dependency_injector import providers

from agentroster import Component, Components, EventFilter, Ref, Registry, RegistryContainer, RunConfig, Tenant
from agentroster.errors import EventQueueFull, InvalidDefinition, ListenerFailed, ScopeError

pytestmark = pytest.mark.anyio
MINE = EventFilter(kinds=["my.*"])


def numbers(events):
    return [event.payload["n"] for event in events]


def emit(registry, *ns):
    for n in ns:
        registry.emit("my.event", payload={"n": n})


async def rest_of(subscription):
    subscription.close()
    return [event async for event in subscription]


def test_signals_are_blinkers_ordered_strong_and_filtered_by_sender(registry):
    heard, signal = [], registry.events.signal("my.event")
    assert isinstance(signal, blinker.Signal)
    assert signal is registry.events.signal("my.event") is not Registry().events.signal("my.event")
    for number in range(20):
        only = {"sender": "tool:Refund"} if number % 2 else {}
        signal.connect(lambda sender, event, number=number: heard.append((number, sender)), **only)
    gc.collect()
    registry.emit("my.event", "tool:refund@2")
    assert heard == [(number, "tool:refund") for number in range(20)]
    heard.clear()
    registry.emit("my.event", "tool:other")
    assert heard == [(number, "tool:other") for number in range(0, 20, 2)]


def test_blinkers_own_methods_work_and_patterns_too(registry):
    heard, signal = [], registry.events.signal("my.*")
    with signal.connected_to(lambda sender, event: heard.append(event)):
        emit(registry, 1)
        with signal.muted():
            emit(registry, 2)
    emit(registry, 3)
    assert numbers(heard) == [1]
    with pytest.raises(TypeError, match=r"listeners\.register"):
        signal.connect(anyio.sleep)


def test_a_signal_forgets_a_receiver_by_sender_and_a_weak_one_when_it_is_gone(registry):
    class Ear(list):
        def hear(self, sender, event):
            self.append(sender)

    signal, kept, weak, changes = registry.events.signal("my.event"), Ear(), Ear(), []
    signal.receiver_disconnected.connect(lambda signal, **details: changes.append(details["sender"]), weak=False)
    for sender in ("tool:a", "tool:b"):
        signal.connect(kept.hear, sender)
    signal.connect(weak.hear, "tool:c", weak=True)
    signal.disconnect(kept.hear, "tool:a")
    for name in "abc":
        registry.emit("my.event", f"tool:{name}")
    assert (kept, weak, changes) == (["tool:b"], ["tool:c"], ["tool:a"])
    del weak
    assert [signal.has_receivers_for(f"tool:{name}") for name in "abc"] == [False, True, False]
    signal.disconnect(kept.hear, "tool:b")
    assert signal.receivers == {}


def test_receivers_can_come_and_go_in_another_thread_while_events_are_sent(registry):
    heard, signal, done = [], registry.events.signal("my.event"), threading.Event()
    signal.connect(lambda sender, event: heard.append(1))

    def churn():
        while not done.is_set():
            signal.disconnect(signal.connect(lambda sender, event: None))

    (thread := threading.Thread(target=churn)).start()
    try:
        emit(registry, *range(500))
    finally:
        done.set()
        thread.join()
    assert (len(heard), registry.events.failures) == (500, 0)


def test_a_signal_hears_every_tenant_so_inside_a_run_it_takes_root(shared):
    with shared.run(tenant="acme") as run:
        for events in (shared.events, run.events):
            with pytest.raises(ScopeError, match=r"registry\.root\.events"):
                events.signal("my.event")
        assert shared.root.events.signal("my.event")


def test_listeners_add_up_and_each_hears_only_its_own_scope():
    app, acme, run = [], [], []
    listeners = {"audit": Component(acme.append, filter=MINE)}
    registry = Registry(tenants={"acme": Tenant(listeners=listeners), "globex": Tenant()})
    registry.listeners.register("audit", app.append, filter=MINE)
    emit(registry, 0)
    with registry.run(tenant="acme", listeners={"audit": Component(run.append, filter=MINE)}):
        emit(registry, 1)
        with registry.run():
            emit(registry, 2)
        with registry.run(tenant="globex"):
            emit(registry, 3)
        with registry.run(user="other"):
            emit(registry, 4)
    assert [numbers(events) for events in (app, acme, run)] == [[0, 1, 2, 3, 4], [1, 2, 4], [1, 2]]
    with pytest.raises(InvalidDefinition, match="cannot filter 'listeners'"):
        Tenant(deny={"listeners": ["audit"]})


def test_a_listener_is_built_once_in_the_scope_that_declares_it():
    built = []

    def make(key):
        built.append(key)
        return lambda event: None

    class App(RegistryContainer):
        credentials = Components(key="app")
        listeners = Components(audit=providers.Factory(make, credentials["key"]))
        tenants = providers.Object(
            {
                "acme": Tenant(
                    credentials={"key": "acme"}, listeners={"own": providers.Factory(make, credentials["key"])}
                )
            }
        )

    registry = App().registry()
    for _ in range(2):
        with registry.run(tenant="acme", credentials={"key": "run"}):
            emit(registry, 1)
    assert (built, registry.events.failures) == (["app", "acme"], 0)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_runs_listener_hears_the_end_before_its_own_teardown(registry, is_async):
    log = []

    def open_log(config: RunConfig):
        async def later(event):
            await anyio.sleep(0.001)
            log.append(event.kind)

        yield later if is_async else lambda event: log.append(event.kind)
        log.append("closed")

    async with registry, registry.run(listeners={"log": providers.Factory(open_log)}):
        pass
    assert log == ["run.started", "run.completed", "closed"]


def test_a_fake_listener_takes_the_real_ones_place_and_filter(registry, hear):
    real, fake = hear(registry, filter=MINE), []
    with registry.override(listeners={"ear": fake.append}), registry.run():
        emit(registry, 1)
    emit(registry, 2)
    assert (numbers(fake), numbers(real)) == ([1], [2])


def test_a_listeners_descriptor_shows_its_filter(registry):
    registry.listeners.register("x", lambda event: None, filter=EventFilter(kinds=["tool.*"], min_level="warn"))
    shown = registry.listeners.describe("x").metadata.filter
    assert (shown["kinds"], shown["min_level"]) == (["tool.*"], "warn")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [1, 2, 3, 4]),
        ({"min_level": "trace"}, [0, 1, 2, 3, 4]),
        ({"min_level": "warn"}, [2]),
        ({"kinds": "my.b"}, [2]),
        ({"kinds": []}, []),
        ({"component_kinds": ["tools"]}, [1]),
        ({"component_names": ["CRM/Search"]}, [1, 2]),
        ({"tenant": "globex"}, [4]),
        ({"thread_id": "t"}, [1, 2, 3]),
        ({"tags": ["x", "y"]}, [2, 3]),
        ({"run_id": "child"}, [2, 3]),
    ],
)
def test_filters_select_alike_live_and_stored(shared, hear, fields, expected):
    everything = hear(shared, "everything", filter=EventFilter(min_level="trace"))
    with shared.run(tenant="acme", thread_id="t", tags=["x"]) as root, shared.run(tags=["y"]) as child:
        filter = EventFilter(**{**fields, **({"run_id": child.config.run_id} if "run_id" in fields else {})})
        live = hear(shared.root, filter=filter)
        root.emit("my.a", None, {"n": 0}, level="trace")
        root.emit("my.a", "tool:crm/search@2", {"n": 1})
        child.emit("my.b", "agent:crm/search", {"n": 2}, level="error")
        with shared.run(), shared.run():
            emit(shared, 3)
        with shared.run(tenant="globex"):
            emit(shared, 4)
    for events in (live, filter.select(everything)):
        assert numbers(event for event in events if "n" in event.payload) == expected


async def test_two_runs_stream_at_once_and_each_subscriber_gets_its_own_deltas(shared):
    got = {}

    async def request(name):
        async with (
            shared.run(tenant="acme"),
            shared.events.subscribe(EventFilter("model.delta"), content=True) as events,
        ):
            for number in range(3):
                async with shared.run():
                    await shared.aemit("model.delta", "model:fast", f"{name}{number}")
                got.setdefault(name, []).append((await anext(events)).payload["delta"])
            assert await rest_of(events) == []

    async with anyio.create_task_group() as group:
        for name in "ab":
            group.start_soon(request, name)
    assert got == {"a": ["a0", "a1", "a2"], "b": ["b0", "b1", "b2"]}


async def test_a_subscription_hears_its_root_run_its_tenant_or_outside_a_run_everything(shared):
    async with shared.events.subscribe(MINE) as everything, shared.run(tenant="acme"):
        async with (
            shared.events.subscribe(MINE, scope="tenant") as tenant,
            shared.events.subscribe(EventFilter("my.*", tenant="globex")) as nosy,
        ):
            for number, name in enumerate(["acme", "globex"]):
                with shared.run(tenant=name, parent=None):
                    emit(shared, number)
    assert [numbers(await rest_of(each)) for each in (everything, tenant, nosy)] == [[0, 1], [0], []]
    with shared.run(), pytest.raises(ScopeError, match="needs a tenant"):
        await shared.events.subscribe(scope="tenant").__aenter__()


async def test_outside_a_run_every_tenants_content_takes_root(shared):
    with pytest.raises(ScopeError, match=r"registry\.root\.events"):
        await shared.events.subscribe(content=True).__aenter__()
    async with shared.root.events.subscribe(MINE, content=True) as events:
        with shared.run(tenant="acme"):
            emit(shared, 1)
    assert numbers(await rest_of(events)) == [1]


async def test_a_subscription_entered_in_a_run_hears_only_that_run_and_ends_with_it(shared):
    subscription = shared.events.subscribe(content=True)
    async with shared.run(tenant="acme"):
        events = await subscription.__aenter__()
        with shared.run(tenant="globex"):
            emit(shared, 1)
    with anyio.fail_after(5):
        assert [event.kind async for event in events] == ["run.completed"]


async def test_a_worker_threads_event_wakes_a_subscriber(registry):
    async with registry.events.subscribe(MINE) as events, anyio.create_task_group() as group:
        group.start_soon(anyio.to_thread.run_sync, emit, registry, 1)
        with anyio.fail_after(5):
            assert (await anext(events)).payload == {"n": 1}


@pytest.mark.parametrize(("overflow", "kept"), [("drop_oldest", [3, 4]), ("drop_newest", [0, 1]), ("block", [0, 1])])
async def test_a_sync_emit_never_waits_and_drops_are_counted(registry, overflow, kept):
    async with registry.events.subscribe(MINE, buffer=2, overflow=overflow) as events:
        emit(registry, *range(5))
    assert (numbers(await rest_of(events)), events.dropped, registry.events.dropped) == (kept, 3, 3)


async def test_fail_stops_the_subscriber_and_not_the_run(registry):
    async with registry.events.subscribe(MINE, buffer=2, overflow="fail") as events:
        emit(registry, *range(3))
        assert numbers([await anext(events), await anext(events)]) == [0, 1]
        emit(registry, 3)
        with pytest.raises(EventQueueFull):
            await anext(events)
    assert events.dropped == 2


@pytest.mark.parametrize("how", ["aemit", "tool", "agent"])
async def test_block_makes_the_emitter_wait_for_room(registry, how):
    registry.tools.register("x", anyio.lowlevel.checkpoint)
    registry.agents.register("x", anyio.sleep)
    steps = {
        "aemit": lambda: registry.aemit("my.event"),
        "tool": lambda: registry.tools.invoke("x"),
        "agent": lambda: registry.agents.invoke("x", 0),
    }
    done = []

    async def work():
        for number in range(5):
            await steps[how]()
            done.append(number)
        events.close()

    async with registry.events.subscribe(buffer=1, overflow="block") as events, anyio.create_task_group() as group:
        group.start_soon(work)
        await anyio.wait_all_tasks_blocked()
        assert len(done) <= 1
        heard = [event async for event in events]
    assert (len(heard), events.dropped) == (5 if how == "aemit" else 20, 0)


async def test_a_blocked_emitter_can_be_cancelled_and_its_span_still_ends(registry, hear):
    registry.tools.register("x", pytest.fail)
    heard = hear(registry, filter=EventFilter("tool.*"))
    async with registry.events.subscribe(EventFilter(["my.*", "tool.*"]), buffer=1, overflow="block") as events:
        emit(registry, 0)
        async with anyio.create_task_group() as group:
            group.start_soon(registry.tools.invoke, "x")
            await anyio.wait_all_tasks_blocked()
            group.cancel_scope.cancel()
    assert ([event.kind for event in heard], events.dropped) == (["tool.started", "tool.failed"], 2)


async def test_an_async_listener_gets_events_in_order_outside_any_run_and_is_drained_at_close(shared):
    heard = []

    async def slow(event):
        await anyio.sleep(0.001)
        with pytest.raises(ScopeError, match="outside any run"):
            shared.tools.list()
        heard.append(event.payload["n"])

    shared.listeners.register("slow", slow, filter=MINE)
    emit(shared, 0)
    async with shared:
        async with shared.run(tenant="acme"):
            emit(shared, 1)
            await anyio.to_thread.run_sync(emit, shared, 2)
        async with shared.events.subscribe(MINE) as events:
            await shared.aclose()
            assert [event async for event in events] == []
    assert heard == [0, 1, 2]


def test_an_async_listener_that_never_ran_is_reported(registry, caplog):
    with registry:
        registry.listeners.register("x", anyio.sleep, filter=MINE)
        emit(registry, 1)
    assert (registry.events.dropped, "needs `async with registry`" in caplog.text) == (1, True)


async def test_with_a_listeners_back_end_down_runs_go_on_memory_is_flat_and_drops_are_counted():
    registry, alive = Registry(drain_timeout=0.01), weakref.WeakSet()

    async def stalled(event):
        await anyio.sleep_forever()

    registry.listeners.register("stalled", stalled, filter=EventFilter("run.*"), buffer=10, overflow="drop_oldest")
    registry.listeners.register("count", lambda event: alive.add(event.run), filter=EventFilter("run.*"))
    async with registry:
        for _ in range(500):
            async with registry.run():
                await anyio.lowlevel.checkpoint()
        gc.collect()
        assert (len(alive) <= 11, registry.events.dropped) == (True, 989)
    await anyio.wait_all_tasks_blocked()
    assert registry.events.dropped == 1000


async def test_a_runs_stalled_listener_is_given_up_after_the_run():
    registry, cancelled = Registry(drain_timeout=0.01), anyio.Event()

    async def stalled(event):
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    async with registry:
        async with registry.run(listeners={"stalled": stalled}):
            pass
        with anyio.fail_after(5):
            await cancelled.wait()
    assert registry.events.dropped == 2


async def test_an_async_listener_with_block_loses_nothing_and_with_fail_says_so(registry, hear):
    heard, failures = [], hear(registry, filter=EventFilter("listener.failed"))

    async def slow(event):
        await anyio.sleep(0.001)
        heard.append(event)

    async with registry:
        registry.listeners.register("blocks", slow, filter=MINE, buffer=1, overflow="block")
        registry.listeners.register("fails", slow, filter=EventFilter("other"), buffer=1, overflow="fail")
        for n in range(10):
            await registry.aemit("my.event", payload={"n": n})
        for _ in range(5):
            registry.emit("other")
    assert numbers(event for event in heard if event.payload) == list(range(10))
    assert [(event.component, event.payload["error"]) for event in failures] == [("listener:fails", "EventQueueFull")]


@pytest.mark.parametrize("way", ["signal", "sync", "async", "factory"])
async def test_a_failing_receiver_stops_nobody_and_causes_no_loop(registry, hear, caplog, way):
    def broken(*args, **kwargs):
        raise OSError("https://logs.test/?key=s3cret")

    async def broken_later(event):
        broken()

    filter = EventFilter(["my.*", "listener.failed"])
    if way == "signal":
        for kind in filter.kinds:
            registry.events.signal(kind).connect(broken)
    else:
        source = {"sync": broken, "async": broken_later, "factory": providers.Factory(broken)}[way]
        registry.listeners.register("broken", source, filter=filter)
    events = hear(registry, filter=filter, content=True)
    async with registry, registry.run():
        emit(registry, 1)
    assert [event.kind for event in events] == ["my.event", "listener.failed"]
    assert (events[1].payload["error"], events[1].payload["event_kind"]) == ("OSError", "my.event")
    assert "OSError" in caplog.text
    assert "s3cret" not in caplog.text + events[1].model_dump_json()


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_listener_does_not_hear_what_it_emits(registry, hear, is_async):
    async def echo(event):
        emit(registry, 2)

    events = hear(registry, filter=MINE)
    registry.listeners.register("echo", echo if is_async else lambda event: emit(registry, 2), filter=MINE)
    async with registry:
        emit(registry, 1)
    assert numbers(events) == [1, 2]


@pytest.mark.parametrize("kind", ["run.started", "tool.started", "tool.completed", "run.completed"])
async def test_a_required_listener_fails_the_run_even_if_the_error_is_caught(registry, hear, kind):
    ran = []
    registry.tools.register("refund", lambda: ran.append(1))
    registry.listeners.register("audit", lambda event: 1 / 0, filter=EventFilter(kind), required=True)
    events = hear(registry, filter=EventFilter(["run.*", "tool.*"]))
    with pytest.raises(ListenerFailed, match=f'"audit".*{kind}'):
        async with registry.run():
            try:  # noqa: SIM105
                await registry.tools.invoke("refund")
            except ListenerFailed:
                pass
    assert bool(ran) == kind.endswith("completed")
    assert sum(1 if event.kind.endswith("started") else -1 for event in events) == 0


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (anyio.sleep, {"required": True}, "must be sync"),
        ("text", {}, "must be callable"),
        (dict, {}, "Register an instance"),
        (print, {"content": "false"}, "True or False"),
        (print, {"overflow": "drop"}, "drop_oldest"),
        (print, {"buffer": 0}, "at least 1"),
    ],
)
def test_a_listener_that_cannot_work_is_refused(registry, source, options, message):
    with pytest.raises(InvalidDefinition, match=message):
        registry.listeners.register("x", source, **options)


def test_the_log_has_the_registrys_own_explanation(registry, caplog):
    registry.listeners.register("x", lambda event: anyio.sleep(0))
    assert "Declare it with `async def`" in caplog.text


def test_a_continued_run_fails_without_the_listener_that_it_had(registry):
    with registry.run(listeners={"audit": providers.Factory(lambda key: print, Ref("credential:absent"))}) as run:
        config = RunConfig.from_json(run.config.to_json())
    with pytest.raises(ListenerFailed, match=r'run\(listeners=\{"audit"'), registry.run(parent=config):
        pass
