"""`registry.events`: signals and subscriptions."""

from __future__ import annotations

from typing import Literal

from blinker import NamedSignal

from agentroster._reporting.reporter import Reporter, audiences
from agentroster._scopes.position import locate
from agentroster._scopes.scope import AppScope, Scope
from agentroster.errors import InvalidDefinition, ScopeError
from agentroster.events.bus import Hook
from agentroster.events.filters import EventFilter
from agentroster.events.log import EventLog
from agentroster.events.queues import DEFAULT_BUFFER, Overflow
from agentroster.events.subscriptions import Subscription


class Events:
    """`registry.events`. What covers every tenant raises `ScopeError` inside a run, except through `registry.root`."""

    def __init__(self, app: AppScope, reporter: Reporter, bound: Scope | None) -> None:
        self._app, self._bus, self._bound = app, reporter.bus, bound

    @property
    def dropped(self) -> int:
        """How many events have been dropped from full or abandoned queues, in the whole registry."""
        return self._bus.dropped

    @property
    def failures(self) -> int:
        """How many times a receiver or a redaction hook has raised, in the whole registry."""
        return self._bus.failures

    def signal(self, kind: str) -> NamedSignal:
        """The blinker signal for a kind, or a pattern such as `"tool.*"`. Receivers are `fn(sender, event)`.

        They are held strongly, and called at once, in order of connection and without content. The sender is the
        component's id without its version, so `sender="tool:refund"` filters.
        """
        self._require_app("signal()")
        return self._bus.signal(kind)

    def redact(self, hook: Hook) -> Hook:
        """Pass every event through `hook` before any receiver gets it. Works as a decorator.

        A hook runs after the built-in redaction, and returns an event, usually by `event.model_copy(update=...)`. The
        component's own hook runs first and the receiver's last. One that raises withholds the event, and causes
        `listener.failed` with `RedactionFailed`.
        """
        self._require_app("redact()")
        self._bus.hooks = [*self._bus.hooks, hook]
        return hook

    def record(self, log: EventLog, *, content: bool = False) -> None:
        """Append every event to `log` from now on. A second call for the same log changes nothing."""
        self._require_app("record()")
        self._bus.record(log, content=content)

    def subscribe(
        self,
        filter: EventFilter | None = None,
        *,
        buffer: int = DEFAULT_BUFFER,
        overflow: Overflow = "drop_oldest",
        scope: Literal["run", "tenant"] | None = None,
        content: bool = False,
        redact: Hook | None = None,
    ) -> Subscription:
        """Events as an async iterator, for `async with`. Inside a run it gets only its root run's or, with
        `scope="tenant"`, its tenant's.

        It holds up to `buffer` events that pass `filter`, and `overflow` says what happens to further ones. Inputs and
        outputs are included only with `content`. `redact` is a hook for this subscription alone.

        Raises `ScopeError` if there is no such `scope`, or if it would get every tenant's content without going through
        `registry.root`.

        Once its block or its root run ends, or after `close()`, it yields what is queued and stops. `overflow` is one
        of:

        - `"drop_oldest"` or `"drop_newest"`. Drops are logged, and counted in the subscription's `dropped`.
        - `"block"`: `invoke`, `aemit` and `async with` blocks wait for room, however long it takes. A sync or cancelled
          emitter drops the event.
        - `"fail"`: the run goes on, and the subscriber gets what was queued and then `EventQueueFull`.

        An async listener takes the same `buffer` and `overflow`, and then gets one event at a time. With `"fail"` it
        causes `listener.failed`, and resumes once it has caught up.
        """
        if scope not in (None, "run", "tenant"):
            raise InvalidDefinition(f'scope is "run" or "tenant", not {scope!r}')
        made_in = self._position()

        def bind(subscription: Subscription) -> str | None:
            here = made_in if made_in.keeper is not self._app else self._position()
            here.check_open()
            if scope and not getattr(here, scope):
                raise ScopeError(f'subscribe(scope="{scope}") needs a {scope}, and there is none here')
            if here.root and scope != "tenant":
                here.root.at_end = (*here.root.at_end, subscription.close)
            if senders := audiences(here):
                return senders[0 if scope == "tenant" else -1]
            chosen = subscription.filter.tenant or subscription.filter.run_id
            if content and not chosen and self._bound is None and self._app.has_tenants:
                raise ScopeError(
                    "outside any run, this would get every tenant's content. If that is meant, use "
                    "registry.root.events. In a thread that lacks the context, use run.events"
                )
            return None

        return Subscription(self._bus, bind, filter, buffer=buffer, overflow=overflow, content=content, redact=redact)

    def _position(self) -> Scope:
        return locate(self._app, self._bound, "a subscription", needs_run=False).scope

    def _require_app(self, call: str) -> None:
        if locate(self._app, self._bound).untied.keeper is not self._app:
            raise ScopeError(
                f"events.{call} covers every tenant, so inside a run it takes registry.root.events. "
                "For this run alone, use run.listeners.register() or run.events.subscribe()"
            )
