"""An async listener under its default settings: what it never loses, and whom it never holds up."""

import asyncio
import gc
import itertools
import threading
import weakref

import anyio
import anyio.lowlevel
import pytest
from dependency_injector import providers

from agentroster import Component, EventFilter, Registry, Tenant
from agentroster.events.backlog import Backlog, Progress

pytestmark = pytest.mark.anyio
MINE = EventFilter(kinds=["my.*"])


class Ear:
    """Hears an event each time that the loop turns, unless its gate is shut."""

    def __init__(self, *, shut=False):
        self.heard, self.gate = [], anyio.Event()
        if not shut:
            self.gate.set()

    async def __call__(self, event):
        await self.gate.wait()
        self.heard.append((event.tenant, event.payload.get("n")))

    def of(self, tenant):
        return [n for whose, n in self.heard if whose == tenant]


def emit(registry, count):
    for n in range(count):
        registry.emit("my.event", payload={"n": n})


async def aemit(registry, count):
    for n in range(count):
        await registry.aemit("my.event", payload={"n": n})


async def test_a_burst_of_calls_loses_nothing(registry):
    async def refund():
        pass

    registry.tools.register(refund)
    registry.listeners.register("ear", ear := Ear(), filter=EventFilter(["run.*", "tool.*"]))
    async with registry, anyio.create_task_group() as group:
        for _ in range(500):
            group.start_soon(registry.tools.invoke, "refund")
    assert (len(ear.heard), registry.events.dropped) == (2000, 0)


async def test_a_sync_burst_on_the_loop_loses_nothing_even_before_the_registry_is_entered(registry):
    registry.listeners.register("ear", ear := Ear(), filter=MINE, buffer=10)
    emit(registry, 400)
    async with registry:
        emit(registry, 400)
    assert ear.of(None) == [*range(400), *range(400)]


@pytest.mark.parametrize("where", ["task", "thread", "another loop"])
async def test_an_emitter_that_can_wait_is_paced_however_much_it_emits(registry, where):
    registry.listeners.register("ear", ear := Ear(), filter=MINE, buffer=2)
    async with registry:
        if where == "task":
            await aemit(registry, 600)
        elif where == "thread":
            await anyio.to_thread.run_sync(emit, registry, 600)
        else:
            await anyio.to_thread.run_sync(anyio.run, aemit, registry, 600)
        assert len(ear.heard) > 550
    assert (ear.of(None), registry.events.dropped) == (list(range(600)), 0)


async def test_an_emitter_that_is_cancelled_while_it_waits_loses_nothing(registry):
    registry.listeners.register("ear", ear := Ear(shut=True), filter=MINE, buffer=2)
    async with registry:
        async with anyio.create_task_group() as group:
            group.start_soon(aemit, registry, 10)
            await anyio.wait_all_tasks_blocked()
            group.cancel_scope.cancel()
        ear.gate.set()
    assert (ear.of(None), registry.events.dropped) == ([0, 1, 2, 3], 0)  # one in hand, two queued, one waiting


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_listener_that_awaits_something_cancelled_fails_on_that_event_alone(registry):
    heard = []

    async def listener(event):
        if event.payload["n"] == 1:
            (future := asyncio.Future()).cancel()
            await future
        heard.append(event.payload["n"])

    registry.listeners.register(listener, filter=MINE)
    async with registry:
        emit(registry, 4)
    assert (heard, registry.events.failures, registry.events.dropped) == ([0, 2, 3], 1, 0)


@pytest.mark.parametrize("whose", ["app", "run"])
async def test_a_slow_listener_may_take_longer_than_drain_timeout_to_finish(whose):
    registry, heard = Registry(drain_timeout=0.2), []

    async def slow(event):
        await anyio.sleep(0.01)
        heard.append(event)

    listeners = {"slow": Component(slow, filter=MINE)}
    if whose == "app":
        registry.listeners.register("slow", listeners.pop("slow"))
    async with registry, registry.run(listeners=listeners):
        emit(registry, 50)
    assert (len(heard), registry.events.dropped) == (50, 0)


