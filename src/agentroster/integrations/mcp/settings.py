"""A manifest's `mcp_servers`, checked and turned into sources."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_args

from dependency_injector import providers

from agentroster import Component, ComponentId, Ref
from agentroster.errors import InvalidDefinition, InvalidName
from agentroster.integrations.mcp.connections import SharedBy
from agentroster.integrations.mcp.sessions import Session
from agentroster.integrations.mcp.transports import MAX_IDLE, Text, http, stdio

_KEYS = {
    "command": ("command", "args", "env", "max_idle", "shared_by"),
    "url": ("url", "token", "headers", "max_idle", "shared_by"),
}


def read_servers(servers: Mapping[str, Any]) -> dict[str, tuple[Any, Component[Session]]]:
    """By normalised name, each server's settings and its source."""
    found = {}
    for written, settings in _mapping("mcp_servers", servers).items():
        name = _name(written)
        if name in found:
            raise InvalidDefinition(f'mcp_servers has two servers whose names both mean "{name}"')
        found[name] = settings, _source(f"mcp_servers.{written}", settings)
    return found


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

    max_idle = _seconds(f"{where}.max_idle", settings.get("max_idle", MAX_IDLE))
    if (shared_by := settings.get("shared_by", "user")) not in get_args(SharedBy):
        raise InvalidDefinition(f"{where}.shared_by must be user, tenant or app")
    options: dict[str, Any] = {"max_idle": max_idle, "shared_by": shared_by}
    if "url" in settings:
        token = _value(f"{where}.token", settings["token"]) if "token" in settings else None
        return http(_value(f"{where}.url", settings["url"]), token=token, headers=table("headers"), **options)
    args = settings.get("args") or []
    words = [_value(f"{where}.args", word) for word in (args if isinstance(args, list | tuple) else [args])]
    return stdio(_value(f"{where}.command", settings["command"]), *words, env=table("env"), **options)


def _seconds(where: str, value: Any) -> float:
    with suppress(TypeError, ValueError):
        if (seconds := float(value)) > 0:
            return seconds
    raise InvalidDefinition(f"{where} must be a positive number of seconds, or inf")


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
