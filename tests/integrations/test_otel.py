"""Which span is whose parent, and which is current."""

import contextvars
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from opentelemetry import context, trace
from opentelemetry.trace import SpanKind, StatusCode
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

from agentroster import AgentModelPolicy, Registry, Tenant
from agentroster.errors import InvalidDefinition
from agentroster.integrations.otel import tracing
from agentroster.integrations.pydantic_ai import adapt
from tests.integrations.traces import Traces

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture
def traces(caplog):
    yield Traces()
    assert not [record for record in caplog.get_records("call") if record.name.startswith("opentelemetry")]


@pytest.fixture
def traced(shared, traces):
    shared.listeners.register("otel", tracing(traces.provider))
    return shared


def current():
    return getattr(trace.get_current_span(), "name", None)


@pytest.mark.parametrize(
    ("kind", "name"),
    [("tools", "execute_tool x"), ("agents", "invoke_agent x"), ("graphs", "invoke_workflow x"), ("models", "chat x")],
)
@pytest.mark.parametrize("is_async", [False, True])
async def test_the_apps_spans_and_ours_nest_in_each_other(traced, traces, kind, name, is_async):
    def work(text):
        traces.mark("query")

    async def async_work(text):
        work(text)

    getattr(traced, kind).register("x", async_work if is_async else work)
    with traces.span("request"):
        before = context.get_current()
        async with traced.run(tenant="acme"):
            with traces.span("handler"):
                await getattr(traced, kind).invoke("x", {"text": "hi"})
                traces.mark("after the call")
            traces.mark("after the handler")
        assert context.get_current() == before
    assert traces.paths() == {
        "request",
        "request > run",
        "request > run > handler",
        f"request > run > handler > {name}",
        f"request > run > handler > {name} > query",
        "request > run > handler > after the call",
        "request > run > after the handler",
    }


async def test_concurrent_calls_are_siblings(traced, traces):
    arrived = {name: anyio.Event() for name in "ab"}

    async def meet(name: str):
        arrived[name].set()
        for event in arrived.values():
            await event.wait()
        traces.mark(name)

    async with traced.run(tenant="acme", tools={"a": meet, "b": meet}), anyio.create_task_group() as group:
        for name in "ab":
            group.start_soon(traced.tools.invoke, name, {"name": name})
        await arrived["a"].wait()
        assert current() == "run"
    assert traces.leaves() == {"run > execute_tool a > a", "run > execute_tool b > b"}


async def test_a_failed_or_cancelled_call_leaves_the_callers_span_current(traced, traces):
    async with traced.run(tenant="acme", tools={"fails": lambda: 1 / 0, "hangs": anyio.sleep_forever}):
        with pytest.raises(ZeroDivisionError):
            await traced.tools.invoke("fails")
        with anyio.move_on_after(0.01):
            await traced.tools.invoke("hangs")
        assert current() == "run"
    assert current() is None
    assert traces.one("execute_tool hangs").status.status_code == StatusCode.ERROR


@pytest.mark.parametrize(("kind", "name"), [("tools", "execute_tool x"), ("agents", "invoke_agent x")])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("is_streamed", [False, True])
async def test_a_generator_runs_in_its_span_and_its_reader_does_not(traced, traces, kind, name, is_async, is_streamed):
    def pages(text):
        for _ in range(2):
            traces.mark("page")
            yield "page"

    async def async_pages(text):
        for page in pages(text):
            yield page

    view = getattr(traced, kind)
    view.register("x", async_pages if is_async else pages)
    async with traced.run(tenant="acme"):
        if is_streamed:
            async with view.stream("x", {"text": "hi"}) as stream:
                seen = [current() async for _ in stream]
        elif is_async:
            seen = [current() async for _ in await view.invoke("x", {"text": "hi"})]
        else:
            seen = [current() for _ in await view.invoke("x", {"text": "hi"})]
        assert [*seen, current()] == ["run"] * 3
    assert traces.leaves() == {f"run > {name} > page"}


async def test_a_thread_that_lacks_the_context_still_files_its_span_under_the_run(traced, traces):
    def work():
        with run.span("tool:x"):
            traces.mark("query")
        return current()

    with traced.run(tenant="acme") as run, ThreadPoolExecutor() as pool:
        assert pool.submit(work).result() is None
    assert traces.leaves() == {"run > execute_tool x > query"}


async def test_a_span_may_end_in_another_context(traced, traces):
    with traced.run(tenant="acme"):
        span = traced.span("tool:x")
        contextvars.copy_context().run(span.__enter__)
        with traces.span("handler"):
            span.__exit__(None, None, None)
            assert current() == "handler"
    assert traces.leaves() == {"run > execute_tool x", "run > handler"}


@pytest.mark.parametrize("has_ended", [False, True])
async def test_a_request_in_the_context_of_the_one_before_has_a_trace_of_its_own(traced, traces, has_ended):
    def request(remaining):
        with traced.run(tenant=["acme", "globex"][remaining % 2], parent=None):
            spans.append(weakref.ref(trace.get_current_span()))
            inherited = contextvars.copy_context()
            if remaining and not has_ended:
                return inherited.run(request, remaining - 1)
        return inherited.run(request, remaining - 1) if remaining else inherited

    spans = []
    last = request(3)
    assert traces.paths() == {"run"}
    gc.collect()
    assert [span() is not None for span in spans[:-1]] == [False] * 3
    assert last.run(current) == "run"


