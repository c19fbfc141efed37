import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

from agentroster import AgentModelPolicy
from agentroster.errors import InvalidDefinition
from agentroster.integrations.otel import tracing
from agentroster.integrations.pydantic_ai import adapt

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture
def otel():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


async def test_each_run_joins_its_own_requests_trace(shared, otel):
    async def request(tenant):
        with provider.get_tracer("app").start_as_current_span(tenant):
            async with shared.run(tenant=tenant, thread_id="t"):
                await shared.agents.invoke("support", "private words")

    provider, exporter = otel
    shared.listeners.register("otel", listener := tracing(provider))
    shared.tools.register("find", lambda: "private result")
    shared.models.register("big", TestModel(), provider="openai", model_id="gpt-4o")
    shared.agents.register(
        "support", adapt(Agent(), tools=["find"], model_policy=AgentModelPolicy(default_model="big"))
    )
    async with anyio.create_task_group() as group:
        for tenant in ["acme", "globex"] * 5:
            group.start_soon(request, tenant)

    spans = {span.context.span_id: span for span in exporter.get_finished_spans()}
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
    assert listener.source._open == {}


@pytest.mark.parametrize("content", [False, True])
async def test_a_failure_is_an_error_and_content_is_there_only_if_asked_for(shared, otel, content):
    def fail(text: str):
        raise ValueError(f"{text} with acme-key-123")

    shared.listeners.register("otel", tracing(otel[0], content=content))
    shared.tools.register(fail)
    async with shared.run(tenant="acme"):
        with pytest.raises(ValueError, match="private"):
            await shared.tools.invoke("fail", {"text": "private"})
    span = otel[1].get_finished_spans()[0]
    assert (span.status.status_code, span.attributes["error.type"]) == (StatusCode.ERROR, "ValueError")
    assert span.attributes.get("gen_ai.tool.call.arguments") == ('{"text": "private"}' if content else None)
    assert ("private" in span.to_json(), "acme-key" in span.to_json()) == (content, False)


@pytest.mark.parametrize("withheld", ["tool.completed", "run.completed", ".completed"])
async def test_a_span_whose_end_is_withheld_ends_with_its_run(shared, otel, withheld):
    def hook(event):
        if event.kind.endswith(withheld):
            raise ValueError
        return event

    shared.events.redact(hook)
    shared.listeners.register("otel", listener := tracing(otel[0]))
    shared.tools.register("find", lambda: "private result")
    async with shared.run(tenant="acme"):
        await shared.tools.invoke("find")
    assert {span.name: "agentroster.end_withheld" in span.attributes for span in otel[1].get_finished_spans()} == {
        "execute_tool find": withheld != "run.completed",
        "run": withheld != "tool.completed",
    }
    assert listener.source._open == {}


@pytest.mark.parametrize("is_withheld", [False, True])
async def test_a_span_that_outlives_its_run_ends_after_it(shared, otel, is_withheld):
    shared.events.redact(lambda event: None if is_withheld and event.kind == "tool.failed" else event)
    shared.listeners.register("otel", tracing(otel[0]))
    with shared.run(tenant="acme"):
        stray = shared.span("tool:slow").__enter__()
    assert [span.name for span in otel[1].get_finished_spans()] == ["run"]
    stray.__exit__(ValueError, ValueError(), None)
    with shared.run(tenant="acme"):
        pass
    (span,) = (span for span in otel[1].get_finished_spans() if span.name != "run")
    assert span.status.status_code == (StatusCode.UNSET if is_withheld else StatusCode.ERROR)


async def test_a_provider_of_the_wrong_type_is_named(otel):
    with pytest.raises(InvalidDefinition, match="provider must be a TracerProvider, not Tracer"):
        tracing(otel[0].get_tracer("app"))
