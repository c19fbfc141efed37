"""Retiring shared instances: nobody new gets them, and they close when the runs that may use them end."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING

from agentroster.errors import ScopeClosed
from agentroster.scopes.generators import Closer
from agentroster.scopes.position import ambient
from agentroster.scopes.table import Table
from agentroster.scopes.teardown import Closing, Teardown, unfinished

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
        self._of_the_parent: list[object] = []  # kept, since collecting a generator would run its `finally`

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
        if run.tenant is not None:
            self.release(run.tenant)

    def release(self, tenant: TenantScope) -> None:
        """Count one run out of the tenant. Call under the lock, and then reap."""
        tenant.runs -= 1
        if tenant.evicted and not tenant.runs:
            self.evicted.append(tenant)

    def reap(self) -> None:
        """Start closing what is due. Each tenant has its own batch, so that one's trouble delays no other's."""
        with self._app.lock:  # or closing the registry could overtake a batch that is taken but not yet started
            while batch := self._next_due():
                batch.start_in_background()

    def holds_instances(self) -> bool:
        with self._app.lock:
            if self._shared() or unfinished(self.closing):
                return True
            return any(scope.to_close for scope in (self._app, *self._app.tenant_scopes))

    def needs_loop(self) -> bool:
        with self._app.lock:
            runs = (run for root in self.open_runs for run in root.family())
            builds = (b for scope in (self._app, *self._app.tenant_scopes, *runs) for b in scope.to_close)
            in_background = any(batch.needs_loop for batch in unfinished(self.closing))
            return in_background or any(closer.loop for build in builds for closer in build.closers)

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

    def leave_to_the_parent(self) -> None:
        """In a forked child, disown the work of threads and event loops that did not come along."""
        app = self._app
        own_run = ambient(app, None)[0].root
        foreign_runs = [run for run in self.open_runs if run is not own_run]
        self._of_the_parent += [*foreign_runs, *self.closing]
        for run in foreign_runs:
            self.run_ended(run)
        self.closing = ()
        app.waits.clear()
        app.entered_async = 0  # so that the child's own `async with` starts the listeners on its loop
        shared: list[AppScope | TenantScope] = [app, *app.tenant_scopes]
        for scope in shared:
            scope.closing_elsewhere, scope.thread_slots = (), None
            for build in [build for found in scope.instances.values() for build in found]:
                in_another_thread = build.owner is not None and build.thread != get_ident()
                if in_another_thread or any(isinstance(each, Closer) and each.loop for each in build.conditions):
                    self._of_the_parent.append(build)
                    scope.to_close.pop(build, None)
                    build.uncache()

    def _shared(self) -> list[Build]:
        scopes = (self._app, *self._app.tenant_scopes)
        return [b for scope in scopes for found in scope.instances.values() for b in found if not b.owner]

    def _next_due(self) -> Teardown | None:
        batch = Teardown(self._app)
        if self.evicted:  # first, since a tenant's instances may depend on those that are retired
            batch.add_scope(self.evicted.pop())
            return batch
        builds = [build for runs, builds in self.retired if not runs for build in builds]
        if not builds:
            return None
        self.retired = [entry for entry in self.retired if entry[0]]
        for build in builds:
            batch.add(build)
        batch.after = unfinished(self.closing)
        return batch