async def test_a_cancelled_close_stops_waiting_and_still_closes_instances(ledger, caplog):
    registry = Registry(drain_timeout=0.05)

    async def slow(event):
        await anyio.sleep(0.01)

    registry.listeners.register("slow", slow, filter=MINE)
    registry.stores.register("db", providers.Factory(ledger.sync("db")), lifetime="app")
    with anyio.CancelScope() as scope:
        async with registry:
            registry.stores.get("db")
            emit(registry, 5000)
            scope.cancel()
    assert (ledger.closed, registry.events.dropped > 4000) == (["db"], True)
    assert 'listener "slow" dropped an event, as closing was cancelled' in caplog.text


async def test_one_tenants_burst_neither_goes_before_anothers_events_nor_pushes_them_out(shared, caplog):
    shared.listeners.register("ear", ear := Ear(shut=True), filter=MINE, buffer=5)
    async with shared:
        with shared.run(tenant="acme"):
            emit(shared, 1000)
        with shared.run(tenant="globex"):
            emit(shared, 5)
        ear.gate.set()
    assert ear.of("globex") == list(range(5))
    assert ear.heard.index(("globex", 4)) < 10
    assert (len(ear.heard), shared.events.dropped) == (500, 505)
    assert 'listener "ear" dropped an event, as it is 500 events behind' in caplog.text


async def test_only_the_tenant_that_is_behind_waits(shared):
    shared.listeners.register("ear", ear := Ear(shut=True), filter=MINE, buffer=5)
    done = []

    async def request(tenant, count):
        async with shared.run(tenant=tenant):
            await aemit(shared, count)
        done.append(tenant)

    async with shared, anyio.create_task_group() as group:
        group.start_soon(request, "acme", 50)
        await anyio.wait_all_tasks_blocked()
        await request("globex", 5)
        assert done == ["globex"]
        ear.gate.set()
    assert (len(ear.heard), shared.events.dropped) == (55, 0)


@pytest.mark.parametrize("trouble", ["hangs", "times out", "is slow"])
async def test_one_tenants_slow_events_cost_another_none_of_its_own(monkeypatch, trouble):
    monkeypatch.setattr("agentroster.events.backlog.PATIENCE", 0.05)
    registry = Registry({"acme": Tenant(), "globex": Tenant()}, drain_timeout=0.05)
    ear, has_recovered, in_hand = Ear(), anyio.Event(), []

    async def bill(event):
        in_hand.append(event.tenant)
        assert in_hand.count(event.tenant) == 1
        with anyio.move_on_after(1000 if trouble == "hangs" else 0.02):
            if event.tenant == "acme":
                await has_recovered.wait()
        in_hand.remove(event.tenant)
        if event.tenant == "acme" and trouble == "times out":
            raise TimeoutError
        await ear(event)

    registry.listeners.register("bill", bill, filter=MINE, buffer=5)
    async with registry:
        with registry.run(tenant="acme"):
            emit(registry, 400)
        with anyio.fail_after(5):  # acme's alone would take 8 s
            for n in range(150):
                with registry.run(tenant="globex"):
                    registry.emit("my.event", payload={"n": n})
                await anyio.sleep(0.001)
            while 149 not in ear.of("globex"):
                await anyio.sleep(0.001)
        assert (ear.of("globex"), registry.events.dropped) == (list(range(150)), 0)
        has_recovered.set()
    assert ear.of("acme") == ([] if trouble == "times out" else list(range(400)))


async def test_a_stalled_tenant_loses_only_its_own_and_does_not_wait_on_anothers_progress(monkeypatch):
    monkeypatch.setattr("agentroster.events.backlog.PATIENCE", 0.02)
    registry, ear, sent = Registry({"acme": Tenant(), "globex": Tenant()}, drain_timeout=0.05), Ear(), []

    async def bill(event):
        await (anyio.sleep_forever() if event.tenant == "acme" else ear(event))

    async def keep_emitting(tenant):
        async with registry.run(tenant=tenant):
            while registry.events.dropped < 20:
                sent.append(tenant)
                await registry.aemit("my.event")
                await anyio.sleep(0.001)

    registry.listeners.register("bill", bill, filter=MINE, buffer=5)
    with anyio.fail_after(10):
        async with registry, anyio.create_task_group() as group:
            group.start_soon(keep_emitting, "acme")
            group.start_soon(keep_emitting, "globex")
    await anyio.wait_all_tasks_blocked()
    assert (len(ear.heard), registry.events.dropped) == (sent.count("globex"), sent.count("acme"))


