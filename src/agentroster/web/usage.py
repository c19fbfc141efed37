"""What the caller's runs have cost, from the ledger, and how the versions of releases compare, from the event log."""

from __future__ import annotations

from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query
from pydantic import AwareDatetime, BaseModel

from agentroster import Registry
from agentroster.adapters import quiet_run
from agentroster.errors import InvalidDefinition, UnknownTenant
from agentroster.models.spending import Group, Spend
from agentroster.web.access import Access, audience_of
from agentroster.web.callers import Caller, Served, Tenants
from agentroster.web.paging import Paged

routes = APIRouter()

_Grouping = Literal["day", "tenant", "user", "model", "component", "agent", "version"]
_Moment = date | AwareDatetime | None


class BudgetStanding(BaseModel):
    """`limit`, `spent` and `held` are in its `unit`, for its present period."""

    tenant: str | None
    by_user: bool
    user: str | None
    unit: Literal["usd", "tokens"]
    per: str
    limit: Decimal
    spent: Decimal
    held: Decimal
    renews: datetime
    set_by: str


class VersionTotals(BaseModel):
    """The sums over the root runs that used a version and have ended."""

    id: str
    runs: int
    canary_runs: int | None
    """How many of them had it as a release's canary. Only operators are told."""
    failures: int
    seconds: float
    cost: Decimal
    cost_complete: bool


@routes.get("/usage")
async def usage(
    service: Served,
    caller: Caller,
    by: Annotated[list[_Grouping] | None, Query(max_length=10)] = None,
    since: _Moment = None,
    until: _Moment = None,
) -> Paged[Spend]:
    """A line for each combination of the values of `by`. `since` is included and `until` is not. Days are in UTC."""
    _require_bill(service.registry, caller)
    groups: list[Group] = [*(by or ())]
    # To the ledger `None` means any. To a caller who is no operator it means none, so those lines are picked out here.
    unset: list[Group] = ["tenant"] if caller.tenant is None and not caller.is_operator else []
    user = None if caller.all_users and not caller.is_operator else caller.user
    try:
        lines = await service.registry.usage.report(
            since=since, until=until, by=groups + unset, tenant=caller.tenant, user=user
        )
    except InvalidDefinition as error:
        raise HTTPException(422, str(error)) from None
    return Paged(items=[line for line in lines if all(getattr(line, name) is None for name in unset)], next=None)


@routes.get("/usage/budgets")
async def budgets(service: Served, caller: Caller, tenants: Tenants) -> Paged[BudgetStanding]:
    """How the budgets of the tenants in `of` stand, or else the caller's. A user sees only their own share."""
    _require_bill(service.registry, caller)
    found: list[BudgetStanding] = []
    for tenant in tenants:
        try:
            async with quiet_run(service.registry, tenant, caller.user) as view:
                states = await view.usage.budgets()
        except UnknownTenant:
            if len(tenants) == 1:
                raise
            continue  # the history may name one that has been deleted since
        found += [
            BudgetStanding(tenant=tenant, by_user=state.budget.by == "user", per=state.budget.per, **vars(state))
            for state in states
            if caller.is_operator or caller.all_users or state.budget.by == "user"
        ]
    return Paged(items=found, next=None)


@routes.get("/usage/versions")
async def versions(service: Served, caller: Caller) -> Paged[VersionTotals]:
    """For each version that a release chose, over the caller's runs that the event log holds."""
    tallies = (await service.mirror.runs()).by_version(audience_of(caller))
    totals = [
        VersionTotals(
            id=id,
            runs=tally.runs,
            canary_runs=tally.canary_runs if caller.is_operator else None,
            failures=tally.failures,
            seconds=tally.microseconds / 1e6,
            cost=tally.cost,
            cost_complete=not tally.unpriced,
        )
        for id, tally in sorted(tallies.items(), key=lambda item: item[0].order)
    ]
    return Paged(items=totals, next=None)


def _require_bill(registry: Registry, caller: Access) -> None:
    """What was spent without a user would pass for the tenant's bill, and a visitor who has none must not see that."""
    if not registry.usage.has_ledger:
        raise HTTPException(404, "the registry has no ledger")
    if caller.user is None and not (caller.is_operator or caller.all_users):
        raise HTTPException(403, "usage needs an Access with a user, or with all_users=True for the whole bill")
