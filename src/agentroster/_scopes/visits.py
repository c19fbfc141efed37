"""A factory's lookups in another registry, whose scopes the sharing rule must count too."""

from __future__ import annotations

from time import monotonic

from agentroster._graph.nodes import Node
from agentroster._scopes.context import get_current, outward
from agentroster._scopes.instances import Instance, Record
from agentroster._scopes.paths import PathFrame
from agentroster._scopes.scope import AppScope, Scope


class Visit:
    """A condition in the record of an instance whose factory has looked into `app`, which is not its own registry.

    Its own registry's tables say nothing of what was found there. So the instance serves only those who are in the same
    scopes of all other registries. It lapses when one of those ends, or when what was got is replaced or expires.
    """

    def __init__(self, build: PathFrame, app: AppScope, bound: Scope | None) -> None:
        """`bound` is the scope of the registry that was asked, unless that follows the context."""
        self._app, self.is_through_root = app, bound is app
        self._scopes = self._scopes_for(build) | {bound or app}
        self._node: Node | None = None
        self._instances: list[Instance] = []

    def got(self, node: Node) -> None:
        """The lookup has given this node's instance."""
        self._node = node
        self._instances = [each for used in node.reach.nodes for each in self._app.records.get(used, ())]

    def holds(self) -> bool:
        """Call from the build that is searching for an instance."""
        build = get_current()
        assert isinstance(build, PathFrame)
        is_current = self._node is None or self._node.holds()
        return is_current and self._scopes_for(build) == self._scopes and not self.lapsed()

    def lapsed(self) -> bool:
        if any(scope.closed for scope in self._scopes):
            return True
        if self._node is None:
            return False
        reach, now, kept = self._node.reach, monotonic(), self._app.records
        if any(each.definition.retired for each in reach.nodes) or any(each.lapsed() for each in reach.recipes):
            return True
        return any(each.expires_at <= now or each not in kept.get(each.node, ()) for each in self._instances)

    def _scopes_for(self, build: PathFrame) -> set[Scope]:
        scopes = {self._app, *self._app.everywhere, *scopes_elsewhere(build)}
        if self.is_through_root:  # then only its overrides make a difference, and not its runs
            return {each for each in scopes if each.owner is not self._app or each.role in ("app", "override")}
        return scopes


def follows_other_runs(record: Record) -> bool:
    return any(isinstance(each, Visit) and not each.is_through_root for each in record.conditions)


def scopes_elsewhere(build: PathFrame) -> set[Scope]:
    """The scope that the build's requester is in, for each other registry, and the overrides there."""
    current: dict[AppScope, Scope] = {}
    for frame in outward(build.requester):
        if isinstance(frame, PathFrame | Scope) and frame.owner not in (None, build.scope.owner):
            current.setdefault(frame.owner, frame if isinstance(frame, Scope) else frame.scope)
    return {each for scope in current.values() for each in (scope.keeper.beyond_agents(), *scope.overrides_in_force())}
