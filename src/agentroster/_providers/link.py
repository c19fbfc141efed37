"""How a provider finds its registry."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from dependency_injector import providers

from agentroster._scopes.build import Build
from agentroster._scopes.context import CURRENT, outward
from agentroster._scopes.scope import AppScope
from agentroster.errors import ScopeError


class Link:
    """Leads from a provider to the registry that it looks in.

    Every provider starts on `UNBOUND`, which is never connected, and means the registry of the current run or build.
    Making a container deep-copies its providers, and the copies share one new link, which the container connects to its
    registry. `connect` is a function because that registry is made on first use.
    """

    def __init__(self, connect: Callable[[], AppScope] | None = None) -> None:
        self.connect = connect
        self.overrides: tuple[Any, ...] = ()
        """The providers that have been overridden with one of its refs."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Link:
        # A provider that is copied alone keeps its registry. A container that is copied connects the link to its own.
        return Link(self.connect)

    def leads_to(self, app: AppScope) -> bool:
        """Whether a provider with this link looks in `app`, when it is part of one of the sources there."""
        return self.connect is None or self.connect() is app

    def app(self, asked: str) -> AppScope:
        if self.connect:
            return self.connect()
        # `UNBOUND` takes the registry of the current run or build. A copy that was never connected takes only a
        # build's, since it may be part of a container that no registry checks for captive singletons.
        for frame in outward(CURRENT.get()):
            if frame.owner and (self is UNBOUND or isinstance(frame, Build)):
                app: AppScope = frame.owner
                return app
        raise ScopeError(
            f"{asked} belongs to no registry. Declare it in a RegistryContainer, "
            "and call it on an instance of the container, not on the class"
        )


UNBOUND = Link()


class FollowsScope:
    """Marks a provider whose result depends on the current scope."""

    link: Link
    label: str


class HoldsSources:
    """Marks a provider that may keep its sources out of `related`, where DI's `Closing[...]` would find them."""

    link: Link

    def held(self) -> Iterator[providers.Provider[Any]]:
        """The sources that are providers."""
        raise NotImplementedError
