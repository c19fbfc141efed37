import gc
import threading
import tracemalloc

import anyio
import pytest

from agentroster import Registry
from agentroster.errors import ComponentNotFound, ScopeClosed, ScopeError, TypeMismatch
from agentroster.testing import EventRecorder, FakeAgent, FakeGraph, FakeModel

pytestmark = pytest.mark.anyio


async def read(stream):
    async with stream:
        return [item async for item in stream]


def kinds(recorder):
    return [event.kind for event in recorder.events]


async def test_an_agent_streams_text_and_has_the_result_and_the_events_of_invoke(registry):
    registry.agents.register("a", FakeAgent("one two"))
    with EventRecorder(registry) as invoked:
        await registry.agents.invoke("a", "hi")
    with EventRecorder(registry) as streamed:
        async with registry.agents.stream("a", "hi") as stream:
            with pytest.raises(ScopeError, match="read to its end"):
                _ = stream.result
            assert [text async for text in stream.text()] == ["one ", "two"]
    assert stream.result == "one two"
    assert streamed.snapshot() == invoked.snapshot()


async def test_what_cannot_stream_gives_its_result_as_one_item_and_takes_no_options(registry):
    registry.tools.register("t", lambda: "whole")
    registry.graphs.register("g", FakeGraph())
    assert await read(registry.tools.stream("t")) == ["whole"]
    assert await read(registry.graphs.stream("g", {"n": 1})) == [{"n": 1}]
    with pytest.raises(TypeMismatch, match="stream_mode"):
        await read(registry.tools.stream("t", stream_mode="values"))


async def test_a_model_streams_with_its_deltas(registry):
    registry.models.register("m", FakeModel("one two"))
    with EventRecorder(registry, content=True) as recorder:
        assert await read(registry.models.stream("m", "hi")) == ["one ", "two"]
    assert [event.payload["delta"] for event in recorder.events if event.kind == "model.delta"] == ["one ", "two"]


async def test_a_denied_name_fails_and_a_stream_is_read_only_inside_its_block(registry):
    registry.agents.register("a", FakeAgent("x"))
    async with registry.run(deny={"agents": ["a"]}):
        with pytest.raises(ComponentNotFound):
            await read(registry.agents.stream("a"))
    with pytest.raises(ScopeError, match="inside its block"):
        await anext(registry.agents.stream("a").text())


async def test_middleware_surrounds_the_whole_stream_and_knows_that_it_is_one(registry):
    steps = []

    @registry.tools.register
    async def rows():
        steps.append("row")
        yield 1

    @registry.middleware.register
    async def around(call, next):
        steps.append(call.streamed)
        await next(call)
        steps.append("after")

    assert await read(registry.tools.stream("rows")) == [1]
    assert steps == [True, "row", "after"]


@pytest.mark.parametrize("is_async", [True, False])
async def test_leaving_early_stops_the_producer_before_the_block_ends(registry, is_async):
    closed = []

    def endless():
        try:
            assert threading.current_thread() is not threading.main_thread() or is_async
            while True:
                yield "x"
        finally:
            closed.append(True)

    async def endless_async():
        try:
            while True:
                yield "x"
        finally:
            closed.append(True)

    registry.tools.register("t", endless_async if is_async else endless)
    with EventRecorder(registry) as recorder:
        async with registry.tools.stream("t") as stream:
            async for _ in stream.text():
                break
    assert closed and recorder.saw("tool.failed").event.payload["cancelled"]
    with pytest.raises(ScopeError):
        _ = stream.result


async def test_a_cancelled_reader_takes_the_producer_with_it(registry):
    @registry.tools.register
    async def stalls():
        yield 1
        await anyio.sleep_forever()

    with EventRecorder(registry) as recorder, anyio.CancelScope() as scope:
        async with registry.tools.stream("stalls") as stream:
            async for _ in stream:
                scope.cancel()
    assert scope.cancelled_caught and kinds(recorder)[-2:] == ["tool.failed", "run.failed"]


async def test_a_failure_comes_after_the_items_before_it(registry):
    @registry.tools.register
    async def breaks():
        yield 1
        raise OSError("gone")

    got = []
    with pytest.raises(OSError, match="gone"):
        async with registry.tools.stream("breaks") as stream:
            async for item in stream:
                got.append(item)
    assert got == [1]


