import gc
from decimal import Decimal

import anyio
import pytest

from agentroster import AgentModelPolicy, CatalogEntry, Prices, PriceTier, Registry, RunConfig, Tenant
from agentroster.adapters import ModelGate
from agentroster.errors import BudgetExceeded, InvalidDefinition, LimitUnavailable, RateLimited
from agentroster.integrations.sql import Ledger
from agentroster.limits import Budget, Rate
from agentroster.testing import EventRecorder, FakeModel
from tests.ledger.kit import ask, begin, eventually, finish, new_call, on, registry_on, rows, total
from tests.ledger.postgres import PATIENCE

pytestmark = pytest.mark.anyio

LARGE = Budget(tokens=10**9, per="month"), Budget(usd=10**6, per="month")
ONE_AT_A_TIME = Budget(tokens=1000, per="month")
HI = 1014
"""The input that is held for the prompt "hi": its bytes, some punctuation, and what a provider may add."""


async def held(registry):
    return [state.held for state in await registry.usage.budgets()]


@pytest.mark.parametrize("budget", [Budget(usd="0.005", per="month"), Budget(tokens=2500, per="month")])
async def test_a_budget_is_passed_by_one_request_and_then_says_when_it_renews(url, budget):
    async with registry_on(url, budget) as registry:
        with on(registry, 2027, 12, 31, 23):
            for _ in range(3):
                await ask(registry)
            with pytest.raises(BudgetExceeded, match='spent for tenant "acme", until 2028-01-01') as refused:
                await ask(registry)
            await ask(registry, "globex")
        assert (refused.value.limit, refused.value.set_by, refused.value.retry_after) == (budget, "tenant", 3600)
        assert (await total(registry, tenant="acme")).requests == 3


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_fifty_runs_at_once_pass_a_budget_by_less_than_a_request(url, anyio_backend):
    refused = []

    async def run():
        try:
            await ask(registry)
        except BudgetExceeded as error:
            refused.append(error)

    async with registry_on(url, Budget(tokens=10_000, per="month")) as registry:
        async with anyio.create_task_group() as tasks:
            for _ in range(50):
                tasks.start_soon(run)
        assert (await total(registry)).requests == 10
    assert len(refused) == 40
    assert all("is spent" in str(error) for error in refused)


async def test_a_budget_by_user_is_each_users_own_and_runs_without_a_user_share_one(url):
    async with registry_on(url, Budget(tokens=1000, per="day", by="user")) as registry:
        with on(registry, 2027, 1, 1):
            for user in ("ada", "Ada", "", None, "null"):
                await ask(registry, user=user)
                await ask(registry, "globex", user)
                with pytest.raises(BudgetExceeded):
                    await ask(registry, user=user)


async def test_the_budgets_of_the_tenant_and_the_run_both_apply(sqlite):
    async with registry_on(sqlite, Budget(tokens=2000, per="month")) as registry:
        await ask(registry)
        async with registry.run(tenant="acme", limits=[Budget(usd="0.002", per="month")]):
            stored = registry.config.to_json()
        async with registry.run(parent=RunConfig.from_json(stored)):
            with pytest.raises(BudgetExceeded) as refused:
                await begin(registry)  # what was spent before the budget was set counts too
        assert refused.value.set_by == "run"
        await ask(registry)
        async with registry.run(tenant="acme", limits=LARGE):
            with pytest.raises(BudgetExceeded) as refused:
                await begin(registry)
        assert refused.value.set_by == "tenant"


async def test_a_budget_of_the_app_is_for_each_tenant(sqlite):
    tenants = {"acme": Tenant(), "globex": Tenant()}
    async with Registry(tenants, ledger=Ledger(sqlite, timeout=PATIENCE), limits=[ONE_AT_A_TIME]) as registry:
        registry.models.register("priced", FakeModel())
        for tenant in tenants:
            await ask(registry, tenant)
            with pytest.raises(BudgetExceeded) as refused:
                await ask(registry, tenant)
            assert refused.value.set_by == "app"


async def test_of_two_spent_budgets_the_refusal_names_the_one_that_renews_last(sqlite):
    async with registry_on(sqlite, Budget(tokens=1, per="day"), ONE_AT_A_TIME) as registry:
        await ask(registry)
        with pytest.raises(BudgetExceeded) as refused:
            await ask(registry)
    assert refused.value.limit.per == "month"


