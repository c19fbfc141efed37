"""The captive check over a whole application: the outermost container, and all that is wired to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from dependency_injector import containers, providers

from agentroster._providers.captive import secure
from agentroster._providers.graph import Handle
from agentroster._providers.link import Link
from agentroster._providers.refs import Anchor
from agentroster._system.di_changes import DI_CHANGES


def outermost(container: Any) -> Any:
    while isinstance(above := getattr(container.parent, "parent", None), containers.DynamicContainer):
        container = above
    return container


def nested(container: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The container and those in it, each with the prefix of its providers' names."""
    yield prefix, container
    for name, provider in container.providers.items():
        if isinstance(provider, providers.Container):
            yield from nested(provider.container, f"{prefix}{name}.")


class Watch:
    """DI tells nobody when a provider is added or overridden, so each run starts with a quick look."""

    def __init__(self, container: Any, link: Link, changed: Callable[[], None]) -> None:
        self._container = container
        self._link = link
        self._changed = changed
        self._states: list[tuple[Any, Any, Any]] = []
        self._checked_at: float = -1
        self._linked: object = None  # until the first check, and whenever the container says that it has changed
        self._tables: list[dict[str, Any]] = []
        self._copies: list[dict[str, Any]] = []

    def outdate(self) -> None:
        self._linked = None

    def look(self) -> None:
        """Call `changed` unless all is as at the last check."""
        if (count := DI_CHANGES.count) != self._checked_at:
            for provider, overriding, overrides in self._states:
                if provider.last_overriding is not overriding or provider.overrides is not overrides:
                    return self._changed()
            self._checked_at = count
        if self._linked is not self._link.overrides or (self._tables and self._tables != self._copies):
            self._changed()
        return None

    def check(self) -> None:
        """Guard every singleton, and raise if one is captive."""
        tables, named, names = [], [], {}
        tops = [outermost(self._container), *map(_container_of, self._link.overrides)]
        for number, top in enumerate(tops):  # grows as it goes: a `Dependency` elsewhere may stand for one of ours
            for prefix, container in nested(top) if top and top not in tops[:number] else ():
                tables.append(container.providers)
                for name, provider in container.providers.items():
                    names[id(provider)] = prefix + name
                    named.append(provider)
                    tops += map(_container_of, provider.overrides)
        secure(named, names)
        options = self._container.registry_options  # read once, so not worth watching
        watched = (p for p in named if not isinstance(p, Anchor | Handle) and p is not options)
        self._linked = self._link.overrides
        self._tables = [table for table in tables if table is not self._container.providers]  # which calls `outdate`
        self._copies = [dict(table) for table in self._tables]
        self._states = [(provider, provider.last_overriding, provider.overrides) for provider in watched]


def _container_of(provider: Any) -> Any:
    while isinstance(provider, providers.Dependency | providers.DependenciesContainer):
        provider = provider.parent
    return outermost(provider) if isinstance(provider, containers.DynamicContainer) else None
