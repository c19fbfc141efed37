"""`registry.usage`: what has been spent, how the budgets stand, and costs that are no model's."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Literal

from agentroster._app.app import App
from agentroster._gate.accounts import Account
from agentroster._scopes.position import locate
from agentroster._scopes.scope import Scope
from agentroster._scopes.spans import current_span
from agentroster._system.loops import Steps, block_on, is_on_a_loop, wait_on
from agentroster._values.budgets import Budget, dollars
from agentroster._values.ids import ComponentId
from agentroster._values.limits import SetBy
from agentroster.errors import InvalidDefinition, LedgerUnavailable, ScopeError
from agentroster.models.spending import GROUPS, Group, LedgerStore, Query, Spend


@dataclass(frozen=True, kw_only=True)
class BudgetState:
    """How a budget stands in its present period. `limit`, `spent` and `held` are in its `unit`."""

    budget: Budget
    set_by: SetBy
    user: str | None
    """Whose share it is, of a budget by user."""
    unit: Literal["usd", "tokens"]
    limit: Decimal
    spent: Decimal
    held: Decimal
    """The worst cases of the requests that are under way."""
    period: str
    """The day, as in `2027-01-31`, or the month, as in `2027-01`."""
    renews: datetime


class UsageView:
    """`registry.usage`. Each method raises `LedgerUnavailable` if the registry has no ledger.

    Those that read raise it too if the database fails, and each has a twin for sync code, such as `report_sync`.
    """

    def __init__(self, app: App, bound: Scope | None) -> None:
        self._app, self._bound = app, bound

    @property
    def has_ledger(self) -> bool:
        """Whether the registry was given a ledger."""
        return self._app.ledger is not None

    async def report(
        self,
        *,
        since: date | None = None,
        until: date | None = None,
        by: Group | Iterable[Group] = (),
        tenant: str | None = None,
        user: str | None = None,
    ) -> list[Spend]:
        """What all workers have recorded, with a line for each combination of the values of `by`, in their order.

            for line in await registry.usage.report(since=date(2027, 1, 1), by=("tenant", "model")):
                print(line.tenant, line.model, line.cost)

        `by` takes `day`, `tenant`, `user`, `model`, `component`, `agent`, `version`, `releases` and `run`. Without
        it there is one line, or none if nothing was recorded. `since` is included and `until` is not. Each is a
        `datetime` with a time zone, or a `date` for its start in UTC. `tenant` and `user` keep only their rows.

        Inside a run it covers that run's tenant alone, with all its users, and naming another raises `ScopeError`.
        Outside any run, or through `registry.root`, it covers every tenant.
        """
        return await wait_on(self._report(since, until, by, tenant, user))

    def report_sync(
        self,
        *,
        since: date | None = None,
        until: date | None = None,
        by: Group | Iterable[Group] = (),
        tenant: str | None = None,
        user: str | None = None,
    ) -> list[Spend]:
        """Like `report`, but it blocks."""
        return block_on(self._report(since, until, by, tenant, user))

    async def budgets(self, *, user: str | None = None) -> list[BudgetState]:
        """How each budget stands that applies to the current run. Those by user are for `user`, or else the run's."""
        return await wait_on(self._budgets(user))

    def budgets_sync(self, *, user: str | None = None) -> list[BudgetState]:
        """Like `budgets`, but it blocks."""
        return block_on(self._budgets(user))

    async def acharge(self, usd: Decimal | str | float, *, estimated: bool = False) -> None:
        """Record a cost that is no model's, such as a paid search, for the current run and the tool that calls this.

            await registry.usage.acharge("0.005")

        It counts against budgets in dollars, so it can make them refuse later requests to models. It is never refused
        itself, as the money has been spent. The event `usage.charged` adds it to the run's cost. Raises
        `InvalidDefinition` unless `usd` is an amount of at least 0.
        """
        await wait_on(self._charge(usd, estimated))

    def charge(self, usd: Decimal | str | float, *, estimated: bool = False) -> None:
        """Like `acharge`, for a sync tool. On an event loop it does not wait for the row to be written."""
        steps = self._charge(usd, estimated, can_wait=not is_on_a_loop())
        block_on(steps)

    def _report(
        self, since: date | None, until: date | None, by: Group | Iterable[Group], tenant: str | None, user: str | None
    ) -> Steps[list[Spend]]:
        scope = locate(self._app, self._bound, "a usage report", needs_run=False).tie()
        query = query_of(since, until, by, tenant, user)
        if scope.keeper is not self._app:
            scope.check_open()
            own = scope.tenant.id if scope.tenant else None
            if tenant not in (None, own):
                raise ScopeError(f"a report {scope.label} cannot show another tenant. Use registry.root.usage")
            query = query._replace(only={**query.only, "tenant": own})
        return self._ledger().report(query)

    def _budgets(self, user: str | None) -> Steps[list[BudgetState]]:
        _check_name("user", user)
        scope = locate(self._app, self._bound, "the state of the budgets").tie()
        scope.check_open()
        account = Account(self._app, scope, user)
        standings = yield from self._ledger().standings(account.charge(None), list(account.budgets))
        states = []
        for allowance, spent, held in standings:
            budget, set_by = account.budgets[allowance]
            state = BudgetState(
                budget=budget,
                set_by=set_by,
                user=allowance.user,
                unit=allowance.unit,
                limit=allowance.limit,
                spent=spent,
                held=held,
                period=allowance.period,
                renews=account.renewal_of(budget),
            )
            states.append(state)
        return states

    def _charge(self, usd: object, estimated: bool, *, can_wait: bool = True) -> Steps[None]:
        cost, scope = dollars(usd), locate(self._app, self._bound, "an account to charge").tie()
        account, span = Account(self._app, scope), current_span(scope.keeper)
        component = ComponentId(span.component) if span else None
        charge = account.charge(component, cost=cost, charged=cost, estimated=bool(estimated))
        written = self._ledger().record(charge, list(account.budgets) if can_wait else ())
        self._app.reporter.emit(scope, "usage.charged", component, {"cost": cost, "estimated": charge.estimated})
        if can_wait:
            account.warn_of((yield from written))

    def _ledger(self) -> LedgerStore:
        if self._app.ledger is None:
            raise LedgerUnavailable(
                'the registry has no ledger. Give it one: Registry(ledger=Ledger("sqlite:///usage.db"))'
            )
        return self._app.ledger


