"""The servers that manifests name, kept between blocks so that equal settings find the same session."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from agentroster import Registry
from agentroster.adapters import LayerHandle, Unnamed
from agentroster.integrations.mcp.sessions import Session
from agentroster.integrations.mcp.settings import read_servers

MAX_SERVERS = 256
"""How many distinct settings are remembered. Their connections have a tighter bound of their own."""

_lock = threading.Lock()


@dataclass
class _Server:
    store: Unnamed[Session]
    blocks: int = 0


@contextmanager
def borrow(registry: Registry, servers: Mapping[str, Any]) -> Iterator[dict[str, Unnamed[Session]]]:
    """Each server's store, by name. It also retires the least recently borrowed, beyond `MAX_SERVERS`."""
    pool: dict[str, _Server] = LayerHandle(registry.root).state.setdefault(_Server, {})
    asked, mine = read_servers(servers), {}
    with _lock:
        for name, (settings, source) in asked.items():
            key = json.dumps([name, settings], sort_keys=True, default=dict)
            server = pool.pop(key) if key in pool else _Server(Unnamed(registry, source, f"store:{name}"))
            server.blocks += 1
            pool[key] = mine[name] = server
        surplus = [pool.pop(key) for key in list(pool)[:-MAX_SERVERS] if not pool[key].blocks]
    try:
        for server in surplus:
            server.store.retire()
        yield {name: server.store for name, server in mine.items()}
    finally:
        with _lock:
            for server in mine.values():
                server.blocks -= 1
