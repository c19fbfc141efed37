"""What a tenant's layer gets of its plan's components."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from agentroster._names.renames import lists_admit
from agentroster._scopes.scope import AppScope
from agentroster._values.ids import ComponentId
from agentroster._values.plans import LATER_FILTERS
from agentroster._values.tenant import Tenant


def admitted_sources(app: AppScope, tenant: Tenant) -> Mapping[ComponentId, Any]:
    """A layer's filters spare its own components, so those of the plan that the tenant hides must stay out of it."""
    if not (filters := tenant.settings.get(LATER_FILTERS)):
        return tenant.sources
    table = app.plain_table()
    return {
        id: source
        for id, source in tenant.sources.items()
        if all(lists_admit(table, allow, deny, id) for allow, deny in filters.get(id, ()))
    }
