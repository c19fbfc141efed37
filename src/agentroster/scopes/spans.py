"""Spans: the stretches of work inside a run that events are filed under."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agentroster.events.envelope import RunInfo
    from agentroster.scopes.scope import Scope


class Span:
    __slots__ = ("_id", "calls", "enclosing", "info", "keeper")

    def __init__(self, keeper: Scope, enclosing: Span | None, calls: int) -> None:
        self.keeper = keeper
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


def current_span(keeper: Scope) -> Span | None:
    """The context's innermost span in that run. A task may have inherited some other run's."""
    span = SPAN.get()
    return span if span is not None and span.keeper is keeper else None
