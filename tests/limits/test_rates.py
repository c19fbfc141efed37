import gc
import pickle
import socket
import subprocess
import sys
import threading
from contextlib import closing

import anyio
import pytest
from limits.storage import MemoryStorage

from agentroster import Registry, RunConfig, Tenant
from agentroster.errors import InvalidDefinition, InvalidName, LimitExceeded, LimitUnavailable, RateLimited
from agentroster.limits import Concurrency, Rate
from tests.integrations.redis_server import PASSWORD, PATIENCE

pytestmark = pytest.mark.anyio


def desk(*of_tenants, **options):
    registry = Registry(lambda id: Tenant(limits=of_tenants), **options)
    for name in ("refund", "crm/find", "crm/edit"):
        registry.tools.register(name, done)
    return registry


async def done():
    return "done"


async def admitted(registry, name="refund", tenant="acme", **options):
    async with registry.run(tenant=tenant, **options):
        try:
            return await registry.tools.invoke(name) == "done"
        except RateLimited:
            return False


async def test_a_refusal_says_which_limit_and_when_to_retry(advance):
    rate = Rate("2/minute", on="tool:refund")
    registry = desk(rate)
    async with registry.run(tenant="acme"):
        await registry.tools.invoke("refund")
        advance(20)
        await registry.tools.invoke("refund")
        with pytest.raises(RateLimited, match=r'"refund" is refused for tenant "acme" by the rate of 2/minute') as full:
            await registry.tools.invoke("refund")
    error = pickle.loads(pickle.dumps(full.value))
    assert isinstance(error, LimitExceeded)
    assert (error.limit, error.set_by, error.retry_after) == (rate, "tenant", pytest.approx(40))
    advance(40.1)
    assert [await admitted(registry), await admitted(registry)] == [True, False]


@pytest.mark.parametrize(
    ("by", "expected"), [("user", [True] * 4), ("tenant", [True, False, False, True]), ("app", [True] + [False] * 3)]
)
async def test_by_says_whose_calls_count_together(by, expected):
    registry = desk(limits=[Rate("1/day", by=by)])
    callers = [("acme", "ada"), ("acme", "bob"), ("acme", None), ("globex", "ada")]
    assert [await admitted(registry, tenant=tenant, user=user) for tenant, user in callers] == expected
    assert not any([await admitted(registry, tenant=tenant, user=user) for tenant, user in callers])


async def test_ids_that_spell_the_same_text_do_not_share_a_count():
    registry = desk(Rate("1/day", by="user"))
    assert await admitted(registry, tenant="a/b", user="c")
    assert await admitted(registry, tenant="a", user="b/c")


async def test_a_pattern_has_one_count_for_all_that_it_covers():
    registry = desk(Rate("1/day", on="tool:CRM/*"))
    assert [await admitted(registry, name) for name in ("crm/find", "crm/edit", "refund")] == [True, False, True]


@pytest.mark.parametrize("named", ["refund", "pay_back"])
async def test_an_alias_does_not_get_past_a_rate(named):
    registry = desk(Rate("1/day", on=f"tool:{named}"))
    registry.tools.alias("pay_back", "refund", reason="renamed")
    assert [await admitted(registry, "pay_back"), await admitted(registry, "refund")] == [True, False]


async def test_without_on_only_the_outermost_call_counts():
    registry = desk(Rate("2/day"))

    async def agent(depth):
        await registry.tools.invoke("refund")
        return await registry.agents.invoke("support", depth - 1) if depth else "done"

    registry.agents.register("support", agent)
    async with registry.run(tenant="acme"):
        assert [await registry.agents.invoke("support", 2) for _ in range(2)] == ["done", "done"]
        with pytest.raises(RateLimited):
            await registry.agents.invoke("support", 0)


async def test_a_call_for_another_tenant_counts_for_that_tenant():
    registry = desk(Rate("1/day"))

    async def for_globex(_):
        return [await admitted(registry, tenant="globex") for _ in range(2)]

    registry.agents.register("admin", for_globex)
    async with registry.run(tenant="acme"):
        assert await registry.agents.invoke("admin") == [True, False]


