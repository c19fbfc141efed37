"""What the gate holds on each of Pydantic AI's paths, through the providers' real clients where that matters."""

import threading
from contextlib import AsyncExitStack

import anyio
import pytest
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI
from pydantic import BaseModel, ValidationError
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolCallEvent,
    ModelResponse,
    ModelRetry,
    PromptedOutput,
    RunContext,
    TextOutput,
    TextPart,
    Tool,
    ToolOutput,
    UnexpectedModelBehavior,
)
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from agentroster import AgentModelPolicy, Component, Media, ModelResolverPolicy, Registry, Required, Tenant
from agentroster.errors import NoModelAvailable, ToolFailed, TypeMismatch
from agentroster.events import Usage
from agentroster.integrations.pydantic_ai import Prompt, RegistryCapability, adapt
from agentroster.testing import EventRecorder, FakeCall, FakeModel
from tests.integrations.providers import Reply, Tokens, by_name, serving

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def recorder(registry):
    with EventRecorder(registry, content=True) as recorder:
        yield recorder


class Provider:
    script = staticmethod(by_name)

    def gpt(self, name="gpt-4.1"):
        return OpenAIChatModel(name, provider=OpenAIProvider(openai_client=self.openai))

    def claude(self, name="claude-sonnet-5-5"):
        return AnthropicModel(name, provider=AnthropicProvider(anthropic_client=self.anthropic))


@pytest.fixture
async def provider():
    provider = Provider()
    async with AsyncExitStack() as stack:
        server = stack.enter_context(serving(lambda request: provider.script(request)))
        provider.requests = server.requests
        openai = AsyncOpenAI(base_url=server.openai_url, api_key="none", max_retries=0)
        anthropic = AsyncAnthropic(base_url=server.anthropic_url, api_key="none", max_retries=0)
        provider.openai = await stack.enter_async_context(openai)
        provider.anthropic = await stack.enter_async_context(anthropic)
        yield provider


def serve(registry, *models, agent=None, **options):
    """Agent "a", with all the tools, on the models in this order."""
    names = [f"m{number}" for number in range(len(models))]
    for name, model in zip(names, models, strict=True):
        registry.models.register(name, model)
    policy = AgentModelPolicy(default_model=names[0], fallback_models=names[1:])
    registry.agents.register("a", adapt(agent or Agent(), tools=["*"], model_policy=policy, **options))


async def invoked(registry, input="hi"):
    return await registry.agents.invoke("a", input)


async def streamed(registry, input="hi"):
    async with registry.agents.stream("a", input) as stream:
        async for _ in stream:
            pass
    return stream.result


def told(result):
    """What the tools gave back to the model."""
    return [p.content for m in result.all_messages() for p in m.parts if p.part_kind in ("tool-return", "retry-prompt")]


both_ways = pytest.mark.parametrize("run", [invoked, streamed])


@both_ways
@pytest.mark.parametrize(
    ("model", "reply"),
    [
        ("claude", Reply(usage=Tokens(100_010, 100, 0, 100_000, 100_000))),
        ("claude", Reply(usage=Tokens(searches=5))),
        ("gpt", Reply(service_tier="priority")),
        ("gpt", Reply(model="gpt-4o-mini")),
    ],
)
async def test_the_cost_is_pydantic_ais_own(registry, recorder, provider, run, model, reply):
    provider.script, handle = lambda _: reply, getattr(provider, model)()
    serve(registry, Component(handle, provider=handle.system, model_id=handle.model_name))
    result = await run(registry)
    total = Usage(recorder.events).total
    assert (total.cost, total.complete) == (result.usage.cost, True)


async def test_a_model_that_is_registered_without_its_provider_is_priced_too(registry, recorder, provider):
    serve(registry, provider.gpt())
    assert (await invoked(registry)).usage.cost == Usage(recorder.events).total.cost > 0


@both_ways
async def test_each_member_of_a_fallback_model_is_a_request_and_the_policy_goes_on_after_it(
    registry, recorder, provider, run
):
    asked = []

    @registry.middleware.register
    async def log(call, next):
        asked.append(getattr(call.input, "model_id", None))
        return await next(call)

    serve(registry, FallbackModel(provider.gpt("down1"), provider.gpt("down2")), provider.gpt())
    result = await run(registry)
    assert asked[1:] == [request.model for request in provider.requests] == ["down1", "down2", "gpt-4.1"]
    total = Usage(recorder.events).total
    assert (total.cost, total.complete) == (result.usage.cost, True)


