"""What one tenant brings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

from agentroster._values.frozen import EMPTY, FrozenDict
from agentroster._values.ids import ComponentId
from agentroster._values.settings import TenantOptions, split_options


class Tenant:
    """A tenant's own components, its settings, and the filters on what it inherits from the app.

        Tenant(credentials={"key": "acme-key"}, deny={"tools": ["refund"]}, max_concurrency=4)

    It takes sources by kind, `allow` and `deny` lists, a `resolver` for names that are not registered, a `model_policy`
    and a `catalog`. Its `limits` and `approve` lists apply beside the app's. Its `tags`, `metadata`, `configurable`,
    `max_concurrency` and `recursion_limit` go into each of its runs' `RunConfig`. The arguments are copied, so changing
    a dict afterwards changes nothing here.

    Raises `TypeError` for an unknown keyword, `InvalidName` for a bad name, and `InvalidDefinition` for a bad value.

    A `resolver`, here or on a run, is a sync function from an unregistered `ComponentId` to a source, or to `None` to
    refuse it. `allow` and `deny` apply first, then the tenant's resolver, then the run's. Up to 1,000 accepted names
    are kept for the resolver's scope, so a tenant's sees no run or user. `list()` does not show them.
    """

    __slots__ = ("settings", "sources")

    def __init__(self, **options: Unpack[TenantOptions]) -> None:
        settings, sources = split_options("Tenant", options, TenantOptions)
        self.settings: Mapping[str, Any] = FrozenDict(settings) if settings else EMPTY
        self.sources: Mapping[ComponentId, Any] = FrozenDict(sources)

    def __repr__(self) -> str:
        # Names only: both the sources and `configurable` may be secrets.
        return f"<Tenant with {', '.join([*self.sources, *self.settings]) or 'nothing of its own'}>"
