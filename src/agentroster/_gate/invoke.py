"""`invoke`: the one gate for calling a component, with its limits, validation, middleware and events."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from agentroster._app.app import App
from agentroster._app.blocks import RunBlock
from agentroster._gate.approvals import Approvals, Consent, presenting
from agentroster._gate.generators import GENERATORS, Handover, collect, drain
from agentroster._gate.in_force import is_guarded, limits_in_force
from agentroster._gate.limiting import Passage, count_call
from agentroster._gate.middleware import Call, Next, middleware_of
from agentroster._gate.model_calls import ModelCall, ModelChoice
from agentroster._gate.resuming import paused_on, to_carry
from agentroster._gate.streams import Send, is_reading_a_stream, passages_being_read
from agentroster._gate.tool_calls import Native, ToolCall, in_thread
from agentroster._names.layers import Definition
from agentroster._reporting.span_blocks import SpanBlock, bracket
from agentroster._scopes.context import CURRENT, within
from agentroster._scopes.entering import as_frame
from agentroster._scopes.lookup import aprovide, not_found
from agentroster._scopes.position import Position, locate
from agentroster._scopes.scope import Scope
from agentroster._scopes.spans import current_span, refuse_left_over_call, rolled_back
from agentroster._system.threads import Slots
from agentroster._values.frozen import EMPTY
from agentroster._values.ids import ComponentId
from agentroster._values.limits import LimitInForce
from agentroster._values.signatures import is_async
from agentroster.errors import LimitExceeded, TypeMismatch

Start = Callable[[Any], Awaitable[Any]]
"""Starts the component with its final input."""


class Invocation:
    """One call of a component.

    With `send` it is streamed: `options` go to the component's `stream_to`, and the `passage` is the stream's. With
    `collect`, a generator gives the list of its items.
    """

    _limits: tuple[LimitInForce, ...] = ()
    _is_guarded = False

    def __init__(
        self,
        ref: str,
        input: Any,
        *,
        native: Native | None = None,
        injected: Mapping[str, Any] = EMPTY,
        collect: bool = False,
        call_id: str | None = None,
        send: Send | None = None,
        options: Mapping[str, Any] = EMPTY,
        passage: Passage | None = None,
        approval: Approvals = None,
    ) -> None:
        self._passage, self._approval = passage, approval
        self._ref, self._input, self._native, self._injected = ref, input, native, injected
        self._collect, self._send, self._options = collect, send, options
        self._started = {"input": input} if call_id is None else {"input": input, "call_id": call_id}
        self._handover = Handover()

    async def run(self, app: App, bound: Scope | None) -> Any:
        position = locate(app, bound, self._ref)
        if (run := (scope := position.scope).run) is None:
            block: RunBlock[Any] = RunBlock(app, bound, None)
            async with self._handover.around(block):
                return await self.run(app, block)
        if was_rolled_back := run.is_rolled_back:
            refuse_left_over_call(run)
        self._look_up(scope)
        config, calls = run.config, (current_span(run) or run).calls
        if calls >= config.recursion_limit:
            raise LimitExceeded(
                f"invoking {self._declared.id.label} would nest {calls + 1} deep {scope.label}, "
                f"and recursion_limit is {config.recursion_limit}"
            )
        if config.max_concurrency and run.slots is None:
            with run.owner.lock:
                run.slots = run.slots or Slots(config.max_concurrency)
        # A run's own registry may be used from anywhere.
        is_elsewhere = position.build is None and CURRENT.get() is not scope
        start = self._guarded if is_guarded(run) or self._approval is not None else self._reported
        with within(as_frame(scope)) if is_elsewhere else nullcontext():
            # A nested call takes no slot: its caller holds one, and would wait for it for ever. So would a stream.
            if run.slots and calls == run.calls and not is_reading_a_stream():
                async with run.slots:
                    output = await start(app, scope)
            else:
                output = await start(app, scope)
        if run.is_rolled_back and not was_rolled_back:  # or its caller would take the next step, and commit that alone
            raise rolled_back()
        return output

    def share_place(self) -> None:
        """For a caller that has had `run` awaited in another context than its own."""
        self._handover.share_place()

    def _look_up(self, scope: Scope) -> None:
        lookup = Position(scope).ask(self._ref)
        definition, declared = lookup.definition, lookup.declared
        if self._native and not (definition and lookup.fakes):
            id = ComponentId(self._ref)
            is_admitted = scope.current_table().admits(id)
            definition = declared = Definition(id, scope.owner.own(), value=self._native) if is_admitted else None
        if definition is None or declared is None:
            raise not_found(ComponentId(self._ref), scope)
        self._definition, self._declared = definition, declared

    async def _guarded(self, app: App, scope: Scope) -> Any:
        self._is_guarded, self._limits = True, limits_in_force(scope)
        with presenting(self._approval):
            if not self._limits:
                return await self._reported(app, scope)
            passage = self._passage or Passage(app)
            async with passage.entered(scope, self._declared.id, self._limits, passages_being_read()):
                output = await self._reported(app, scope)
                self._handover.keep_place(passage)
                return output

    def _reported(self, app: App, scope: Scope) -> Awaitable[Any]:
        kind = self._declared.id.kind
        if kind == "model":
            return self._as_model_request(app, scope)
        if kind in ("agent", "graph"):
            return self._in_child_run(app, scope)
        return self._in_span(app, scope)

    async def _in_span(self, app: App, scope: Scope) -> Any:
        id = self._declared.id
        span = SpanBlock(app.reporter, scope, id, self._started, f"{id.kind}.", 1)
        async with self._handover.around(span):
            span.payload["output"] = output = await self._call(app, scope)
        return output

    async def _in_child_run(self, app: App, scope: Scope) -> Any:
        block: RunBlock[Any] = RunBlock(app, None, None)
        if paused := await paused_on(self._declared.id, self._definition, self._input, scope):
            block.paused_versions = to_carry(Position(scope), paused.released, paused.component)
            if ComponentId(paused.component).version:
                self._ref = paused.component
                self._look_up(scope)
        id = self._declared.id
        block.invocation, block.has_options = (id, self._started), True
        caller = scope.run.agent if scope.run and id.kind == "agent" else None
        with bracket(scope, "agent.child", caller, {"child": id}) if caller else nullcontext():
            async with self._handover.around(block):
                output = await self._call(app, block)
                block.result = {"output": output}
        return output

    async def _as_model_request(self, app: App, scope: Scope) -> Any:
        model = await aprovide(Position(scope), self._definition)
        choice, input, send = ModelChoice.of(self._declared, model), self._input, self._send
        start = self._starter(model, scope)
        async with ModelCall(app, scope, choice, request=input, prompt=input, streamed=bool(send), calls=1) as call:
            if send:
                self._send = partial(_with_deltas, call, send)
            output = await self._output(start, input, scope)
            call.report(response=output, output=output)
        return output

    async def _call(self, app: App, scope: Scope) -> Any:
        id, input = self._declared.id, self._input
        target = await aprovide(Position(scope), self._definition)
        start: Start
        tool = None
        if id.kind == "tool":
            tool = ToolCall(target, self._definition, self._declared, scope, input, self._injected)
            input, start = tool.input, tool.start
        else:
            start = self._starter(target, scope)
        if self._options and not hasattr(target, "stream_to"):
            raise TypeMismatch(f"the stream of {id.label} takes no option {min(self._options)!r}")
        if self._is_guarded or middleware_of(scope):
            output = await self._through_middleware(app, scope, tool, start, input)
        else:
            output = await self._output(start, tool.arguments(input) if tool else input, scope)
        return await self._handover.keep(output) if type(output) in GENERATORS else output

    async def _through_middleware(self, app: App, scope: Scope, tool: ToolCall | None, start: Start, input: Any) -> Any:
        id = self._declared.id
        consent = Consent(app, scope, id, tool.validations if tool else None)

        async def innermost(call: Call) -> Any:
            if call.id != id:
                raise TypeMismatch(f"middleware may change the input of {id.label}, but not the id of the call")
            final = tool.arguments(call.input) if tool else call.input
            if self._is_guarded or consent.was_shown:
                # In this order, waiting for an approval uses up no rate, and being refused by a rate no approval.
                approved = consent.check(call, final)
                await count_call(app, scope, id, self._limits)
                if approved:
                    await consent.use(final, *approved)
            try:
                return await self._output(start, final, scope)
            except Exception as error:
                await consent.pause(error)
                raise

        step: Next = innermost
        for middleware in middleware_of(scope):
            step = partial(consent.through, await aprovide(Position(scope), middleware), step)
        return await step(Call(id, input, scope.keeper.config, self._send is not None))

    async def _output(self, start: Start, input: Any, scope: Scope) -> Any:
        output = await start(input)
        if self._send and type(output) in GENERATORS:
            return await drain(output, self._send, scope.threads)
        if self._collect and type(output) in GENERATORS:
            return await collect(output, scope.threads)
        return output

    def _starter(self, target: Any, scope: Scope) -> Start:
        if self._send and hasattr(target, "stream_to"):
            return lambda input: target.stream_to(input, self._send, **self._options)
        fn = getattr(target, "ainvoke", None) or getattr(target, "invoke", None) or target
        if not callable(fn):
            raise TypeMismatch(
                f"{self._declared.id.label} is a {type(target).__name__}, which has no ainvoke or invoke and is not "
                "callable. A framework's agent needs its adapter's adapt()"
            )
        return fn if is_async(fn) else lambda input: in_thread(scope, partial(fn, input))


async def _with_deltas(call: ModelCall, send: Send, item: Any, text: str | None = None) -> None:
    await call.adelta(text or "")
    await send(item, text)
