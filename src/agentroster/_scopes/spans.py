"""Spans: the stretches of work inside a run that events are filed under."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

from agentroster.errors import ScopeClosed

if TYPE_CHECKING:
    from agentroster._scopes.scope import Scope
    from agentroster.events.envelope import RunInfo


class Span:
    __slots__ = ("_id", "calls", "component", "enclosing", "ended", "info", "is_before_response", "keeper")

    def __init__(self, keeper: Scope, enclosing: Span | None, calls: int, component: str) -> None:
        self.component = component
        self.ended = False
        self.keeper = keeper
        self.is_before_response = keeper.earlier is None
        self.enclosing = enclosing
        self.calls = calls
        """How many invocations enclose the code in it."""
        self.info: RunInfo | None = None
        self._id: str | None = None

    @property
    def id(self) -> str:
        """Also the id of its `started` event, whether or not anyone hears that."""
        if self._id is None:
            with self.keeper.owner.lock:
                self._id = self._id or self.keeper.owner.new_id()
        return self._id


SPAN: ContextVar[Span | None] = ContextVar("agentroster.span", default=None)


def current_span(keeper: Scope, of: str | None = None) -> Span | None:
    """The context's innermost open span in that run, or the innermost `of` a component, if it has one.

    A task may have inherited some other run's, and a generator leaves its own in its consumer's context.
    """
    span, innermost = SPAN.get(), None
    while span is not None and span.keeper is keeper:
        if not span.ended:
            if of in (None, span.component):
                return span
            innermost = innermost or span
        span = span.enclosing
    return innermost


def refuse_left_over_call(scope: Scope) -> None:
    """Raise in a call that was under way when its request rolled back, or the call's second half would commit alone."""
    run, span = scope.run, current_span(scope.keeper)
    while run is not None:
        while span is not None and (span.ended or not span.is_before_response):
            span = span.enclosing
        is_in_tool, is_agent = span is not None and span.calls > run.calls, run.invocation and run.failure
        if run.is_rolled_back and (is_in_tool or is_agent):
            raise rolled_back()
        span, run = run.enclosing, run.up


def rolled_back() -> ScopeClosed:
    return ScopeClosed("the request failed while this call was under way, and has rolled back its first part")
