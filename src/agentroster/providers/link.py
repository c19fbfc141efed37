"""How a provider finds its registry."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from agentroster.errors import ScopeError
from agentroster.scopes.app import AppScope
from agentroster.scopes.context import CURRENT, outward


class Link:
    """Providers start out on `UNBOUND`. Making a container deep-copies them, and the copies share one new link."""

    def __init__(self, connect: Callable[[], AppScope] | None = None) -> None:
        self.connect = connect
        self.overrides: tuple[Any, ...] = ()
        """The providers that have been overridden with one of its refs."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Link:
        return Link()

    def app(self, asked: str) -> AppScope:
        if self.connect:
            return self.connect()
        if self is UNBOUND:  # in a `Tenant` or a `register` call, it means the registry at work
            for frame in outward(CURRENT.get()):
                if frame.owner:
                    return frame.owner
        raise ScopeError(
            f"{asked} belongs to no registry. Declare it in a RegistryContainer, "
            "and call it on an instance of the container, not on the class"
        )


UNBOUND = Link()


class FollowsScope:
    """Marks a provider whose result depends on the current scope."""

    link: Link
    label: str
