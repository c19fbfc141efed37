"""`adapt`: a compiled graph as a source, and the instance that runs it for the current scope."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar, get_args

from dependency_injector import providers
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from agentroster import Component, ComponentDescriptor, ComponentId, Ref, Registry
from agentroster._values.frozen import thaw
from agentroster.adapters import PausedOn, Resume, Send, has_tenants, on_versions, require_run
from agentroster.adapters.pauses import versions_now
from agentroster.adapters.variables import setting
from agentroster.errors import ComponentNotFound, InvalidDefinition, ScopeError, TypeMismatch
from agentroster.integrations.langgraph.approvals import as_command
from agentroster.integrations.langgraph.cache import ScopedCache
from agentroster.integrations.langgraph.checkpoints import ScopedSaver
from agentroster.integrations.langgraph.config import HIDDEN, to_runnable_config, unreserved, with_configurable
from agentroster.integrations.langgraph.events import GraphEvents
from agentroster.integrations.langgraph.invocation import Invocation
from agentroster.integrations.langgraph.keys import OWNER, Owner, StoreScope
from agentroster.integrations.langgraph.plans import STORAGE, Plan, isolate, plan_of
from agentroster.integrations.langgraph.private import CACHE_KEY
from agentroster.integrations.langgraph.streams import GraphStream
from agentroster.integrations.langgraph.structure import Graph, describe
from agentroster.integrations.langgraph.versions import are_in_force, is_resume, versions_in

T = TypeVar("T")
G = TypeVar("G", bound="ScopedGraph")


def adapt(
    graph: Graph | providers.Provider[Any],
    *,
    checkpointer: str | None = None,
    store: str | None = None,
    cache: str | None = None,
    store_scope: StoreScope = "user",
    context: Any = None,
) -> Component[ScopedGraph]:
    """A source for `graphs`, from a compiled graph or a provider of one.

    `checkpointer`, `store` and `cache` are names in `stores`, and replace the graph's own. `context` is LangGraph's
    `context=`: a value, or a provider that is resolved in the caller's scope.

    Without a name, the graph's own storage is isolated in the same way. `store_scope="tenant"` shares store items among
    a tenant's users. `context` is never saved. Register a provider of a graph with `lifetime="app"`, so that it is not
    compiled for each call. Graphs run on asyncio, with async checkpointers.

    A graph with a checkpointer needs a run with a `thread_id`, and continues from that thread's latest checkpoint. To
    invoke one several times at once, give each call a child run with its own `thread_id`. Resume with
    `Command(resume=...)`, or with `None` after `interrupt_before` or a failure.

    The versions of a graph share its threads, so give them one checkpointer. New input runs on the version that the
    name means now. A resume runs on the version that paused, and with the versions that releases had chosen then. If
    that version has been removed or denied, it raises `ComponentNotFound`.

    A model's call in a `ToolNode` that needs an approval is an interrupt, whose value has the `tool`, its `arguments`
    and the `reason`. Resume with `True`, `False` or `{"approved": True, "by": "ann"}`, or use `adapters.pause_in`. The
    node asks about one call at a time, and runs none of them twice. Without a checkpointer, and for a tool that a node
    calls itself, `ApprovalNeeded` is raised.

    The owner of the storage is fixed when the graph is invoked. Below, a known subgraph is a node, or the first graph
    that a node's function names, which covers all that `get_subgraphs(recurse=True)` lists.

    - A graph that a node invokes through the registry has its own storage, and returns its interrupt to the node.
    - A graph that a node calls directly uses this one's checkpointer, store and cache. With a `thread_id` of its own, a
      known subgraph keeps its own checkpointer, isolated, and any other raises `ScopeError`.
    - Calling a graph or a `@task`, or using the store, in a run of another tenant or user raises `ScopeError`. Invoke a
      registered graph there.
    - A `ThreadPoolExecutor`'s jobs have the run, but a `threading.Thread` lacks it. There the store keeps to its owner.
      A call raises `ScopeError` if it is given the node's config, is a `ScopedGraph`, or is a known subgraph with
      storage of its own. So once a registry with tenants has built the graph, such a subgraph cannot be used alone:
      compile a second one.

    Sync nodes, routers, tasks and a `ToolNode`'s tools run in the tenant's threads. Other sync code that LangChain
    awaits, such as a `RunnableLambda`, runs in the event loop's pool, which all tenants share.

    `describe(name).metadata.graph` has the `nodes`, `edge_count`, `routes`, `start`, `input_schema`, `output_schema`,
    `requires_checkpoints` and `can_interrupt` of a compiled graph. The last is true if the graph or a subgraph has
    `interrupt_before` or `interrupt_after`, and else `None` for unknown, since any node may call `interrupt()`.
    """
    storage = {"checkpointer": checkpointer, "store": store, "cache": cache}
    source = source_of(ScopedGraph, graph, storage, store_scope, context)
    if not isinstance(graph, Pregel):
        return source
    plan_of(graph)
    return Component(source, graph=describe(graph, has_checkpointer=bool(checkpointer or graph.checkpointer)))


def source_of(
    cls: type[G],
    graph: Graph | providers.Provider[Any],
    storage: Mapping[str, str | None],
    store_scope: StoreScope,
    context: Any,
) -> Component[G]:
    if not isinstance(graph, Pregel | providers.Provider):
        found = type(graph).__name__
        raise InvalidDefinition(f"adapt() takes a compiled graph or a provider of one, not a {found}. Call compile()")
    if store_scope not in get_args(StoreScope):
        raise InvalidDefinition(f'store_scope is "user" or "tenant", not {store_scope!r}')
    needs: dict[str, Any] = {"graph": _held(graph), "context": _held(context)}
    for role, name in storage.items():
        if isinstance(name, str):
            needs[role] = Ref(ComponentId(name, "store"))
        elif name is not None:
            raise InvalidDefinition(f"{role}= takes a name in stores, not a {type(name).__name__}")

    def build(registry: Registry, descriptor: ComponentDescriptor, graph: Any, context: Any, **storage: Any) -> G:
        label = descriptor.id.label
        if not isinstance(graph, Pregel):
            raise TypeMismatch(f"the provider of {label} gave a {type(graph).__name__}, not a compiled graph")
        plan, own = plan_of(graph), copy.copy(graph)
        if has_tenants(registry):
            plan.serve_tenants()
        for role, given in storage.items():
            if not isinstance(given, expected := STORAGE[role][0]):
                raise TypeMismatch(f"the {role} of {label} is a {type(given).__name__}, not a {expected.__name__}")
            setattr(own, role, given)
        return cls(own, plan, registry, descriptor, store_scope, context)

    return Component(providers.Factory(build, **needs), is_resume=is_resume)


def _held(value: Any) -> Any:
    """`Object` holds it by reference, where DI would copy a literal into each container."""
    return value if providers.is_provider(value) else providers.Object(value)


class ScopedGraph:
    """What `registry.graphs.aget` gives. Each call is for the tenant, user and `thread_id` of the current run."""

    def __init__(
        self,
        graph: Graph,
        plan: Plan,
        registry: Registry,
        descriptor: ComponentDescriptor,
        store_scope: StoreScope,
        context: Any,
    ) -> None:
        self._graph, self._plan, self._registry, self._descriptor = graph, plan, registry, descriptor
        self._store_scope, self._context = store_scope, context

    async def ainvoke(self, input: Any) -> Any:
        """The registry's `invoke` calls this, and adds the child run, limits and middleware."""
        if is_resume(input := self._input(input)):
            return await self._where_it_paused(lambda paused: paused._invoke(input))
        return await self._invoke(input)

    async def stream_to(self, input: Any, send: Send, **options: Any) -> Any:
        """The registry's `stream` calls this. The options are LangGraph's `stream_mode` and `subgraphs`.

        The mode is by default `"messages"`, which `text()` needs. The text is what the nodes' models say, but not what
        is said inside a `ToolNode` or by a model tagged `"nostream"`. Without `subgraphs`, a subgraph's answer comes
        whole.
        """
        if is_resume(input := self._input(input)):
            return await self._where_it_paused(lambda paused: paused._stream(input, send, options))
        return await self._stream(input, send, options)

    async def paused_on(self) -> PausedOn | None:
        """The versions in the thread's latest checkpoint, unless they are the run's. The registry asks to resume."""
        owner, latest = self._owner(), None
        with self._scoped(owner) as (graph, config):
            if isinstance(graph.checkpointer, ScopedSaver):
                latest = await graph.checkpointer.aget_tuple(config)
        saved = versions_in(latest.metadata) if latest else None
        if saved is None or are_in_force(saved, owner.versions):
            return None
        return PausedOn(saved["component"], saved["released"])

    async def aget_state(self, *, subgraphs: bool = False) -> StateSnapshot:
        """The latest state of the run's thread."""

        async def read(paused: ScopedGraph) -> StateSnapshot:
            with paused._scoped(paused._owner()) as (graph, config):
                return await graph.aget_state(config, subgraphs=subgraphs)

        return await self._where_it_paused(read, or_else_here=True)

    async def aget_state_history(self, *, limit: int | None = None) -> list[StateSnapshot]:
        """The states of the run's thread, the newest first."""
        with self._scoped(self._owner()) as (graph, config):
            return [state async for state in graph.aget_state_history(config, limit=limit)]

    async def aupdate_state(self, values: Any, as_node: str | None = None) -> None:
        """Write to the run's thread, as that node would. Its routers run, and so pass the gate.

        The thread stays on the version that it paused on. If that is gone, this moves it to the present one.
        """

        async def write(paused: ScopedGraph) -> None:
            with paused._scoped(paused._owner()) as (graph, config), Invocation(paused._registry).current():
                await graph.aupdate_state(config, values, as_node)

        await self._where_it_paused(write, or_else_here=True)

    async def adelete_thread(self) -> None:
        """Delete every checkpoint of the run's thread."""
        with self._scoped(self._owner()) as (graph, config):
            if isinstance(graph.checkpointer, ScopedSaver):
                await graph.checkpointer.adelete_thread(config["configurable"]["thread_id"])

    async def _invoke(self, input: Any) -> Any:
        async with self._running(streamed=False) as (graph, config):
            return await graph.ainvoke(input, config, context=self._context)

    async def _stream(self, input: Any, send: Send, options: Mapping[str, Any]) -> Any:
        stream = GraphStream(self._plan.tool_nodes, **options)
        async with self._running(streamed=True) as (graph, config):
            return await stream.run(graph, input, config, self._context, send)

    async def _where_it_paused(self, work: Callable[[ScopedGraph], Awaitable[T]], *, or_else_here: bool = False) -> T:
        """Do the work on the versions in the thread's latest checkpoint: of this graph, and of all that is released."""
        if (saved := await self.paused_on()) is None:
            return await work(self)
        try:
            block = on_versions(self._registry, saved.released, component=saved.component)
        except ComponentNotFound:
            if or_else_here:
                return await work(self)
            raise
        id = ComponentId(saved.component)
        async with block as run:
            view = run.graphs if id.kind == "graph" else run.agents
            return await work(await view.aget(id if id.version else self._descriptor.id, ScopedGraph))

    def _input(self, input: Any) -> Any:
        return as_command(input) if isinstance(input, Resume) else input

    @staticmethod
    def _thread_name(descriptor: ComponentDescriptor) -> str:
        """Without the version, so that a thread outlives an upgrade."""
        return descriptor.id.path

    def _owner(self) -> Owner:
        id = self._descriptor.id
        run = require_run(self._registry, id.label)  # or every lost context would be one and the same owner
        name = self._thread_name(self._descriptor)
        versions = versions_now(self._registry, id) if self._graph.checkpointer else None
        return Owner(self._registry, id, name, run.tenant, run.user, self._store_scope, versions)

    @asynccontextmanager
    async def _running(self, *, streamed: bool) -> AsyncIterator[tuple[Graph, RunnableConfig]]:
        owner = self._owner()
        events = GraphEvents(owner, self._plan.routers)
        invocation = Invocation(self._registry, self._descriptor.metadata.model_policy, streamed=streamed)
        with self._scoped(owner) as (graph, config), invocation.current():
            try:
                yield graph, {**config, "callbacks": [events]}
            except BaseException as error:
                try:
                    await invocation.gate.abandon(error)
                finally:
                    events.abandon(error)
                raise
            await invocation.gate.abandon()  # a node may have left a model's stream half read

    @contextmanager
    def _scoped(self, owner: Owner) -> Iterator[tuple[Graph, RunnableConfig]]:
        run = self._registry.config
        if self._graph.checkpointer and run.thread_id is None:
            raise ScopeError(f"{owner.graph.label} saves checkpoints, so it needs registry.run(thread_id=...)")
        graph = copy.copy(self._graph)
        isolate(graph, lambda: owner)
        values = unreserved(thaw(run.configurable))
        config = to_runnable_config(run, plain_thread_id=True)  # the scoped checkpointer makes the key
        config = with_configurable(config, values, (graph.config or {}).get("metadata") or {})
        # Every graph that a node calls inherits this, and would otherwise use its own cache for all tenants.
        cache = graph.cache or self._plan.spare_cache
        config["configurable"][CACHE_KEY] = cache and ScopedCache(cache, lambda: owner)
        # Called from another graph's node, LangGraph would hand this graph that one's checkpointer and store.
        with setting(var_child_runnable_config, None), setting(OWNER, owner), setting(HIDDEN, values):
            yield graph, config