@pytest.mark.parametrize("strictest", ["app", "tenant", "run"])
async def test_the_limits_of_every_scope_apply(strictest):
    rates = {"app": Rate("7/day"), "tenant": Rate("8/day"), "run": Rate("9/day"), strictest: Rate("1/day")}
    registry = desk(rates["tenant"], limits=[rates["app"]])
    async with registry.run(tenant="acme", limits=[rates["run"]]), registry.run(limits=[Rate("100/day")]):
        await registry.tools.invoke("refund")
        with pytest.raises(RateLimited) as full:
            await registry.tools.invoke("refund")
    assert full.value.set_by == strictest


async def test_a_limit_that_two_scopes_set_counts_a_call_once():
    registry = desk(Rate("2/day"), limits=[Rate("2 per 24 hours")])
    assert [await admitted(registry) for _ in range(3)] == [True, True, False]


async def test_a_user_who_is_refused_does_not_use_up_the_tenants_rate():
    registry = desk(Rate("2/day"), Rate("1/day", by="user"))
    assert [await admitted(registry, user="ada") for _ in range(4)] == [True, False, False, False]
    assert await admitted(registry, user="bob")


async def test_neither_a_job_nor_naming_the_user_escapes_a_runs_rate():
    registry = desk()
    async with registry.run(tenant="acme", limits=[Rate("1/day")]) as run:
        assert await admitted(registry)
        assert not await admitted(registry, user="ada")
        job = run.config.to_json()
    assert not await admitted(registry, parent=RunConfig.from_json(job))
    assert await admitted(registry)


async def test_reloading_or_evicting_a_tenant_keeps_its_count():
    registry = desk(Rate("1/day"), max_tenants=1)
    assert await admitted(registry)
    registry.tenants.invalidate()
    assert await admitted(registry, tenant="globex")
    assert not await admitted(registry)


async def test_middleware_that_retries_does_not_get_past_a_rate():
    registry = desk(Rate("1/day"))

    async def retry(call, next):
        try:
            return await next(call)
        except Exception:
            return await next(call)

    registry.middleware.register("retry", retry)
    assert [await admitted(registry), await admitted(registry)] == [True, False]


@pytest.mark.parametrize("on", [None, "model:*", "model:fast"])
async def test_a_request_to_a_model_counts_once(on):
    registry = desk(Rate("2/day", on=on))
    registry.models.register("fast", lambda prompt: "answer")
    async with registry.run(tenant="acme"):
        assert [await registry.models.invoke("fast", "Hi") for _ in range(2)] == ["answer"] * 2
        with pytest.raises(RateLimited):
            await registry.models.invoke("fast", "Hi")


async def test_the_memory_of_past_periods_is_let_go(advance):
    registry = desk(Rate("1/minute", by="user"))

    def counts():
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer) and isinstance(
                getattr(thread.function, "__self__", 0), MemoryStorage
            ):
                thread.join()
        gc.collect()
        return sum(type(each) is MemoryStorage for each in gc.get_objects())

    before = counts()
    for user in range(20):
        assert await admitted(registry, user=str(user))
    advance(120)
    assert await admitted(registry)
    assert counts() <= before + 1


async def test_a_stream_is_refused_where_it_is_read():
    registry = desk(Rate("1/day"))
    assert await admitted(registry)
    async with registry.run(tenant="acme"), registry.tools.stream("refund") as stream:
        with pytest.raises(RateLimited):
            await anext(aiter(stream))


def admitted_in_threads(registries, calls):
    outcomes = []

    def work(registry):
        outcomes.extend([anyio.run(admitted, registry) for _ in range(calls)])

    threads = [threading.Thread(target=work, args=[registry]) for registry in registries]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return outcomes.count(True), outcomes.count(False)


def test_threads_share_a_count():
    assert admitted_in_threads([desk(Rate("30/day"))] * 4, 20) == (30, 50)