async def test_a_budget_of_nothing_admits_nothing(sqlite):
    async with registry_on(sqlite, Budget(usd=0, per="day")) as registry:
        with pytest.raises(BudgetExceeded):
            await ask(registry)


@pytest.mark.parametrize("per", ["day", "month"])
async def test_a_request_across_midnight_counts_for_the_period_in_which_it_began(url, per):
    async with registry_on(url, Budget(tokens=1000, per=per), max_wait=0) as registry, registry.run(tenant="acme"):
        with on(registry, 2028, 2, 29, 23, 59, 59):
            late = await begin(registry)
        with on(registry, 2028, 3, 1):
            early = await begin(registry)
            await finish(late, 5000)
            await finish(early, 10, 10)
            (state,) = await registry.usage.budgets()
        assert (state.spent, state.held) == (20, 0)
        days = await registry.usage.report(by="day")
        assert [(str(line.day), line.input_tokens) for line in days] == [("2028-02-29", 5000), ("2028-03-01", 10)]


async def test_requests_wait_in_order_for_a_hold_while_other_tenants_and_users_go_on(url):
    admitted = []

    async def wait(number):
        async with registry.run(tenant="acme", user="ada", parent=None):
            call = await begin(registry)
            admitted.append(number)
            await finish(call, 1, 1)

    async with registry_on(url, Budget(tokens=1000, per="month", by="user")) as registry:
        async with registry.run(tenant="acme", user="ada"), anyio.create_task_group() as tasks:
            first = await begin(registry)
            for number in range(4):
                tasks.start_soon(wait, number)
                await anyio.wait_all_tasks_blocked()
                await ask(registry, user=f"other {number}")
            await ask(registry, "globex", "ada")
            assert admitted == []
            await finish(first, 1, 1)
    assert admitted == [0, 1, 2, 3]


async def test_the_wait_for_a_hold_is_bounded_and_its_refusal_says_to_retry_soon(url):
    async with registry_on(url, ONE_AT_A_TIME, max_wait=0.05) as registry, registry.run(tenant="acme"):
        first = await begin(registry)
        with pytest.raises(BudgetExceeded, match="still under way") as refused:
            await begin(registry)
        await finish(first, 1, 1)
        await ask(registry)
    assert refused.value.retry_after < 60


async def test_a_request_cancelled_at_any_moment_before_it_is_sent_leaves_no_hold_and_no_row(url):
    async with registry_on(url, *LARGE) as registry, registry.run(tenant="acme"):
        await ask(registry)
        sent = 1
        for microseconds in range(0, 3000, 50):
            call = None
            with anyio.move_on_after(microseconds / 1e6):
                call = await begin(registry)
            if call:
                await finish(call)
                sent += 1
    assert rows(url, "agentroster_holds") == []
    assert len(rows(url)) == sent


async def test_middleware_that_gives_up_ends_the_wait_for_a_hold(sqlite):
    async def impatient(call, next):
        with anyio.fail_after(0.05):
            return await next(call)

    async with registry_on(sqlite, ONE_AT_A_TIME) as registry, registry.run(tenant="acme"):
        first = await begin(registry)
        async with registry.run(middleware={"impatient": impatient}):
            with pytest.raises(TimeoutError):
                await begin(registry)
        await finish(first)
    assert (len(rows(sqlite)), rows(sqlite, "agentroster_holds")) == (1, [])


async def test_a_request_holds_nothing_while_middleware_keeps_it_waiting_and_middleware_sees_a_refusal(sqlite):
    seen = []

    async def watch(call, next):
        seen.extend(await held(registry))
        try:
            return await next(call)
        except BudgetExceeded as error:
            seen.append(error.limit)
            raise

    async with registry_on(sqlite, ONE_AT_A_TIME) as registry:
        registry.middleware.register("watch", watch)
        await ask(registry)
        with pytest.raises(BudgetExceeded):
            await ask(registry)
    assert seen == [0, 0, ONE_AT_A_TIME]


@pytest.mark.parametrize(
    ("limit", "error"), [(ONE_AT_A_TIME, BudgetExceeded), (Rate("1/day", on="model:*"), RateLimited)]
)
async def test_no_fallback_gets_past_a_refusal(sqlite, limit, error):
    async with registry_on(sqlite, limit) as registry, registry.run(tenant="acme"):
        await ask(registry)
        gate = ModelGate(registry, AgentModelPolicy(default_model="unpriced", fallback_models=["priced"]))
        with pytest.raises(error):
            await gate.request(await gate.choose(), None, prompt="hi").start()
        assert await gate.fall_back() is None
    assert len(rows(sqlite)) == 1


