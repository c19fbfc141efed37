"""Whose spending something is: the budgets that apply in a scope, and the rows that name it."""

from __future__ import annotations

import json
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from agentroster._app.app import App
from agentroster._gate.in_force import limits_in_force
from agentroster._scopes.scope import RunScope, Scope
from agentroster._values.budgets import Budget
from agentroster._values.ids import ComponentId
from agentroster._values.limits import SetBy
from agentroster.models.spending import Allowance, Charge, Standing


class BudgetInForce(NamedTuple):
    budget: Budget
    set_by: SetBy


class Account:
    """A scope's tenant and user at one moment, which decides the day and the month."""

    def __init__(self, app: App, scope: Scope, user: str | None = None) -> None:
        """`user` takes the place of the scope's."""
        self._app, self._scope = app, scope
        self.tenant = scope.tenant.id if scope.tenant else None
        self.user = scope.keeper.user if user is None else user
        self.time = now(app)
        self.budgets = {self._allowance(each.budget): each for each in budgets_in_force(scope)}

    def charge(self, component: str | None, **used: Any) -> Charge:
        run = self._scope.run
        config, agent = run.config if run else None, _agent_of(run)
        releases = {choice.id: choice.reason for choice in config.versions} if config else None
        return Charge(
            time=self.time,
            tenant=self.tenant,
            user=self.user,
            run_id=config.run_id if config else None,
            root_run_id=config.root_run_id if config else None,
            agent=agent.key if agent else None,
            version=agent.version if agent else None,
            releases=json.dumps(releases) if releases else None,
            component=component and str(component),
            **used,
        )

    def renewal_of(self, budget: Budget) -> datetime:
        """When its next period begins."""
        midnight = self.time.replace(hour=0, minute=0, second=0, microsecond=0)
        if budget.per == "day":
            return midnight + timedelta(days=1)
        return (midnight.replace(day=1) + timedelta(days=31)).replace(day=1)

    def warn_of(self, nearly_spent: Iterable[Standing]) -> None:
        for allowance, spent, _ in nearly_spent:
            budget, set_by = self.budgets[allowance]
            about = {"budget": str(budget), "set_by": set_by, "by": budget.by, "period": allowance.period}
            amounts = {"unit": allowance.unit, "limit": allowance.limit, "spent": spent}
            self._app.reporter.emit(self._scope, "budget.nearly_spent", None, about | amounts)

    def _allowance(self, budget: Budget) -> Allowance:
        day = self.time.date().isoformat()
        return Allowance(
            unit="tokens" if budget.usd is None else "usd",
            limit=Decimal(budget.usd or budget.tokens or 0),
            per=budget.per,
            period=day if budget.per == "day" else day[:7],
            by=budget.by,
            user=self.user if budget.by == "user" else None,
        )


def now(app: App) -> datetime:
    return app.bus.now().astimezone(UTC)


def budgets_in_force(scope: Scope) -> list[BudgetInForce]:
    return [BudgetInForce(limit, set_by) for limit, set_by in limits_in_force(scope) if isinstance(limit, Budget)]


def _agent_of(run: RunScope | None) -> ComponentId | None:
    """The innermost agent or, outside any, the innermost graph."""
    if run and run.agent:
        return run.agent
    while run is not None:
        if run.invocation:
            return run.invocation[0]
        run = run.up
    return None
