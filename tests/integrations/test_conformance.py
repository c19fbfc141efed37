"""What holds for every adapter, invoked and streamed, with the providers' real clients against the loopback server."""

import asyncio
from contextlib import AsyncExitStack
from decimal import Decimal

import anyio
import pytest
from dependency_injector import providers

from agentroster import AgentModelPolicy, ModelResolverPolicy, Ref, Registry
from agentroster.errors import ApprovalNeeded, BudgetExceeded, NoModelAvailable, RateLimited, ToolFailed
from agentroster.events import Usage
from agentroster.integrations.sql import Ledger
from agentroster.limits import Budget, Rate
from tests.integrations.frameworks import FRAMEWORKS
from tests.integrations.lang import Refused, listen
from tests.integrations.providers import PATIENCE, WORDS, Reply, Tokens, serving

# The models are named for their prices, so it does not matter when a provider retires one.
pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:.*[Mm]odel .* is deprecated")]

MODEL_IDS = {"openai": "gpt-5", "anthropic": "claude-sonnet-4-5"}
ANSWER = "".join(WORDS)
CASES = [(name, provider) for name, framework in FRAMEWORKS.items() for provider in framework.providers]


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Desk:
    """An agent with the registered tool `refund`, its own tool `escalate`, and three models."""

    def __init__(self, tenants, server, framework, provider, streams, **options):
        self.server, self.framework, self.provider, self.streams = server, framework, provider, streams
        self.registry, self.ran = Registry(tenants, **options), []
        self.view = framework.view(self.registry)
        self.events = listen(self.registry, "*")

        async def open_model(model_id, key):
            async with framework.model(server, provider, model_id, key) as model:
                yield model

        for name, model_id in {"down": "down", "main": MODEL_IDS[provider], "spare": "spare"}.items():
            source = providers.Factory(open_model, model_id, Ref("credential:key"))
            self.registry.models.register(name, source, lifetime="app", provider=provider, model_id=model_id)

        @self.registry.tools.register
        def refund(order: int) -> str:
            """Pay an order back."""
            if order == 0:
                raise ToolFailed("there is no order 0")
            self.ran.append(("refund", self.registry.config.tenant))
            return f"refunded {order}"

        self.prefer("main")

    def prefer(self, first, *rest):
        def escalate(order: int) -> str:
            """Hand an order to a person."""
            self.ran.append(("escalate", self.registry.config.tenant))
            return f"escalated {order}"

        policy = AgentModelPolicy(default_model=first, fallback_models=rest)
        source = self.framework.agent(self.registry, ["refund"], [escalate], policy)
        self.view.register("desk", source, replace=True)

    def calls(self, name, **arguments):
        """Have the model call a tool, and then answer."""
        self.server.script = lambda request: Reply(calls=() if request.results else [(name, arguments)])

    async def ask(self, tenant="acme", **options):
        input = self.framework.input("hi")
        async with self.registry.run(tenant=tenant, **options):
            if not self.streams:
                return self.framework.text(await self.view.invoke("desk", input))
            async with self.view.stream("desk", input) as stream:
                assert [text async for text in stream.text()] == WORDS
            return self.framework.text(stream.result)

    def heard(self, *kinds):
        return [event for event in self.events if event.kind in kinds]

    def asked(self):
        return [request.model for request in self.server.requests]


@pytest.fixture(params=["invoked", "streamed"])
def streams(request):
    return request.param == "streamed"


@pytest.fixture
def ledger():
    """Gives the desk's registry one."""


@pytest.fixture(params=CASES, ids="-".join)
async def desk(request, tenants, streams, tmp_path):
    name, provider = request.param
    options = {"ledger": Ledger(f"sqlite:///{tmp_path}/usage.db")} if "ledger" in request.fixturenames else {}
    async with AsyncExitStack() as stack:
        desk = Desk(tenants, stack.enter_context(serving()), FRAMEWORKS[name], provider, streams, **options)
        await stack.enter_async_context(desk.registry)
        yield desk


