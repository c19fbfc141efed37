"""Retiring shared instances: nobody new gets them, and they close when the runs that may use them end."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from agentroster.errors import ScopeClosed
from agentroster.loops import Loop
from agentroster.scopes.table import Table
from agentroster.scopes.teardown import Closing, Teardown, log, unfinished

if TYPE_CHECKING:
    from agentroster.scopes.app import AppScope
    from agentroster.scopes.build import Build
    from agentroster.scopes.runs import RunScope
    from agentroster.scopes.tenants import TenantScope


def outdated(build: Build) -> bool:
    """Whether nobody, in any scope, could get this instance again."""
    if build.definition.retired or any(fake.closed for fake in build.fakes):
        return True
    if any(condition.lapsed() for condition in build.conditions):
        return True
    return not Table(build.home.owner, build.home.chain(), build.fakes).agrees(build.lookups)


class Reaper:
    def __init__(self, app: AppScope) -> None:
        self._app = app
        self.open_runs: set[RunScope] = set()  # roots only
        self.retired: list[tuple[set[RunScope], list[Build]]] = []  # with the runs still to wait for
        self.evicted: list[TenantScope] = []  # whose last run has ended
        self.closing: tuple[Closing, ...] = ()

    def sweep(self, doomed: Callable[[Build], bool] = outdated) -> None:
        """Retire the app's and the tenants' instances that are `doomed`. A run's own end with the run."""
        with self._app.lock:
            builds = [build for build in self._shared() if doomed(build)]
            for build in builds:
                build.uncache()
            if builds := [build for build in builds if build.closers]:
                self.retired.append((set(self.open_runs), builds))
        self.reap()

    def run_ended(self, run: RunScope) -> None:
        """Call under the lock, and then reap."""
        self.open_runs.discard(run)
        for runs, _ in self.retired:
            runs.discard(run)
        if (tenant := run.tenant) is not None:
            tenant.runs -= 1
            if tenant.evicted and not tenant.runs:
                self.evicted.append(tenant)

    def reap(self) -> None:
        if batch := self._due():
            log(batch.run(may_queue=True))

    async def areap(self) -> None:
        if batch := self._due():
            done = batch.begin(Loop())
            try:
                log(await batch.arun())
            finally:
                done.set()

    def holds_instances(self) -> bool:
        with self._app.lock:
            return bool(self._shared()) or any(scope.to_close for scope in (self._app, *self._app.tenant_scopes))

    def needs_loop(self) -> bool:
        with self._app.lock:
            runs = (run for root in self.open_runs for run in root.family())
            builds = (b for scope in (self._app, *self._app.tenant_scopes, *runs) for b in scope.to_close)
            return any(closer.loop for build in builds for closer in build.closers)

    def everything(self, *, for_good: bool) -> Teardown:
        """All shared instances, at once. With `for_good`, the open runs, the tenants and the app too."""
        app = self._app
        batch = Teardown(app)
        with app.lock:
            batch.after = unfinished(self.closing)
            self.retired.clear()
            for build in self._shared():
                build.uncache()
            for scope in (app, *app.tenant_scopes):
                for build in list(scope.to_close):
                    batch.add(build)
            if for_good:
                for run in (run for root in self.open_runs for run in root.family()):
                    batch.add_scope(run, ScopeClosed("the registry closed before this run had ended"))
                for scope in (*app.tenant_scopes, app):
                    batch.add_scope(scope)
                app.tenants.forget()
        return batch

    def _shared(self) -> list[Build]:
        scopes = (self._app, *self._app.tenant_scopes)
        return [b for scope in scopes for found in scope.instances.values() for b in found if not b.owner]

    def _due(self) -> Teardown | None:
        with self._app.lock:
            builds = [build for runs, builds in self.retired if not runs for build in builds]
            if not builds and not self.evicted:
                return None
            batch = Teardown(self._app)
            self.retired = [entry for entry in self.retired if entry[0]]
            for build in builds:
                batch.add(build)
            if builds:
                batch.after = unfinished(self.closing)
            while self.evicted:
                batch.add_scope(self.evicted.pop())
            return batch
