"""Runs and spans as OpenTelemetry spans, under the GenAI semantic conventions."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

try:
    from opentelemetry import trace
except ImportError as error:
    raise ImportError('This adapter needs OpenTelemetry: install "agentroster[otel]"') from error

from agentroster.events.envelope import RegistryEvent
from agentroster.events.filters import EventFilter
from agentroster.events.kinds import prefix_of
from agentroster.providers.sources import Component

_OPERATIONS = {"agent": "invoke_agent", "graph": "invoke_workflow", "tool": "execute_tool", "model": "chat"}
_NAMES = {"agent": "gen_ai.agent.name", "graph": "gen_ai.agent.name", "tool": "gen_ai.tool.name"}
_USAGE = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cache_read_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
}


def tracing(provider: trace.TracerProvider | None = None, *, content: bool = False) -> Component[Any]:
    """A source for `listeners`. Prompts, arguments, results and error messages need `content=True`."""
    spans = _Spans(trace.get_tracer("agentroster", tracer_provider=provider), content)
    return Component(spans, content=content, filter=EventFilter(kinds=["*started", "*completed", "*failed"]))


class _Spans:
    """It is called where each event happens, so a root run's parent is the request's current span."""

    def __init__(self, tracer: trace.Tracer, content: bool) -> None:
        self._tracer, self._content = tracer, content
        self._open: dict[str | None, tuple[trace.Span, str]] = {}

    def __call__(self, event: RegistryEvent) -> None:
        if event.run is None:
            return
        prefix = prefix_of(event.kind)
        if event.id == event.run.span_id:
            parent = self._open.get(event.parent)
            span = self._tracer.start_span(
                _name(event, prefix),
                context=trace.set_span_in_context(parent[0]) if parent else None,
                kind=trace.SpanKind.CLIENT if prefix == "model." else trace.SpanKind.INTERNAL,
                attributes={key: value for key, value in self._at_start(event, prefix[:-1]) if value is not None},
            )
            self._open[event.id] = span, prefix
        elif not event.kind.endswith("started") and self._open.get(event.parent, (None, ""))[1] == prefix:
            span, _ = self._open.pop(event.parent)
            span.set_attributes({key: value for key, value in self._at_end(event, prefix[:-1]) if value is not None})
            if event.kind.endswith("failed"):
                span.set_status(trace.StatusCode.ERROR, event.payload.get("error_message") if self._content else None)
            span.end()

    def _at_start(self, event: RegistryEvent, kind: str) -> Iterator[tuple[str, Any]]:
        assert event.run is not None
        yield "agentroster.run_id", event.run.run_id
        yield "agentroster.tenant", event.tenant
        yield "gen_ai.conversation.id", event.run.thread_id
        yield "gen_ai.operation.name", _OPERATIONS.get(kind)
        if event.component and kind in _NAMES:
            yield _NAMES[kind], event.component.ref
        if kind == "model":
            yield "gen_ai.provider.name", event.payload.get("provider") or "unknown"
            yield "gen_ai.request.model", _subject(event, kind)
        if self._content and "input" in event.payload:
            yield "gen_ai.tool.call.arguments" if kind == "tool" else "agentroster.input", _json(event.payload["input"])

    def _at_end(self, event: RegistryEvent, kind: str) -> Iterator[tuple[str, Any]]:
        if event.kind.endswith("failed"):
            yield "error.type", event.payload.get("error")
        if isinstance(usage := event.payload.get("usage"), Mapping):
            yield from ((key, usage.get(unit)) for unit, key in _USAGE.items())
            yield "agentroster.cost", event.payload.get("cost")
        if self._content and "output" in event.payload:
            yield "gen_ai.tool.call.result" if kind == "tool" else "agentroster.output", _json(event.payload["output"])


def _name(event: RegistryEvent, prefix: str) -> str:
    kind = prefix[:-1]
    return f"{_OPERATIONS.get(kind, kind)} {_subject(event, kind)}".strip()


def _subject(event: RegistryEvent, kind: str) -> str:
    own = event.payload.get("model_id" if kind == "model" else "node")
    return own if isinstance(own, str) else event.component.ref if event.component else ""


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
