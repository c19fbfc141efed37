"""The app scope with all that a registry adds to it: its definitions, its events and its tenants."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Protocol

import anyio.from_thread

from agentroster._app.describe import describe
from agentroster._names.layers import APP, Definition, Layer
from agentroster._providers.define import define, unchanged
from agentroster._providers.recipe import Fillers
from agentroster._reporting.reporter import Reporter
from agentroster._scopes import reaper
from agentroster._scopes.position import locate
from agentroster._scopes.scope import AppScope, Scope
from agentroster._scopes.tenants import TenantCache
from agentroster._system.forks import repair_after_fork
from agentroster._system.loops import Loop
from agentroster._system.portal import PORTAL
from agentroster._values.config import RunConfig
from agentroster._values.descriptors import ComponentDescriptor
from agentroster._values.ids import ComponentId
from agentroster._values.policies import ModelResolverPolicy
from agentroster.errors import ScopeError
from agentroster.events.bus import Bus
from agentroster.limits._places import Places
from agentroster.limits._storage import storage_at
from agentroster.models.spending import LedgerStore


class Host(Protocol):
    """The DI container that a registry lives in."""

    notice_changes: Callable[[], None]

    def adopt(self, source: Any) -> Any:
        """The source, with this container's providers in place of its class's."""


class App(AppScope):
    def __init__(
        self,
        registry: Any,
        bind: Callable[[Scope], Any],
        host: Host | None,
        policy: ModelResolverPolicy | None,
        *,
        settings: Mapping[str, Any],
        limit_storage: str | None,
        teardown_timeout: float,
        max_threads: int,
        drain_timeout: float,
        max_idle: float,
        max_users: int,
        max_conversations: int,
        **tenant_limits: Any,
    ) -> None:
        super().__init__(
            Bus(),
            teardown_timeout=teardown_timeout,
            max_threads=max_threads,
            max_idle=max_idle,
            max_users=max_users,
            max_conversations=max_conversations,
        )
        self.layer = Layer("app", APP, self.lock, policies=[policy])
        self.settings = settings
        self.places, self.limit_storage = Places(), storage_at(limit_storage)
        self.registry, self.host = registry, host
        self.ledger: LedgerStore | None = None
        self.bind = bind
        """Makes the registry that is bound to a scope."""
        self.reporter = Reporter(self, drain_timeout)
        self.tenants = TenantCache(self, unchanged, **tenant_limits)
        self.has_used_portal = False
        """Whether calls have run there. Any shared instance may then hold connections that belong to that loop."""
        self._fillers: Fillers = {
            RunConfig: lambda build: build.config,
            type(registry): lambda build: registry,
            ComponentDescriptor: lambda build: describe(build.node.definition, lifetime=build.node.lifetime),
        }
        repair_after_fork(self, App._after_fork)

    def define(self, id: ComponentId, source: Any, scope: Scope) -> Definition:
        definition = define(id, self.host.adopt(source) if self.host else source, scope, self._fillers)
        if id.kind == "listener":
            self.reporter.admit(definition, scope)
        return definition

    def report(self, scope: Scope, kind: str, component: ComponentId, payload: Any) -> None:
        self.reporter.emit(scope, kind, component, payload)

    def notice_changes(self) -> None:
        if self.host:
            self.host.notice_changes()

    def listen_without_a_loop(self) -> Loop:
        """Let async listeners run on the portal, unless they have a loop. Returns the one that they run on."""
        if (loop := self.reporter.loop) is None:
            self.reporter.start(loop := PORTAL)
        return loop

    def loop_for_sync_code(self) -> Loop:
        if not self.entered_async:
            with suppress(anyio.NoEventLoopError):  # an anyio worker's loop may have built the run's instances
                return anyio.from_thread.run_sync(Loop)
        if not (loop := self.listen_without_a_loop()).is_running:
            raise ScopeError("the event loop of `async with registry` is not running, so sync code cannot wait for it")
        self.has_used_portal |= loop is PORTAL
        return loop

    def _after_fork(self) -> None:
        reaper.leave_to_the_parent(self, locate(self, None).untied.root, all_on_a_loop=self.has_used_portal)
        self.has_used_portal = False
