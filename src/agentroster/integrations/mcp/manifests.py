"""A manifest's `mcp_servers` as tools, for the length of a block."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from dependency_injector import providers

from agentroster.components.access import covers
from agentroster.components.ids import ComponentId
from agentroster.errors import InvalidDefinition, InvalidName, ScopeError
from agentroster.integrations.mcp.components import admitted, tool_sources
from agentroster.integrations.mcp.sessions import Session
from agentroster.integrations.mcp.transports import Text, http, stdio
from agentroster.providers.refs import Ref
from agentroster.providers.sources import Component
from agentroster.registry.batches import Batches
from agentroster.registry.registry import Registry
from agentroster.scopes.context import within
from agentroster.scopes.position import locate, locate_use

_KEYS = {"command": ("command", "args", "env"), "url": ("url", "token", "headers")}


@asynccontextmanager
async def manifest_tools(registry: Registry, servers: Mapping[str, Mapping[str, Any]]) -> AsyncIterator[list[str]]:
    """Give the refs of the servers' tools that the scope allows. They can be invoked inside the block.

    The block is a child run, unless `registry` is a run's own. Sessions outlast it, under the sharing rule.
    """
    if not servers:
        yield []
        return
    if registry is registry.root:
        raise ScopeError("manifest_tools() adds tools to a run. Pass the registry or a run, not registry.root")
    locate_use(registry._app, registry._bound, "a manifest's MCP server")  # a lost context must not pass for the app
    stores = _stores(registry._main, servers)
    async with nullcontext(registry) if registry._bound else registry.run() as run:
        sources: dict[ComponentId, Any] = {}
        for name, store in stores.items():
            if _may_offer(run, name):
                tools = await (await _session(run, store)).list_tools()
                sources |= tool_sources(name, tools, store.async_)
        batch, sources = Batches(run), admitted(run, sources)
        batch.commit(sources)
        try:
            yield [id.ref for id in sources]
        finally:
            if run is registry:
                batch.commit({}, sources)


async def _session(run: Registry, store: Component[Session]) -> Session:
    with within(locate(run._app, run._bound, store.label)[0]):  # a run's own registry may be used from elsewhere
        return await store.async_()


def _stores(registry: Registry, servers: Mapping[str, Mapping[str, Any]]) -> dict[str, Component[Session]]:
    """Unnamed components, so that they shadow none of the app's stores and work in a locked registry.

    The registry keeps them, which is what lets the next block with equal settings find the same session.
    """
    known: dict[str, Component[Session]] = vars(registry).setdefault("_mcp_servers", {})
    stores = {}
    for written, settings in servers.items():
        name = _name(written)
        if name in stores:
            raise InvalidDefinition(f'mcp_servers has two servers whose names both mean "{name}"')
        store = _source(f"mcp_servers.{written}", settings)
        store.label = f"store:{name}"
        stores[name] = known.setdefault(json.dumps([name, settings], sort_keys=True, default=dict), store)
    return stores


def _may_offer(run: Registry, name: str) -> bool:
    """A server none of whose tools could be allowed is not started, and needs no credential."""
    prefix = f"{name}/"
    for layer in (scope.own() for scope in run.tools._own("register").chain()):
        allowed = layer.allow.get("tools", ("*",))
        is_allowed = covers(allowed, prefix) or any(pattern.startswith(prefix) for pattern in allowed)
        if not is_allowed or covers(layer.deny.get("tools", ()), prefix):
            return False
    return True


def _name(written: str) -> str:
    try:
        id = ComponentId(written, "store")
    except InvalidName:
        id = None
    if id is None or id.version or id.namespace:
        raise InvalidDefinition(f'mcp_servers: {written!r} must be a name of ASCII letters, digits, "_", "-" and "."')
    return id.name


def _source(where: str, settings: Any) -> Component[Session]:
    kinds = [kind for kind in _KEYS if kind in _mapping(where, settings)]
    if len(kinds) != 1:
        raise InvalidDefinition(f"{where} needs either a command or a url")
    if unknown := [key for key in settings if key not in _KEYS[kinds[0]]]:
        raise InvalidDefinition(f"{where} has the unknown key {unknown[0]!r}. It takes: {', '.join(_KEYS[kinds[0]])}")

    def table(key: str) -> dict[str, Text]:
        values = _mapping(f"{where}.{key}", settings.get(key) or {})
        return {name: _value(f"{where}.{key}.{name}", value) for name, value in values.items()}

    if "url" in settings:
        token = _value(f"{where}.token", settings["token"]) if "token" in settings else None
        return http(_value(f"{where}.url", settings["url"]), token=token, headers=table("headers"))
    args = settings.get("args") or []
    words = [_value(f"{where}.args", word) for word in (args if isinstance(args, list | tuple) else [args])]
    return stdio(_value(f"{where}.command", settings["command"]), *words, env=table("env"))


def _mapping(where: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidDefinition(f"{where} must be a mapping, not {type(value).__name__}")
    return value


def _value(where: str, value: Any) -> Text:
    if isinstance(value, str):
        return value
    if not (
        isinstance(value, Mapping)
        and value.keys() - {"field"} == {"credential"}
        and all(isinstance(part, str) for part in value.values())
    ):
        raise InvalidDefinition(f"{where} must be text, {{credential: NAME}} or {{credential: NAME, field: KEY}}")
    try:
        credential = Ref(ComponentId(value["credential"], "credential"))
    except InvalidName as error:
        raise InvalidDefinition(f"{where}: {error}") from None
    return providers.Callable(_field, where, credential, value["field"]) if "field" in value else credential


def _field(where: str, credential: Any, field: str) -> Any:
    if not isinstance(credential, Mapping) or field not in credential:
        raise InvalidDefinition(f"{where} names the field {field!r}, which its credential does not have")
    return credential[field]
