"""A node cache that keeps to its owner's entries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from langgraph.cache.base import BaseCache, FullKey, Namespace

from agentroster.adapters import access_digest
from agentroster.errors import ScopeError
from agentroster.integrations.langgraph.keys import Whose


class ScopedCache(BaseCache[Any]):
    def __init__(self, inner: BaseCache[Any], whose: Whose) -> None:
        self.inner: BaseCache[Any] = inner.inner if isinstance(inner, ScopedCache) else inner
        self._whose = whose
        super().__init__(serde=self.inner.serde)

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        asked = {self._keyed(key): key for key in keys}
        return _answers(asked, self.inner.get(list(asked)))

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        asked = {self._keyed(key): key for key in keys}
        return _answers(asked, await self.inner.aget(list(asked)))

    def set(self, pairs: Mapping[FullKey, tuple[Any, int | None]]) -> None:
        self.inner.set({self._keyed(key): entry for key, entry in pairs.items()})

    async def aset(self, pairs: Mapping[FullKey, tuple[Any, int | None]]) -> None:
        await self.inner.aset({self._keyed(key): entry for key, entry in pairs.items()})

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        self.inner.clear(self._own(namespaces))

    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        await self.inner.aclear(self._own(namespaces))

    def _keyed(self, key: FullKey) -> FullKey:
        """A result serves only scopes that may use the same components, since any of them may have gone into it."""
        if (owner := self._whose()) is None:
            return key
        namespace, name = key
        return (owner.cache_label(), *namespace), f"{access_digest(owner.registry)}-{name}"

    def _own(self, namespaces: Sequence[Namespace] | None) -> Sequence[Namespace] | None:
        if (owner := self._whose()) is None:
            return namespaces
        if not namespaces:
            raise ScopeError(f"{owner.graph.label} shares its cache with other tenants: name the namespaces to clear")
        return [(owner.cache_label(), *namespace) for namespace in namespaces]


def _answers(asked: Mapping[FullKey, FullKey], found: Mapping[FullKey, Any]) -> dict[FullKey, Any]:
    """What was found, under the keys that LangGraph used. SQLite's cache gives a label back split at its commas."""
    values = {(",".join(namespace), key): value for (namespace, key), value in found.items()}
    places = {own: (",".join(namespace), key) for (namespace, key), own in asked.items()}
    return {own: values[place] for own, place in places.items() if place in values}