@pytest.mark.parametrize(
    ("known", "asked", "tokens"),
    [
        ({"context_window": 8000}, {"cap": 100}, HI + 100),
        ({"context_window": 8000}, {"cap": 0}, HI),
        ({"context_window": 8000}, {"cap": 100, "prompt": "語" * 100}, HI + 298 + 100),
        ({"context_window": 8000}, {"cap": 100, "prompt": ["hi", b"%PDF"]}, 8000 + 100),
        ({"context_window": 8000}, {"cap": 100, "prompt": [{"url": "https://example.com/a.pdf"}]}, 8000 + 100),
        ({"context_window": 8000, "max_output_tokens": 500}, {"cap": None}, HI + 500),
        ({"context_window": 8000}, {"cap": None}, HI + 8000),
        ({"context_window": 8000}, {"cap": -1}, HI + 8000),
        ({}, {"cap": None}, HI + 1_000_000),
    ],
)
async def test_a_request_holds_its_worst_case(sqlite, known, asked, tokens):
    entry = CatalogEntry(provider="lab", model_id="unpriced", prices=Prices(input=1, output=1), **known)
    async with registry_on(sqlite, *LARGE, catalog=[entry]) as registry, registry.run(tenant="acme"):
        call = await begin(registry, "unpriced", **asked)
        assert await held(registry) == [tokens, Decimal(tokens) / 10**6]
        await finish(call)
        assert await held(registry) == [0, 0]


async def test_a_hold_covers_the_keys_numbers_and_repeats_that_are_sent_as_json(sqlite):
    row = {"a_long_name_for_a_column": 123456789.125, "empty": []}
    prompt = [row] * 500
    async with registry_on(sqlite, *LARGE) as registry, registry.run(tenant="acme"):
        call = await begin(registry, prompt=prompt, cap=0)
        assert (await held(registry))[0] > len(str(prompt))
        await finish(call)
        prompt.append(prompt)
        await finish(await begin(registry, prompt=prompt))


async def test_a_hold_is_at_the_highest_rates_that_the_request_could_meet(sqlite):
    tiers = [PriceTier(above=1000, output=30), PriceTier(above=5000, output=900)]
    prices = Prices(input=1, cache_write=2, output=9, tiers=tiers)
    entry = CatalogEntry(provider="lab", model_id="unpriced", prices=prices)
    async with registry_on(sqlite, *LARGE, catalog=[entry]) as registry, registry.run(tenant="acme"):
        call = await begin(registry, "unpriced")
        assert (await held(registry))[1] == Decimal(HI * 2 + 100 * 30) / 10**6
        await finish(call)

        registry.root.models.register("real", FakeModel(), provider="openai", model_id="gpt-4.1")
        usual = registry.catalog.cost("openai", "gpt-4.1", input_tokens=1000, output_tokens=100)
        call = await begin(registry, "real")
        most = (await held(registry))[1]
        await finish(call, price_context={"service_tier": "priority"})
        assert usual < call.usage.cost <= most


async def test_a_budget_without_a_ledger_refuses():
    registry = Registry({"acme": Tenant(limits=[ONE_AT_A_TIME])})
    model = registry.models.register("fast", FakeModel("hello"))
    async with registry.run(tenant="acme"):
        with pytest.raises(LimitUnavailable, match="no ledger") as refused:
            await registry.models.invoke("fast", "hi")
    assert (refused.value.limit, model.calls) == (ONE_AT_A_TIME, [])


def test_validation_reports_a_budget_without_a_ledger(sqlite):
    (problem,) = Registry({"acme": Tenant(limits=[ONE_AT_A_TIME]), "initech": Tenant()}).validate()
    assert 'for tenant "acme": the budget of 1,000 tokens' in str(problem)
    assert registry_on(sqlite, ONE_AT_A_TIME).validate() == []


async def test_validation_reports_a_usable_model_that_a_budget_in_dollars_would_refuse(sqlite):
    dollars = [Budget(usd=1, per="day")]
    registry = registry_on(sqlite, *dollars)
    assert [str(problem).partition(":")[0] for problem in registry.validate()] == [
        f'model "unpriced" would be refused for tenant "{tenant}"' for tenant in ("acme", "globex")
    ]
    own_price = CatalogEntry(provider="lab", model_id="unpriced", prices=Prices(input=0, output=0))
    assert await registry.tenants.check(Tenant(limits=dollars, catalog=[own_price])) == []
    assert await registry.tenants.check(Tenant(limits=dollars, deny={"models": ["unpriced"]})) == []


