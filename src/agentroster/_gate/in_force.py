"""The limits and `approve` lists that apply in a scope: the app's, the tenant's and those of the runs around it."""

from __future__ import annotations

from agentroster._names.renames import lists_admit
from agentroster._scopes.scope import RunScope, Scope
from agentroster._values.access import Patterns
from agentroster._values.frozen import EMPTY
from agentroster._values.ids import VIEWS, ComponentId
from agentroster._values.limits import Limit, LimitInForce, SetBy


def is_guarded(run: RunScope) -> bool:
    """Whether any limit or `approve` list applies. It is all that a call pays where none does."""
    config, tenant = run.config, run.tenant
    if run.owner.settings or config.limits or config.approve:
        return True
    return tenant is not None and ("limits" in tenant.settings or "approve" in tenant.settings)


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


def is_listed_for_approval(scope: Scope, id: ComponentId) -> bool:
    of_app = scope.owner.settings.get("approve")
    of_tenant = scope.tenant.settings.get("approve") if scope.tenant else None
    of_runs = run.config.approve if (run := scope.run) else None
    return any(lists_cover(lists, scope, id) for lists in (of_app, of_tenant, of_runs) if lists)


def lists_cover(lists: Patterns, scope: Scope, id: ComponentId) -> bool:
    """Whether they name the component by any name that it has or had, so that no renaming gets past them."""
    if not (patterns := lists.get(view := VIEWS[id.kind])):
        return False
    if id.version is None:  # it stands for every version that it replaces
        patterns = tuple(pattern.partition("@")[0] for pattern in patterns)
    return not lists_admit(scope.current_table(), EMPTY, {view: patterns}, id)
