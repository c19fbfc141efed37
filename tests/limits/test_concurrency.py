import random
import threading
from collections import Counter

import anyio
import anyio.lowlevel
import pytest

from agentroster import Registry, RunConfig, Tenant
from agentroster.errors import RateLimited
from agentroster.limits import Concurrency

pytestmark = pytest.mark.anyio

FOR_EVER = 3600


class Desk:
    """Its agent `work` notes that it has started, and goes on until it is told to finish."""

    def __init__(self, *of_tenants, **options):
        self.registry = Registry({id: Tenant(limits=of_tenants) for id in ("acme", "globex")}, **options)
        self.registry.agents.register("work", self.work)
        self.registry.agents.register("do", self.do)
        self.registry.agents.register("echo", self.echo)
        self.started, self.finish = [], {}

    async def work(self, name):
        self.started.append(name)
        await self.finish.setdefault(name, anyio.Event()).wait()

    async def do(self, function):
        return await function()

    async def echo(self, input):
        return input

    async def call(self, agent, input, tenant="acme", **options):
        async with self.registry.run(tenant=tenant, **options):
            return await self.registry.agents.invoke(agent, input)

    async def start(self, tasks, name, **options):
        tasks.start_soon(lambda: self.call("work", name, **options))
        await anyio.wait_all_tasks_blocked()

    async def end(self, name):
        self.finish[name].set()
        await anyio.wait_all_tasks_blocked()


async def test_calls_of_separate_runs_wait_their_turn_in_order():
    desk = Desk(Concurrency(2, wait=FOR_EVER))
    async with anyio.create_task_group() as tasks:
        for name in "abcd":
            await desk.start(tasks, name)
        await desk.start(tasks, "other", tenant="globex")
        assert desk.started == ["a", "b", "other"]
        await desk.end("b")
        assert desk.started == ["a", "b", "other", "c"]
        tasks.cancel_scope.cancel()


async def test_a_call_that_waits_for_its_user_holds_no_place_of_the_tenant():
    desk = Desk(Concurrency(2, wait=FOR_EVER), Concurrency(1, by="user", wait=FOR_EVER))
    async with anyio.create_task_group() as tasks:
        for name in ("ada 1", "ada 2", "bob 1", "eve 1"):
            await desk.start(tasks, name, user=name[:3])
        assert desk.started == ["ada 1", "bob 1"]
        await desk.end("bob 1")
        await desk.end("ada 1")
        assert desk.started[2:] == ["eve 1", "ada 2"]
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("wait", [0, 0.01])
async def test_a_call_that_waits_in_vain_is_refused(wait):
    limit = Concurrency(1, by="app", wait=wait)
    desk = Desk(limits=[limit])
    async with anyio.create_task_group() as tasks:
        await desk.start(tasks, "a")
        with pytest.raises(RateLimited, match="1 at once for the whole app") as refused:
            await desk.call("echo", 1, "globex")
        await desk.end("a")
    assert (refused.value.limit, refused.value.set_by, refused.value.retry_after) == (limit, "app", 1)
    assert await desk.call("echo", 1, "globex") == 1


async def test_failing_or_being_cancelled_frees_a_place_and_a_wait():
    desk = Desk(Concurrency(1, wait=FOR_EVER))
    async with anyio.create_task_group() as tasks:
        await desk.start(tasks, "runs")
        await desk.start(tasks, "waits")
        tasks.cancel_scope.cancel()
    with pytest.raises(TypeError):
        await desk.call("do", None)
    assert await desk.call("echo", 1) == 1


async def test_nested_calls_share_a_place_also_in_a_new_root_run():
    desk = Desk(Concurrency(1, wait=0))
    inner = lambda: desk.call("echo", "deep", parent=None)  # noqa: E731
    assert await desk.call("do", lambda: desk.call("do", inner)) == "deep"


async def test_a_limit_set_inside_a_call_holds_for_what_that_call_fans_out():
    desk = Desk(Concurrency(1, wait=0))

    async def fan_out():
        async with anyio.create_task_group() as tasks:
            for name in "abc":
                await desk.start(tasks, name, limits=[Concurrency(2, wait=FOR_EVER)])
            tasks.cancel_scope.cancel()

    await desk.call("do", fan_out)
    assert desk.started == ["a", "b"]


async def test_two_tenants_that_call_each_other_do_not_deadlock():
    desk, inside, results = Desk(Concurrency(1, wait=FOR_EVER)), {"acme": anyio.Event(), "globex": anyio.Event()}, []

    async def cross(own, other):
        async def call_the_other():
            inside[own].set()
            await inside[other].wait()
            return await desk.call("echo", other, other)

        results.append(await desk.call("do", call_the_other, own))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cross, "acme", "globex")
        tasks.start_soon(cross, "globex", "acme")
    assert sorted(results) == ["acme", "globex"]


