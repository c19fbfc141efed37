import dataclasses
from decimal import Decimal

import anyio
import pytest

from agentroster import AgentModelPolicy, CatalogEntry, ModelResolverPolicy, Prices, Registry
from agentroster.adapters import ModelGate, current_model_call
from agentroster.errors import LimitExceeded, NoModelAvailable, TypeMismatch
from agentroster.events import StreamedText, Usage
from agentroster.testing import EventRecorder, FakeModel

pytestmark = pytest.mark.anyio

COUNTS = {"input_tokens": 1000, "output_tokens": 100}
POLICY = AgentModelPolicy(default_model="large", fallback_models=["small"])


@pytest.fixture
def registry():
    registry = Registry()
    registry.models.register("large", FakeModel("hello"), provider="openai", model_id="gpt-4.1")
    registry.models.register("small", FakeModel(), provider="openai", model_id="gpt-4o-mini")
    return registry


@pytest.fixture
def recorder(registry):
    with EventRecorder(registry, content=True) as recorder:
        yield recorder


@pytest.fixture
def bills(registry):
    bills = []

    @registry.middleware.register
    async def ledger(call, next):
        try:
            return await next(call)
        finally:
            await anyio.lowlevel.checkpoint()
            bills.append(call.input.usage)

    return bills


async def request(registry, gate=None):
    gate = gate or ModelGate(registry, POLICY)
    return gate.request(await gate.choose(), "native", prompt=["x" * 400], max_output_tokens=50)


async def test_middleware_sees_the_request_before_it_is_sent_and_then_the_response_and_cost(registry, bills, recorder):
    seen = []

    @registry.middleware.register
    async def look(call, next):
        asked = call.input
        seen.append((call.id, asked.provider, asked.model_id, asked.prompt_tokens, asked.max_output_tokens))
        seen.extend([asked.request, await next(call)])

    async with registry.run(), await request(registry) as call:
        assert seen == [("model:large", "openai", "gpt-4.1", 100, 50)] and current_model_call() is call
        call.report(COUNTS, response="answer")
    assert seen[1:] == ["native", "answer"] and current_model_call() is None
    assert [(bill.cost, bill.estimated) for bill in bills] == [(Decimal("0.0028"), False)]
    total = Usage(recorder.events).total
    assert (total.tokens, total.cost, total.complete) == (COUNTS, Decimal("0.0028"), True)


async def test_a_refusal_sends_nothing_and_no_retry_or_fallback_gets_past_it(registry, bills, recorder):
    errors = [PermissionError("over budget")]

    @registry.middleware.register
    async def refuse_once(call, next):
        if errors:
            raise errors.pop()
        return await next(call)

    async with registry.run():
        gate = ModelGate(registry, POLICY)
        for _ in range(2):
            with pytest.raises(PermissionError):
                await (await request(registry, gate)).start()
        assert await gate.fall_back() is None
    recorder.never("model.started")
    assert [(bill.cost, bill.tokens) for bill in bills] == [(0, {})]


async def test_a_cancelled_stream_is_an_estimate_that_middleware_can_still_record(registry, bills, recorder):
    async with registry.run():
        with anyio.CancelScope() as scope:
            async with await request(registry) as call:
                await call.adelta("x" * 40)
                scope.cancel()
                await anyio.sleep_forever()
    assert scope.cancelled_caught
    assert [(bill.tokens, bill.estimated) for bill in bills] == [({"input_tokens": 100, "output_tokens": 10}, True)]
    total = Usage(recorder.events).total
    assert total.cost == bills[0].cost > 0 and not total.complete


@pytest.mark.parametrize(("status", "is_free"), [(503, True), (None, False)])
async def test_only_a_request_that_the_provider_turned_away_is_free(registry, bills, recorder, status, is_free):
    error = type("Failed", (Exception,), {"status_code": status})()
    with pytest.raises(type(error)):
        async with registry.run(), await request(registry):
            raise error
    assert (bills[0].cost == 0) is Usage(recorder.events).total.complete is is_free


async def test_the_timeout_of_a_middleware_cancels_the_request(registry, bills):
    @registry.middleware.register
    async def hurry(call, next):
        with anyio.fail_after(0.01):
            return await next(call)

    with pytest.raises(TimeoutError):
        async with registry.run(), await request(registry):
            await anyio.sleep_forever()
    assert bills[0].estimated