@pytest.mark.parametrize("tool", ["refund", "escalate"])
async def test_a_tool_and_each_request_pass_middleware_for_their_own_tenant(desk, tool):
    async def note(call, next):
        seen.append((call.config.tenant, call.id))
        return await next(call)

    seen = []
    desk.registry.middleware.register("note", note)
    desk.calls(tool, order=7)
    assert [await desk.ask(tenant) for tenant in ("acme", "globex")] == [ANSWER, ANSWER]
    calls = [f"{desk.framework.kind}:desk", "model:main", f"tool:{tool}", "model:main"]
    assert seen == [(tenant, id) for tenant in ("acme", "globex") for id in calls]
    assert desk.ran == [(tool, "acme"), (tool, "globex")]
    sent = [(request.key, request.streamed) for request in desk.server.requests]
    assert sent == [(key, desk.streams) for key in ["acme-key-123"] * 2 + ["globex-key-456"] * 2]
    assert not any("-key-" in event.model_dump_json() for event in desk.events)


@pytest.mark.parametrize(("denied", "other"), [("refund", "escalate"), ("escalate", "refund")])
async def test_a_denied_tool_is_not_offered_and_does_not_run_when_the_model_calls_it(desk, denied, other):
    desk.calls(denied, order=7)
    try:
        await desk.ask(deny={"tools": [denied]})
    except Exception as error:  # a framework may end the run when a model calls a tool that it does not know
        assert denied in str(error)
    assert (desk.server.request().tools, desk.ran) == ([other], [])
    # Only what is registered is reported, and the SDK answers such a call out of the recipe's sight.
    if denied == "refund" and desk.framework is not FRAMEWORKS["OpenAI Agents"]:
        assert [event.component for event in desk.heard("registry.component_refused")] == [f"tool:{denied}"]


@pytest.mark.parametrize(("order", "reason"), [(0, "there is no order 0"), ("seven", "valid integer")])
async def test_the_model_is_told_why_a_tool_failed(desk, order, reason):
    desk.calls("refund", order=order)
    assert await desk.ask() == ANSWER
    assert reason in str(desk.server.request(1).results)


async def test_a_denied_model_is_never_asked(desk):
    with pytest.raises(NoModelAvailable):
        await desk.ask(deny={"models": ["main"]})
    desk.prefer("main", "spare")
    assert await desk.ask(model_policy=ModelResolverPolicy(denied_models=["main"])) == ANSWER
    assert desk.asked() == ["spare"]


async def test_middleware_refuses_before_anything_is_sent_and_no_fallback_gets_past_it(desk):
    async def refuse(call, next):
        if call.id == "model:main":
            raise Refused(call.input.provider, call.input.model_id, call.input.prompt_tokens > 0)
        return await next(call)

    desk.registry.middleware.register("refuse", refuse)
    desk.prefer("main", "spare")
    with pytest.raises(Refused) as refusal:
        await desk.ask()
    assert refusal.value.args == (desk.provider, MODEL_IDS[desk.provider], True)
    assert (desk.asked(), Usage(desk.events).total.cost) == ([], 0)


async def test_no_fallback_gets_past_a_rate(desk):
    desk.prefer("main", "spare")
    desk.calls("refund", order=7)
    with pytest.raises(RateLimited):
        await desk.ask(limits=[Rate("1/day", on="model:main")])
    assert desk.asked() == [MODEL_IDS[desk.provider]]


async def test_no_fallback_gets_past_a_budget_and_the_ledger_has_what_was_served(desk, ledger):
    desk.prefer("main", "spare")
    desk.calls("refund", order=7)
    with pytest.raises(BudgetExceeded):
        await desk.ask(limits=[Budget(tokens=1200, per="month")])
    assert desk.asked() == [MODEL_IDS[desk.provider]]
    (row,) = await desk.registry.usage.report()
    assert row.cost == Usage(desk.events).total.cost > 0


@pytest.mark.parametrize("tool", ["refund", "escalate"])
async def test_a_tools_rate_ends_the_invocation_as_itself(desk, tool):
    desk.server.script = lambda request: Reply(calls=[(tool, {"order": 7})])
    with pytest.raises(RateLimited):
        await desk.ask(limits=[Rate("1/day", on=f"tool:{tool}")])
    assert (len(desk.ran), len(desk.asked())) == (1, 2)


