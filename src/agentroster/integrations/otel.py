"""Runs and spans as OpenTelemetry spans, under the GenAI semantic conventions."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

try:
    from opentelemetry import trace
except ImportError as error:
    raise ImportError('This adapter needs OpenTelemetry: install "agentroster[otel]"') from error

from agentroster.events.envelope import RegistryEvent
from agentroster.events.filters import EventFilter
from agentroster.events.kinds import prefix_of
from agentroster.providers.arguments import check_type
from agentroster.providers.sources import Component
from agentroster.scopes.context import CURRENT
from agentroster.scopes.scope import Scope
from agentroster.scopes.spans import SPAN, Span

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
    if provider is not None:
        check_type("provider", provider, trace.TracerProvider)
    spans = _Spans(trace.get_tracer("agentroster", tracer_provider=provider), content)
    return Component(spans, content=content, filter=EventFilter(kinds=["*started", "*completed", "*failed"]))


class _Open(NamedTuple):
    span: trace.Span
    prefix: str
    work: Span | None
    """The registry's span, or `None` for a run."""


class _Spans:
    """It is called where each event happens, so a root run's parent is the request's current span."""

    def __init__(self, tracer: trace.Tracer, content: bool) -> None:
        self._tracer, self._content = tracer, content
        self._open: dict[str | None, _Open] = {}
        self._of_run: dict[str, set[str | None]] = {}
        self._outliving: set[str | None] = set()  # still at work when their run ended

    def __call__(self, event: RegistryEvent) -> None:
        if event.run is None:
            return
        prefix = prefix_of(event.kind)
        if event.id == event.run.span_id:
            parent = self._open.get(event.parent)
            span = self._tracer.start_span(
                _name(event, prefix),
                context=trace.set_span_in_context(parent.span) if parent else None,
                kind=trace.SpanKind.CLIENT if prefix == "model." else trace.SpanKind.INTERNAL,
                attributes={key: value for key, value in self._at_start(event, prefix[:-1]) if value is not None},
            )
            self._open[event.id] = _Open(span, prefix, None if event.id == event.run.run_id else SPAN.get())
            self._note(event.run.run_id, event.id)
        elif not event.kind.endswith("started") and (ended := self._take(event.parent, prefix)):
            self._of_run.get(event.run.run_id, set()).discard(event.parent)
            ended.set_attributes({key: value for key, value in self._at_end(event, prefix[:-1]) if value is not None})
            if event.kind.endswith("failed"):
                ended.set_status(trace.StatusCode.ERROR, event.payload.get("error_message") if self._content else None)
            ended.end()

    def _take(self, id: str | None, prefix: str) -> trace.Span | None:
        """The span, for one caller only: another thread may be ending a run."""
        found = self._open.get(id)
        return found.span if found and found.prefix == prefix and self._open.pop(id, None) else None

    def _note(self, run_id: str, id: str) -> None:
        """A hook may withhold any event, so the end of the run is learnt from the run itself."""
        scope = CURRENT.get()
        if isinstance(scope, Scope) and scope.run and not scope.run.closed:
            with scope.owner.lock:
                if run_id not in self._of_run:
                    scope.run.at_end += (partial(self._end_withheld, run_id),)
                self._of_run.setdefault(run_id, set()).add(id)

    def _end_withheld(self, run_id: str) -> None:
        for id in self._of_run.pop(run_id, set()) | self._outliving:
            found = self._open.get(id)
            if found and found.work and not found.work.ended:
                self._outliving.add(id)
                continue
            self._outliving.discard(id)
            if found and (span := self._take(id, found.prefix)):
                span.set_attribute("agentroster.end_withheld", True)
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