async def test_a_caller_that_is_cancelled_while_middleware_waits_takes_it_along(registry, bills, recorder):
    @registry.middleware.register
    async def waits(call, next):
        scope.cancel()
        await anyio.sleep_forever()

    async with registry.run():
        with anyio.CancelScope() as scope:
            await (await request(registry)).start()
    assert scope.cancelled_caught
    recorder.never("model.started")


async def test_a_retrying_middleware_neither_sends_nor_bills_twice(registry):
    bills = []

    @registry.middleware.register
    async def retry(call, next):
        try:
            return await next(call)
        except OSError:
            return await next(call)

    @registry.middleware.register
    async def ledger(call, next):
        bills.append(call)
        return await next(call)

    with pytest.raises(OSError):
        async with registry.run(), await request(registry):
            raise OSError
    assert len(bills) == 1


async def answers(call, next):
    return "from a cache"


async def edits(call, next):
    return await next(dataclasses.replace(call, input="other"))


@pytest.mark.parametrize("middleware", [answers, edits])
async def test_middleware_can_neither_answer_for_a_model_nor_change_its_request(registry, middleware):
    registry.middleware.register(middleware)
    with pytest.raises(TypeMismatch, match="may refuse"):
        await registry.models.invoke("large", "hi")
    assert registry.models.get("large").calls == []


async def test_middleware_may_reject_a_response(registry):
    @registry.middleware.register
    async def guard(call, next):
        raise PermissionError(await next(call))

    with pytest.raises(PermissionError, match="hello"):
        await registry.models.invoke("large", "hi")


async def test_callbacks_may_start_and_end_in_different_tasks_and_what_they_forget_is_abandoned(registry, bills):
    async with registry.run():
        gate = ModelGate(registry, POLICY)
        ended, forgotten = await request(registry, gate), await request(registry, gate)
        for step in (ended.start, forgotten.start, ended.end):
            ended.report(COUNTS)
            async with anyio.create_task_group() as group:
                group.start_soon(step)
        await gate.abandon()
    assert [bill.estimated for bill in bills] == [False, True]


@pytest.mark.parametrize(
    ("reported", "own_price", "cost"),
    [
        ({"model_id": "gpt-4o-mini"}, False, "0.00021"),
        ({"model_id": "unheard-of"}, False, "0.0028"),
        ({"cost": Decimal(7)}, False, "7"),
        ({"cached": True}, False, "0"),
        ({"model_id": "gpt-4.1-2025-04-14", "cost": Decimal(7)}, True, "0.0011"),
    ],
)
async def test_the_price_is_the_apps_own_else_the_bill_else_that_of_who_answered(registry, reported, own_price, cost):
    if own_price:
        registry.catalog.override(CatalogEntry(provider="openai", model_id="gpt-4.1", prices=Prices(input=1, output=1)))
    async with registry.run(), await request(registry) as call:
        call.report(COUNTS, **reported)
    assert call.usage.cost == Decimal(cost)


async def test_deltas_never_cut_a_credential_in_two(registry, recorder):
    async with registry.run(credentials={"key": "sk-123456789"}), await request(registry) as call:
        for piece in ("it is sk-123", "456789, ye", "s"):
            call.delta(piece)
    assert StreamedText(recorder.events).text == "it is [redacted], yes"


async def test_an_agents_own_model_is_held_to_the_policy(registry):
    large = registry.models.get("large")
    async with registry.run():
        assert ModelGate(registry).identify(object(), "acme", "m1").id == "model:acme/m1"
    async with registry.run(model_policy=ModelResolverPolicy(denied_models=["large"])):
        gate = ModelGate(registry)
        assert gate.identify(object(), "openai", "gpt-4o-mini").id == "model:small"
        for model, model_id in ((object(), "gpt-4.1"), (large, "gpt-4o-mini")):
            with pytest.raises(NoModelAvailable):
                gate.identify(model, "openai", model_id)


async def test_a_model_span_without_usage_makes_the_total_incomplete(registry, recorder):
    with registry.span("model:large"):
        pass
    assert not Usage(recorder.events).total.complete


async def test_middleware_that_asks_a_model_about_every_call_is_stopped(registry):
    @registry.middleware.register
    async def judge(call, next):
        await registry.models.invoke("small", "is this allowed?")
        return await next(call)

    with pytest.raises(LimitExceeded, match="its own requests"):
        await registry.models.invoke("large", "hi")
