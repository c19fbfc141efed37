"""A build: the making of one instance, with a record of everything that it depended on.

The record is the sharing rule. `home` is the widest scope that the instance may live in, and it
narrows as lookups are made. `lookups`, `conditions` and `config_scope` say who in there may reuse it.
"""

from __future__ import annotations

import itertools
from threading import get_ident
from typing import TYPE_CHECKING, Any

from agentroster.components.config import RunConfig
from agentroster.loops import Latch
from agentroster.scopes.context import CURRENT, Frame, outward
from agentroster.scopes.definition import NOTHING, Condition, Definition
from agentroster.scopes.table import EVERYTHING, Lookup, Table, at_root

if TYPE_CHECKING:
    from agentroster.scopes.generators import Closer
    from agentroster.scopes.overrides import OverrideScope
    from agentroster.scopes.scope import Scope

finished = itertools.count(1)

BLANK = frozenset[Any]()


class Build(Frame):
    """In progress, it is a frame that shows the requester's scope and records what is looked up there.

    Once it is over, `owner` is `None` and `outer` is the home. So the tasks that the factory
    started, which hold this frame in their context, lose sight of the request that came first.
    """

    __slots__ = (
        "__weakref__",
        "cached",
        "closers",
        "conditions",
        "config_scope",
        "definition",
        "fakes",
        "home",
        "is_async",
        "latch",
        "lookups",
        "order",
        "parent",
        "reads_config",
        "ready",
        "scope",
        "secrets",
        "thread",
        "unfinished",
        "value",
    )

    def __init__(
        self,
        definition: Definition,
        scope: Scope,
        parent: Build | None,
        home: Scope,
        config_scope: Scope,
        cached: bool,
        outer: Frame | None,
    ) -> None:
        self.owner = scope.owner
        self.outer = outer
        self.definition = definition
        self.scope = scope
        self.parent = parent
        self.home = home
        self.config_scope = config_scope
        self.cached = cached
        self.value: Any = NOTHING
        self.lookups: frozenset[Lookup] = BLANK
        self.conditions: frozenset[Condition] = BLANK
        self.fakes: tuple[OverrideScope, ...] = ()
        self.closers: tuple[Closer, ...] = ()
        self.secrets: tuple[Any, ...] = ()  # credentials that were built for it alone
        self.reads_config = self.is_async = False
        self.order = 0  # when it finished, if it has closers
        self.unfinished: tuple[Build, ...] = ()  # builds beneath it that are still going
        self.thread = get_ident()
        self.latch: Latch | None = None
        self.ready: dict[Definition, list[Any]] | None = None  # async dependencies, awaited in advance

    def serves(self, found_in: Scope, table: Table, config_scope: Scope) -> bool:
        """Whether a requester would get this very instance by building it, as far as it has got.

        The answer is final only if it had its value before the call. Until then another thread may be
        adding to the record, or moving it out of the cache that it was `found_in`.
        """
        if self.home is not found_in:
            return False
        if self.reads_config and self.config_scope is not config_scope:
            return False
        if self.lookups and not table.agrees(self.lookups):
            return False
        return all(condition.holds() for condition in self.conditions)

    def depends_on(self, condition: Condition) -> None:
        with self.scope.owner.lock:
            self.conditions |= {condition}

    def saw(self, lookup: Lookup, scope: Scope) -> None:
        """Record a lookup made in `scope`, which is this build's own or the root."""
        with scope.owner.lock:
            self.lookups |= {lookup if scope is self.scope else at_root(scope.owner, lookup)}
        if lookup.home.depth > self.home.depth:
            self.tie(lookup.home)

    def used(self, other: Build, scope: Scope) -> None:
        """Take on all that `other`, which was looked up in `scope`, depended on."""
        if self.owner is None:
            return
        own = scope is self.scope
        with scope.owner.lock:
            self.conditions |= other.conditions
            self.lookups |= other.lookups if own else {at_root(scope.owner, lookup) for lookup in other.lookups}
        if own and other.reads_config:
            self.read_config()
        if other.is_async:
            self.is_async = True
        if other.home.depth > self.home.depth:
            self.tie(other.home)

    def tie(self, scope: Scope) -> None:
        """Narrow this build, and those that wait for it, to `scope`."""
        with scope.owner.lock:
            build: Build | None = self
            while build is not None and build.owner is not None and build.home.depth < scope.depth:
                build.move(scope)
                build = build.parent

    def move(self, home: Scope) -> None:
        """Change the home, under the lock. Waiters look again, since those outside it need wait no more."""
        if self.cached:
            home.instances[self.definition] = (*home.instances.get(self.definition, ()), self)
            self._leave_home()  # second, so that a search without the lock finds it in one place or the other
        self.home = home
        if latch := self.latch:
            self.latch = None
            latch.set()

    def uncache(self) -> None:
        """Leave the cache for good, under the lock."""
        self.cached = False
        self._leave_home()

    def _leave_home(self) -> None:
        instances, definition = self.home.instances, self.definition
        if others := tuple(build for build in instances.get(definition, ()) if build is not self):
            instances[definition] = others
        else:
            instances.pop(definition, None)
        definition.turn += 1

    def awaited(self) -> None:
        """Note that the build waits for something of its own, and not just for a dependency."""
        self.is_async = self.definition.awaits = True

    def finish(self, value: Any, outer: Frame) -> None:
        self.value = value
        self.outer = outer
        self.scope = self.home
        self.owner = self.parent = self.ready = None
        if not self.reads_config:
            self.config_scope = self.home
        if self.latch:
            self.latch.set()

    def read_config(self) -> None:
        # A "run" or "tenant" build has a config of its own, which is the same whoever asks.
        if not self.cached or self.definition.lifetime == "app":
            self.reads_config = True
        if self.config_scope.depth > self.home.depth:
            self.tie(self.config_scope)

    @property
    def config(self) -> RunConfig:
        self.read_config()
        return self.config_scope.config

    def confine(self) -> None:
        """Share the instance with no other scope, because the build did something that leaves no record."""
        scope = self.scope
        self.saw(scope.current_table().answer(EVERYTHING), scope)
        self.read_config()
        self.tie(scope.keeper)

    def passed(self, asked: str | None) -> None:
        if asked is not None and self.owner is not None:
            self.confine()

    def close_first(self, closer: Closer) -> None:
        """Add to a finished instance's teardown, under the lock."""
        self.closers += (closer,)
        self.order = self.order or next(finished)
        self.home.to_close[self] = None

    def keeper(self) -> Scope | None:
        """The scope that will close what this build opens, as far as is known yet."""
        if self.cached:
            return self.home
        return self.parent.keeper() if self.parent and self.parent.owner else self.scope.run


def builds_in_progress() -> list[Build]:
    """The builds that the current code is part of, outermost first."""
    return [frame for frame in outward(CURRENT.get()) if isinstance(frame, Build) and frame.owner][::-1]


def needed_by() -> str:
    """A line for a message, with the path that led here. Empty outside a build."""
    path = " -> ".join(build.definition.id for build in builds_in_progress())
    return f"\n  needed by {path}" if path else ""
