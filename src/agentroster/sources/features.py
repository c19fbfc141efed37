"""A plugin's features as sources of components."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from dependency_injector import providers

from agentroster._providers.sources import Component, Required
from agentroster._registry.registry import Registry
from agentroster._values.ids import ComponentId
from agentroster._values.json_schema import SchemaCheck
from agentroster._values.signatures import is_async, signature_of
from agentroster.errors import MissingDependency
from agentroster.sources.properties import Parameters, text_of, with_defaults


def _about(feature: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "display_name": text_of(feature.get("display_name")) or feature["name"],
        "description": text_of(feature.get("description")),
    }


class Credential:
    def __init__(self, id: ComponentId, feature: Mapping[str, Any]) -> None:
        self.id, self._feature = id, feature
        self._schema = Parameters(feature.get("parameters")).schema

    def source(self) -> Any:
        return Component(Required(), schema=self._schema, **_about(self._feature))

    def current(self, registry: Registry) -> dict[str, Any]:
        value = registry.credentials.get(self.id)
        self._check.check_credential(value, "for this call")
        filled: dict[str, Any] = with_defaults(value, self._schema)
        return filled

    @cached_property
    def _check(self) -> SchemaCheck:
        return SchemaCheck(self.id.label, self._schema)


def tool_source(
    id: ComponentId,
    feature: Mapping[str, Any],
    parameters: Parameters,
    handler: Callable[..., Any] | None,
    credentials: Mapping[str, Credential],
    registry: Registry,
) -> Any:
    signature = signature_of(handler) if handler else None
    takes = signature.parameters.values() if signature else ()
    takes_credentials = any(p.name == "credentials" or p.kind is p.VAR_KEYWORD for p in takes)

    def current_credentials() -> dict[str, Any]:
        found = {}
        for name, is_required in parameters.credentials.items():
            if is_required or credentials[name].id in registry.credentials:
                try:
                    found[name] = credentials[name].current(registry)
                except MissingDependency:
                    if is_required:
                        raise
        return found

    def call(**arguments: Any) -> Any:
        if handler is None:
            raise MissingDependency(
                f'{id.label} has no handler. Give one in install(handlers={{"{feature["name"]}": fn}})'
            )
        more = {"credentials": current_credentials()} if takes_credentials else {}
        return handler(parameters=with_defaults(arguments, parameters.schema), **more)

    async def acall(**arguments: Any) -> Any:
        return await call(**arguments)

    needs = [credentials[name].id for name, is_required in parameters.credentials.items() if is_required]
    tool = acall if handler and is_async(handler) else call
    return Component(tool, schema=parameters.schema, dependencies=needs, **_about(feature))


def model_source(plugin: str, feature: Mapping[str, Any], build: Callable[[dict[str, Any]], Any] | None) -> Any:
    window = feature.get("context_window")
    options: dict[str, Any] = {
        **_about(feature),
        "provider": plugin,
        "model_id": feature["name"],
        "context_window": window if type(window) is int and window > 0 else None,
        "capabilities": ["vision"] if "image" in (feature.get("input_modalities") or ()) else [],
        # The prices may be per thousand tokens or per million. The file does not say, so they are only shown.
        "extra": {
            key: feature[key]
            for key in ("model_type", "input_modalities", "output_modalities", "pricing")
            if key in feature
        },
    }
    if build is None:
        return Component(Required(), lifetime="run", **options)
    return Component(providers.Factory(lambda: build(copy.deepcopy(dict(feature)))), lifetime="app", **options)
