"""What one tenant brings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self, Unpack

from agentroster._values import tenant_data
from agentroster._values.frozen import EMPTY, FrozenDict
from agentroster._values.ids import ComponentId
from agentroster._values.plans import extend
from agentroster._values.settings import TenantOptions, split_options
from agentroster.errors import InvalidDefinition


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

    A tenant can extend a `plan`, which is another `Tenant`, and can only narrow what that permits. The filters, model
    policies, limits and `approve` lists of both apply, and the tenant's filters cover the plan's components too. Its
    own components replace the plan's of the same name, with all their versions and options, but no middleware or
    listener can be replaced. Its keys in `metadata` and `configurable`, and its entries in `catalog`, beat the plan's.
    Under a plan's limits, each tenant counts for itself.
    """

    __slots__ = ("settings", "sources")

    def __init__(self, *, plan: Tenant | None = None, **options: Unpack[TenantOptions]) -> None:
        settings, sources = split_options("Tenant", options, TenantOptions)
        if isinstance(plan, Tenant):
            settings, sources = extend(plan.settings, plan.sources, settings, sources)
        elif plan is not None:
            raise InvalidDefinition(f"a plan is a Tenant, not a {type(plan).__name__}")
        self.settings: Mapping[str, Any] = FrozenDict(settings) if settings else EMPTY
        self.sources: Mapping[ComponentId, Any] = FrozenDict(sources)

    @classmethod
    def from_data(cls, data: Mapping[str, Any], *, plans: Mapping[str, Tenant] = EMPTY) -> Self:
        """Read a tenant from JSON's values, such as a row of the app's own table. It never imports or runs anything.

            Tenant.from_data(
                {
                    "version": 1,
                    "plan": "pro",
                    "deny": {"tools": ["refund"]},
                    "limits": [{"kind": "budget", "usd": "50", "per": "month"}, {"kind": "rate", "rate": "10/minute"}],
                    "pins": {"agents": {"support": "1"}},
                    "prompts": {"greeting": "Be brief."},
                },
                plans={"pro": Tenant(approve={"tools": ["crm/*"]})},
            )

        `plan` is a name in `plans`. `pins` gives names their version, by kind. Each of `limits` has the `kind`
        `"budget"`, `"rate"` or `"concurrency"`, and the arguments of that class. `model_policy` has the arguments of
        `ModelResolverPolicy`. The other fields are as in `Tenant`: `allow`, `deny`, `approve`, `prompts`,
        `credentials`, `tags`, `metadata`, `configurable`, `max_concurrency` and `recursion_limit`. Any field may be
        left out or null. Data without a `version` is of version 1.

        Equal data and plans give a tenant that keeps its instances when it is reloaded.

        Raises `InvalidTenant`. To learn whether its names mean anything, use `registry.tenants.check`.
        """
        return cls(**tenant_data.options_of(data, plans))

    @staticmethod
    def data_schema() -> dict[str, Any]:
        """The JSON Schema of what `from_data` reads, for editors and forms. `from_data` also checks names and rates."""
        return tenant_data.schema()

    def __repr__(self) -> str:
        # Names only: both the sources and `configurable` may be secrets.
        settings = [name for name in self.settings if not name.startswith("_")]
        return f"<Tenant with {', '.join([*self.sources, *settings]) or 'nothing of its own'}>"
