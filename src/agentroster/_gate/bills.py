"""One model request's dealings with the ledger: a hold before it is sent, and a row when it has ended."""

from __future__ import annotations

from agentroster._app.app import App
from agentroster._gate.accounts import Account, BudgetInForce, budgets_in_force, now
from agentroster._gate.metering import Find
from agentroster._scopes.scope import Scope
from agentroster._system.loops import wait_on
from agentroster._values.budgets import is_an_amount
from agentroster._values.ids import ComponentId
from agentroster.errors import BudgetExceeded, LedgerUnavailable, LimitUnavailable, RegistryError
from agentroster.models.catalog import Found
from agentroster.models.spending import Charge, Hold, LedgerStore, Refusal, new_charge_id
from agentroster.models.usage import ModelRequest
from agentroster.models.worst_case import cap_of, has_rates_for, most_cost, most_tokens, usual_cost

_USUAL_OUTPUT = 1000
"""The tokens that are put down for a request without a cap, if its worker dies."""
_RETRY_SOON = 5.0


class Bill:
    """`open` it before the request is sent, and `settle` it whatever happens after that."""

    def __init__(
        self, app: App, scope: Scope, model: ComponentId, request: ModelRequest, context_window: int | None, find: Find
    ) -> None:
        self._app, self._scope, self._model, self._request = app, scope, model, request
        self._context_window, self._find = context_window, find
        self._account: Account | None = None
        self._hold: Hold | None = None
        self.is_sent = False

    async def open(self) -> None:
        """Raises `BudgetExceeded`, or `LimitUnavailable` if a budget cannot be checked."""
        ledger, scope = self._app.ledger, self._scope
        if ledger is None:
            if budgets := budgets_in_force(scope):
                fix = 'the registry has no ledger. Give it one: Registry(ledger=Ledger("sqlite:///usage.db"))'
                raise self._unchecked(budgets[0], fix)
            return
        self._account = account = Account(self._app, scope)
        try:
            ledger.check_backlog(account.tenant)
            if account.budgets:
                await self._take_hold(ledger, account)
        except LedgerUnavailable as error:
            if not account.budgets:
                message = f"{self._model.label} was not asked, as its use could not be recorded: {error}"
                raise LimitUnavailable(message, retry_after=_RETRY_SOON) from error
            raise self._unchecked(next(iter(account.budgets.values())), str(error), _RETRY_SOON) from error

    async def settle(self) -> None:
        """The row is on its way before the first `await`. Only the first call does anything."""
        ledger, account, hold = self._app.ledger, self._account, self._hold
        self._account = self._hold = None
        if ledger is None or account is None:
            return
        if self.is_sent:
            charge = self._charge(account, hold.estimate.id if hold else new_charge_id())
            account.warn_of(await wait_on(ledger.record(charge, list(account.budgets))))
        elif hold:
            ledger.release(hold)

    async def _take_hold(self, ledger: LedgerStore, account: Account) -> None:
        hold = self._worst_case(account)
        if refusal := await ledger.take_hold(hold, list(account.budgets)):
            raise self._exceeded(refusal, account)
        self._hold = hold

    def _worst_case(self, account: Account) -> Hold:
        request, found = self._request, self._look_up()
        for allowance, in_force in account.budgets.items():
            if allowance.unit == "usd" and not has_rates_for(request, found):
                raise self._unchecked(in_force, self._why_unpriced())
        window = self._context_window or (found.info.context_window if found else None)
        most = most_tokens(request, window, found.info.max_output_tokens if found else None)
        return Hold(self._estimate(account, found), sum(most), most_cost(found, account.time, *most))

    def _estimate(self, account: Account, found: Found | None) -> Charge:
        request, cap = self._request, cap_of(self._request)
        counts = {"input_tokens": request.prompt_tokens, "output_tokens": _USUAL_OUTPUT if cap is None else cap}
        charged = usual_cost(found, **counts)
        return account.charge(
            self._model,
            provider=request.provider,
            model_id=request.model_id,
            counts=counts,
            cost=charged if has_rates_for(request, found) else None,
            charged=charged,
            estimated=True,
        )

    def _charge(self, account: Account, id: str) -> Charge:
        usage = self._request.usage
        if usage.cost is not None and is_an_amount(usage.cost):  # a provider's own bill may be anything
            cost, charged = usage.cost, usage.cost
        else:  # as for audio, where only text has a price. That must not be a way round a budget
            tokens = (int(usage.tokens.get(unit, 0)) for unit in ("input_tokens", "output_tokens"))
            cost, charged = None, most_cost(self._look_up(), account.time, *tokens)
        return account.charge(
            self._model,
            id=id,
            provider=usage.provider,
            model_id=usage.model_id,
            counts=usage.tokens,
            cost=cost,
            charged=charged,
            estimated=usage.estimated,
        )

    def _look_up(self) -> Found | None:
        provider, model_id = self._request.provider, self._request.model_id
        try:
            return self._find(provider, model_id, quietly=True) if provider and model_id else None
        except RegistryError:  # a stale catalog, whose prices the app has said not to use
            return None

    def _why_unpriced(self) -> str:
        provider, model_id = self._request.provider, self._request.model_id
        if not (provider and model_id):
            return f"{self._model.label} has no price. Register it with its provider and model_id"
        entry = f"CatalogEntry(provider={provider!r}, model_id={model_id!r}, prices=Prices(input=..., output=...))"
        return f"{provider}/{model_id} has no price, or the catalog is stale. Add one to the catalog: {entry}"

    def _unchecked(self, in_force: BudgetInForce, why: str, retry_after: float | None = None) -> LimitUnavailable:
        budget, set_by = in_force
        message = f"{budget} cannot be checked {self._scope.label}: {why}"
        return LimitUnavailable(message, limit=budget, set_by=set_by, retry_after=retry_after)

    def _exceeded(self, refusal: Refusal, account: Account) -> BudgetExceeded:
        budget, set_by = account.budgets[refusal.allowance]
        if refusal.is_spent:
            renewal = account.renewal_of(budget)
            why = f"is spent {self._scope.label}, until {renewal:%Y-%m-%d %H:%M} UTC"
            retry_after = max((renewal - now(self._app)).total_seconds(), 0)
        else:
            why = (
                f"is held {self._scope.label} by requests that are still under way. Each holds its worst case, "
                "so a lower cap on output lets more of them run at once"
            )
            retry_after = _RETRY_SOON
        return BudgetExceeded(f"{budget} {why}", limit=budget, set_by=set_by, retry_after=retry_after)