async def test_a_root_run_that_a_tool_opens_is_its_child(traced, traces):
    def for_another_tenant():
        with traced.run(tenant="globex"):
            traces.mark("query")

    async with traced.run(tenant="acme", tools={"x": for_another_tenant}):
        await traced.tools.invoke("x")
    assert traces.leaves() == {"run > execute_tool x > run > query"}


async def test_two_listeners_each_have_a_whole_tree(traces):
    own = Traces()
    registry = Registry(tenants={"acme": Tenant(listeners={"own": tracing(own.provider)})})
    registry.listeners.register("otel", tracing(traces.provider))
    async with registry.run(tenant="acme", tools={"x": lambda: None}):
        await registry.tools.invoke("x")
    assert traces.leaves() == own.leaves() == {"run > execute_tool x"}
    assert current() is None


@on_asyncio
async def test_each_run_joins_its_own_requests_trace(shared, traces):
    async def request(tenant):
        with traces.span(tenant):
            async with shared.run(tenant=tenant, thread_id="t"):
                await shared.agents.invoke("support", "private words")

    shared.listeners.register("otel", tracing(traces.provider))
    shared.tools.register("find", lambda: "private result")
    shared.models.register("big", TestModel(), provider="openai", model_id="gpt-4o")
    shared.agents.register(
        "support", adapt(Agent(), tools=["find"], model_policy=AgentModelPolicy(default_model="big"))
    )
    async with anyio.create_task_group() as group:
        for tenant in ["acme", "globex"] * 5:
            group.start_soon(request, tenant)

    spans = {span.context.span_id: span for span in traces.finished()}
    for root in (span for span in spans.values() if span.parent is None):
        inside = [s for s in spans.values() if s.context.trace_id == root.context.trace_id and s is not root]
        assert [(span.name, spans[span.parent.span_id].name) for span in inside] == [
            ("chat gpt-4o", "invoke_agent support"),
            ("execute_tool find", "invoke_agent support"),
            ("chat gpt-4o", "invoke_agent support"),
            ("invoke_agent support", "run"),
            ("run", root.name),
        ]
        assert {span.attributes["agentroster.tenant"] for span in inside} == {root.name}
        chat = inside[0]
        assert (chat.kind, chat.attributes["gen_ai.provider.name"]) == (SpanKind.CLIENT, "openai")
        assert chat.attributes["gen_ai.usage.input_tokens"] > 0
        assert chat.attributes["gen_ai.conversation.id"] == "t"
    assert len(spans) == 60
    assert not any("private" in span.to_json() for span in spans.values())


@pytest.mark.parametrize("content", [False, True])
async def test_a_failure_is_an_error_and_content_is_there_only_if_asked_for(shared, traces, content):
    def fail(text: str):
        raise ValueError(f"{text} with acme-key-123")

    shared.listeners.register("otel", tracing(traces.provider, content=content))
    shared.tools.register(fail)
    async with shared.run(tenant="acme"):
        with pytest.raises(ValueError, match="private"):
            await shared.tools.invoke("fail", {"text": "private"})
    span = traces.finished()[0]
    assert (span.status.status_code, span.attributes["error.type"]) == (StatusCode.ERROR, "ValueError")
    assert span.attributes.get("gen_ai.tool.call.arguments") == ('{"text": "private"}' if content else None)
    assert ("private" in span.to_json(), "acme-key" in span.to_json()) == (content, False)


@pytest.mark.parametrize("withheld", ["tool.completed", "run.completed", ".completed"])
async def test_a_span_whose_end_is_withheld_ends_all_the_same(shared, traces, withheld):
    def hook(event):
        if event.kind.endswith(withheld):
            raise ValueError
        return event

    shared.events.redact(hook)
    shared.listeners.register("otel", tracing(traces.provider))
    shared.tools.register("find", lambda: "private result")
    async with shared.run(tenant="acme"):
        await shared.tools.invoke("find")
    assert {span.name: "agentroster.end_withheld" in span.attributes for span in traces.finished()} == {
        "execute_tool find": withheld != "run.completed",
        "run": withheld != "tool.completed",
    }
    assert current() is None


@pytest.mark.parametrize("is_withheld", [False, True])
async def test_a_span_that_outlives_its_run_ends_after_it(shared, traces, is_withheld):
    shared.events.redact(lambda event: None if is_withheld and event.kind == "tool.failed" else event)
    shared.listeners.register("otel", tracing(traces.provider))
    with shared.run(tenant="acme"):
        stray = shared.span("tool:slow").__enter__()
    assert [span.name for span in traces.finished()] == ["run"]
    assert current() is None
    stray.__exit__(ValueError, ValueError(), None)
    (span,) = (span for span in traces.finished() if span.name != "run")
    assert span.status.status_code == (StatusCode.UNSET if is_withheld else StatusCode.ERROR)


async def test_a_provider_of_the_wrong_type_is_named(traces):
    with pytest.raises(InvalidDefinition, match="provider must be a TracerProvider, not Tracer"):
        tracing(traces.provider.get_tracer("app"))
