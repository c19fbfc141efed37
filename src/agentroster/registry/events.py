"""`registry.events`: signals and subscriptions."""

from __future__ import annotations

from typing import Literal

from blinker import NamedSignal

from agentroster.errors import InvalidDefinition, ScopeError
from agentroster.events.bus import Hook
from agentroster.events.filters import EventFilter
from agentroster.events.queues import DEFAULT_BUFFER, Overflow
from agentroster.events.subscriptions import Subscription
from agentroster.registry.reporter import Reporter, audiences
from agentroster.scopes.app import AppScope
from agentroster.scopes.position import ambient, locate
from agentroster.scopes.scope import Scope


class Events:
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
        """The blinker signal for a kind, or a pattern such as `"tool.*"`. Receivers are `fn(sender, event)`."""
        self._require_app("signal()")
        return self._bus.signal(kind)

    def redact(self, hook: Hook) -> Hook:
        """Pass every event through `hook` before any receiver gets it. Works as a decorator."""
        self._require_app("redact()")
        self._bus.hooks = [*self._bus.hooks, hook]
        return hook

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
        """Events as an async iterator, for `async with`. Inside a run, only its root run's or its tenant's."""
        if scope not in (None, "run", "tenant"):
            raise InvalidDefinition(f'scope is "run" or "tenant", not {scope!r}')
        here, build = locate(self._app, self._bound, "a subscription")
        here.check_open()
        if build and self._bound is not self._app:
            build.confine()
        if scope and not getattr(here, scope):
            raise ScopeError(f'subscribe(scope="{scope}") needs a {scope}, and there is none here')
        senders = audiences(here)
        sender = senders[0 if scope == "tenant" else -1] if senders else None
        return Subscription(self._bus, sender, filter, buffer=buffer, overflow=overflow, content=content, redact=redact)

    def _require_app(self, call: str) -> None:
        if (self._bound or ambient(self._app, None)[0].keeper) is not self._app:
            raise ScopeError(
                f"events.{call} covers every tenant, so inside a run it takes registry.root.events. "
                "For this run alone, use run.listeners.register() or run.events.subscribe()"
            )
