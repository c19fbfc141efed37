"""Under `invoke_sync`, sync listeners hear an event in the calling thread, and not on the loop that all callers share.

An emitter that can wait does so, unless the caller is busy with another part of the call. A run waits for its events
before it closes what a listener may look up.

Any emitter waits for a required listener, but sync code on the loop can do that only by holding up every caller. So
for an event that merely reports, the wait is put off to the next start or end of a span.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any, NamedTuple

from agentroster._reporting.companions import OPENING
from agentroster._reporting.listeners import Listener
from agentroster._scopes.closers import Closing
from agentroster._scopes.scope import Scope
from agentroster._scopes.teardown import unfinished
from agentroster._system.loops import Latch, is_on_a_loop
from agentroster._system.relay import RELAY, Relay
from agentroster._system.sync_callers import leave_sync_caller
from agentroster.errors import ListenerFailed
from agentroster.events.bus import Blocked, Failures, Receiver
from agentroster.events.queues import DEFAULT_BUFFER


class _Heard(Closing):
    """Set when the listeners have heard an event.

    What keeps the caller busy may itself be waiting for the emitter. So after `patience`, another thread stands in.
    """

    __slots__ = ("_patience", "_relay")

    def __init__(self, relay: Relay, patience: float) -> None:
        super().__init__(needs_loop=False)
        self._relay, self._patience = relay, patience

    def block(self, timeout: float | None = None) -> None:
        """An event loop is not kept for a busy caller, nor for good: the listener may be waiting for that very loop."""
        if is_on_a_loop():
            timeout = self._patience
        elif self._relay.is_needed:
            super().block(self._patience)
        if not self.is_set:
            self._relay.hurry()
            super().block(timeout)

    async def wait(self, timeout: float | None = None) -> None:
        await super().wait(self._patience)
        if not self.is_set:
            self._relay.hurry()
            await super().wait(timeout)


class Relayed:
    """One event on its way to the calling thread."""

    def __init__(self, relay: Relay, conclude: Callable[[Failures], ListenerFailed | None], patience: float) -> None:
        """`conclude` reports who has failed, and returns the error for the emitter if one of them is required."""
        self._relay, self._conclude = relay, conclude
        self._calls: list[tuple[Any, Context, Callable[[], object]]] = []
        self._required: list[Receiver] = []
        self._heard = _Heard(relay, patience)
        self._fatal: ListenerFailed | None = None

    def takes(self, receiver: Any) -> bool:
        """Sync listeners and the receivers of signals. One that turns out to be async stays, or it would lose order."""
        if isinstance(receiver, Listener):
            return receiver.may_block or receiver in self._relay.users
        return not isinstance(receiver, Receiver)

    def hold(self, receiver: Any, call: Callable[[], object]) -> None:
        self._calls.append((receiver, _context_for_listener(), call))
        if isinstance(receiver, Listener):
            self._relay.users.add(receiver)
            if receiver.required:
                self._required.append(receiver)

    def send(self, scope: Scope, blocked: Blocked | None, *, merely_reports: bool) -> ListenerFailed | None:
        """Returns a required listener's error, unless that is left to the wait in `blocked`, or to a later one."""
        if not self._calls:
            return None
        if run := scope.run:
            with scope.owner.lock:
                run.closing_elsewhere = (*unfinished(run.closing_elsewhere), self._heard)
        self._context = _context_for_listener()
        is_prompt = self._relay.post(self._deliver)
        if blocked is not None:
            if is_prompt or self._required or len(self._relay) > DEFAULT_BUFFER:
                blocked.append(self)
            return None
        if not self._required:
            return None
        if merely_reports and scope.run and is_on_a_loop():
            self._relay.put_off = self._heard
            return None
        self._heard.block()
        if not self._heard.is_set:
            return self._conclude([(self._required[0], TimeoutError("it did not return within drain_timeout"))])
        return self._fatal

    async def wait(self) -> None:
        await self._heard.wait()
        if self._fatal:
            raise self._fatal

    def abandon(self) -> None:
        """The listeners hear it all the same."""

    def _deliver(self) -> None:
        failures: Failures = []
        try:
            for receiver, context, call in self._calls:
                try:
                    context.run(call)
                except Exception as error:
                    failures.append((receiver, error))
        except BaseException:  # an interrupt is the caller's, but what is required has not been done
            failures += [(each, InterruptedError()) for each in self._required]
            raise
        finally:
            try:
                self._fatal = self._context.run(self._conclude, failures)
            finally:
                self._heard.set()


class _PutOff(NamedTuple):
    heard: Latch
    scope: Scope

    async def wait(self) -> None:
        await self.heard.wait()
        if (root := self.scope.root) and root.failure:
            raise root.failure

    def abandon(self) -> None:
        """The run fails all the same."""


def add_wait_that_was_put_off(scope: Scope, blocked: Blocked | None) -> None:
    """So that no call begins or returns before the required listeners have accepted what came before it."""
    if blocked is not None and (relay := RELAY.get()) is not None and relay.put_off is not None:
        blocked.append(_PutOff(relay.put_off, scope))


def _context_for_listener() -> Context:
    context = copy_context()
    context.run(leave_sync_caller)
    context.run(RELAY.set, None)
    context.run(OPENING.set, None)
    return context
