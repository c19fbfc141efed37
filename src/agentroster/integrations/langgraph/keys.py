"""Whose use of a graph this is, and the keys that its data is stored under. The keys are a stored format."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from agentroster import ComponentId, Registry
from agentroster.adapters import Versions, current_config
from agentroster.errors import ScopeError

_VERSION = 1

StoreScope = Literal["user", "tenant"]


@dataclass(frozen=True, slots=True)
class Owner:
    """It gives no key in someone else's run. Nor does it give theirs, as the backend may be this tenant's own."""

    registry: Registry
    graph: ComponentId
    thread_name: str
    tenant: str | None
    user: str | None
    store_scope: StoreScope
    versions: Versions | None
    """To save with each checkpoint."""

    def thread_key(self, thread_id: object) -> str:
        self.check()
        thread = plain_thread(str(thread_id), self.tenant, self.user)  # a node may use `to_runnable_config`
        return _json("agentroster", _VERSION, self.tenant, self.user, self.thread_name, thread)

    def cache_label(self) -> str:
        self.check()
        return self._label("cache", self.user, self.graph.ref)

    def store_label(self) -> str:
        self.check(any_user=self.store_scope == "tenant")
        return self._label("store", self.user) if self.store_scope == "user" else self._label("store")

    def check(self, *, any_user: bool = False) -> None:
        """A thread without the context passes: what it was handed is bound to this owner, like a run's registry."""
        if (run := current_config(self.registry)) is None:
            return
        if run.tenant != self.tenant or not (any_user or run.user == self.user):
            raise ScopeError(
                f"a node of {self.graph.label} uses a subgraph, a task or the store in a run of another tenant or "
                "user. Register that work as a graph with adapt(), and invoke it in that run"
            )

    def _label(self, *parts: str | None) -> str:
        # Hashed, because backends join labels with "." or ",", and match them as patterns or regardless of case.
        return f"agentroster-{_VERSION}-{_digest(self.tenant)}-{_digest(*parts)}"


OWNER: ContextVar[Owner | None] = ContextVar("agentroster.langgraph.owner", default=None)
"""Set while an adapted graph is in use, for the parts of it that are shared and cannot be copied."""

ON_READ: ContextVar[Callable[[], None] | None] = ContextVar("agentroster.langgraph.on_read", default=None)
"""A scoped checkpointer calls it, which shows that the graph that has just started is isolated."""

Whose = Callable[[], Owner | None]
"""It gives `None` where a subgraph that serves no tenants is used on its own, and then keys stay as they are."""


def unadapted_thread_key(thread_id: str, tenant: str | None, user: str | None) -> str:
    """For a graph that has no name in the registry. Nobody's thread keeps its id, unless that could pass for a key."""
    if tenant is None and user is None and not thread_id.startswith('["agentroster",'):
        return thread_id
    return _json("agentroster", _VERSION, tenant, user, None, thread_id)


def plain_thread(key: str, tenant: str | None, user: str | None) -> str:
    """Undoes `unadapted_thread_key` for this tenant and user. Any other text is a thread's id already."""
    start = _json("agentroster", _VERSION, tenant, user, None).removesuffix("]") + ',"'
    if key.startswith(start):
        with suppress(ValueError):
            thread_id: str = json.loads(key[len(start) - 1 : -1])
            if unadapted_thread_key(thread_id, tenant, user) == key:
                return thread_id
    return key


def answer_label(tenant: str | None, user: str | None) -> str:
    """For the cached answers of models, which all of a user's graphs share."""
    return f"agentroster-{_VERSION}-{_digest(tenant)}-{_digest('answers', user)}"


def _json(*parts: str | int | None) -> str:
    return json.dumps(parts, separators=(",", ":"))


def _digest(*parts: str | None) -> str:
    return hashlib.sha256(_json(*parts).encode()).hexdigest()[:32]