async def test_a_slow_reader_holds_the_producer_back_so_memory_stays_flat(registry):
    @registry.tools.register
    async def rows(count: int):
        for number in range(count):
            yield f"{number:1000}"

    async def peak(count):
        tracemalloc.start()
        try:
            async with registry.tools.stream("rows", {"count": count}) as stream:
                async for _ in stream.text():
                    pass
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    await peak(1)
    assert await peak(3000) < await peak(100) + 200_000


async def test_a_stream_inside_a_generator_lends_its_run_to_nobody(shared):
    @shared.tools.register
    async def keys():
        for _ in range(100):
            yield shared.credentials.get("key")

    async def relay(run):
        async with run.tools.stream("keys") as stream:
            async for key in stream:
                yield key

    async with shared.run(tenant="acme") as acme, shared.run(tenant="globex"):
        seen = {(key, shared.config.tenant) async for key in relay(acme)}
    assert seen == {("acme-key-123", "globex")}


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_generator_from_invoke_runs_in_the_run_and_span_that_invoked_it(shared, is_async):
    def export():
        shared.emit("tool.progress")
        yield shared.credentials.get("key")
        raise OSError

    async def export_async():
        await anyio.lowlevel.checkpoint()
        for row in export():
            yield row

    shared.root.tools.register("export", export_async if is_async else export)
    with EventRecorder(shared) as recorder:
        async with shared.run(tenant="acme"):
            rows = await shared.tools.invoke("export")
            shared.emit("app.between")
            async with shared.run(tenant="globex"):
                assert (await anext(rows) if is_async else next(rows)) == "acme-key-123"
                assert shared.config.tenant == "globex"
                with pytest.raises(OSError):
                    await anext(rows) if is_async else next(rows)
    span = recorder.saw("tool.started").event.id
    assert recorder.saw("tool.progress").event.parent == recorder.saw("tool.failed").event.parent == span
    assert recorder.saw("app.between").event.parent != span
    recorder.never("tool.completed")


@pytest.mark.parametrize("is_async", [True, False])
async def test_the_run_that_invoke_opens_lasts_until_its_generator_ends(ledger, is_async):
    registry = Registry()
    registry.stores.register_factory("db", ledger.sync("db"), lifetime="run")

    def rows():
        yield registry.stores.get("db")["name"]
        yield list(ledger.closed)

    async def rows_async():
        for row in rows():
            yield row

    registry.tools.register("rows", rows_async if is_async else rows)
    with EventRecorder(registry) as recorder:
        generator = await registry.tools.invoke("rows")
        registry.tools.register("outside_any_run", print)
        assert ([row async for row in generator] if is_async else list(generator)) == ["db", []]
    assert ledger.closed == ["db"] and kinds(recorder)[-2:] == ["tool.completed", "run.completed"]


async def test_a_generator_takes_what_is_sent_and_its_span_ends_when_it_is_dropped(registry):
    @registry.tools.register
    def echo():
        heard = None
        while True:
            heard = yield heard

    with EventRecorder(registry) as recorder:
        generator = await registry.tools.invoke("echo")
        assert (next(generator), generator.send(3)) == (None, 3)
        await registry.tools.invoke("echo")
        del generator
        gc.collect()
    assert kinds(recorder).count("tool.failed") == kinds(recorder).count("run.failed") == 2


async def test_a_stream_that_nobody_closes_stops_when_its_run_ends(registry):
    stopped = anyio.Event()

    @registry.tools.register
    async def stalls():
        try:
            yield 1
            await anyio.sleep_forever()
        finally:
            stopped.set()

    async def body():
        async with registry.tools.stream("stalls") as stream:
            async for item in stream:
                yield item

    async with registry.run():
        await anext(forgotten := body())
    with anyio.fail_after(10):
        await stopped.wait()
    with pytest.raises(ScopeClosed):
        await anext(forgotten)


async def test_a_reader_may_invoke_while_its_stream_holds_the_only_slot(registry):
    registry.tools.register("numbers", lambda: (number for number in range(40)))
    registry.tools.register("double", lambda number: 2 * number)
    with anyio.fail_after(10):
        async with registry.run(max_concurrency=1), registry.tools.stream("numbers") as stream:
            doubled = [await registry.tools.invoke("double", {"number": number}) async for number in stream]
    assert doubled == list(range(0, 80, 2))
