"""A scanned folder, and a known tool, as sources of components."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from dependency_injector import providers

from agentroster._providers.sources import Component
from agentroster._registry.registry import Registry
from agentroster._scopes.context import within
from agentroster._values.config import RunConfig
from agentroster._values.policies import AgentModelPolicy
from agentroster._values.signatures import annotated_as, signature_of
from agentroster.errors import InvalidDefinition
from agentroster.sources.manifests import AgentManifest
from agentroster.sources.scan import Scanned

Builder = Callable[[AgentManifest, Registry], Any]


def agent_source(scanned: Scanned, manifest: AgentManifest, builder: Builder | None, registry: Registry) -> Any:
    code, models = scanned.code, manifest.models
    policy = AgentModelPolicy(default_model=models[0], fallback_models=models[1:]) if models else None

    def build(**kwargs: Any) -> Any:
        if code is None and builder is None:
            raise InvalidDefinition(f'agent "{manifest.id}" is only a manifest. Give AgentFolder a builder=...')
        if policy:
            registry.models.check(policy)
        if code is not None:
            return _call(code.factory(), registry, kwargs)
        assert builder is not None
        return builder(manifest.model_copy(deep=True), registry, **kwargs)

    options: dict[str, Any] = {
        "display_name": manifest.name,
        "description": manifest.description or None,
        "hidden": manifest.hidden,
        "dependencies": [f"tool:{name}" for name in manifest.tools],
        "model_policy": policy,
        "conversation_starters": manifest.conversation_starters,
        "models": models,
        "tools": manifest.tools,
        "agent_dir": scanned.folder,
        "origin": "custom_python" if code else "custom_manifest",
    }
    return Component(providers.Factory(build), **options)


def _call(factory: Callable[..., Any], registry: Registry, kwargs: dict[str, Any]) -> Any:
    signature = signature_of(factory)
    for parameter in signature.parameters.values() if signature else ():
        if parameter.name not in kwargs and (cls := annotated_as(parameter.annotation, [RunConfig, Registry])):
            kwargs[parameter.name] = registry if cls is Registry else registry.config
    return factory(**kwargs)


def known_tool_source(location: str, registry: Registry) -> Any:
    def load() -> Any:
        with within(None):
            tool = pkgutil.resolve_name(location)
        return _call(tool, registry, {}) if inspect.isclass(tool) else tool

    return Component(providers.Factory(load))