@pytest.mark.parametrize(("options", "calls", "kept"), [({}, 3, 100), ({"overflow": "drop_oldest"}, 1, 1)])
async def test_a_listener_that_hangs_for_all_has_bounded_calls_and_events(monkeypatch, options, calls, kept):
    monkeypatch.setattr("agentroster.events.backlog.MAX_CALLS", 3)
    registry, called = Registry(lambda id: Tenant(), drain_timeout=0.05), []

    async def hang(event):
        called.append(event.tenant)
        await anyio.sleep_forever()

    registry.listeners.register("hang", hang, filter=MINE, buffer=1, **options)
    async with registry:
        for number in range(150):
            with registry.run(tenant=f"t{number}"):
                emit(registry, 1)
        assert registry.events.dropped == 150 - kept
        while len(called) < calls:
            await anyio.sleep(0.001)
    assert len(called) == calls


async def test_a_listener_that_keeps_up_gets_all_tenants_events_in_order(shared):
    shared.listeners.register("ear", ear := Ear(), filter=MINE)
    order = ["acme", "acme", "globex", "acme", "globex", "globex"]
    async with shared:
        for tenant in order:
            with shared.run(tenant=tenant):
                emit(shared, 1)
    assert [tenant for tenant, _ in ear.heard] == order


async def test_a_listener_that_never_waits_lets_other_tasks_run(registry):
    heard, slept = [], threading.Event()

    async def busy(event):
        slept.wait(0.001)
        heard.append(event)

    registry.listeners.register("busy", busy, filter=MINE)
    async with registry:
        emit(registry, 100)
        while not heard:
            await anyio.lowlevel.checkpoint()
        assert len(heard) < 100


@pytest.mark.parametrize("trouble", ["hangs", "times out"])
async def test_a_stalled_listener_stops_no_run_stops_growing_and_has_its_drops_logged(caplog, monkeypatch, trouble):
    monkeypatch.setattr("agentroster.events.backlog.PATIENCE", 0.01)
    registry, alive = Registry(drain_timeout=0.05), weakref.WeakSet()

    async def stalled(event):
        await anyio.sleep(1000 if trouble == "hangs" else 0.02)
        raise TimeoutError

    registry.listeners.register("stalled", stalled, filter=EventFilter("run.*"), buffer=10)
    registry.listeners.register("count", lambda event: alive.add(event.run), filter=EventFilter("run.*"))
    runs = 0
    async with registry:
        with anyio.fail_after(20):
            while "it has stalled" not in caplog.text:
                async with registry.run():
                    runs += 1
                await anyio.sleep(0.001)
            for _ in range(300):
                async with registry.run():
                    pass
        gc.collect()
        assert len(alive) <= runs + 10
        assert caplog.text.count("dropped an event") == 1
    await anyio.wait_all_tasks_blocked()
    assert registry.events.dropped + registry.events.failures == 2 * (runs + 300)
    assert " times)" in caplog.text


async def test_a_tenants_own_listener_is_named_with_its_tenant_when_it_drops(caplog):
    ear = Component(Ear(), filter=MINE, buffer=1, overflow="drop_newest")
    async with Registry(tenants={"acme": Tenant(listeners={"ear": ear})}) as registry, registry.run(tenant="acme"):
        emit(registry, 2)
    assert 'listener "ear" of tenant "acme" dropped an event, as its queue of 1 is full' in caplog.text


async def test_a_subscriptions_drops_are_logged(registry, caplog):
    async with registry, registry.events.subscribe(MINE, buffer=1):
        emit(registry, 11)
    said = "a subscription dropped an event, as its queue of 1 is full"
    assert caplog.messages == [said, f"{said} (9 times)"]


def test_a_lane_that_counts_as_stalled_stays_so_however_its_failures_fall_among_the_ticks():
    drops = []
    for fails_after_tick in itertools.product([False, True], repeat=7):
        backlog, stalled = Backlog(1, 0.05, Progress(), lambda count, reason: drops.append(reason), lambda: None), []
        for _ in range(40):
            backlog.offer("event", "acme", [])
        backlog.take()
        for fails in fails_after_tick:
            backlog.tick(0.01, 1)
            for fails_now in (fails, False):
                drops.clear()
                backlog.offer("event", "acme", [])
                stalled.append(bool(drops))
                if fails_now:
                    backlog.release("acme", finished=False)
                    backlog.take()
        assert stalled == sorted(stalled) and stalled[-1]
