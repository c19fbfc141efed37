"""A manifest's `mcp_servers` as tools, for the length of a block."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from agentroster.components.access import covers, denies
from agentroster.components.ids import ComponentId
from agentroster.errors import ScopeError
from agentroster.integrations.mcp.components import tool_sources
from agentroster.integrations.mcp.pool import borrow
from agentroster.integrations.mcp.sessions import Session
from agentroster.providers.arguments import check_type
from agentroster.providers.sources import Component
from agentroster.registry.batches import Batches
from agentroster.registry.registry import Registry
from agentroster.scopes.context import within
from agentroster.scopes.position import locate, locate_use


@asynccontextmanager
async def manifest_tools(registry: Registry, servers: Mapping[str, Mapping[str, Any]]) -> AsyncIterator[list[str]]:
    """Give the refs of the servers' tools that the scope allows. They can be invoked inside the block.

    The block is a child run, unless `registry` is a run's own. Sessions outlast it, under the sharing rule.
    """
    check_type("registry", registry, Registry)
    if not servers:
        yield []
        return
    if registry is registry.root:
        raise ScopeError("manifest_tools() adds tools to a run. Pass the registry or a run, not registry.root")
    scope, _ = locate_use(registry._app, registry._bound, "a manifest's MCP server")
    async with AsyncExitStack() as stack:
        stores = stack.enter_context(borrow(scope, servers))
        run = registry if registry._bound else await stack.enter_async_context(registry.run())
        sources: dict[ComponentId, Any] = {}
        for name, store in stores.items():
            if _may_offer(run, name):
                tools = await (await _session(run, store)).list_tools()
                sources |= tool_sources(run, name, tools, store.async_)
        batch = Batches(run)
        batch.commit(sources)
        try:
            yield [id.ref for id in sources]
        finally:
            if run is registry:
                batch.commit({}, sources)


async def _session(run: Registry, store: Component[Session]) -> Session:
    with within(locate(run._app, run._bound, store.label)[0]):  # a run's own registry may be used from elsewhere
        return await store.async_()


def _may_offer(run: Registry, name: str) -> bool:
    """A server none of whose tools could be allowed is not started, and needs no credential."""
    prefix = f"{name}/"
    for layer in (scope.own() for scope in run.tools._own("register").chain()):
        allowed = layer.allow.get("tools", ("*",))
        is_allowed = covers(allowed, prefix) or any(pattern.startswith(prefix) for pattern in allowed)
        if not is_allowed or denies(layer.deny, "tool", [prefix]):
            return False
    return True
