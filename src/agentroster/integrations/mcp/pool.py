"""The servers that manifests name, kept between blocks so that equal settings find the same session."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from agentroster.integrations.mcp.sessions import Session
from agentroster.integrations.mcp.settings import read_servers
from agentroster.providers.sources import Component
from agentroster.scopes.definition import Definition
from agentroster.scopes.scope import Scope


@dataclass
class _Server:
    store: Component[Session]
    """Unnamed, so that it shadows none of the app's stores and works in a locked registry."""
    blocks: int = 0
    agents: set[Definition | None] = field(default_factory=set)
    """Those that have used it. `None` is code outside any agent, which may ask again at any time."""

    def is_needed(self) -> bool:
        self.agents = {each for each in self.agents if not (each and (each.retired or each.scope.closed))}
        return bool(self.blocks or self.agents)


@contextmanager
def borrow(scope: Scope, servers: Mapping[str, Any]) -> Iterator[dict[str, Component[Session]]]:
    """Each server's store, by name. It also closes the servers whose agents have all been replaced or removed."""
    app, asked = scope.owner, read_servers(servers)
    agent = scope.current_table().answer(scope.run.agent).definition if scope.run and scope.run.agent else None
    with app.lock:
        pool: dict[str, _Server] = vars(app.registry).setdefault("_mcp_servers", {})
        mine = {
            name: pool.setdefault(json.dumps([name, settings], sort_keys=True, default=dict), _Server(store))
            for name, (settings, store) in asked.items()
        }
        for server in mine.values():
            server.blocks += 1
            server.agents.add(agent)
        unused = [pool.pop(key) for key in list(pool) if not pool[key].is_needed()]
        for definition in (each for server in unused for each in server.store._definitions.values()):
            definition.retired = True
    try:
        if unused:
            app.reaper.sweep()
        yield {name: server.store for name, server in mine.items()}
    finally:
        with app.lock:
            for server in mine.values():
                server.blocks -= 1
