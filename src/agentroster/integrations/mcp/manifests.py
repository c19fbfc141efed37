"""A manifest's `mcp_servers` as tools, for the length of a block."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from agentroster import Registry
from agentroster.adapters import LayerHandle, check_type, require_run, unbound
from agentroster.errors import ScopeError
from agentroster.integrations.mcp.components import Mirror
from agentroster.integrations.mcp.pool import borrow


@asynccontextmanager
async def manifest_tools(registry: Registry, servers: Mapping[str, Mapping[str, Any]]) -> AsyncIterator[list[str]]:
    """Give the refs of the servers' tools that the scope allows. They can be invoked inside the block.

    The block is a child run, unless `registry` is a run's own. Sessions outlast it, under the sharing rule.

    `servers` are the `mcp_servers` of a manifest. Each has `command`, `args` and `env`, or `url`, `token` and
    `headers`, and may have `shared_by` and `max_idle`, in seconds or `inf`. Any value may be `{credential: NAME}`, or
    `{credential: NAME, field: KEY}` for a mapping. That can name any credential in scope, so load only manifests that
    you trust.

    The tools shadow any of the same name, and are listed afresh for each block. A server whose whole namespace is
    refused is not started. The sessions of the 256 most recently used settings are kept.
    """
    check_type("registry", registry, Registry)
    if not servers:
        yield []
        return
    if registry is registry.root:
        raise ScopeError("manifest_tools() adds tools to a run. Pass the registry or a run, not registry.root")
    require_run(registry, "a manifest's MCP server")
    async with AsyncExitStack() as stack:
        stores = stack.enter_context(borrow(registry, servers))
        run = registry
        if registry is unbound(registry):
            run = await stack.enter_async_context(registry.run())
        refs: list[str] = []
        for name, store in stores.items():
            # A server none of whose tools could be allowed is not started, and needs no credential.
            if LayerHandle(run).may_admit("tool", name):
                mirror = Mirror(run, name, partial(store.aget, unbound(registry)))
                refs += await mirror.load(await store.aget(run), run)
                stack.callback(mirror.clear)
        yield refs
