"""Refusing a lifetime on a source whose instances DI keeps by its own rules."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from dependency_injector import providers

from agentroster._providers.graph import CACHING, CONTEXT_LOCAL, AnyProvider, walk
from agentroster._providers.link import FollowsScope
from agentroster._values.ids import ComponentId
from agentroster.errors import InvalidDefinition

_LOCAL = (*CONTEXT_LOCAL, providers.ThreadLocalSingleton)
_FIX = "To have it built, make its source a providers.Factory"


def refuse_cached(id: ComponentId, source: Any, lifetime: str | None) -> None:
    """Raise unless the registry can decide how long the instances of `source` last."""
    if lifetime is None:
        return
    if not providers.is_provider(source) or type(source) is providers.Object:
        if lifetime != "app":
            raise InvalidDefinition(
                f"{id.label} is one object for everyone who sees it, "
                f'so it cannot have the lifetime "{lifetime}". {_FIX}'
            )
        return
    for provider in walk([source], _suppliers):
        if provider.last_overriding is not None:
            continue
        if isinstance(provider, _LOCAL):
            keeps = "one object for each thread or context"
        elif isinstance(provider, CACHING) and lifetime != "app":
            keeps = "one object for everyone who sees it"
        else:
            continue
        raise InvalidDefinition(
            f"{id.label} comes from a {type(provider).__name__}, which keeps {keeps}, "
            f'so it cannot have the lifetime "{lifetime}". {_FIX}'
        )


def is_kept_by_di(source: AnyProvider) -> bool:
    return any(isinstance(each, CACHING) and each.last_overriding is None for each in walk([source], _suppliers))


def _suppliers(provider: Any) -> Iterable[AnyProvider]:
    """The providers whose result, or a part of it, `provider` may return as its own."""
    if provider.last_overriding is not None:
        return [provider.last_overriding]
    if isinstance(provider, FollowsScope):
        return ()
    if isinstance(provider, providers.Selector | providers.Aggregate):
        return list(provider.providers.values())
    if isinstance(provider, providers.Dependency):
        return filter(providers.is_provider, [provider.default])
    if isinstance(provider, providers.ProvidedInstance | providers.AttributeGetter | providers.ItemGetter):
        return [provider.provides]  # type: ignore[list-item]
    if isinstance(provider, providers.Factory | providers.Callable) and providers.is_provider(provider.provides):
        target: Any = provider.provides
        if isinstance(target, providers.Aggregate) and provider.args:
            named = [other for key, other in target.providers.items() if key == provider.args[0]]
            return named or [target]
        return [target]
    return ()