def query_of(
    since: date | None, until: date | None, by: Group | Iterable[Group], tenant: str | None, user: str | None
) -> Query:
    groups = [by] if isinstance(by, str) or not isinstance(by, Iterable) else list(by)
    for group in groups:
        if group not in GROUPS:
            raise InvalidDefinition(f"a report cannot be grouped by {group!r}, only by {', '.join(GROUPS)}")
    only: dict[Literal["tenant", "user"], str | None] = {"tenant": tenant, "user": user}
    for name, value in only.items():
        _check_name(name, value)
    return Query(
        by=tuple(dict.fromkeys(groups)),
        since=_moment("since", since),
        until=_moment("until", until),
        only={name: value for name, value in only.items() if value is not None},
    )


def _check_name(name: str, value: object) -> None:
    if not isinstance(value, str | None):
        raise InvalidDefinition(f"{name} must be a string, not {type(value).__name__}")


def _moment(name: str, given: object) -> datetime | None:
    if given is None:
        return None
    if not isinstance(given, date):
        raise InvalidDefinition(f"{name} is a date or a datetime, not a {type(given).__name__}")
    if not isinstance(given, datetime):
        return datetime.combine(given, time(), UTC)
    if given.utcoffset() is None:
        raise InvalidDefinition(f"{name} needs a time zone, as in datetime(2027, 1, 1, tzinfo=UTC)")
    try:
        return given.astimezone(UTC)
    except OverflowError:
        raise InvalidDefinition(f"{name} is out of range") from None
