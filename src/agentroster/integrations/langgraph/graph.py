"""`adapt`: a compiled graph as a source, and the instance that runs it for the current scope."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, get_args
from weakref import WeakSet

from dependency_injector import providers
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.cache.base import BaseCache
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore
from langgraph.types import StateSnapshot

from agentroster.components.descriptors import ComponentDescriptor
from agentroster.components.frozen import thaw
from agentroster.components.ids import ComponentId
from agentroster.errors import InvalidDefinition, ScopeError, TypeMismatch
from agentroster.integrations.langgraph.cache import ScopedCache
from agentroster.integrations.langgraph.checkpoints import ScopedSaver
from agentroster.integrations.langgraph.config import to_runnable_config, with_configurable
from agentroster.integrations.langgraph.events import GraphEvents
from agentroster.integrations.langgraph.keys import OWNER, Owner, StoreScope, Whose
from agentroster.integrations.langgraph.store import ScopedStore
from agentroster.integrations.langgraph.structure import Graph, Path, describe, routers, unwrapped, walk
from agentroster.integrations.langgraph.tools import gate
from agentroster.providers.refs import Ref
from agentroster.providers.sources import Component
from agentroster.registry.registry import Registry
from agentroster.registry.spans import PAUSES
from agentroster.scopes.position import locate_use

_STORAGE: dict[str, tuple[type, Any]] = {
    "checkpointer": (BaseCheckpointSaver, ScopedSaver),
    "store": (BaseStore, ScopedStore),
    "cache": (BaseCache, ScopedCache),
}

_CACHE = "__pregel_cache"  # LangGraph has no public way to hand a cache down

_SERVING_TENANTS: WeakSet[Graph] = WeakSet()
"""The subgraphs of the graphs that a registry with tenants has built."""

PAUSES.append(GraphInterrupt)


def adapt(
    graph: Graph,
    *,
    checkpointer: str | None = None,
    store: str | None = None,
    cache: str | None = None,
    store_scope: StoreScope = "user",
    context: Any = None,
) -> Component[ScopedGraph]:
    """A source for `graphs`. `checkpointer`, `store` and `cache` are names in `stores`, and replace the graph's own.

    `context` is LangGraph's `context=`: a value, or a provider that is resolved in the caller's scope.
    """
    if not isinstance(graph, Pregel):
        raise InvalidDefinition(f"adapt() takes a compiled graph, not a {type(graph).__name__}. Call compile() first")
    if store_scope not in get_args(StoreScope):
        raise InvalidDefinition(f'store_scope is "user" or "tenant", not {store_scope!r}')
    needs: dict[str, Any] = {"context": context if providers.is_provider(context) else providers.Object(context)}
    for role, name in {"checkpointer": checkpointer, "store": store, "cache": cache}.items():
        if isinstance(name, str):
            needs[role] = Ref(ComponentId(name, "store"))
        elif name is not None:
            raise InvalidDefinition(f"{role}= takes a name in stores, not a {type(name).__name__}")

    routes: dict[Path, Mapping[str, Any]] = {}
    parts = list(walk(graph))
    subgraphs = [part for path, part in parts if path]
    spare = next((part.cache for part in subgraphs if part.cache), None)
    for path, part in parts:
        routes |= {(*path, node): named for node, named in routers(part).items()}
        if path:  # in place, because a node's function may hold the subgraph
            _isolate(part, partial(_owner_of_subgraph, part))
        for node in part.nodes.values():
            for runnable in unwrapped(node.bound):
                if isinstance(runnable, ToolNode):
                    gate(runnable)

    def build(registry: Registry, descriptor: ComponentDescriptor, context: Any, **storage: Any) -> ScopedGraph:
        if registry._app.tenants.declared:
            _SERVING_TENANTS.update(subgraphs)
        own = copy.copy(graph)
        for role, given in storage.items():
            if not isinstance(given, expected := _STORAGE[role][0]):
                found = type(given).__name__
                raise TypeMismatch(f"the {role} of {descriptor.id.label} is a {found}, not a {expected.__name__}")
            setattr(own, role, given)
        return ScopedGraph(own, registry, descriptor.id, store_scope, context, routes, spare)

    metadata = describe(graph, has_checkpointer=bool(checkpointer or graph.checkpointer))
    return Component(providers.Factory(build, **needs), graph=metadata)


class ScopedGraph:
    """What `registry.graphs.aget` gives. Each call is for the tenant, user and `thread_id` of the current run."""

    def __init__(
        self,
        graph: Graph,
        registry: Registry,
        id: ComponentId,
        store_scope: StoreScope,
        context: Any,
        routes: Mapping[Path, Mapping[str, Any]],
        spare_cache: BaseCache[Any] | None,
    ) -> None:
        self._spare_cache = spare_cache  # a subgraph's, for when the graph has none
        self._graph, self._registry, self._id = graph, registry, id
        self._store_scope, self._context, self._routes = store_scope, context, routes

    async def ainvoke(self, input: Any) -> Any:
        """`registry.graphs.invoke` calls this, and adds the child run, limits and middleware."""
        events = GraphEvents(self._owner(), self._routes)
        with self._scoped() as (graph, config):
            try:
                return await graph.ainvoke(input, {**config, "callbacks": [events]}, context=self._context)
            except BaseException as error:
                events.abandon(error)
                raise

    async def aget_state(self, *, subgraphs: bool = False) -> StateSnapshot:
        with self._scoped() as (graph, config):
            return await graph.aget_state(config, subgraphs=subgraphs)

    async def aget_state_history(self, *, limit: int | None = None) -> list[StateSnapshot]:
        """The newest first."""
        with self._scoped() as (graph, config):
            return [state async for state in graph.aget_state_history(config, limit=limit)]

    async def aupdate_state(self, values: Any, as_node: str | None = None) -> None:
        with self._scoped() as (graph, config):
            await graph.aupdate_state(config, values, as_node)

    async def adelete_thread(self) -> None:
        with self._scoped() as (graph, config):
            if isinstance(graph.checkpointer, ScopedSaver):
                await graph.checkpointer.adelete_thread(config["configurable"]["thread_id"])

    def _owner(self) -> Owner:
        locate_use(self._registry._app, None, self._id.label)  # or every lost context would be one and the same owner
        run = self._registry.config
        return Owner(self._registry, self._id, run.tenant, run.user, self._store_scope)

    @contextmanager
    def _scoped(self) -> Iterator[tuple[Graph, RunnableConfig]]:
        owner, run = self._owner(), self._registry.config
        if self._graph.checkpointer and run.thread_id is None:
            raise ScopeError(f"{self._id.label} saves checkpoints, so it needs registry.run(thread_id=...)")
        graph = copy.copy(self._graph)
        _isolate(graph, lambda: owner)
        labels = (graph.config or {}).get("metadata") or {}
        config = with_configurable(to_runnable_config(run), thaw(run.configurable), labels)
        # Every graph that a node calls inherits this, and would otherwise use its own cache for all tenants.
        cache = graph.cache or self._spare_cache
        config["configurable"][_CACHE] = cache and ScopedCache(cache, lambda: owner)
        # Called from another graph's node, LangGraph would hand this graph that one's checkpointer and store.
        ambient, token = var_child_runnable_config.set(None), OWNER.set(owner)
        try:
            yield graph, config
        finally:
            OWNER.reset(token)
            var_child_runnable_config.reset(ambient)


def _owner_of_subgraph(subgraph: Graph) -> Owner | None:
    """Use on its own looks just like a call from a node's thread, so where there are tenants both are refused."""
    if (owner := OWNER.get()) is None and subgraph in _SERVING_TENANTS:
        raise ScopeError(
            f"the subgraph {subgraph.name!r} keeps tenants' data, and was called outside its adapted graph or in a "
            "thread that lacks the context. Start the thread with asyncio.to_thread, or compile a second graph to "
            "use on its own"
        )
    return owner


def _isolate(graph: Graph, whose: Whose) -> None:
    for role, (expected, scoped) in _STORAGE.items():
        if isinstance(own := getattr(graph, role), expected):
            setattr(graph, role, scoped(own, whose))