@pytest.mark.parametrize("tool", ["refund", "escalate"])
async def test_a_tool_does_not_run_without_its_approval(desk, tool):
    desk.calls(tool, order=7)
    with pytest.raises(ApprovalNeeded) as needed:  # these agents have no way to pause
        await desk.ask(approve={"tools": [tool]})
    assert (needed.value.id, needed.value.input, desk.ran) == (f"tool:{tool}", {"order": 7}, [])


async def test_a_failing_provider_gives_way_to_the_next_allowed_model(desk):
    desk.prefer("down", "spare", "main")
    assert await desk.ask(deny={"models": ["spare"]}) == ANSWER
    assert desk.asked() == ["down", MODEL_IDS[desk.provider]]
    failed, completed = desk.heard("model.failed", "model.completed")
    assert (failed.component, Decimal(failed.payload["cost"])) == ("model:down", 0)
    assert (completed.component, completed.payload["resolved_model"]["fallback_from"]) == ("model:main", "down")


# From the providers' price lists, in dollars for a million tokens.
BILLS = {
    "openai": [
        (Reply(), 600 * 1.25 + 400 * 0.125 + 200 * 10),
        (Reply(model="gpt-4.1"), 600 * 2 + 400 * 0.5 + 200 * 8),
        (Reply(service_tier="flex"), (600 * 1.25 + 400 * 0.125 + 200 * 10) / 2),
    ],
    "anthropic": [
        (Reply(usage=Tokens(cache_write=100)), 500 * 3 + 400 * 0.3 + 100 * 3.75 + 200 * 15),
        (Reply(model="claude-haiku-4-5"), 600 * 1 + 400 * 0.1 + 200 * 5),
        (Reply(usage=Tokens(searches=2)), 600 * 3 + 400 * 0.3 + 200 * 15 + 2 * 10_000),
    ],
}


@pytest.mark.parametrize("case", range(3), ids=["cache", "another model answers", "tier or searches"])
async def test_the_cost_is_what_the_provider_would_bill(desk, case):
    reply, bill = BILLS[desk.provider][case]
    desk.server.script = lambda request: reply
    await desk.ask()
    total = Usage(desk.events).total
    assert (total.cost, total.complete) == (Decimal(str(bill)) / 1_000_000, True)
    assert (total.tokens["input_tokens"], total.tokens["output_tokens"]) == (1000, 200)


async def test_the_size_of_a_prompt_includes_the_descriptions_and_schemas_of_its_tools(desk):
    async def measure(call, next):
        if call.id.kind == "model":
            sizes.append(call.input.prompt_tokens)
        return await next(call)

    sizes, text = [], "word " * 800  # 1,000 tokens
    desk.registry.middleware.register("measure", measure)
    await desk.ask()
    schema = {"type": "object", "properties": {"order": {"type": "integer", "description": text}}}
    desk.registry.tools.register("refund", lambda order: "", description=text, schema=schema, replace=True)
    await desk.ask()
    assert sizes[1] - sizes[0] == pytest.approx(2000, abs=50)


async def test_a_caller_who_leaves_closes_the_request_and_pays_an_estimate(desk):
    async def settle(call, next):
        try:
            return await next(call)
        finally:
            if call.id.kind == "model":
                await asyncio.sleep(0)  # it can still await
                billed.append(call.input.usage)

    billed, input = [], desk.framework.input("hi")
    desk.registry.middleware.register("settle", settle)
    desk.server.script = lambda request: Reply(then="stall")
    async with desk.registry.run(tenant="acme"):
        if desk.streams:
            async with desk.view.stream("desk", input) as stream:
                assert await anext(stream.text()) == WORDS[0]
        else:
            task = asyncio.create_task(desk.view.invoke("desk", input))
            await anyio.to_thread.run_sync(desk.server.request)
            task.cancel()
            await asyncio.wait([task])
        (usage,) = billed
    assert await anyio.to_thread.run_sync(desk.server.request().disconnected.wait, PATIENCE / 2)
    assert (usage.estimated, usage.cost > 0, usage.tokens["output_tokens"] > 0) == (True, True, desk.streams)
    total = Usage(desk.events).total
    assert (total.cost, total.complete) == (usage.cost, False)
