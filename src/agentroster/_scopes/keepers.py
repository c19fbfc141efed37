"""The part of a scope that keeps instances, and the secrets that were built for them."""

from __future__ import annotations

import math
from typing import Any

from agentroster._graph.nodes import Node
from agentroster._names.layers import RUN
from agentroster._names.recipes import NOTHING
from agentroster._scopes.closers import Closer
from agentroster._scopes.context import Frame
from agentroster._scopes.instances import Instance
from agentroster._values.frozen import EMPTY

MAX_SECRETS = 1024

TAKEN: Any = object()
"""In `claims`: the node's build is over and left nothing in `cache`, so the next must look in `records` first."""

_NOTHING_YET: Any = EMPTY


class Keeper(Frame):
    """`cache` has the instances that serve everyone who arrives at their node.

    It is read without the lock, and a run's is also written without it, by the build that holds the node in `claims`.
    `records` has the instances that the registry must know more of, and changes only under the lock. `closers` has
    the teardowns in the order of building, so dependencies come before their dependents.

    While a run ends, nothing that has closed, or is built on it, may be served. Finding all that after each teardown
    would take long, and seldom does anyone ask. So the whole cache is `withheld`, and the first lookup that misses puts
    back what is still good.
    """

    __slots__ = ("__dict__", "__weakref__", "cache", "claims", "closers", "level")

    level: int
    cache: dict[Node, Any]
    claims: dict[Node, Any]
    records: dict[Node, tuple[Instance, ...]] = _NOTHING_YET
    closers: list[Closer]
    expires_at = math.inf
    """No instance's ttl ends before this."""
    secrets: dict[object, Any] | None = None
    withheld: tuple[dict[Node, Any], list[Closer]] | None = None
    """What was in `cache`, and the teardowns that are done since."""

    def withhold(self, closer: Closer) -> None:
        """Serve nothing until `restore`, as `closer` has closed an instance. Call under the lock."""
        cache = self.cache
        values, spent = self.withheld = self.withheld or ({}, [])
        spent.append(closer)
        while cache:  # one at a time, since a build may be adding one
            node, value = cache.popitem()
            values[node] = value
        if len(self.claims) > len(values):
            for build in self._builds_beyond(values):
                build.spoil(closer.ends, False)

    def restore(self) -> None:
        """Serve again what is built on nothing that has closed. Call under the lock."""
        if (withheld := self.withheld) is not None:
            (values, spent), self.withheld = withheld, None
            ended = {node for closer in spent for node in closer.ends}
            for node, value in values.items():
                if node.reach.nodes.isdisjoint(ended):
                    self.cache[node] = value
                else:
                    self._uncache(node)
            for instance in self.instances():
                if instance.uses(ended):
                    self.drop(instance)

    def _builds_beyond(self, built: dict[Node, Any]) -> set[Any]:
        """Those that are under way."""
        return {claim for node, claim in self.claims.copy().items() if node not in built} - {TAKEN}

    def forget(self, nodes: set[Node], *, stay_open: bool = False) -> list[Instance]:
        """Stop serving what was built on `nodes`, and return those of it that have a record. Call under the lock.

        If their instances `stay_open` for the runs under way, each of those keeps what has the lifetime "run".
        """
        self.restore()
        spared = "run" if stay_open else None
        for node in self.cache.copy():
            if node.lifetime != spared and not node.reach.nodes.isdisjoint(nodes):
                self._uncache(node)
        for build in self._builds_beyond(self.cache):
            build.spoil(nodes, stay_open)
        dropped = [each for each in self.instances() if each.node.lifetime != spared and each.uses(nodes)]
        for instance in dropped:
            self.drop(instance)
        return dropped

    def forget_all_but(self, nodes: set[Node]) -> None:
        """Stop serving all other instances, and cache none that is being built now. Call under the lock."""
        self.restore()
        for build in self._builds_beyond(self.cache):
            build.spoil({build.top}, False)
        for node in self.cache.keys() - nodes:
            self._uncache(node)
        for instance in self.instances():
            if instance.node not in nodes:
                self.drop(instance)

    def add(self, instance: Instance) -> None:
        """Call under the lock."""
        node = instance.node
        if self.records is _NOTHING_YET:
            self.records = {}
        self.records[node] = (*self.records.get(node, ()), instance)
        if instance.expires_at < self.expires_at:
            self.expires_at = instance.expires_at
        node.is_particular |= instance.record.narrows(node)
        if not node.is_particular:  # or it would come before an instance that a narrower scope has been given
            self.cache.setdefault(node, instance.value)
        for key in instance.keys if self.level < RUN else ():
            self.owner.dependents.setdefault(key, {})[instance] = self

    def drop(self, instance: Instance) -> None:
        """Stop serving it. Call under the lock."""
        node, dependents = instance.node, self.owner.dependents
        if instance not in self.records.get(node, ()):
            return
        self.records[node] = tuple(other for other in self.records[node] if other is not instance)
        if not self.records[node]:
            del self.records[node]
        if self.cache.get(node, NOTHING) is instance.value:
            self._uncache(node)
        for key in instance.keys if self.level < RUN else ():
            del dependents[key][instance]
            if not dependents[key]:
                del dependents[key]

    def instances(self) -> list[Instance]:
        return [instance for found in self.records.values() for instance in found]

    def _uncache(self, node: Node) -> None:
        if self.level >= RUN:
            self.claims[node] = TAKEN  # first, or a lookup would wait for the build that is over
        self.cache.pop(node, None)

    def keep_secret(self, value: Any) -> None:
        """Remember, for redaction, a credential that is in no layer: built, or replaced. Call under the lock."""
        secrets = self.secrets = self.secrets or {}
        key = value if type(value) is str else id(value)
        secrets[key] = secrets.pop(key, value)
        if len(secrets) > MAX_SECRETS:
            del secrets[next(iter(secrets))]
        self.note_new_secrets()

    def note_new_secrets(self) -> None:
        """Call under the lock when its credentials may have changed. Only a shared scope's are indexed."""
