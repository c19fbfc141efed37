"""The limits and `approve` lists that apply in a scope: the app's, the tenant's and those of the runs around it."""

from __future__ import annotations

from agentroster._scopes.scope import Scope
from agentroster._values.limits import Limit, LimitInForce, SetBy


def limits_in_force(scope: Scope) -> tuple[LimitInForce, ...]:
    """The outermost first. Equal limits count the same calls, so each is given once."""
    of_app = scope.owner.settings.get("limits", ())
    of_tenant = scope.tenant.settings.get("limits", ()) if scope.tenant else ()
    of_runs = run.config.limits if (run := scope.run) else ()
    if not (of_app or of_tenant or of_runs):
        return ()
    setters: tuple[tuple[SetBy, tuple[Limit, ...]], ...] = (("app", of_app), ("tenant", of_tenant), ("run", of_runs))
    found: dict[Limit, LimitInForce] = {}
    for set_by, limits in setters:
        for limit in limits:
            found.setdefault(limit, LimitInForce(limit, set_by))
    return tuple(found.values())
