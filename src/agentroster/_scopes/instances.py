"""What the registry knows of an instance beyond its node."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from agentroster._graph.nodes import Node
from agentroster._names.layers import APP, Layer
from agentroster._names.recipes import Condition
from agentroster._names.tables import Lookup, Table

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class Record:
    """What a factory did that its node does not tell, and that the sharing rule must count too.

    An instance with a record is kept at `level`, if that is narrower than its node's. There it serves only those
    whose table gives the same `lookups`, for whom its `conditions` hold, and who have the config that it
    read. Whatever is built on it takes its record on. Most instances have none. A record never changes.
    """

    level: int = APP
    lookups: frozenset[Lookup] = frozenset()
    conditions: frozenset[Condition] = frozenset()
    """The recipes of what it looked up, and its visits to other registries."""
    nodes: frozenset[Node] = frozenset()
    config_scope: object = None
    """The scope whose config was read."""
    is_async: bool = False
    """Whether something had to be awaited that no declaration showed."""

    uses_thread: bool = False
    thread_id: str | None = None
    """For an instance that a run keeps and that is built on a thread's: that thread. A child run may name another."""

    is_spoiled: bool = False
    """Whether something that it is built on has been closed meanwhile."""

    # An instance with the lifetime "call" has no scope. So the cached one that is built on it takes these over.
    closers: tuple[Any, ...] = ()
    secrets: tuple[Any, ...] = ()
    builds: tuple[Any, ...] = ()
    expiries: tuple[float, ...] = ()

    @classmethod
    def of_using(cls, node: Node) -> Record:
        reach = node.reach
        return cls(
            level=node.level,
            lookups=reach.lookups,
            conditions=reach.recipes,
            nodes=reach.nodes,
            is_async=node.is_async,
            uses_thread="thread" in node.lifetimes,
        )

    def joined(self, later: Record) -> Record:
        """What both say."""
        if later is self or later is NO_RECORD:
            return self
        if self is NO_RECORD:
            return later
        return Record(
            max(self.level, later.level),
            _union(self.lookups, later.lookups),
            _union(self.conditions, later.conditions),
            _union(self.nodes, later.nodes),
            later.config_scope or self.config_scope,
            self.is_async or later.is_async,
            self.uses_thread or later.uses_thread,
            later.thread_id or self.thread_id,
            self.is_spoiled or later.is_spoiled,
            self.closers + later.closers,
            self.secrets + later.secrets,
            self.builds + later.builds,
            self.expiries + later.expiries,
        )

    def kept_for(self, node: Node) -> Record:
        """What lasts once a scope has the instance.

        Whose config was read matters only under the lifetime "app". Every other gives its factory a config of its own.
        """
        config_scope = self.config_scope if node.lifetime == "app" else None
        if self.closers or self.secrets or self.builds or self.expiries or config_scope is not self.config_scope:
            lasting = self.is_async, self.uses_thread, self.thread_id, self.is_spoiled
            return Record(self.level, self.lookups, self.conditions, self.nodes, config_scope, *lasting)
        return self

    def uses(self, node: Node, nodes: frozenset[Node] | set[Node]) -> bool:
        """Whether an instance of `node` with this record is built on one of `nodes`."""
        return not (node.reach.nodes.isdisjoint(nodes) and self.nodes.isdisjoint(nodes))

    def narrows(self, node: Node) -> bool:
        """Whether someone who arrives at `node` might have to be refused this instance."""
        is_unforeseen = self.is_async and not node.is_async
        depends_on_more = self.level > node.level or self.lookups or self.conditions or self.config_scope
        return bool(depends_on_more or is_unforeseen or self.thread_id or self.is_spoiled)


NO_RECORD = Record()


def _union(one: frozenset[T], other: frozenset[T]) -> frozenset[T]:
    """It makes no copy if one of them is empty."""
    return one | other if one and other else one or other


class Instance:
    """An instance that was given a record, which may be empty. The others are only values in their scope's cache."""

    __slots__ = ("__weakref__", "expires_at", "guests", "node", "record", "value")

    def __init__(self, node: Node, value: Any, noted: Record) -> None:
        """`noted` is all that was noted while it was being built."""
        self.node, self.value, self.record = node, value, noted.kept_for(node)
        self.expires_at = min(noted.expiries) if noted.expiries else math.inf
        self.guests: dict[Any, None] = {}
        """A `Guest` for each instance of another registry that must close before this one, the oldest first."""

    def serves(self, table: Table, config_scope: object, thread_id: str | None) -> bool:
        """Whether a requester who has arrived at its node would get the same by building it."""
        record = self.record
        if record.config_scope is not None and record.config_scope is not config_scope:
            return False
        if record.thread_id not in (None, thread_id):
            return False
        return table.agrees(record.lookups) and all(each.holds() for each in record.conditions)

    def uses(self, nodes: frozenset[Node] | set[Node]) -> bool:
        return self.record.uses(self.node, nodes)

    @property
    def lookups(self) -> frozenset[Lookup]:
        return self.node.reach.lookups | self.record.lookups

    @property
    def conditions(self) -> frozenset[Condition]:
        return self.record.conditions | self.node.reach.recipes

    @property
    def fakes(self) -> list[Layer]:
        """The overrides that it was built on, the oldest first."""
        fakes = set(self.node.fakes).union(*(lookup.fakes for lookup in self.record.lookups))
        return sorted(fakes, key=lambda layer: layer.serial)

    @property
    def keys(self) -> set[Hashable]:
        """The names and conditions whose change may outdate it."""
        names = (key for lookup in self.lookups for key in lookup.keys)
        return {self.node.definition.id.key, *names, *self.conditions}
