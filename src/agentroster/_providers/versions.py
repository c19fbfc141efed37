"""What a source says about versions: whether it is a release, and what its content is."""

from __future__ import annotations

import dataclasses
import hashlib
import weakref
from collections.abc import Mapping
from typing import Any

from dependency_injector import providers

from agentroster._names.layers import Layer
from agentroster._providers.refs import Ref
from agentroster._values.ids import ComponentId
from agentroster._values.releases import Release, as_percent
from agentroster.errors import InvalidDefinition

_SCALARS = (str, bytes, int, float, bool, type(None))


def check_release(id: ComponentId, source: Any, options: Mapping[str, Any]) -> None:
    if not isinstance(source, Release):
        return
    if id.version:
        raise InvalidDefinition(f'{id.label} is a version. Register its release as "{id.path}"')
    if options:
        raise InvalidDefinition(f"{id.label} is a release, which takes no options. Give {min(options)} to its versions")


def as_release(id: ComponentId, source: Any, layer: Layer) -> Release | None:
    """The release that `source` stands for in `layer`, if any."""
    if isinstance(source, Ref) and layer.role != "app" and not id.version:
        # The entry would stand for every inherited version, and so for the one that it refers to.
        if source.id.key == id.key and source.id.version:
            return Release(source.id.version)
    if not isinstance(source, Release):
        return None
    if layer.role in ("run", "override") and callable(source.percent):  # no later run would ask for it
        answer = source.percent()
        return dataclasses.replace(source, percent=0 if answer is None else as_percent(answer))
    return source


def provider_in(source: Any) -> Any:
    """The source itself, or a release's `percent`. Either may be a provider."""
    return source.percent if isinstance(source, Release) else source


def with_provider_copied(source: Any, memo: dict[int, Any]) -> Any:
    """A source with a copy of its provider, if it is or has one."""
    if not providers.is_provider(provider := provider_in(source)):
        return source
    copy = providers.deepcopy(provider, memo)
    return dataclasses.replace(source, percent=copy) if isinstance(source, Release) else copy


def content_of(source: Any, options: Mapping[str, Any]) -> object:
    """Equal for equal sources with equal options. Being `hidden` is no part of a version's content."""
    return _fingerprint([source, {name: value for name, value in options.items() if name != "hidden"}], ())


def _fingerprint(value: Any, path: tuple[int, ...]) -> object:
    """Data is hashed. An object is held weakly if it can be, and once it is gone, nothing equals it."""
    if type(value) in _SCALARS:
        return hashlib.sha256(ascii(value).encode()).digest()
    if id(value) in path:
        return path.index(id(value))
    if (parts := _parts(value)) is not None:
        return type(value), [_fingerprint(part, (*path, id(value))) for part in parts]
    if isinstance(value, str):  # an id, which equals its text
        return _fingerprint(str.__str__(value), path)
    try:
        return weakref.WeakMethod(value) if hasattr(value, "__func__") else weakref.ref(value)
    except TypeError:
        return value


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, dict):
        return [part for key in sorted(value, key=str) for part in (key, value[key])]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Ref):
        return [value.id, value.request.gives]
    if isinstance(value, providers.Factory | providers.Callable):
        return [value.provides, value.args, value.kwargs, getattr(value, "attributes", None)]
    if isinstance(value, providers.Object):
        return [value.provides]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return None