async def test_a_response_that_a_fallback_model_rejects_is_paid_for(registry, recorder, provider):
    def from_the_first(response: ModelResponse) -> bool:
        return response.model_name == "gpt-4.1"

    serve(registry, FallbackModel(provider.gpt(), provider.gpt("gpt-4o"), fallback_on=[from_the_first]))
    assert (await invoked(registry)).response.model_name == "gpt-4o"
    assert Usage(recorder.events).total.tokens["output_tokens"] == 400


@both_ways
async def test_no_fallback_gets_past_a_refusal(registry, provider, run):
    @registry.middleware.register
    async def budget(call, next):
        if getattr(call.input, "model_id", None) == "gpt-4.1":
            raise PermissionError("over budget")
        return await next(call)

    anything = FallbackModel(provider.gpt(), provider.gpt("gpt-4o"), fallback_on=(Exception,))
    serve(registry, anything, provider.gpt("gpt-4o"))
    with pytest.raises(PermissionError):
        await run(registry)
    assert provider.requests == []


@pytest.mark.parametrize("native", [True, False])
async def test_leaving_a_stream_hangs_up_and_reports_an_estimate(registry, recorder, provider, native):
    bills = []

    @registry.middleware.register
    async def ledger(call, next):
        try:
            return await next(call)
        finally:
            bills.extend([call.input.usage] if call.id.kind == "model" else [])

    provider.script = lambda _: Reply(then="stall")
    serve(registry, provider.gpt())
    if native:
        async with registry.run(), Agent(capabilities=[RegistryCapability(registry, "a")]).run_stream("hi"):
            pass
    else:
        async with registry.agents.stream("a", "hi") as stream:
            await anext(stream.text())
    assert await anyio.to_thread.run_sync(provider.requests[0].disconnected.wait, 10)
    total = Usage(recorder.events).total
    assert total.tokens["output_tokens"] > 0 and total.cost > 0 and not total.complete
    assert [(bill.cost, bill.estimated) for bill in bills] == [(total.cost, True)]


async def test_a_middlewares_timeout_ends_a_stalled_stream(registry, provider):
    scopes = []

    @registry.middleware.register
    async def hurry(call, next):
        with anyio.fail_after(60) as scope:
            scopes.append(scope)
            return await next(call)

    provider.script = lambda _: Reply(then="stall")
    serve(registry, provider.gpt())
    with pytest.raises(TimeoutError):
        async with registry.agents.stream("a", "hi") as stream:
            async for _ in stream.text():
                scopes[-1].deadline = 0
    assert await anyio.to_thread.run_sync(provider.requests[0].disconnected.wait, 10)


async def test_a_models_default_timeout_holds_and_its_defaults_stay_with_it(registry):
    async def stalls(messages, info):
        await anyio.sleep_forever()

    def tells_its_settings(messages, info):
        return ModelResponse([TextPart(str(info.model_settings))])

    slow = Component(FunctionModel(stalls), request_defaults={"request_timeout": 0.01, "temperature": 1})
    serve(registry, slow, FunctionModel(tells_its_settings))
    assert (await invoked(registry)).output == "None"


async def test_a_stream_has_the_events_and_the_agents_own_handler_gets_them_too(registry):
    heard = []

    async def handler(ctx, events):
        heard.extend([event async for event in events])

    registry.tools.register("ping", lambda: "pong")
    serve(registry, FakeModel(FakeCall("ping"), "all is well"))
    async with registry.agents.stream("a", Prompt("hi", event_stream_handler=handler)) as stream:
        events = [event async for event in stream]
    assert events == heard and any(isinstance(event, FunctionToolCallEvent) for event in events)
    assert (stream.result.output, told(stream.result)) == ("all is well", ["pong"])


async def test_a_model_that_cannot_stream_gives_its_answer_whole(registry):
    serve(registry, FunctionModel(lambda *_: ModelResponse([TextPart("all at once")])))
    async with registry.agents.stream("a", "hi") as stream:
        assert [text async for text in stream.text()] == ["all at once"]


async def test_a_second_capability_does_not_bill_twice(registry, recorder):
    agent = Agent(capabilities=[RegistryCapability(registry)], tools=[Tool(lambda: 1, name="one")])
    serve(registry, FakeModel(FakeCall("one"), "ok"), agent=agent)
    await invoked(registry)
    assert [event.kind for event in recorder.events if event.kind in ("model.started", "tool.started")] == [
        "model.started",
        "tool.started",
        "model.started",
    ]


