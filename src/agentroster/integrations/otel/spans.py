"""Starting and ending OpenTelemetry's spans, and keeping the right one current.

A span may end in another context than it started in, where a token of `context.attach` is of no use. So each step into
a span is noted in OpenTelemetry's context together with the context outside it, and stepping out attaches that again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from opentelemetry import context, trace

from agentroster import Component, EventFilter, RegistryEvent
from agentroster.adapters import accompany, check_type
from agentroster.events.kinds import prefix_of
from agentroster.integrations.otel import attributes

_STEP = context.create_key("agentroster.step")

_Key = tuple[str | None, str | None]
"""A tenant, and the id of a `started` event. Runs of different tenants may be given the same id."""


def tracing(provider: trace.TracerProvider | None = None, *, content: bool = False) -> Component[Any]:
    """A source for `listeners`, which makes a span for each run, agent, graph, node, tool call and model request.

    Each is the current span while its code runs. Without a `provider`, OpenTelemetry's global one is used. Messages,
    arguments, results and error messages are recorded only with `content=True`, and then with credentials redacted.

    A root run is never the direct child of another run, since a server may start a request in the context of the one
    before. The reader of a stream stays in its own span. LangGraph may leave a node's span current after the node, so a
    checkpointer's spans can appear under it. If a client of your MCP server sends its trace context, the tool's span
    joins that trace.

    Names and attributes follow the GenAI semantic conventions, which are still in development:

    - A run is `run`, and a graph's node is `graph.node NAME`.
    - An agent is `invoke_agent NAME`, with `gen_ai.agent.name` and `.version`.
    - A graph is `invoke_workflow NAME`, with `gen_ai.workflow.name`.
    - A tool is `execute_tool NAME`, with `gen_ai.tool.name`, `.type` and `.call.id`.
    - A request to a model is `chat MODEL`, with `gen_ai.provider.name`, `gen_ai.request.*`, `gen_ai.response.*` and
      `gen_ai.usage.*`. A provider has the conventions' name for it, such as `aws.bedrock`, or else its own or
      `unknown`.

    Where they apply, a span also has `gen_ai.conversation.id` (the `thread_id`), `error.type`, and these under
    `agentroster.`: `run_id`, `tenant`, `component`, `cost` (US dollars, as a float), `usage_estimated`, `interrupted`
    (it paused for a person, which is no error) and `end_withheld` (a hook withheld its last event).

    A run in which releases have chosen versions has their ids in `agentroster.versions`.

    Content is JSON, cut to size as events are. A tool has `gen_ai.tool.call.arguments` and `.result`. The others have
    `gen_ai.input.messages`, `gen_ai.output.messages` and `gen_ai.system_instructions`, or `agentroster.input` and
    `agentroster.output` for what is neither text nor messages. A file is a `blob` part without its bytes.
    """
    if provider is not None:
        check_type("provider", provider, trace.TracerProvider)
    listener = _Listener(trace.get_tracer("agentroster", tracer_provider=provider), content)
    return Component(listener, content=content, filter=EventFilter(kinds=["*started", "*completed", "*failed"]))


@dataclass(slots=True)
class _Step:
    into: _Traced
    outside: context.Context


def _step_in(where: context.Context) -> _Step | None:
    step = context.get_value(_STEP, where) if where else None  # for an empty context, it would read the current one
    return step if isinstance(step, _Step) else None


def _steps(where: context.Context) -> Iterator[_Step]:
    """The steps that led to a context, the last one first."""
    while step := _step_in(where):
        yield step
        where = step.outside


def _latest_steps(where: context.Context) -> Iterator[_Step]:
    """Those of them since the app last made a span of its own current."""
    for step in _steps(where):
        if trace.get_current_span(where) is not step.into.span:
            return
        yield step
        where = step.outside


class _Traced:
    """The companion of one of the registry's spans or runs. It is in `open_spans` until that ends."""

    def __init__(self, span: trace.Span, started: RegistryEvent, open_spans: dict[_Key, _Traced]) -> None:
        self.span = span
        self.key: _Key = started.tenant, started.id
        self.prefix = prefix_of(started.kind)
        self.has_outcome = self.has_ended = False
        self.agent = span if self.prefix == "agent." else None
        """The span of the agent that this is, or is a node of."""
        self._open_spans = open_spans

    def enter(self) -> None:
        step = _Step(self, context.get_current())
        context.attach(context.set_value(_STEP, step, trace.set_span_in_context(self.span, step.outside)))

    def leave(self) -> None:
        """Also steps out of our spans inside this one, such as one that a suspended generator has left open."""
        for step in _latest_steps(context.get_current()):
            if step.into is self:
                context.attach(step.outside)
                return

    def end(self) -> None:
        self.has_ended = True
        if self._open_spans.get(self.key) is self:
            self._open_spans.pop(self.key, None)
        if not self.has_outcome:
            self.span.set_attribute("agentroster.end_withheld", True)
        self.span.end()


