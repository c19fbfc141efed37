"""One request to a model on its way through the gate: middleware and budgets, then a span with its deltas and cost."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from decimal import Decimal
from typing import Any, NamedTuple, Self, TypeVar

import anyio

from agentroster._app.app import App
from agentroster._app.catalog_view import Catalog
from agentroster._gate.admission import Admission
from agentroster._gate.bills import Bill
from agentroster._gate.in_force import limits_in_force
from agentroster._gate.limiting import count_call
from agentroster._gate.metering import Meter, unused
from agentroster._gate.middleware import Call, middleware_of
from agentroster._gate.pieces import Pieces
from agentroster._names.layers import Definition
from agentroster._reporting.redaction import redaction_for
from agentroster._reporting.span_blocks import SpanBlock
from agentroster._scopes.scope import Scope
from agentroster._values.config import RunConfig
from agentroster._values.frozen import EMPTY, thaw
from agentroster._values.ids import ComponentId
from agentroster._values.limits import LimitInForce
from agentroster.errors import LimitExceeded
from agentroster.events.bus import Blocked, wait_for_room
from agentroster.models.catalog import Found
from agentroster.models.resolver import ResolvedModel
from agentroster.models.usage import ModelRequest, ModelUsage, size_of

T = TypeVar("T")

IN_FLIGHT: ContextVar[ModelCall | None] = ContextVar("agentroster.model_call", default=None)


class ModelChoice(NamedTuple):
    """A model that the scope may use."""

    model: Any
    id: ComponentId
    provider: str | None
    model_id: str | None
    defaults: Mapping[str, Any] = EMPTY
    """Its `request_defaults`."""
    record: ResolvedModel | None = None
    """Why it was chosen, if the resolver chose it."""
    context_window: int | None = None
    """As it was registered."""

    @classmethod
    def of(cls, declared: Definition, model: Any, record: ResolvedModel | None = None) -> Self:
        option = declared.options.get
        defaults, window = thaw(option("request_defaults")) or {}, option("context_window")
        return cls(model, declared.id, option("provider"), option("model_id"), defaults, record, window)

    def or_else(self, provider: str | None, model_id: str | None) -> Self:
        """With what the model says of itself, where its registration is silent."""
        if self.provider and self.model_id:
            return self
        return self._replace(provider=self.provider or provider, model_id=self.model_id or model_id)


class Requests:
    """What the requests of one invocation of an agent share."""

    def __init__(self) -> None:
        self.open: dict[ModelCall, None] = {}
        self.refusal: Exception | None = None
        """The refusal of one of them. It stands for all later ones, so no fallback or retry gets past it."""


class ModelCall:
    """Send the request inside `async with call`, or between `start` and `end`, which any task may call.

    Starting raises any refusal. Meanwhile, tell it of each `delta`, and `report` the provider's counts.
    """

    def __init__(
        self,
        app: App,
        scope: Scope,
        choice: ModelChoice,
        *,
        request: Any,
        prompt: Any,
        tools: Any = None,
        max_output_tokens: int | None = None,
        streamed: bool = False,
        requests: Requests | None = None,
        calls: int = 0,
    ) -> None:
        self._app = app
        self._reporter, self._scope, self.choice, self._streamed = app.reporter, scope, choice, streamed
        self._requests = requests or Requests()
        self._native, self._prompt, self._max_output_tokens = request, (prompt, tools), max_output_tokens
        started = {
            "input": prompt,
            "provider": choice.provider,
            "model_id": choice.model_id,
            "resolved_model": choice.record,
            "streamed": streamed,
            "max_output_tokens": max_output_tokens,
        }
        self._span = SpanBlock(self._reporter, scope, choice.id, started, "model.", calls)
        self._meter = Meter()
        self._described: ModelRequest | None = None
        self._bill: Bill | None = None
        self._admission: Admission | None = None
        self._cancel_scope: anyio.CancelScope | None = None
        self._pieces: Pieces | None = None
        self._response: Any = None
        self._error: BaseException | None = None
        self._usage: ModelUsage | None = None
        self._has_begun = self.has_ended = False

    @property
    def _request(self) -> ModelRequest:
        """As middleware and the ledger see it. It is made when first needed, since most requests have neither."""
        self._described = self._described or ModelRequest(
            provider=self.choice.provider,
            model_id=self.choice.model_id,
            max_output_tokens=self._max_output_tokens,
            request=self._native,
            _prompt=self._prompt,
            _usage=lambda: self.usage,
        )
        return self._described

    def _find(self, provider: str, model_id: str, **options: Any) -> Found | None:
        return Catalog(self._app, self._reporter, None).read(self._scope, provider, model_id, **options)

    @property
    def config(self) -> RunConfig:
        """That of the run which makes the request."""
        return self._scope.keeper.config

    @property
    def usage(self) -> ModelUsage:
        """What the request used. It is final once the request has ended."""
        if not (self._has_begun and self.has_ended):
            return unused(self._request)
        self._usage = self._usage or self._meter.usage(self._request, self._error, self._find)
        return self._usage

    def report(
        self,
        usage: Mapping[str, int | float] | None = None,
        *,
        response: Any = None,
        output: Any = None,
        model_id: str | None = None,
        price_context: Mapping[str, Any] | None = None,
        cost: Decimal | None = None,
        partial: bool = False,
        cached: bool = False,
        finish_reason: str | None = None,
        response_id: str | None = None,
    ) -> None:
        """Say what the provider has answered so far. What is left out stays as it was last reported.

        `usage` has counts by the units of `catalog.cost`. `response` is what `next` returns to middleware, and
        `output` its text. `model_id` is the model that answered, `price_context` has its `service_tier` and the like,
        and `cost` is a bill from the provider itself. With `partial`, the answer was cut off without an error.
        With `cached`, the framework answered from its own cache, so nothing was used.
        """
        meter = self._meter
        meter.counts = usage or meter.counts
        meter.answered_by = model_id or meter.answered_by
        meter.price_context = price_context or meter.price_context
        meter.is_partial |= partial
        meter.is_cached |= cached
        if cost is not None:
            meter.billed = cost
        if output is not None:
            meter.output = output
        payload = self._span.payload
        if response is not None:
            self._response = payload["response"] = response
        if finish_reason is not None:
            payload["finish_reason"] = finish_reason
        if response_id is not None:
            payload["response_id"] = response_id

    def count(self, text: str) -> None:
        """Note streamed output that is no answer, such as thoughts or a tool's arguments, for an estimate."""
        self._meter.unseen_bytes += size_of(text)

    def delta(self, text: str) -> None:
        """Report a piece of the answer. It never waits."""
        self._delta(text, None)

    async def adelta(self, text: str) -> None:
        """Like `delta`, but waits for room in queues with `overflow="block"`."""
        blocked: Blocked = []
        self._delta(text, blocked)
        if blocked:
            await wait_for_room(blocked)

    def current(self) -> AbstractContextManager[None]:
        """Between `start` and `end`: make the span current for a block, so that an HTTP client's trace is inside it."""
        return self._span.current()

    async def wait_for(self, step: Awaitable[T]) -> T:
        """Between `start` and `end`: await a step, such as a chunk, in the span. Middleware may give up on it."""
        with self._span.current():
            if self._admission is None:
                return await step
            with self._watch_scope():
                return await step
        raise self._given_up()

    async def start(self) -> None:
        """Pass the middleware and open the span, which does not become the current one."""
        await self._start()
        self._span._step_out()

    async def end(self, error: BaseException | None = None) -> None:
        """Close the span and wait for the ledger and the middleware, even if cancelled. Raises middleware's error."""
        blocked: Blocked = []
        try:
            self._finish(error, blocked)
        finally:
            try:
                if self._bill:
                    await self._bill.settle()
            finally:
                if self._admission:
                    await self._admission.task.join()
        if blocked:
            await wait_for_room(blocked)
        if self._admission:
            _raise_from_middleware(self._admission, error)

    async def __aenter__(self) -> Self:
        await self._start()
        self._outer = IN_FLIGHT.get()
        IN_FLIGHT.set(self)
        if self._admission:
            self._watch_scope().__enter__()
        return self

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if IN_FLIGHT.get() is self:
            IN_FLIGHT.set(self._outer)
        self._span._step_out()
        if self._cancel_scope and self._cancel_scope.__exit__(kind, error, traceback) and error:
            await self.end()
            raise self._given_up()
        await self.end(error)

    def _watch_scope(self) -> anyio.CancelScope:
        """A scope that is cancelled if the middleware gives up on the request."""
        self._cancel_scope = anyio.CancelScope()
        if self.has_ended:
            self._cancel_scope.cancel()
        return self._cancel_scope

    def _given_up(self) -> TimeoutError:
        return TimeoutError(f"middleware gave up on {self.choice.id.label}")

    async def _start(self) -> None:
        if self._requests.refusal:
            raise self._requests.refusal
        if middleware_of(self._scope):
            call = Call(self.choice.id, self._request, self.config, self._streamed)
            self._admission = Admission(self._scope, call, self._abort)
            try:
                await self._admission.ask()
            except Exception as refusal:
                self._requests.refusal = refusal
                raise
        blocked: Blocked = []
        try:
            if (limits := limits_in_force(self._scope)) or self._app.ledger is not None:
                await self._pass_limits(limits)
            self._begin(blocked)
            if blocked:
                await wait_for_room(blocked)
        except BaseException as error:
            await self.end(error)
            raise
        if self._bill:
            self._bill.is_sent = True

    async def _pass_limits(self, limits: tuple[LimitInForce, ...]) -> None:
        """Budgets come last, so that a request holds no money while it waits for something else."""
        choice = self.choice
        self._bill = Bill(self._app, self._scope, choice.id, self._request, choice.context_window, self._find)
        try:
            with self._watch_scope() if self._admission else nullcontext():
                if limits:
                    await count_call(self._app, self._scope, choice.id, limits)
                await self._bill.open()
        except LimitExceeded as refusal:
            self._requests.refusal = refusal
            raise

    def _begin(self, blocked: Blocked | None) -> None:
        if self.has_ended:
            raise self._given_up()
        self._has_begun = True
        self._requests.open[self] = None
        self._span._begin(blocked)

    def _delta(self, text: str, blocked: Blocked | None) -> None:
        self._meter.streamed_bytes += size_of(text)
        if text and self._reporter.bus.heard["model.delta"] and not self.has_ended:
            if self._pieces is None:
                self._pieces = Pieces(redaction_for(self._scope, self._scope.last_table()).secrets)
            if ready := self._pieces.add(text):
                self._span.emit("model.delta", {"delta": ready}, blocked)

    def _abort(self, cancelled: BaseException) -> None:
        if self._cancel_scope:
            self._cancel_scope.cancel()
        self._finish(cancelled, None)

    def _finish(self, error: BaseException | None, blocked: Blocked | None) -> None:
        if self.has_ended:
            return
        self.has_ended, self._error = True, error
        self._requests.open.pop(self, None)
        try:
            if self._has_begun:
                self._close_span(error, blocked)
        finally:
            if self._admission:
                self._admission.tell(self._response, error)

    def _close_span(self, error: BaseException | None, blocked: Blocked | None) -> None:
        meter = self._meter
        spent: dict[str, Any] = {}
        if self._reporter.bus.heard["model.failed" if error else "model.completed"]:
            usage = self.usage
            spent = {"usage": usage.tokens, "cost": usage.cost, "estimated": usage.estimated}
            spent |= {"answered_by": usage.model_id, "resolved_model": self.choice.record}
        self._span.payload.update(spent, output=meter.output)
        # What was not streamed is one delta, so that a listener gets the same text either way.
        last = self._pieces.rest() if self._pieces else not meter.streamed_bytes and meter.output
        try:
            if last and isinstance(last, str) and error is None and not meter.is_partial:
                self._span.emit("model.delta", {"delta": last}, blocked)
        finally:
            self._span._end(error, blocked, spent)


def _raise_from_middleware(admission: Admission, error: BaseException | None) -> None:
    """What middleware makes of a cancellation does not replace it."""
    own = admission.task.error
    if isinstance(own, Exception) and own is not error and isinstance(error, Exception | None):
        raise own