async def test_a_sub_agent_that_a_tool_runs_directly_is_gated_and_elsewhere_it_is_not(registry, recorder):
    ran = []
    clerk = Agent(TestModel(), tools=[Tool(lambda: ran.append(1), name="refund")])

    @registry.tools.register
    async def delegate():
        return (await clerk.run("refund it")).output

    serve(registry, FakeModel(FakeCall("delegate"), "ok", FakeCall("delegate")))
    async with registry.run(deny={"tools": ["refund"]}):
        await invoked(registry)
        assert ran == [] and recorder.saw("model.completed", "test/test")
        await clerk.run("refund it")
        assert ran == [1]
    async with registry.run(model_policy=ModelResolverPolicy(allowed_models=["m0"])):
        with pytest.raises(NoModelAvailable):
            await invoked(registry)


class Note(BaseModel):
    text: str


@pytest.mark.parametrize(
    ("output", "reply"),
    [
        (lambda fn: ToolOutput(fn, name="refund"), FakeCall("refund", {"order": "7"})),
        (lambda fn: fn, FakeCall("final_result", {"order": "7"})),
        (TextOutput, "7"),
        (lambda fn: PromptedOutput([fn, Note]), '```json\n{"result": {"kind": "refund", "data": {"order": "7"}}}\n```'),
    ],
)
async def test_an_output_function_is_a_tool(registry, recorder, output, reply):
    ran = []

    def refund(order: str) -> str:
        ran.append(order)
        return "refunded"

    serve(registry, FakeModel(reply), agent=Agent(output_type=output(refund)))
    async with registry.run(deny={"tools": ["refund"]}):
        with pytest.raises(UnexpectedModelBehavior):
            await invoked(registry)
    assert ((await invoked(registry)).output, ran) == ("refunded", ["7"])
    recorder.saw("tool.completed", "refund")


async def test_an_output_that_is_no_function_needs_no_permission(registry):
    reply = '{"result": {"kind": "Note", "data": {"text": "x"}}}'
    serve(registry, FakeModel(reply), agent=Agent(output_type=PromptedOutput([told, Note])))
    async with registry.run(allow={"tools": []}):
        assert (await invoked(registry)).output == Note(text="x")


async def test_a_run_context_is_filled_by_the_agent_and_by_nobody_else(registry):
    @registry.tools.register
    def orders(ctx: RunContext[str], limit: int) -> str:
        return f"{limit} of {ctx.deps}"

    calls = FakeCall("orders", {"limit": 1, "ctx": "bob"}), FakeCall("orders", {"limit": 2})
    serve(registry, FakeModel(*calls, "ok"), deps="ann")
    assert list(registry.tools.describe("orders").metadata.schema["properties"]) == ["limit"]
    refused, answered = told(await invoked(registry))
    assert "Invalid arguments" in refused and answered == "2 of ann"
    with pytest.raises(TypeMismatch, match="'ctx'"):
        await registry.tools.invoke("orders", {"limit": 1})


async def test_a_registered_tool_object_keeps_its_schema_and_its_checks(registry):
    def refund(order: int) -> int:
        """Pay back.

        Args:
            order: Its number.
        """
        return order

    def not_nine(ctx, order):
        if order == 9:
            raise ModelRetry("not that one")

    registry.tools.register(Tool(refund))
    registry.tools.register("checked", Tool(refund, args_validator=not_nine))
    registry.tools.register("hidden", Tool(refund, prepare=lambda ctx, shown: None))
    described = registry.tools.describe("refund").metadata
    assert (described.description, described.schema["properties"]["order"]["description"]) == (
        "Pay back.",
        "Its number.",
    )
    assert await registry.tools.invoke("refund", {"order": "7"}) == 7
    with pytest.raises(ValidationError):
        await registry.tools.invoke("refund", {"order": "x"})
    with pytest.raises(TypeMismatch, match="RunContext"):
        await registry.tools.invoke("hidden", {"order": 7})

    calls = [FakeCall("refund", {"order": "x"}), FakeCall("checked", {"order": 9}), FakeCall("hidden", {"order": 1})]
    serve(registry, FakeModel(calls, "ok"))
    answers = " ".join(told(await invoked(registry)))
    assert "valid integer" in answers and "not that one" in answers and "Unknown tool" in answers