class _Root(_Traced):
    """A root run's. A server may start each request in the context of the one before, so it must not keep that."""

    def __init__(
        self, span: trace.Span, started: RegistryEvent, open_spans: dict[_Key, _Traced], parent: context.Context
    ) -> None:
        super().__init__(span, started, open_spans)
        self._parent = trace.set_span_in_context(trace.get_current_span(parent), context.Context())
        self._step: _Step | None = None

    def enter(self) -> None:
        super().enter()
        self._step = _step_in(context.get_current())

    def end(self) -> None:
        if step := self._step:
            step.outside, self._step = self._parent, None
        super().end()


class _Listener:
    """It is sync, so it is called in the context of the code that each event is about."""

    accompanies = True

    def __init__(self, tracer: trace.Tracer, content: bool) -> None:
        self._tracer, self._content = tracer, content
        self._open: dict[_Key, _Traced] = {}

    def __call__(self, event: RegistryEvent) -> None:
        if event.run is None:
            return
        enclosing = self._open.get((event.tenant, event.parent))
        if event.id == event.run.span_id:
            self._start(event, enclosing)
        elif enclosing and event.kind in (enclosing.prefix + "completed", enclosing.prefix + "failed"):
            self._record_outcome(event, enclosing)

    def _start(self, event: RegistryEvent, parent: _Traced | None) -> None:
        is_request = event.kind == "model.started"
        where = _parent_context(event, parent)
        span = self._tracer.start_span(
            attributes.span_name(event),
            context=where,
            kind=trace.SpanKind.CLIENT if is_request else trace.SpanKind.INTERNAL,
            attributes=attributes.at_start(event, content=self._content),
        )
        traced = _Traced(span, event, self._open) if event.parent else _Root(span, event, self._open, where)
        accompany(traced)
        self._open[traced.key] = traced
        if parent and event.kind == "graph.node_started":
            traced.agent = parent.agent
        if parent and parent.agent and is_request:  # an agent's model is chosen only once it runs
            parent.agent.set_attribute("gen_ai.provider.name", attributes.provider_name(event))

    def _record_outcome(self, event: RegistryEvent, traced: _Traced) -> None:
        traced.has_outcome = True
        if event.kind.endswith("failed"):
            message = event.payload.get("error_message") if self._content else None
            traced.span.set_status(trace.StatusCode.ERROR, message if isinstance(message, str) else None)
        if traced.span.is_recording():
            traced.span.set_attributes(attributes.at_end(event, content=self._content))


def _parent_context(event: RegistryEvent, parent: _Traced | None) -> context.Context:
    """The current context, so that a span of the app's in between is the parent, unless it lies outside `parent`."""
    where = context.get_current()
    for step in _latest_steps(where):
        # Another listener, with a provider of its own, may have heard this event first.
        is_the_same = step.into.key == (event.tenant, event.id)
        # A root run is no part of the run that its context comes from, unless a tool or an agent there has opened it.
        is_another_run = event.parent is None and step.into.prefix == "run."
        # One that has ended in another context is still current here, as a graph's node is for the next.
        if not (is_the_same or is_another_run or step.into.has_ended):
            break
        where = step.outside
    if parent is None:
        return where
    latest = next(_latest_steps(where), None)
    is_another_listeners = latest is not None and latest.into.key == parent.key
    if not is_another_listeners and any(step.into is parent for step in _steps(where)):
        return where
    return trace.set_span_in_context(parent.span, where)
