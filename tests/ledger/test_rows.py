import decimal
import json
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import anyio
import pytest

from agentroster import Registry, Release
from agentroster.errors import BudgetExceeded, InvalidDefinition, LedgerUnavailable, ScopeClosed, ScopeError
from agentroster.limits import Budget
from agentroster.testing import FakeModel
from tests.ledger.kit import ask, begin, finish, new_call, on, registry_on, rows, total

pytestmark = pytest.mark.anyio


async def test_a_row_says_who_asked_what_and_holds_no_content(url):
    configs = []

    async def support(question):
        configs.append(registry.config)
        async with await new_call(registry, prompt=question) as call:
            counts = {"input_tokens": 1000, "cache_read_tokens": 400, "output_tokens": 100}
            call.report(counts, model_id="priced-2027", output="a private answer")

    async with registry_on(url, Budget(usd=1, per="day")) as registry:
        registry.agents.register("support@2", support)
        async with registry.run(tenant="acme", user="ada", metadata={"note": "private"}):
            await registry.agents.invoke("support", "a private question")
            (row,) = rows(url)  # it is there as soon as the request has ended
    assert "private" not in str(row)
    assert (row["tenant"], row["user_id"], row["agent"], row["version"]) == ("acme", "ada", "agent:support", "2")
    assert (row["run_id"], row["root_run_id"]) == (configs[0].run_id, configs[0].root_run_id)
    assert (row["component"], row["provider"], row["model_id"]) == ("model:priced", "lab", "priced-2027")
    assert (Decimal(row["cost"]), bool(row["estimated"])) == (Decimal("0.002"), False)
    assert json.loads(row["counts"])["cache_read_tokens"] == 400


async def test_a_report_compares_the_versions_of_a_release_and_says_why_each_was_chosen(url):
    async def support(question):
        await finish(await begin(registry))

    async with registry_on(url) as registry:
        for version in ("1", "2"):
            registry.agents.register(f"support@{version}", support)
        for percent in (0, 100, 100):
            registry.agents.register("support", Release("1", canary="2", percent=percent), replace=True)
            async with registry.run(tenant="acme"):
                await registry.agents.invoke("support", "hi")
        lines = await registry.usage.report(by=("version", "releases"))
    assert [(line.version, json.loads(line.releases), line.requests) for line in lines] == [
        ("1", {"agent:support@1": "stable"}, 1),
        ("2", {"agent:support@2": "canary"}, 2),
    ]


async def test_a_request_outside_any_agent_is_put_down_to_its_graph(sqlite):
    async def triage(state):
        async with registry.run():
            await registry.models.invoke("priced", "hi")

    async with registry_on(sqlite) as registry, registry.run(tenant="acme"):
        registry.root.graphs.register("triage@3", triage)
        await registry.graphs.invoke("triage", {})
        line = await total(registry, by=("agent", "version"))
    assert (line.agent, line.version) == ("graph:triage", "3")


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("limits", [[], [Budget(usd=1, per="day")]])
async def test_a_cancelled_request_is_written_once_as_an_estimate(sqlite, limits, anyio_backend):
    async with registry_on(sqlite, *limits) as registry, registry.run(tenant="acme"):
        with anyio.CancelScope() as scope:
            async with await new_call(registry, prompt="x" * 400) as call:
                call.delta("y" * 40)
                scope.cancel()
                await anyio.sleep_forever()
        await call.end()
        line = await total(registry)
    assert (line.requests, line.estimated, line.input_tokens, line.output_tokens) == (1, 1, 100, 10)


async def test_a_request_that_the_provider_turns_away_is_a_row_that_costs_nothing(sqlite):
    async with registry_on(sqlite, Budget(usd=1, per="day")) as registry, registry.run(tenant="acme"):
        await (await begin(registry)).end(ConnectionRefusedError())
        line = await total(registry)
    assert (line.requests, line.cost, line.estimated) == (1, 0, 0)


async def test_a_request_that_ends_after_the_registry_has_closed_is_written(url):
    async with registry_on(url, Budget(usd=1, per="day")) as registry, registry.run(tenant="acme"):
        call = await begin(registry)
    await finish(call)
    await registry.aclose()
    assert [row["input_tokens"] for row in rows(url)] == [1000]


async def test_money_is_added_exactly_whatever_the_apps_decimal_context(url):
    amounts = ["0.1", "0.2", "999999999.000000000000000000000000000001", "1e-12"]
    async with registry_on(url, Budget(usd=10**12, per="month")) as registry, registry.run(tenant="acme"):
        with decimal.localcontext(prec=3):
            for amount in amounts:
                await registry.usage.acharge(amount)
            (state,) = await registry.usage.budgets()
            line = await total(registry)
    assert line.cost == state.spent == Decimal("999999999.300000000001000000000000000001")


async def test_an_unknown_cost_is_never_shown_as_nothing(url):
    async with registry_on(url) as registry:
        await ask(registry)
        await ask(registry, model="unpriced")
        line = await total(registry)
        by_model = await registry.usage.report(by="model")
    assert (line.cost, line.known_cost, line.unpriced) == (None, Decimal("0.002"), 1)
    assert [(each.model, each.cost) for each in by_model] == [("lab/priced", Decimal("0.002")), ("lab/unpriced", None)]


