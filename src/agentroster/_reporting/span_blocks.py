"""A span's pair of events: one `started`, and exactly one `completed` or `failed`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple, Self

from agentroster._reporting.companions import OPENING, Companion
from agentroster._reporting.relaying import add_wait_that_was_put_off
from agentroster._reporting.reporter import Reporter
from agentroster._scopes.scope import Scope
from agentroster._scopes.spans import SPAN, Span, current_span
from agentroster._values.ids import ComponentId
from agentroster.errors import ApprovalNeeded, ListenerFailed
from agentroster.events.bus import Blocked, wait_for_room
from agentroster.events.payloads import failure
from agentroster.events.queues import Wait

PAUSES: list[type[BaseException]] = [ApprovalNeeded]
"""The exceptions by which frameworks pause for a person. An adapter adds its own, and they are no failure."""


@contextmanager
def bracket(scope: Scope, step: str, component: ComponentId, payload: dict[str, Any] | None = None) -> Iterator[None]:
    """`step_started` and `step_completed` around a block that is no span. The second names the error, if any."""
    error = None
    try:
        scope.owner.report(scope, f"{step}_started", component, payload)
        yield
    except BaseException as raised:
        error = type(raised).__name__
        raise
    finally:
        scope.owner.report(scope, f"{step}_completed", component, {**(payload or {}), "error": error})


class Pair:
    """The events of `span` or, where that is `None`, of the scope's run."""

    def __init__(
        self, reporter: Reporter, scope: Scope, prefix: str, component: ComponentId | None, span: Span | None
    ) -> None:
        self._reporter, self._scope, self._component, self._span = reporter, scope, component, span
        self._prefix = prefix
        self._companions: list[Companion] = []

    def start(self, payload: Any, blocked: Blocked | None = None) -> None:
        add_wait_that_was_put_off(self._scope, blocked)
        if not self._reporter.bus.heard[kind := self._prefix + "started"]:
            return
        if self._span is None:
            payload = _with_versions(payload, self._scope)
        token = OPENING.set(self._companions)
        try:
            self.emit(kind, payload, blocked, opens=True)
        finally:
            OPENING.reset(token)

    def enter(self) -> None:
        for companion in self._companions:
            companion.enter()

    def leave(self) -> None:
        for companion in reversed(self._companions):
            companion.leave()

    def end(
        self,
        error: BaseException | None,
        payload: Any,
        blocked: Blocked | None = None,
        also: dict[str, Any] | None = None,
    ) -> None:
        """`payload` is that of a `completed` event, and `also` is added to that of a `failed` one."""
        try:
            self._report_end(error, payload, blocked, also)
        finally:
            self.leave()
            while self._companions:
                self._companions.pop().end()

    def _report_end(
        self, error: BaseException | None, payload: Any, blocked: Blocked | None, also: dict[str, Any] | None
    ) -> None:
        if error is None:
            self.emit(self._prefix + "completed", payload, blocked)
            add_wait_that_was_put_off(self._scope, blocked)
        elif isinstance(error, tuple(PAUSES)):
            self.emit(self._prefix + "completed", {"interrupted": True}, blocked)
        elif self._reporter.bus.heard[self._prefix + "failed"]:
            details = failure(error) | (also or {})
            with suppress(ListenerFailed):  # the error that is on its way says more
                self.emit(self._prefix + "failed", details, None if details["cancelled"] else blocked)
            if blocked:
                blocked[:] = map(_WithoutListenersFailure, blocked)

    def emit(self, kind: str, payload: Any, blocked: Blocked | None, opens: bool = False) -> None:
        self._reporter.emit(self._scope, kind, self._component, payload, span=self._span, opens=opens, blocked=blocked)


class _WithoutListenersFailure(NamedTuple):
    inner: Wait

    async def wait(self) -> None:
        with suppress(ListenerFailed):
            await self.inner.wait()

    def abandon(self) -> None:
        self.inner.abandon()


def _with_versions(payload: Any, scope: Scope) -> Any:
    """A run's first event says what releases have chosen for it, unless that is what its parent has."""
    run = scope.run
    if run is None or (versions := run.config.versions) == (run.up.config.versions if run.up else ()):
        return payload
    return {**(payload or {}), "versions": {str(choice.id): choice.reason for choice in versions}}


class SpanBlock:
    """What `registry.span(...)` returns, for `with` or `async with`."""

    def __init__(
        self,
        reporter: Reporter,
        scope: Scope,
        component: ComponentId,
        payload: Any,
        prefix: str,
        calls: int = 0,
    ) -> None:
        enclosing = current_span(scope.keeper)
        calls += enclosing.calls if enclosing else scope.run.calls if scope.run else 0
        self._span = Span(scope.keeper, enclosing, calls, component)
        self._pair = Pair(reporter, scope, prefix, component, self._span)
        self._started = payload
        self.payload: dict[str, Any] = {}
        """Fill this in, and it becomes the payload of the `completed` event."""

    def emit(self, kind: str, payload: Any = None, blocked: Blocked | None = None) -> None:
        """Report an event of this span, whichever is current. That matters in a generator."""
        self._pair.emit(kind, payload, blocked)

    def __enter__(self) -> Self:
        try:
            self._begin(None)
        except BaseException as error:
            self._end(error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end(error, None)

    async def __aenter__(self) -> Self:
        blocked: Blocked = []
        try:
            try:
                self._begin(blocked)
            finally:
                if blocked:
                    await wait_for_room(blocked)
        except BaseException as error:
            self._end(error, None)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        blocked: Blocked = []
        try:
            self._end(error, blocked)
        finally:
            if blocked:
                await wait_for_room(blocked)

    def current(self) -> AbstractContextManager[None]:
        """Step into the open span for a block, from any context."""
        return _Visit(self._span, self._pair)

    def _begin(self, blocked: Blocked | None) -> None:
        self._outer = SPAN.get()
        SPAN.set(self._span)
        self._pair.start(self._started, blocked)

    def _step_out(self) -> None:
        self._pair.leave()
        if SPAN.get() is self._span:
            SPAN.set(self._outer)  # not `reset`, which raises if the block ends in another context

    def _end(self, error: BaseException | None, blocked: Blocked | None, also: dict[str, Any] | None = None) -> None:
        self._span.ended = True
        self._step_out()
        self._pair.end(error, self.payload, blocked, also)


class _Visit:
    """A stream makes one for each piece, so it is no generator."""

    __slots__ = ("_pair", "_span", "_token")

    def __init__(self, span: Span, pair: Pair) -> None:
        self._span, self._pair = span, pair

    def __enter__(self) -> None:
        self._token = SPAN.set(self._span)
        self._pair.enter()

    def __exit__(self, *details: object) -> None:
        self._pair.leave()
        SPAN.reset(self._token)