def test_workers_share_a_count_in_redis(redis_server):
    workers = [desk(Rate("30/day"), limit_storage=f"{redis_server.url}?socket_timeout={PATIENCE}") for _ in range(4)]
    assert admitted_in_threads(workers, 20) == (30, 50)
    assert anyio.run(admitted, workers[0], "refund", "globex")
    assert all(redis_server.client.ttl(key) > 0 and b"acme" not in key for key in redis_server.client.scan_iter())
    for worker in workers:
        worker.close()


async def test_while_redis_is_down_only_calls_with_a_rate_are_refused(redis_server):
    url = f"{redis_server.url}?socket_timeout={PATIENCE}"
    async with desk(Rate("9/day", on="tool:refund"), limit_storage=url) as registry:
        assert await admitted(registry)
        redis_server.kill()
        for _ in range(2):
            with pytest.raises(LimitUnavailable, match="limit_storage failed with ConnectionError") as down:
                await admitted(registry)
            assert PASSWORD not in str(down.value) and down.value.__context__ is None
        assert await admitted(registry, "crm/find")
        redis_server.start()
        with anyio.fail_after(PATIENCE):
            while True:
                try:
                    assert await admitted(registry)
                    break
                except LimitUnavailable:
                    await anyio.sleep(0.05)


async def test_a_redis_that_does_not_answer_leaves_the_loop_free():
    async def refused():
        with pytest.raises(LimitUnavailable):
            await admitted(registry)

    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"redis://127.0.0.1:{silent.getsockname()[1]}?socket_timeout=600"
        async with desk(Rate("9/day", on="tool:refund"), limit_storage=url) as registry:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(refused)
                await anyio.wait_readable(silent)
                with closing(silent.accept()[0]):
                    assert await admitted(registry, "crm/find")
                    silent.close()


@pytest.mark.parametrize("url", ["", "memory://", "redis://:top-secret@127.0.0.1:port", 7])
def test_a_bad_storage_url_is_refused_and_not_quoted(url):
    with pytest.raises(InvalidDefinition, match="limit_storage is a URL of Redis") as refused:
        Registry(limit_storage=url)
    assert refused.value.__context__ is None


def test_without_the_library_only_a_rate_fails_and_names_the_extra():
    program = """
import sys, anyio
sys.modules["limits"] = None
from agentroster import Registry
from agentroster.limits import Concurrency, Rate
for limit in Concurrency(1), Rate("1/day"):
    registry = Registry(limits=[limit])
    registry.tools.register("ping", lambda: print("ran"))
    anyio.run(registry.tools.invoke, "ping")
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.stdout == "ran\n" and 'install "agentroster[rates]"' in ended.stderr


def test_equal_rates_are_equal_values():
    assert Rate(" 10 per 60 Seconds", on="tool:Pay-Back") == Rate("10/minute", on="tool:pay_back")
    assert Rate("100/15 minutes").rate == "100/15 minutes"


@pytest.mark.parametrize(
    "make",
    [
        *(lambda text=text: Rate(text) for text in ("", "10", "0/day", "1/0 days", "1/day;2/hour", "1/month", 10)),
        *(lambda on=on: Rate("1/day", on=on) for on in ("refund", "store:crm", "tools:refund", "tool:", 7)),
        *(lambda calls=calls: Concurrency(calls) for calls in (0, 1.5, True, "5")),
        *(lambda wait=wait: Concurrency(1, wait=wait) for wait in (-1, float("nan"), None)),
        lambda: Rate("1/day", by="thread"),
        lambda: Tenant(limits=["10/minute"]),
        lambda: Tenant(limits=[Rate("1/day", by="app")]),
        lambda: Registry().run(limits=[Concurrency(1, by="app")]),
        lambda: Registry(limits={"rate": "1/day"}),
    ],
)
def test_a_limit_that_cannot_work_is_refused(make):
    with pytest.raises((InvalidDefinition, InvalidName)):
        make()