async def test_any_name_is_stored_and_stays_apart_from_every_other(url):
    plain = ["007", "O'Brien; --", "Zoë 語 🙂", "%", "\x01" * 200]
    awkward = ["a\0b", "a\0c", "\ud800", "\ufffd", "x" * 100_000, "x" * 100_001]
    async with registry_on(url, Budget(tokens=1, per="month", by="user")) as registry:
        for user in (*plain, *awkward):
            await ask(registry, user=user)
            assert (await total(registry, user=user)).requests == 1
            with pytest.raises(BudgetExceeded):
                await ask(registry, user=user)
        assert set(plain) < {line.user for line in await registry.usage.report(by="user")}


async def test_nonsense_from_a_provider_neither_stops_the_ledger_nor_earns_credit(url):
    nonsense = [
        *({"input": count} for count in (-5000, 10**40, 10**400)),
        *({"output": count} for count in (float("nan"), float("inf"), None)),
        *({"cost": Decimal(cost)} for cost in ("-5", "NaN", "1e999999")),
        {"model_id": "a\0" * 9000},
    ]
    async with registry_on(url, Budget(usd=1, per="month", by="user")) as registry:
        registry.models.register("real", FakeModel(), provider="openai", model_id="gpt-4.1")
        for number, used in enumerate(nonsense):
            async with registry.run(tenant="acme", user=str(number)):
                await finish(await begin(registry, "real"), **used)
                (state,), line = await registry.usage.budgets(), await total(registry, user=str(number))
            assert (line.requests, state.held) == (1, 0), used
            assert min(state.spent, line.known_cost, line.input_tokens, line.output_tokens) >= 0, used


async def test_tools_report_costs_which_budgets_count(url):
    async def search():
        await registry.usage.acharge("0.25")

    def translate():
        registry.usage.charge(0.75, estimated=True)

    async with registry_on(url, Budget(usd=1, per="month")) as registry, registry.run(tenant="acme", user="ada"):
        for tool in (search, translate):
            registry.root.tools.register(tool)
            await registry.tools.invoke(tool.__name__)
        lines = await registry.usage.report(by=("user", "component", "model"))
        with pytest.raises(BudgetExceeded):
            await ask(registry)
        with pytest.raises(InvalidDefinition):
            await registry.usage.acharge("-1")
        registry.usage.charge("2")  # on the loop, where it cannot wait
    assert [(line.user, line.component, line.model, line.cost, line.estimated) for line in lines] == [
        ("ada", "tool:search", None, Decimal("0.25"), 0),
        ("ada", "tool:translate", None, Decimal("0.75"), 1),
    ]
    assert len(rows(url)) == 3


async def test_a_cost_needs_a_run_to_be_put_down_to(sqlite):
    async with registry_on(sqlite) as registry:
        with pytest.raises(ScopeError):
            await registry.usage.acharge("1")


async def test_a_report_groups_filters_and_sorts(url):
    async with registry_on(url) as registry:
        assert await registry.usage.report() == []
        for day, tenant, user in [(3, "globex", "bo"), (1, "acme", "ada"), (2, "acme", None), (2, "acme", "ada")]:
            with on(registry, 2027, 1, day):
                await ask(registry, tenant, user)

        async def report(*by, **filters):
            lines = await registry.usage.report(by=by, **filters)
            return [(*(getattr(line, group) for group in by), line.requests) for line in lines]

        assert await report("tenant", "user") == [("acme", None, 1), ("acme", "ada", 2), ("globex", "bo", 1)]
        assert await report("day", since=date(2027, 1, 2), until=date(2027, 1, 3)) == [(date(2027, 1, 2), 2)]
        assert await report(until=datetime(2027, 1, 2, 1, tzinfo=timezone(timedelta(hours=2)))) == [(1,)]
        assert await report("model", "model", tenant="acme", user="ada") == [("lab/priced", "lab/priced", 2)]
        assert await report(tenant="nobody") == []
        assert await anyio.to_thread.run_sync(registry.usage.report_sync) == await registry.usage.report()


async def test_inside_a_run_a_report_shows_that_tenant_only(url):
    async def tenants(usage):
        return [line.tenant for line in await usage.report(by="tenant")]

    async with registry_on(url) as registry:
        await ask(registry, "acme")
        await ask(registry, "globex")
        async with registry.run():
            await finish(await begin(registry))
            assert await tenants(registry.usage) == [None]
        async with registry.run(tenant="acme") as run:
            assert await tenants(registry.usage) == await tenants(run.usage) == ["acme"]
            assert await tenants(registry.root.usage) == [None, "acme", "globex"]
            with pytest.raises(ScopeError):
                await registry.usage.report(tenant="globex")
        with pytest.raises(ScopeClosed):
            await run.usage.report()
        assert len(await registry.usage.report(by="run")) == 3


async def test_a_task_that_outlives_its_run_does_not_get_every_tenants_report(sqlite):
    ended = anyio.Event()

    async def straggler():
        await ended.wait()
        with pytest.raises(ScopeClosed):
            await registry.usage.report()

    async with registry_on(sqlite) as registry, anyio.create_task_group() as tasks:
        async with registry.run(tenant="acme"):
            tasks.start_soon(straggler)
        ended.set()


@pytest.mark.parametrize(
    "wrong", [{"by": "colour"}, {"by": 5}, {"since": "2027-01-01"}, {"until": datetime(2027, 1, 1)}, {"user": 7}]
)
async def test_a_report_refuses_bad_arguments(sqlite, wrong):
    with pytest.raises(InvalidDefinition):
        await registry_on(sqlite).usage.report(**wrong)


async def test_a_registry_without_a_ledger_says_so():
    usage = Registry().usage
    assert not usage.has_ledger
    with pytest.raises(LedgerUnavailable, match="no ledger"):
        await usage.report()