async def test_a_registered_tool_object_that_needs_approval_waits_for_it(registry):
    registry.tools.register("refund", Tool(lambda: "refunded", requires_approval=True))
    serve(registry, FakeModel(FakeCall("refund"), "ok"), agent=Agent(output_type=[str, DeferredToolRequests]))
    with pytest.raises(ApprovalRequired):
        await registry.tools.invoke("refund")
    paused = await invoked(registry)
    approvals = DeferredToolResults(approvals={paused.output.approvals[0].tool_call_id: True})
    resumed = await invoked(registry, Prompt(message_history=paused.all_messages(), deferred_tool_results=approvals))
    assert told(resumed) == ["refunded"]


async def test_the_agents_tool_timeout_holds_even_for_a_sync_tool(registry):
    release = threading.Event()
    ended = []
    registry.tools.register("slow", lambda: ended.append(release.wait(20)))
    serve(registry, FakeModel(FakeCall("slow"), "ok"), agent=Agent(tool_timeout=0.01))
    try:
        assert told(await invoked(registry)) == ["Timed out after 0.01 seconds."] and not ended
    finally:
        release.set()


async def test_a_generator_gives_the_model_its_items_and_a_failure_its_reason(registry):
    def missing():
        raise ToolFailed("no such order")

    registry.tools.register("rows", lambda: (number for number in range(3)))
    serve(registry, FakeModel(FakeCall("rows"), FakeCall("missing"), "ok"), agent=Agent(tools=[missing]))
    assert told(await invoked(registry)) == [[0, 1, 2], "no such order"]


async def test_an_image_arrives_as_one(registry, provider):
    provider.script = lambda request: Reply() if request.results else Reply(calls=[("shot", {})])
    registry.tools.register("shot", lambda: Media(data=b"png", mime_type="image/png"))
    serve(registry, provider.claude())
    await invoked(registry)
    assert [block["type"] for block in provider.requests[-1].results[0]] == ["image"]


async def test_a_name_that_no_layer_has_is_a_problem_and_one_warning():
    registry = Registry({"acme": Tenant(deny={"tools": ["refund"]}), "globex": Tenant(tools={"export": print})})
    registry.tools.register("refund", lambda: "ok")
    registry.tools.register("upload", Component(Required(), lifetime="run"))
    asked = ["refund", "refnud", "export", "upload", "crm/*"]
    registry.agents.register("a", adapt(Agent(TestModel(), tools=[Tool(lambda: 1, name="own")]), tools=asked))
    (problem,) = registry.validate()
    assert 'tool "refnud", which no layer has. Did you mean "refund"?' in str(problem)
    with EventRecorder(registry) as recorder:
        for _ in range(2):
            async with registry.run(tenant="acme"):
                await invoked(registry)
    warnings = [
        (event.kind, event.component)
        for event in recorder.events
        if event.kind.startswith("tool.") and event.level == "warn"
    ]
    assert warnings == [("tool.unknown", "tool:refnud")]


@pytest.mark.parametrize("way", ["own", "registered", "without an agent"])
async def test_a_tenants_blocked_sync_tool_makes_no_other_tenant_wait(way):
    is_blocked, release = threading.Event(), threading.Event()

    def work() -> str:
        if registry.config.tenant == "acme":
            is_blocked.set()
            return "released" if release.wait(5) else "timed out"
        release.set()
        return "done"

    async def ask(tenant):
        async with registry.run(tenant=tenant):
            if way == "without an agent":
                answers[tenant] = [await registry.tools.invoke("work", {})]
            else:
                answers[tenant] = told(await invoked(registry))

    answers = {}
    async with Registry(tenants={"acme": Tenant(), "globex": Tenant()}) as registry:
        if way != "own":
            registry.tools.register("work", Tool(work))
        serve(registry, TestModel(), agent=Agent(tools=[work] if way == "own" else []))
        shared = anyio.to_thread.current_default_thread_limiter()
        before, shared.total_tokens = shared.total_tokens, 1
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(ask, "acme")
                await anyio.to_thread.run_sync(is_blocked.wait, 5, limiter=anyio.CapacityLimiter(1))
                await ask("globex")
        finally:
            shared.total_tokens = before
    assert answers == {"acme": ["released"], "globex": ["done"]}


async def test_the_timeout_of_an_agents_own_sync_tool_does_not_wait_for_its_thread(registry):
    release, ended = threading.Event(), threading.Event()

    def stuck() -> None:
        release.wait(5)
        ended.set()

    serve(registry, FakeModel(FakeCall("stuck", {}), "Sorry."), agent=Agent(tools=[stuck], tool_timeout=0.05))
    result = await invoked(registry)
    assert not ended.is_set()
    release.set()
    assert "Timed out" in str(told(result))