async def test_dollars_need_a_price_and_tokens_do_not(sqlite):
    half = CatalogEntry(provider="lab", model_id="half", prices=Prices(input=1))
    async with registry_on(sqlite, ONE_AT_A_TIME, catalog=[half]) as registry:
        registry.models.register("half", FakeModel(), provider="lab", model_id="half")
        registry.models.register("nameless", FakeModel())
        async with registry.run(tenant="initech", limits=[Budget(usd=1, per="day")]):
            for model, fix in (("unpriced", "CatalogEntry"), ("half", "CatalogEntry"), ("nameless", "model_id")):
                with pytest.raises(LimitUnavailable, match=f"has no price.*{fix}"):
                    await begin(registry, model)
            await finish(await begin(registry, "half", cap=0), output=0)  # as for embeddings
        await ask(registry, model="unpriced")


async def test_a_cost_that_turns_out_unknown_still_uses_up_a_budget_in_dollars(sqlite):
    async with registry_on(sqlite, Budget(usd="0.002", per="month")) as registry, registry.run(tenant="acme"):
        async with await new_call(registry) as call:
            call.report({"input_tokens": 1000, "input_audio_tokens": 500, "output_tokens": 100})
        assert (await total(registry)).cost is None
        with pytest.raises(BudgetExceeded):
            await ask(registry)


async def test_one_event_among_all_workers_warns_at_four_fifths_in_each_period(url):
    budget = Budget(usd="0.01", per="day")
    async with registry_on(url, budget) as one, registry_on(url, budget) as other:
        with EventRecorder(one) as of_one, EventRecorder(other) as of_other:
            for day in (1, 2):
                with on(one, 2027, 1, day), on(other, 2027, 1, day):
                    for registry in (one, one, one, other, one):
                        await ask(registry)
    assert not [event for event in of_one.events if event.kind == "budget.nearly_spent"]
    first, second = (event for event in of_other.events if event.kind == "budget.nearly_spent")
    assert (first.tenant, first.level, second.payload["period"]) == ("acme", "warn", "2027-01-02")
    assert (first.payload["unit"], first.payload["limit"]) == ("usd", "0.01")
    assert Decimal(first.payload["spent"]) == Decimal("0.008")


async def test_a_living_workers_hold_is_renewed(url):
    async with registry_on(url, ONE_AT_A_TIME, lease=0.1) as registry, registry.run(tenant="acme"):
        call = await begin(registry)
        (first,) = rows(url, "agentroster_holds")

        async def has_outlived_its_lease():
            return rows(url, "agentroster_holds")[0]["expires"] > first["expires"] + 0.2

        await eventually(has_outlived_its_lease)
        await finish(call)


async def test_the_hold_of_a_request_that_is_never_ended_becomes_an_estimate(url):
    async with registry_on(url, ONE_AT_A_TIME, lease=0.1) as registry, registry.run(tenant="acme"):
        await begin(registry, prompt="x" * 400)

        async def is_forgotten():
            gc.collect()
            return await registry.usage.report()

        await eventually(is_forgotten)
        await ask(registry)
        (state,), line = await registry.usage.budgets(), await total(registry)
    assert (line.estimated, line.input_tokens, line.output_tokens, line.cost) == (1, 1100, 200, Decimal("0.0031"))
    assert (state.spent, state.held) == (1300, 0)


@pytest.mark.parametrize(
    "wrong",
    [
        {},
        {"usd": 1, "tokens": 1},
        *({"usd": usd} for usd in ("fifty", "-1", "NaN", float("inf"), True, "1e999999", "1e-999999", [1])),
        *({"tokens": tokens} for tokens in (-1, 1.5, "1", True, 10**30)),
        {"usd": 1, "per": "week"},
        {"usd": 1, "by": "app"},
    ],
)
def test_a_budget_that_cannot_work_is_refused(wrong):
    with pytest.raises(InvalidDefinition):
        Budget(**{"per": "day", **wrong})


def test_a_budget_is_a_value_that_names_itself():
    assert Budget(usd=0.1, per="day") == Budget(usd="0.10", per="day")
    assert str(Budget(usd="1500", per="month")) == "the budget of $1,500 a month for each tenant"
    assert str(Budget(tokens=2000, per="day", by="user")) == "the budget of 2,000 tokens a day for each user"
