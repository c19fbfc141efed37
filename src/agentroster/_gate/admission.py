"""Middleware around work that is not one awaited call, such as a stream, or a request known only by callbacks.

The middleware runs in a task of its own. Its innermost `next` lets the work begin, and returns or raises when it has
ended. Being outside the caller's cancel scopes, it can still await after the caller was cancelled, to settle a bill.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from agentroster._gate.middleware import Call, Middleware, Next, middleware_of, through
from agentroster._gate.tasks import Task
from agentroster._scopes.lookup import aprovide
from agentroster._scopes.position import Position
from agentroster._scopes.scope import Scope
from agentroster._system.loops import Latch
from agentroster.errors import LimitExceeded, TypeMismatch

_DEPTH: ContextVar[int] = ContextVar("agentroster.admissions", default=0)
"""Middleware runs before the span opens, so the spans do not count how deep it has called itself."""


class Admission:
    """`abort` is told if the middleware gives up on work that has begun, as its own timeout does."""

    def __init__(self, scope: Scope, call: Call, abort: Callable[[BaseException], None]) -> None:
        self._scope, self._call, self._abort = scope, call, abort
        self._decided, self._ended = Latch(), Latch()
        self.task = Task(self._run, self._decided.set)
        self._is_admitted = False
        self._response: Any = None
        self._error: BaseException | None = None

    async def ask(self) -> None:
        """Return once every middleware has called `next`, or raise the refusal."""
        self.task.start()
        try:
            await self._decided.wait()
        except BaseException as cancelled:
            self.tell(None, cancelled)
            if not self._is_admitted:
                self.task.cancel()
            await self.task.join()
            raise
        if not self._is_admitted:
            label = self._call.id.label
            raise self.task.error or TypeMismatch(f"middleware may refuse {label} by raising, but cannot answer for it")

    def tell(self, response: Any, error: BaseException | None) -> None:
        """Let `next` return or raise."""
        if not self._ended.is_set:
            self._response, self._error = response, error
            self._ended.set()

    async def _run(self) -> None:
        _DEPTH.set(depth := _DEPTH.get() + 1)
        if depth > (limit := self._call.config.recursion_limit):
            raise LimitExceeded(
                f"middleware asks a model for each request to a model, now {depth} deep, and recursion_limit is "
                f'{limit}. Have it pass on its own requests, or all whose call.id.kind is "model"'
            )
        step: Next = self._innermost
        for middleware in middleware_of(self._scope):
            step = partial(self._once, await aprovide(Position(self._scope), middleware), step)
        await step(self._call)

    async def _once(self, middleware: Middleware, step: Next, call: Call) -> Any:
        """The work is done once. A retry gets the same outcome, and inner middleware does not count it again."""
        return await (self._outcome() if self._is_admitted else through(middleware, step, call))

    async def _innermost(self, call: Call) -> Any:
        if call.id != self._call.id or call.input is not self._call.input:
            raise TypeMismatch(f"middleware may refuse a request to {self._call.id.label}, but not change it")
        self._is_admitted = True
        self._decided.set()
        try:
            await self._ended.wait()
        except BaseException as cancelled:
            self.tell(None, TimeoutError(f"middleware gave up on {call.id.label}"))
            self._abort(cancelled)
            raise
        return await self._outcome()

    async def _outcome(self) -> Any:
        await self._ended.wait()
        if self._error:
            raise self._error
        return self._response
