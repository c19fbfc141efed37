"""Under `invoke_sync`, a sync listener hears a call's events in the calling thread."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from dependency_injector import providers

from agentroster import EventFilter, Registry
from agentroster.errors import ApprovalNeeded, ListenerFailed
from agentroster.events import MemoryLog
from agentroster.testing import FakeModel
from tests.integrations.redis_server import PATIENCE

DJANGO = """
import django
from django.conf import settings
from django.db import connection, transaction
from agentroster import Registry

settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})
django.setup()
connection.cursor().execute("create table audit (kind)")
registry = Registry(drain_timeout=60)

@registry.listeners.register(required=True)
def audit(event):
    connection.cursor().execute("insert into audit values (%s)", [event.kind])

@registry.tools.register
async def refund():
    registry.emit("order.refunded")

with registry, transaction.atomic(), registry.run():
    registry.tools.invoke_sync("refund")
print(*(kind for kind, in connection.cursor().execute("select * from audit")))
"""


def hear(registry, kinds=None, **options):
    """The kinds that a listener hears. Any that it hears in another thread is marked."""
    heard, mine = [], threading.get_ident()

    def listener(event):
        heard.append(event.kind if threading.get_ident() == mine else f"{event.kind} elsewhere")

    registry.listeners.register(listener, filter=EventFilter(kinds=kinds), **options)
    return heard


def test_a_listener_writes_in_djangos_transaction():
    result = subprocess.run([sys.executable, "-c", DJANGO], capture_output=True, text=True)
    assert result.stderr == ""
    assert result.stdout.endswith("run.started tool.started order.refunded tool.completed run.completed\n")


@pytest.mark.parametrize("required", [False, True])
def test_events_come_in_the_order_of_the_log_wherever_they_are_emitted(required):
    registry = Registry(drain_timeout=PATIENCE)

    @registry.tools.register
    def plain():
        registry.emit("from.the_caller")

    @registry.agents.register
    async def support(input):
        registry.emit("from.the_loop")
        await registry.tools.invoke("plain")
        await asyncio.to_thread(registry.emit, "from.a_thread")
        with registry.span("tool:own"):
            await registry.aemit("from.aemit")

    heard = hear(registry, required=required)
    registry.events.record(log := MemoryLog())
    heard.clear()
    registry.agents.invoke_sync("support", "hi")
    assert heard == [entry.event.kind for entry in asyncio.run(log.read()).entries]
    assert len(heard) == 12


def test_a_sync_generators_events_are_heard_before_its_next_item(registry):
    @registry.tools.register
    def count():
        for number in range(2):
            registry.emit("my.step")
            yield number

    heard = hear(registry, ["my.*", "tool.completed"])
    with registry.run():
        assert [len(heard) for _ in registry.tools.invoke_sync("count")] == [1, 2]
    assert heard == ["my.step", "my.step", "tool.completed"]


def test_signals_and_a_listeners_factory_are_called_there_too(registry):
    def note(*sender, event=None):
        threads.append(threading.get_ident())
        return lambda event: None

    threads = []
    registry.tools.register("refund", lambda: None)
    registry.events.signal("tool.started").connect(note)
    registry.listeners.register("made", providers.Factory(note), filter=EventFilter("tool.started"))
    registry.tools.invoke_sync("refund")
    assert threads == [threading.get_ident()] * 2


@pytest.mark.parametrize(
    ("kind", "required"),
    [("tool.started", False), ("tool.started", True), ("my.event", False), ("model.resolved", True)],
)
def test_one_that_blocks_holds_up_no_other_tenant(shared, kind, required):
    is_blocked, may_go_on = threading.Event(), threading.Event()
    shared.models.register("only", FakeModel("Hi"))

    @shared.listeners.register(filter=EventFilter(kind), required=required)
    def slow(event):
        if event.tenant == "acme":
            is_blocked.set()
            assert may_go_on.wait(PATIENCE)

    @shared.tools.register
    async def whose():
        shared.emit("my.event")
        shared.models.resolve(override="only")
        return shared.config.tenant

    def call(tenant):
        with shared.run(tenant=tenant):
            return shared.tools.invoke_sync("whose")

    with ThreadPoolExecutor(1) as pool:
        acme = pool.submit(call, "acme")
        assert is_blocked.wait(PATIENCE)
        assert (call("globex"), acme.done()) == ("globex", False)
        may_go_on.set()
        assert acme.result() == "acme"


@pytest.mark.parametrize(
    ("kind", "done"),
    [("tool.started", []), ("my.plain", [1]), ("my.awaited", [1, 2]), ("tool.completed", [1, 2, 3])],
)
def test_a_required_one_that_fails_stops_the_work_where_the_event_was_emitted(registry, kind, done):
    @registry.tools.register
    async def pay():
        steps.append(1)
        registry.emit("my.plain")
        steps.append(2)
        await registry.aemit("my.awaited")
        steps.append(3)

    steps = []
    registry.listeners.register("audit", lambda event: 1 / 0, filter=EventFilter(kind), required=True)
    with pytest.raises(ListenerFailed), registry.run():  # the run fails although the error is caught
        with pytest.raises(ListenerFailed):
            registry.tools.invoke_sync("pay")
    assert steps == done


@pytest.mark.parametrize("then", ["tool", "model", "agent", None])
def test_a_required_one_that_fails_on_the_registrys_own_event_stops_the_next_call_and_the_result(registry, then):
    @registry.tools.register
    async def outer():
        registry.models.resolve(override="next")
        if then:
            await getattr(registry, f"{then}s").invoke("next", {})

    model, calls = FakeModel("Hi"), []
    registry.models.register("next", model)
    registry.tools.register("next", lambda: calls.append("tool"))
    registry.agents.register("next", calls.append)
    registry.listeners.register("audit", lambda event: 1 / 0, filter=EventFilter("model.resolved"), required=True)
    with pytest.raises(ListenerFailed), registry.run():
        with pytest.raises(ListenerFailed):
            registry.tools.invoke_sync("outer")
        calls.append("went on")
    assert (calls, model.calls) == (["went on"], [])


def test_a_required_ones_failure_does_not_hide_the_tools(registry):
    registry.tools.register("broken", lambda: {}["key"])
    registry.listeners.register("audit", lambda event: 1 / 0, filter=EventFilter("tool.failed"), required=True)
    with pytest.raises(KeyError):
        registry.tools.invoke_sync("broken")


@pytest.mark.parametrize("required", [False, True])
def test_a_tool_beside_the_one_in_the_calling_thread_is_heard_there_too(required):
    registry = Registry(drain_timeout=PATIENCE)
    first_has_begun, second_has_ended = threading.Event(), threading.Event()
    registry.tools.register("first", lambda: first_has_begun.set() or second_has_ended.wait(PATIENCE))

    @registry.tools.register
    async def second():
        await asyncio.to_thread(first_has_begun.wait)
        second_has_ended.set()

    @registry.agents.register
    async def both(input):
        return await asyncio.gather(registry.tools.invoke("second"), registry.tools.invoke("first"))

    heard = hear(registry, ["tool.*"], required=required)
    assert registry.agents.invoke_sync("both", "") == [None, True]
    assert heard == ["tool.started"] * 2 + ["tool.completed"] * 2


def test_a_calling_thread_that_waits_for_the_emitter_is_stood_in_for():
    registry = Registry(drain_timeout=0.05)
    first_has_begun, second_has_run = threading.Event(), threading.Event()
    registry.tools.register("first", lambda: first_has_begun.set() or second_has_run.wait(PATIENCE))
    registry.tools.register("second", lambda: second_has_run.set())

    @registry.agents.register
    async def both(input):
        first = asyncio.create_task(registry.tools.invoke("first"))
        await asyncio.to_thread(first_has_begun.wait)
        await registry.tools.invoke("second")
        return await first

    heard = hear(registry, ["tool.started"], required=True)
    assert registry.agents.invoke_sync("both", "") is True
    assert heard == ["tool.started", "tool.started elsewhere"]


def test_what_outlives_the_call_or_is_part_of_none_is_kept_off_the_loop_too(registry):
    async def later():
        await asyncio.to_thread(has_returned.wait)
        registry.emit("my.late")

    @registry.tools.register
    async def start():
        tasks.append(asyncio.create_task(later()))

    @registry.tools.register
    async def finish():
        await tasks[0]

    @registry.listeners.register(filter=EventFilter("my.late"))
    async def broken(event):
        raise OSError

    @registry.listeners.register(filter=EventFilter(["my.late", "listener.failed"]))
    def plain(event):
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()
        heard.append(event.kind)

    tasks, heard, has_returned = [], [], threading.Event()
    with registry, registry.run():
        registry.tools.invoke_sync("start")
        has_returned.set()
        registry.tools.invoke_sync("finish")
    assert sorted(heard) == ["listener.failed", "my.late"]


def test_an_async_listener_whose_factory_runs_during_the_call_keeps_its_order(registry):
    def make():
        is_made.set()

        async def listener(event):
            heard.append(event.payload["number"])

        return listener

    @registry.tools.register
    async def count():
        for number in range(200):
            registry.emit("my.step", payload={"number": number})
            if number == 100:
                await asyncio.to_thread(is_made.wait)

    heard, is_made = [], threading.Event()
    registry.listeners.register("made", providers.Factory(make), filter=EventFilter("my.step"))
    with registry:
        registry.tools.invoke_sync("count")
    assert heard == list(range(200))


def test_a_required_one_hears_of_an_approval_before_the_tool_runs_and_leaves_the_loop_free():
    registry, steps = Registry(approve={"tools": ["refund"]}), []
    registry.tools.register("refund", lambda: steps.append("refund"))
    registry.tools.register("ship", lambda: steps.append("audit"))

    @registry.listeners.register(filter=EventFilter("approval.used"), required=True)
    def audit(event):
        registry.tools.invoke_sync("ship")

    with pytest.raises(ApprovalNeeded) as needed:
        registry.tools.invoke_sync("refund")
    registry.tools.invoke_sync("refund", approval=needed.value.approve(by="ada"))
    assert steps == ["audit", "refund"]
