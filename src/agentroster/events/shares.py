"""Sharing a bounded store of events among tenants."""

from __future__ import annotations

from collections import OrderedDict, deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Ranking:
    """Which tenant has the most items, in constant time. It must be told of each item that comes or goes."""

    def __init__(self) -> None:
        self.most = 0
        self._holders: dict[int, OrderedDict[str | None, None]] = {}  # the tenants, by how many items they have

    @property
    def leader(self) -> str | None:
        return next(iter(self._holders[self.most]))

    def move(self, tenant: str | None, before: int, after: int) -> None:
        if before:
            del self._holders[before][tenant]
            if not self._holders[before]:
                del self._holders[before]
        if after:
            if after not in self._holders:
                self._holders[after] = OrderedDict()
            self._holders[after][tenant] = None
        if after > self.most or self.most not in self._holders:
            self.most = after


class Shares(Generic[T]):
    """Items in order of arrival, each a tenant's. Every operation takes constant time. It is not thread-safe."""

    def __init__(self) -> None:
        self._count = 0
        self._items: OrderedDict[int, tuple[str | None, T]] = OrderedDict()
        self._numbers: dict[str | None, deque[int]] = {}
        self._ranking = Ranking()

    def __len__(self) -> int:
        return len(self._items)

    def holds(self, tenant: str | None) -> bool:
        return tenant in self._numbers

    def append(self, tenant: str | None, item: T) -> None:
        self._count += 1
        self._items[self._count] = tenant, item
        numbers = self._numbers.setdefault(tenant, deque())
        numbers.append(self._count)
        self._ranking.move(tenant, len(numbers) - 1, len(numbers))

    def pop_oldest(self) -> T:
        tenant, _ = next(iter(self._items.values()))
        return self._pop(tenant)

    def pop_fairly(self) -> T:
        """The oldest item of the tenant that has the most. So a tenant's last one goes only as the oldest of all."""
        if self._ranking.most == 1:
            return self.pop_oldest()
        return self._pop(self._ranking.leader)

    def _pop(self, tenant: str | None) -> T:
        numbers = self._numbers[tenant]
        _, item = self._items.pop(numbers.popleft())
        if not numbers:
            del self._numbers[tenant]
        self._ranking.move(tenant, len(numbers) + 1, len(numbers))
        return item
