"""The bound on how many idle connections a registry keeps."""

from __future__ import annotations

import threading
from itertools import islice
from typing import Literal

from agentroster import Registry
from agentroster.adapters import LayerHandle, check_type
from agentroster.errors import InvalidDefinition

Kind = Literal["stdio", "http"]

_DEFAULTS: dict[Kind, int] = {"stdio": 20, "http": 100}


class Recency:
    """A registry's open connections of one kind, in the order of their last use. Its event loops share it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._lock = threading.Lock()
        self._connections: dict[object, None] = {}

    def touch(self, connection: object) -> None:
        with self._lock:
            self._connections.pop(connection, None)
            self._connections[connection] = None

    def forget(self, connection: object) -> None:
        with self._lock:
            self._connections.pop(connection, None)

    def is_recent(self, connection: object) -> bool:
        with self._lock:
            return connection in islice(reversed(self._connections), self.limit)


def recency(registry: Registry, kind: Kind) -> Recency:
    found: Recency = LayerHandle(registry.root).state.setdefault((Recency, kind), Recency(_DEFAULTS[kind]))
    return found


def limit_idle(registry: Registry, *, stdio: int | None = None, http: int | None = None) -> None:
    """Set how many idle child processes (20 at first) and HTTP connections (100) the registry keeps.

    The least recently used close first. One that a call or an open run is using is not idle.
    """
    check_type("registry", registry, Registry)
    given: dict[Kind, int | None] = {"stdio": stdio, "http": http}
    limits = {kind: limit for kind, limit in given.items() if limit is not None}
    for kind, limit in limits.items():
        if type(limit) is not int or limit < 0:
            raise InvalidDefinition(f"{kind} is a number of connections, not {limit!r}")
    for kind, limit in limits.items():
        recency(registry, kind).limit = limit
