"""The reporter: takes an event in a scope to the receivers that may hear that scope."""

from __future__ import annotations

import weakref
from contextlib import suppress
from functools import partial
from threading import get_ident
from typing import Any

from agentroster._names.layers import Definition
from agentroster._names.recipes import NOTHING
from agentroster._names.tables import Table
from agentroster._reporting.drafts import ScopedDraft
from agentroster._reporting.listeners import Listener, drain
from agentroster._reporting.redaction import TenantSecrets
from agentroster._reporting.relaying import Relayed
from agentroster._scopes.context import CURRENT
from agentroster._scopes.scope import AppScope, Scope
from agentroster._scopes.spans import current_span
from agentroster._system.forks import repair_after_fork
from agentroster._system.loops import Loop
from agentroster._system.portal import PORTAL
from agentroster._system.relay import RELAY, Relay
from agentroster._values.ids import ComponentId
from agentroster.errors import InvalidDefinition, ListenerFailed, MissingDependency
from agentroster.events.bus import Blocked, Failures, Receiver
from agentroster.events.kinds import LEVELS, OPERATORS_ONLY, RANKS, Level, level_of
from agentroster.events.subscriptions import Subscription


class Reporter:
    def __init__(self, app: AppScope, drain_timeout: float) -> None:
        self.bus = app.bus
        self.drain_timeout = drain_timeout
        self.tenant_secrets = TenantSecrets(app)
        self.loop: Loop | None = None
        """Where async listeners run: the loop of `async with registry`, or the portal for sync code."""
        self.busy: dict[Listener, None] = {}
        """Listeners with events in their queue."""
        self._relay_of_nobody = Relay()
        """For what happens on the portal outside any call, such as an async listener's failure."""
        repair_after_fork(self, Reporter._forget_loop)

    def emit(
        self,
        scope: Scope,
        kind: str,
        component: ComponentId | None = None,
        payload: Any = None,
        *,
        level: Level | None = None,
        span: Any = NOTHING,
        opens: bool = False,
        blocked: Blocked | None = None,
    ) -> None:
        """Deliver an event. `span` is the context's unless given. Raises `ListenerFailed` and nothing else."""
        bus = self.bus
        if level is None and not bus.heard[kind]:
            return
        if level is not None and level not in RANKS:
            raise InvalidDefinition(f"level is one of {', '.join(RANKS)}, not {level!r}")
        table = scope.last_table()
        span = current_span(scope.keeper, component) if span is NOTHING else span
        draft = ScopedDraft(
            self.tenant_secrets, bus, scope, table, kind, level or level_of(kind), component, payload, span, opens
        )
        if kind in OPERATORS_ONLY:  # a tenant's or a run's receivers may pass what they hear on to its caller
            receivers = [each for each in self._listeners(table) if _is_the_apps(each)] + bus.attached_to(list)
        else:
            receivers = self._listeners(table) + bus.attached_to(partial(audiences, scope))
        relayed = None
        if (relay := RELAY.get()) is None and get_ident() == PORTAL.thread:
            relay = self._relay_of_nobody
        if relay is not None:
            if relay.is_needed:
                relayed = Relayed(relay, partial(self._conclude, scope, kind), self.drain_timeout)
            else:
                relay.catch_up()  # earlier events come first
        token = CURRENT.set(scope)  # what a receiver looks up is no part of a build that is emitting
        try:
            failures = bus.deliver(draft, receivers, blocked, relayed)
            # A start, or an event of the app's own, may announce an action that a required listener can stop.
            fatal = relayed and relayed.send(scope, blocked, merely_reports=kind in LEVELS and not opens)
            if failures:
                fatal = self._conclude(scope, kind, failures) or fatal
        finally:
            CURRENT.reset(token)
        if fatal:
            raise fatal

    def _conclude(self, scope: Scope, kind: str, failures: Failures) -> ListenerFailed | None:
        """Report the failures. If a required listener is among them, fail the run and return the emitter's error."""
        fatal = None
        for place, (receiver, error) in enumerate(failures):
            own = receiver if isinstance(receiver, Receiver) else None
            name = own.name if own else getattr(receiver, "__qualname__", type(receiver).__name__)
            if not any(error is earlier for _, earlier in failures[:place]):  # one hook fails for all of them
                self.receiver_failed(scope, name, error, kind)
            if own and own.required and fatal is None:
                fix = f": {error}" if isinstance(error, MissingDependency) else ""  # others may hold the app's secrets
                fatal = ListenerFailed(f"{name} is required, and raised {type(error).__name__} on {kind}{fix}")
                fatal.__cause__ = error
        if fatal and scope.root and not scope.root.failure:
            scope.root.failure = fatal
        return fatal

    def receiver_failed(self, scope: Scope, name: str, error: BaseException, kind: str) -> None:
        self.bus.count_failure()
        self.bus.log.failure(name, error, f"on {kind}, ")
        if kind != "listener.failed":
            # No message: the receiver may serve every tenant, and this event goes to one tenant's listeners.
            payload = {"listener": name, "error": type(error).__name__, "event_kind": kind}
            component = ComponentId(name.split('"')[1], "listener") if name.startswith('listener "') else None
            with suppress(ListenerFailed):
                self.emit(scope, "listener.failed", component, payload)

    def admit(self, definition: Definition, scope: Scope) -> None:
        """Prepare for a new listener."""
        if definition.release:
            return
        # It is built once, for the scope that declares it.
        definition.lifetime = "app" if scope.role == "override" else scope.role
        self._make_listener(definition, definition, scope)

    def start(self, loop: Loop | None = None) -> None:
        """Run async listeners on `loop`, or on the one that is running."""
        self.loop = loop or Loop()
        for listener in list(self.busy):
            listener.wake()

    async def drain(self) -> None:
        await drain(list(self.busy), self.drain_timeout)
        await drain(list(self.busy), self.drain_timeout)  # what those listeners have emitted for others
        await self._relay_of_nobody.finish(self.drain_timeout)

    def stop(self) -> None:
        for listener in list(self.busy):
            if self.loop is None:
                listener.give_up("it is async, and never ran: it needs `async with registry`")
            else:
                listener.give_up("the registry closed")
        self.loop = None
        for subscription in self.bus.attached:
            if isinstance(subscription, Subscription):
                subscription.close()
        self.bus.log.flush()

    def _make_listener(self, definition: Definition, declared: Definition, scope: Scope) -> None:
        definition.memo["listener"] = listener = Listener(definition, scope, declared.options, self)
        self.bus.note_interest(listener)

    def _listeners(self, table: Table) -> list[Receiver]:
        # Held weakly, or an idle tenant's outdated table would keep a listener that the app has removed.
        known: list[weakref.ref[Listener]] | None = table.memo.get("listeners")
        if known is None:
            known = []
            for definition, declared in table.stack("listener"):
                if declared.options and not definition.options:  # a fake hears what the real one would
                    self._make_listener(definition, declared, definition.memo["listener"].scope)
                    definition.options = declared.options
                known.append(weakref.ref(definition.memo["listener"]))
            table.memo["listeners"] = known = list(dict.fromkeys(known))
        return [listener for reference in known if (listener := reference()) is not None]

    def _forget_loop(self) -> None:
        self.loop, self._relay_of_nobody = None, Relay()


def _is_the_apps(receiver: Receiver) -> bool:
    return isinstance(receiver, Listener) and receiver.scope.role in ("app", "override")


def audiences(scope: Scope) -> list[str]:
    """The senders that a subscription can be bound to and that `scope` is in: its tenant, then its root run."""
    tenant = [f"tenant {scope.tenant.id}"] if scope.tenant else []
    return [*tenant, f"run {scope.run.config.root_run_id} {tenant}"] if scope.run else tenant
