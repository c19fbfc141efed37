"""What is worked out once for a compiled graph, and the isolation of the storage that it and its subgraphs hold."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from langgraph.cache.base import BaseCache
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.prebuilt import ToolNode
from langgraph.store.base import BaseStore

from agentroster.errors import ScopeError
from agentroster.integrations.langgraph.cache import ScopedCache
from agentroster.integrations.langgraph.checkpoints import ScopedSaver
from agentroster.integrations.langgraph.keys import OWNER, Owner, Whose
from agentroster.integrations.langgraph.store import ScopedStore
from agentroster.integrations.langgraph.structure import Graph, Path, routers, unwrapped, walk

STORAGE: dict[str, tuple[type, Any]] = {
    "checkpointer": (BaseCheckpointSaver, ScopedSaver),
    "store": (BaseStore, ScopedStore),
    "cache": (BaseCache, ScopedCache),
}

_PLANS: WeakKeyDictionary[Graph, Plan] = WeakKeyDictionary()

_SERVING_TENANTS: WeakSet[Graph] = WeakSet()
"""The subgraphs of the graphs that a registry with tenants has built."""


@dataclass(frozen=True)
class Plan:
    routers: Mapping[Path, Mapping[str, Any]]
    tool_nodes: frozenset[Path]
    subgraphs: tuple[Graph, ...]
    spare_cache: BaseCache[Any] | None
    """A subgraph's, for when the graph has none."""

    def serve_tenants(self) -> None:
        _SERVING_TENANTS.update(self.subgraphs)


def plan_of(graph: Graph) -> Plan:
    """The first time, it also isolates the subgraphs. That is done in place, as a node's function may hold one."""
    if plan := _PLANS.get(graph):
        return plan
    routes: dict[Path, Mapping[str, Any]] = {}
    tool_nodes, subgraphs = set(), []
    for path, part in list(walk(graph)):
        routes |= {(*path, node): named for node, named in routers(part).items()}
        for name, node in part.nodes.items():
            if any(isinstance(runnable, ToolNode) for runnable in unwrapped(node.bound)):
                tool_nodes.add((*path, name))
        if path:
            subgraphs.append(part)
            isolate(part, partial(_owner_of_subgraph, part))
    spare = next((part.cache for part in subgraphs if part.cache), None)
    plan = _PLANS[graph] = Plan(routes, frozenset(tool_nodes), tuple(subgraphs), spare)
    return plan


def isolate(graph: Graph, whose: Whose) -> None:
    for role, (expected, scoped) in STORAGE.items():
        if isinstance(own := getattr(graph, role), expected):
            setattr(graph, role, scoped(own, whose))


def _owner_of_subgraph(subgraph: Graph) -> Owner | None:
    """Use on its own looks just like a call from a node's thread, so where there are tenants both are refused."""
    if (owner := OWNER.get()) is None and subgraph in _SERVING_TENANTS:
        raise ScopeError(
            f"the subgraph {subgraph.name!r} keeps tenants' data, and was called outside its adapted graph or in a "
            "thread that lacks the context. Start the thread with asyncio.to_thread, or compile a second graph to "
            "use on its own"
        )
    return owner
