"""Retiring shared instances and scopes: nobody new gets them, and they close when the runs that may use them end.

Runs come and go without the lock. So whoever retires something first makes it unreachable, then marks the runs that
are open, and then looks again which of those still are. A run leaves `open_runs` before it reads its mark.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from threading import get_ident
from typing import Any

from agentroster._graph.nodes import Node
from agentroster._names.tables import Table
from agentroster._scopes.closers import Closer
from agentroster._scopes.instances import Instance
from agentroster._scopes.scope import AppScope, RunScope, Scope, SharedScope, TenantScope
from agentroster._scopes.teardown import Teardown, log, may_end_on_this_loop, unfinished

_of_the_parent: list[object] = []  # after a fork; collecting a generator would run its `finally`


def is_outdated(instance: Instance, home: Scope) -> bool:
    """Whether nobody, in any scope, could get this instance again."""
    node, fakes = instance.node, instance.fakes
    if node.definition.retired or any(fake.closed for fake in fakes):
        return True
    if any(each.lapsed() for each in instance.conditions):
        return True
    table = (home.tenant or home.owner).table
    if table.stale or fakes or table.overrides:
        table = Table(home.owner.names, home.layers(), fakes)
    return not table.upholds(instance.lookups) or table.lifetime_of(node.definition) != node.lifetime


def sweep(app: AppScope, changed: Iterable[Any] | None = None) -> None:
    """Retire the shared instances that a change has outdated. `changed` has the keys that it concerns, if known."""
    with app.lock:
        if changed is None:
            suspects = _shared(app)
        else:
            suspects = {each: home for key in changed for each, home in app.dependents.get(key, {}).items()}
        retire(app, {instance: home for instance, home in suspects.items() if is_outdated(instance, home)})


def retire_all(app: AppScope) -> None:
    with app.lock:
        retire(app, _shared(app))


def retire_crashed(closer: Closer, keeper: Scope) -> None:
    """An async generator has ended by itself. Its instance and its dependents are built again at the next lookup."""
    app = keeper.owner
    with app.lock:
        retire_nodes(keeper, closer.ends or {closer.node}, stay_open=False)
    if keeper.run:  # which fails with it when it ends
        keeper.run.has_crashed_instance = True
    else:
        log(app, [closer])


def retire_nodes(home: Scope, nodes: set[Node], *, stay_open: bool) -> None:
    """Retire the instances of `nodes` in `home`, and all that was built on them. Call under the lock."""
    app = home.owner
    evicted = [scope for _, scope, instances in app.retired if instances is None and home in scope.homes()]
    runs = list(home.run.family()) if home.run else _runs_in(app, [home])[home]
    scopes = {*runs, *(inner for scope in (home, *evicted) for inner in scope.with_members())}
    if home is app:
        scopes.update(app.shared_scopes)
    dropped = {instance: scope for scope in scopes for instance in scope.forget(nodes, stay_open=stay_open)}
    retire(app, {instance: scope for instance, scope in dropped.items() if not scope.run})


def retire_scopes(app: AppScope, scopes: Sequence[SharedScope]) -> None:
    """Evict them. Call under the lock, and then `reap`."""
    for scope in scopes:
        scope.evict()
    runs = _runs_in(app, scopes)
    app.retired += [(_marked(runs[scope]), scope, None) for scope in scopes]


def reap(app: AppScope) -> None:
    """Start closing what is due. Each tenant has its own batch, so that one's trouble delays no other's."""
    if not app.retired:
        return
    with app.lock:  # or closing the registry could overtake a batch that is taken but not yet started
        due: dict[Scope, set[Instance] | None] = {}
        waiting = []
        for runs, home, instances in app.retired:
            if still_open := {run for run in runs if not run.closed and run.root in run.owner.open_runs}:
                waiting.append((still_open, home, instances))
            elif instances is None:
                due |= dict.fromkeys(scope for scope in home.with_members() if not scope.closing)
            elif (earlier := due.setdefault(home, set())) is not None:
                earlier |= instances
        app.retired = waiting  # only now, since a run that ends reads it without the lock
        of_app = due.pop(app, None)
        by_tenant: dict[TenantScope | None, Teardown] = defaultdict(partial(Teardown, app))
        for home, instances in due.items():
            _take(by_tenant[home.tenant], home, instances)
        for tenant, batch in by_tenant.items():
            batch.start_in_background(tenant.id if tenant else None)
        if of_app:  # last, since the others may depend on these
            _take(batch := Teardown(app), app, of_app)
            batch.after = unfinished(app.in_background) if batch.parts else ()
            batch.start_in_background()


def reap_after_run(app: AppScope) -> None:
    with app.lock:
        visited = list(app.visited)
    for each in (app, *visited):
        reap(each)


def _take(batch: Teardown, home: Scope, instances: set[Instance] | None) -> None:
    if instances is None:
        batch.take_scope(home)
    else:
        batch.after += unfinished(home.closing_elsewhere)
        batch.take(home, None, lambda closer: closer.instance in instances)


def everything(app: AppScope, *, for_good: bool) -> Teardown:
    """All shared instances, at once. With `for_good`, the open runs, the tenants and the app too."""
    batch = Teardown(app)
    with app.lock:
        batch.after = unfinished(app.in_background)
        app.closing |= for_good
        app.retired = [] if for_good else [entry for entry in app.retired if entry[2] is None]
        closing: set[Node] = set()
        for instance, home in _shared(app).items():
            closing.update(instance.node for closer in home.closers if closer.instance is instance)
            home.drop(instance)
        if for_good:
            batch.cut_short(all_runs(app), "the registry closed before this run had ended")
            for scope in (*app.shared_scopes, app):
                batch.take_scope(scope)
        else:
            for run in all_runs(app):
                run.forget(closing)
                batch.waits_for(run)
            for scope in (*app.shared_scopes, app):
                batch.take(scope)
    return batch


def holds_instances(app: AppScope) -> bool:
    with app.lock:
        has_closers = any(scope.closers for scope in (app, *app.shared_scopes))
        return bool(app.dependents or has_closers or unfinished(app.in_background))


def needs_loop(app: AppScope) -> bool:
    with app.lock:
        if any(batch.needs_loop for batch in unfinished(app.in_background)):
            return True
        scopes = _all_scopes(app)
        return any(map(may_end_on_this_loop, scopes)) or any(closer.loop for each in scopes for closer in each.closers)


def leave_to_the_parent(app: AppScope, own_run: RunScope | None, *, all_on_a_loop: bool) -> None:
    """In a forked child, disown the work of threads and event loops that did not come along."""
    _of_the_parent.append((app.open_runs.copy(), app.in_background))
    app.open_runs &= {own_run}
    app.in_background = ()
    app.waits.clear()
    app.entered_async = 0  # so that the child's own `async with` starts the listeners on its loop
    shared = [app, *app.shared_scopes]
    on_a_loop = {closer.node for scope in shared for closer in scope.closers if closer.loop}
    if all_on_a_loop:
        on_a_loop |= {instance.node for instance in _shared(app)}
    for scope in shared:
        _of_the_parent.append((scope.claims, scope.closers))
        scope.closing_elsewhere, scope.thread_slots = (), None
        scope.claims = {node: build for node, build in scope.claims.items() if build.thread == get_ident()}
        dropped = set(scope.forget(on_a_loop)) if on_a_loop else set()
        scope.closers = [closer for closer in scope.closers if not closer.loop and closer.instance not in dropped]


def retire(app: AppScope, instances: dict[Instance, Scope]) -> None:
    """Stop serving them in those scopes, and close them when the open runs have ended. Call under the lock."""
    by_home: dict[Scope, set[Instance]] = {}
    for instance, home in instances.items():
        home.drop(instance)
        if home.closers:
            by_home.setdefault(home, set()).add(instance)
    for home, runs in _runs_in(app, list(by_home)).items():
        if closing := {closer.instance for closer in home.closers if closer.instance in by_home[home]}:
            visiting = [run for visitor in app.visitors for run in all_runs(visitor)] if home is app else []
            app.retired.append((_marked(runs + visiting), home, closing))
    reap(app)


def all_runs(app: AppScope) -> list[RunScope]:
    return [run for root in app.open_runs.copy() for run in root.family()]


def _runs_in(app: AppScope, scopes: Sequence[Scope]) -> dict[Scope, list[RunScope]]:
    """For each of these shared scopes, the open runs that have joined it."""
    runs: dict[Scope, list[RunScope]] = {scope: [] for scope in scopes}
    for run in all_runs(app) if scopes else ():
        member = run.member
        for scope in {app, run.tenant, member, member and member.parent}:
            if scope in runs:
                runs[scope].append(run)
    return runs


def _marked(runs: Iterable[RunScope]) -> set[RunScope]:
    runs = set(runs)
    for run in runs:
        run.is_awaited = True
    return runs


def _shared(app: AppScope) -> dict[Instance, Scope]:
    return {instance: scope for scope in (app, *app.shared_scopes) for instance in scope.instances()}


def _all_scopes(app: AppScope) -> list[Scope]:
    return [*all_runs(app), *app.shared_scopes, app]
