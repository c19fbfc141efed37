"""From a source, in any of its forms, to a definition."""

from __future__ import annotations

from functools import partial
from typing import Any

from dependency_injector import providers

from agentroster._names.layers import Definition
from agentroster._names.recipes import NOTHING
from agentroster._providers.caching import is_kept_by_di, refuse_cached
from agentroster._providers.captive import secure
from agentroster._providers.recipe import Fillers, ProviderRecipe, takes_config
from agentroster._providers.refs import Ref
from agentroster._providers.sources import Component, Required
from agentroster._providers.versions import as_release, check_release, content_of
from agentroster._scopes.scope import Scope
from agentroster._values.descriptors import check_kind_takes
from agentroster._values.frozen import EMPTY
from agentroster._values.ids import ComponentId
from agentroster._values.tenant import Tenant
from agentroster.errors import InvalidDefinition


def check_source(id: ComponentId, source: Any) -> None:
    """Refuse options that the source or its kind cannot have."""
    if not isinstance(source, Component):
        check_release(id, source, EMPTY)
        return
    check_release(id, source.source, source.options)
    check_kind_takes(id, source.options)
    if _is_required(source.source):
        return
    lifetime, has_ttl, source = source.options.get("lifetime"), "ttl" in source.options, source.source
    refuse_cached(id, source, lifetime)
    if has_ttl and lifetime in (None, "call"):
        raise InvalidDefinition(f'{id.label} has a ttl, so it needs a lifetime that keeps it, such as "user" or "app"')
    if has_ttl and (not providers.is_provider(source) or type(source) is providers.Object or is_kept_by_di(source)):
        raise InvalidDefinition(f"{id.label} has a ttl, but cannot be built anew. Make its source a providers.Factory")
    if lifetime == "app" and takes_config(source):
        raise InvalidDefinition(
            f'{id.label} has the lifetime "app", but its factory takes a RunConfig, which belongs to one '
            'run. Give it the lifetime "run", "user" or "tenant", or read registry.config when it is called'
        )


def define(id: ComponentId, source: Any, scope: Scope, fillers: Fillers) -> Definition:
    """The definition of `source` in the scope's layer, which the caller then puts there."""
    check_source(id, source)
    layer, app = scope.editable_layer(), scope.owner
    source, options = (source.source, source.options) if isinstance(source, Component) else (source, EMPTY)
    if _is_required(source):
        return Definition(id, layer, options=options)
    if release := as_release(id, source, layer):
        return Definition(id, layer, release=release)
    content = partial(content_of, source, options) if id.version else None
    if not isinstance(source, providers.Provider):
        return Definition(id, layer, value=source, content=content, options=options)

    def compile() -> ProviderRecipe:
        # Each time, since an override may have brought in a new singleton.
        refuse_cached(id, source, options.get("lifetime"))
        secure([source], {})
        return ProviderRecipe(source, app, fillers)

    secure([source], {})
    return Definition(id, layer, compile=compile, content=content, options=options)


def _is_required(source: Any) -> bool:
    return source is NOTHING or source is Required or isinstance(source, Required)


def unchanged(old: Tenant, new: Tenant) -> bool:
    """Whether a reloaded tenant declares the same things. In doubt it has changed, which is the safe side."""
    return old is new or (_same(old.settings, new.settings) and _same(old.sources, new.sources))


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return list(a) == list(b) and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, providers.Provider):
        parts = _parts(a)
        return parts is not None and a.last_overriding is b.last_overriding is None and _same(parts, _parts(b))
    return (a == b) is True


def _parts(provider: Any) -> tuple[Any, ...] | None:
    """What tells two providers of one class apart, or `None` if that is not known for the class."""
    if isinstance(provider, Component):
        return provider.source, provider.options
    if isinstance(provider, Ref):
        return provider.request, provider.link
    if isinstance(provider, Required):
        return ()
    if type(provider) is providers.Factory:
        return provider.provides, provider.args, provider.kwargs, provider.attributes
    if type(provider) in (providers.Callable, providers.Coroutine):
        return provider.provides, provider.args, provider.kwargs
    return (provider.provides,) if type(provider) is providers.Object else None
