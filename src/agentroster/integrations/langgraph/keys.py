"""Whose use of a graph this is, and the keys that its data is stored under. The keys are a stored format."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from agentroster.components.ids import ComponentId
from agentroster.registry.registry import Registry

VERSION = 1

StoreScope = Literal["user", "tenant"]


@dataclass(frozen=True, slots=True)
class Owner:
    registry: Registry
    graph: ComponentId
    tenant: str | None
    user: str | None
    store_scope: StoreScope

    def thread_key(self, thread_id: object) -> str:
        """Without the graph's version, so that a thread outlives an upgrade."""
        name = self.graph.key.partition(":")[2]
        return _json("agentroster", VERSION, self.tenant, self.user, name, str(thread_id))

    def cache_label(self) -> str:
        return self._label("cache", self.user, self.graph.ref)

    def store_label(self) -> str:
        return self._label("store", self.user) if self.store_scope == "user" else self._label("store")

    def _label(self, *parts: str | None) -> str:
        # Hashed, because backends join labels with "." or ",", and match them as patterns or regardless of case.
        return f"agentroster-{VERSION}-{_digest(self.tenant)}-{_digest(*parts)}"


OWNER: ContextVar[Owner | None] = ContextVar("agentroster.langgraph.owner", default=None)
"""Set while an adapted graph is in use, for the parts of it that are shared and cannot be copied."""

ON_READ: ContextVar[Callable[[], None] | None] = ContextVar("agentroster.langgraph.on_read", default=None)
"""A scoped checkpointer calls it, which shows that the graph that has just started is isolated."""

Whose = Callable[[], Owner | None]
"""It gives `None` where a subgraph is used on its own, and then keys stay as they are."""


def _json(*parts: str | int | None) -> str:
    return json.dumps(parts, separators=(",", ":"))


def _digest(*parts: str | None) -> str:
    return hashlib.sha256(_json(*parts).encode()).hexdigest()[:32]
