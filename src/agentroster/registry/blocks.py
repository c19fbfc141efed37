"""The `with` blocks that open and end a run or an override."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from agentroster.components.ids import ComponentId
from agentroster.components.settings import Sources
from agentroster.errors import ComponentNotFound, ScopeError
from agentroster.events.bus import Blocked, wait_for_room
from agentroster.registry.spans import Pair
from agentroster.scopes.generators import Closer
from agentroster.scopes.lookup import not_found
from agentroster.scopes.overrides import OverrideScope
from agentroster.scopes.placement import ENTERING, GENERATOR, check_placement
from agentroster.scopes.position import ambient, locate
from agentroster.scopes.runs import RunScope
from agentroster.scopes.teardown import log, report

if TYPE_CHECKING:
    from agentroster.registry.registry import Registry


class RunBlock:
    """What `registry.run(...)` returns. Entering it gives the run's own registry."""

    __slots__ = (
        "_is_concluded",
        "_outcome",
        "_pair",
        "_parent",
        "_registry",
        "_settings",
        "_sources",
        "_tenant",
        "agent",
        "result",
        "scope",
    )

    def __init__(
        self,
        registry: Registry,
        tenant: Any,
        parent: Any,
        settings: Mapping[str, Any],
        sources: Sources | None,
    ) -> None:
        self._registry, self._tenant, self._parent = registry, tenant, parent
        self._settings, self._sources = settings, sources
        self.scope: Any = None
        self._pair: Pair | None = None
        self._is_concluded = False
        self._outcome: BaseException | None = None
        self.agent: tuple[ComponentId, Any] | None = None
        """The agent or graph that the run is for, with the payload of its `started` event."""
        self.result: Any = None
        """The payload of the `completed` event."""

    def __enter__(self) -> Registry:
        scope = self._prepare(False)
        if not scope.join():
            scope.owner.tenants.load(scope, cast(str, scope.tenant_id))
        scope.enter()
        if self.agent or self._registry._reporter.bus.heard["run.started"]:
            try:
                self._start(None)
            except BaseException as error:
                self.__exit__(None, error, None)
                raise
        return self._registry._bound_to(scope)

    async def __aenter__(self) -> Registry:
        scope = self._prepare(True)
        if not scope.join():
            await scope.owner.tenants.aload(scope, cast(str, scope.tenant_id))
        scope.enter()
        if self.agent or self._registry._reporter.bus.heard["run.started"]:
            blocked: Blocked = []
            try:
                try:
                    self._start(blocked)
                finally:
                    await wait_for_room(blocked)
            except BaseException as error:
                await self.__aexit__(None, error, None)
                raise
        return self._registry._bound_to(scope)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        scope, failed = self.scope, []
        try:
            if scope.to_close or scope.children:
                failed = scope.wind_down(error or scope.failure).run()
            if self._pair or self._registry._reporter.bus.hears_runs_end:
                self._finish(error, failed, None)
        finally:
            if batch := scope.end(error or scope.failure):
                failed += batch.run()
            scope.leave()
            for close in scope.at_end:
                close()
            reaper = scope.owner.reaper
            if reaper.retired or reaper.evicted:
                reaper.reap()
        if failed or scope.failure:
            self._raise(error, failed)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        scope, failed = self.scope, []
        blocked: Blocked = []
        try:
            if scope.earlier:
                log(await scope.take_earlier().arun())
            if scope.to_close or scope.children or scope.closing_elsewhere:
                try:
                    failed = await scope.wind_down(error or scope.failure).arun()
                except BaseException as cancelled:
                    self._finish(cancelled, failed, None)
                    raise
            if self._pair or self._registry._reporter.bus.hears_runs_end:
                self._finish(error, failed, blocked)
        finally:
            try:
                if batch := scope.end(error or scope.failure):
                    failed += await batch.arun()
            finally:
                scope.leave()
                reaper = scope.owner.reaper
                if reaper.retired or reaper.evicted or blocked or scope.at_end:
                    await self._after_end(blocked)
        if failed or scope.failure:
            self._raise(error, failed)

    def conclude(self, error: BaseException | None) -> None:
        """Say how the run's own work has ended, although the block goes on, as for a request's background tasks.

        The instances so far will close with that outcome, and later lookups build new ones. Only the first call counts.
        """
        if not self._is_concluded:
            self._is_concluded, self._outcome = True, error
            self.scope.set_aside(error or self.scope.failure)

    async def settle(self, error: BaseException | None) -> None:
        """Conclude, and close those instances now. Unless the work had failed already, their failures are raised."""
        self.conclude(error)
        failed = await self.scope.take_earlier().arun() if self.scope.earlier else []
        if failed or self.scope.failure:
            error = self._outcome
            self._outcome = error or self.scope.failure or failed[0].failure
            self._raise(error, failed)

    async def _after_end(self, blocked: Blocked) -> None:
        try:
            self.scope.owner.reaper.reap()
            await wait_for_room(blocked)
        finally:
            for close in self.scope.at_end:
                close()

    def _prepare(self, is_async: bool) -> RunScope:
        if self.scope is not None:
            raise ScopeError("what run() returns is entered once. Call run() again for another run")
        registry = self._registry
        app = registry._app
        if app.before_run:
            app.before_run()
        scope = RunScope(app, registry._bound, self._tenant, self._parent, self._settings, self._sources, is_async)
        caller = sys._getframe(2)
        if caller.f_code.co_flags & GENERATOR or caller.f_code.co_name in ENTERING:
            if scope.up is None or scope.settings or scope.layer:  # a plain child shows its consumer nothing new
                check_placement("a run", caller)
        self.scope = scope
        return scope

    def _start(self, blocked: Blocked | None) -> None:
        if self.agent:
            self.scope.calls += 1
            if self.agent[0].kind == "agent":
                self.scope.agent = self.agent[0]
        self._events().start(self.agent and self.agent[1], blocked)

    def _events(self) -> Pair:
        id = self.agent[0] if self.agent else None
        self._pair = self._pair or Pair(self._registry._reporter, self.scope, f"{id.kind if id else 'run'}.", id, None)
        return self._pair

    def _finish(self, error: BaseException | None, failed: list[Closer], blocked: Blocked | None) -> None:
        """A run whose teardown failed, as when its commit did, has failed."""
        error = self._outcome or error or self.scope.failure or (failed[0].failure if failed else None)
        self._events().end(error, self.result, blocked)

    def _raise(self, error: BaseException | None, failed: list[Closer]) -> None:
        report(failed, error or self.scope.failure)
        if error is None:
            raise self.scope.failure


class OverrideBlock:
    """What `registry.override(...)` returns."""

    def __init__(
        self, registry: Registry, sources: Sources, policy: Any = None, *, everywhere: bool, create: bool
    ) -> None:
        self._registry, self._sources, self._policy = registry, sources, policy
        self._everywhere, self._create = everywhere, create
        self._scope: OverrideScope | None = None

    def __enter__(self) -> None:
        if self._scope is not None:
            raise ScopeError("what override() returns is entered once. Call override() again")
        if not self._everywhere:
            check_placement("an override", sys._getframe())
        app, bound = self._registry._app, self._registry._bound
        scope, build = locate(app, bound, "registry.override()")
        if scope.run:  # a closed registry may be entered again, with the fakes in place
            scope.check_open()
        if build:
            build.confine()
        for id in () if self._create else self._sources:
            if scope.last_table().answer(id.key).definition is None:
                raise ComponentNotFound(f"{not_found(id, scope)} To override a new name, pass create=True")
        self._scope = OverrideScope(app if self._everywhere else ambient(app, None)[0], self._sources, self._policy)
        self._scope.open(everywhere=self._everywhere)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._scope is not None
        report(self._scope.end(error).run(), error)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._scope is not None
        report(await self._scope.end(error).arun(), error)
