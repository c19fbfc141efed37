"""For `validate`: what would make a scope's budgets refuse requests that they cannot check."""

from __future__ import annotations

from collections.abc import Iterator

from agentroster._gate.accounts import budgets_in_force
from agentroster._scopes.scope import Scope
from agentroster.errors import LimitUnavailable, RegistryError


def budget_problems(scope: Scope) -> Iterator[tuple[object, RegistryError]]:
    """Each with a key that is the same in every scope that has it."""
    budgets = budgets_in_force(scope)
    if not scope.owner.registry.usage.has_ledger:
        for budget, set_by in budgets:
            where = "in the app" if set_by == "app" else scope.label
            problem = f"every request to a model would be refused {where}: {budget} needs Registry(ledger=...)"
            yield problem, LimitUnavailable(problem, limit=budget, set_by=set_by)
    if in_dollars := next((each for each in budgets if each.budget.usd is not None), None):
        budget, set_by = in_dollars
        for label, name in _unpriced_models(scope):
            problem = f"{label} would be refused {scope.label}: {budget} needs a CatalogEntry with prices for {name}"
            yield (label, name, budget), LimitUnavailable(problem, limit=budget, set_by=set_by)


def _unpriced_models(scope: Scope) -> Iterator[tuple[str, str]]:
    """A model that was registered without its provider and id may know them itself, once it is built."""
    catalog = scope.owner.registry.catalog
    for lookup in scope.current_table().visible("model"):
        assert lookup.declared is not None
        provider, model_id = (lookup.declared.options.get(name) for name in ("provider", "model_id"))
        if provider and model_id:
            try:
                found = catalog.read(scope, provider, model_id, quietly=True)
            except RegistryError:  # a stale catalog, with which requests are refused too
                found = None
            if found is None or found.info.prices is None:
                yield lookup.declared.id.label, f"{provider}/{model_id}"