async def test_a_nested_call_for_another_tenant_waits_for_that_tenants_place():
    desk = Desk(Concurrency(1, wait=0))
    async with anyio.create_task_group() as tasks:
        await desk.start(tasks, "a", tenant="globex")
        with pytest.raises(RateLimited):
            await desk.call("do", lambda: desk.call("echo", 1, "globex"))
        await desk.end("a")


async def test_a_task_that_outlives_its_call_needs_a_place_of_its_own():
    desk, may_go = Desk(Concurrency(1, wait=FOR_EVER)), anyio.Event()

    async def later():
        await may_go.wait()
        await desk.call("work", "later", parent=None)

    async def spawn():
        tasks.start_soon(later)

    async with anyio.create_task_group() as tasks:
        await desk.call("do", spawn)
        await desk.start(tasks, "a")
        may_go.set()
        await anyio.wait_all_tasks_blocked()
        assert desk.started == ["a"]
        await desk.end("a")
        await desk.end("later")


@pytest.mark.parametrize("is_queued", [False, True])
async def test_a_streams_reader_can_call_while_the_stream_waits_for_it(is_queued):
    desk = Desk(Concurrency(1, wait=FOR_EVER))

    async def count(_):
        for number in range(100):
            yield number

    async def read():
        async with desk.registry.run(tenant="acme"), desk.registry.agents.stream("count") as stream:
            await anyio.wait_all_tasks_blocked()
            queued.set()
            echoes.append(await desk.call("echo", "first"))
            echoes.extend([await desk.call("echo", number) async for number in stream])

    desk.registry.agents.register("count", count)
    echoes, queued = [], anyio.Event()
    async with anyio.create_task_group() as tasks:
        if is_queued:
            await desk.start(tasks, "a")
        tasks.start_soon(read)
        await queued.wait()
        if is_queued:
            await desk.end("a")
    assert echoes == ["first", *range(100)]


async def test_a_job_and_a_reloaded_tenant_count_with_the_calls_before_them():
    desk = Desk()
    async with desk.registry.run(tenant="acme", limits=[Concurrency(1, wait=0)]) as run:
        job = RunConfig.from_json(run.config.to_json())
    async with anyio.create_task_group() as tasks:
        await desk.start(tasks, "a", parent=job)
        desk.registry.tenants.invalidate()
        with pytest.raises(RateLimited):
            await desk.call("echo", 1, parent=job)
        await desk.end("a")


async def test_registries_do_not_share_places():
    first, second = Desk(Concurrency(1, wait=0)), Desk(Concurrency(1, wait=0))
    async with anyio.create_task_group() as tasks:
        await second.start(tasks, "a")
        with pytest.raises(RateLimited):
            await first.call("do", lambda: second.call("echo", 1))
        await second.end("a")


@pytest.mark.parametrize("seed", range(5))
async def test_any_nesting_across_tenants_and_users_comes_to_an_end(seed):
    limits = Concurrency(2, wait=FOR_EVER), Concurrency(1, by="user", wait=FOR_EVER)
    desk, chance = Desk(*limits, limits=[Concurrency(3, by="app", wait=FOR_EVER)]), random.Random(seed)
    ended = []

    async def tree(depth):
        async def branch():
            await anyio.lowlevel.checkpoint()
            async with anyio.create_task_group() as tasks:
                for _ in range(2 if depth else 0):
                    tasks.start_soon(tree, depth - 1)
            ended.append(depth)

        await desk.call("do", branch, chance.choice(["acme", "globex"]), user=chance.choice("abc"), parent=None)

    async with anyio.create_task_group() as tasks:
        for _ in range(10):
            tasks.start_soon(tree, 2)
    assert len(ended) == 70


def test_the_limit_holds_across_threads_and_event_loops():
    desk, lock, running, peaks = Desk(Concurrency(2, wait=FOR_EVER)), threading.Lock(), Counter(), []

    async def work():
        with lock:
            running["now"] += 1
            peaks.append(running["now"])
        await anyio.sleep(0.001)
        with lock:
            running["now"] -= 1

    async def many():
        async with anyio.create_task_group() as tasks:
            for _ in range(20):
                tasks.start_soon(desk.call, "do", work)

    backends = ["asyncio", "trio"] * 2
    threads = [threading.Thread(target=anyio.run, args=[many], kwargs={"backend": each}) for each in backends]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(peaks) == 80 and max(peaks) <= 2
