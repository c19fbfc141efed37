"""A factory's lookups in another registry, whose scopes the sharing rule must count too."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from time import monotonic

from agentroster._names.tables import Lookup
from agentroster._scopes.closers import Closer
from agentroster._scopes.context import get_current, outward
from agentroster._scopes.instances import NO_RECORD, Instance, Record
from agentroster._scopes.paths import PathFrame
from agentroster._scopes.scope import AppScope, Scope


@dataclass(slots=True, eq=False)
class Visit:
    """A condition in the record of an instance that is built on a lookup in `app`, made by another registry's factory.

    Its own registry's tables say nothing of what was found there. So the instance serves only those who are in the same
    `scopes` of `app`. It lapses when one of those ends, or when what was `found` is replaced or expires. Whatever is
    built on the instance takes the visit on, in any registry.
    """

    app: AppScope
    is_through_root: bool
    scopes: set[Scope]
    found: Record = NO_RECORD
    instances: Sequence[Instance] = ()
    """Those of `app` that are behind what was found, and may expire."""

    @classmethod
    def by(cls, build: PathFrame, app: AppScope, bound: Scope | None) -> Visit:
        """`bound` is the scope of the registry that was asked, unless that follows the context. Hold no lock."""
        visitor = build.scope.owner
        with app.lock:
            app.visitors.add(visitor)
        with visitor.lock:
            visitor.visited.add(app)
        return cls(app, bound is app, _scopes_in(app, build, bound is app) | {bound or app})

    def got(self, found: Record) -> None:
        kept = self.app.records
        self.found = replace(found, conditions=found.conditions.difference(visits_in(found)))
        self.instances = [each for node in found.nodes for each in kept.get(node, ())]

    def holds(self) -> bool:
        """Call from the build that is searching for an instance."""
        build = get_current()
        assert isinstance(build, PathFrame)
        is_in_same_scopes = _scopes_in(self.app, build, self.is_through_root) == self.scopes
        return is_in_same_scopes and all(each.holds() for each in self.found.conditions) and not self.lapsed()

    def lapsed(self) -> bool:
        found, now, kept = self.found, monotonic(), self.app.records
        return (
            any(scope.closed for scope in self.scopes)
            or any(each.definition.retired for each in found.nodes)
            or any(map(_is_retired, found.lookups))
            or any(each.lapsed() for each in found.conditions)
            or any(each.expires_at <= now or each not in kept.get(each.node, ()) for each in self.instances)
        )


def _is_retired(lookup: Lookup) -> bool:
    return bool(lookup.definition and lookup.definition.retired) or any(map(_is_retired, lookup.parts))


def visits_in(record: Record) -> list[Visit]:
    return [each for each in record.conditions if isinstance(each, Visit)]


def without_expiry(record: Record) -> Record:
    """For an instance with the lifetime "run", which its run keeps when something under it expires."""
    if not (expiring := [each for each in visits_in(record) if each.instances]):
        return record
    lasting = [replace(each, instances=()) for each in expiring]
    return replace(record, conditions=record.conditions.difference(expiring).union(lasting))


def scopes_elsewhere(build: PathFrame) -> set[Scope]:
    """The scopes that the build's requester is in, in all other registries."""
    others = {frame.owner for frame in outward(build.requester)} - {None, build.scope.owner}
    return {scope for app in others for scope in _scopes_in(app, build, False)}


def _scopes_in(app: AppScope, build: PathFrame, is_through_root: bool) -> set[Scope]:
    """Those of `app` that decide what a lookup finds, if the build makes one there."""
    frames = (build.scope, *outward(build.requester))
    frame = next((each for each in frames if isinstance(each, PathFrame | Scope) and each.owner is app), app)
    scope = frame.scope if isinstance(frame, PathFrame) else frame
    return {app, app if is_through_root else scope.keeper.beyond_agents(), *scope.overrides_in_force()}


def close_with_visited_run(build: PathFrame, instance: Instance, home: Scope, closers: Sequence[Closer]) -> None:
    """If the instance is tied to a run of another registry that ends before `home` does, have that run close it."""
    visited = {scope for visit in visits_in(instance.record) for scope in visit.scopes}
    for frame in outward(build.requester):
        if isinstance(frame, Scope) and (keeper := frame.keeper.beyond_agents()).run:
            if keeper is home:
                return
            if keeper in visited:
                keeper.closers += [*closers, _Parting(instance, home, closers)]
                return


class _Parting(Closer):
    """Takes an instance and its teardowns out of their scope, just before a run of another registry closes them."""

    def __init__(self, instance: Instance, home: Scope, closers: Sequence[Closer]) -> None:
        self.node, self.frame, self.over = instance.node, home, False
        self.failure = self.error = None
        self._instance, self._home, self._closers = instance, home, closers

    def close(self) -> None:
        self.close_here()

    def close_here(self) -> bool:
        with self._home.owner.lock:
            self.over = True
            self._home.drop(self._instance)
            for closer in self._closers:
                with suppress(ValueError):  # that scope is closing too
                    self._home.closers.remove(closer)
        return True
