"""Counting the scopes of users or of threads, to tell who must give one up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any

from agentroster.events.shares import Ranking


class _Tally:
    """A count for each key, and the key with the highest. Of equals, that which has had its count for longest."""

    def __init__(self) -> None:
        self.counts: Counter[Any] = Counter()
        self.ranking = Ranking()

    def add(self, key: Any, change: int) -> None:
        self.ranking.move(key, self.counts[key], self.counts[key] + change)
        self.counts[key] += change
        if not self.counts[key]:
            del self.counts[key]


class Crowd:
    """All scopes of one level, by tenant and by their parent scope. Every operation takes constant time.

    The one to give up a scope is the largest parent in the largest tenant. So neither a tenant's many users nor a
    user's many threads push out those of someone who has fewer.
    """

    def __init__(self, limit: int) -> None:
        self.room = limit
        self._tenants = _Tally()
        self._parents: dict[Hashable, _Tally] = {}

    def count(self, tenant: Hashable, parent: Hashable, change: int) -> None:
        self.room -= change
        self._tenants.add(tenant, change)
        if tenant not in self._parents:
            self._parents[tenant] = _Tally()
        self._parents[tenant].add(parent, change)
        if tenant not in self._tenants.counts:
            del self._parents[tenant]

    def largest_parent(self) -> Any:
        return self._parents[self._tenants.ranking.leader].ranking.leader
