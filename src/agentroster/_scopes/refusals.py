"""Telling operators what a run was refused. The run itself hears only that the component is not registered."""

from __future__ import annotations

from agentroster._scopes.scope import Scope
from agentroster._values.ids import ComponentId

_KIND = "registry.component_refused"


def report_refusal(id: ComponentId, scope: Scope) -> None:
    """Report it if a filter or a model policy hides `id` here. A run that only looks around is refused nothing."""
    if not scope.owner.bus.heard[_KIND] or scope.root is None or getattr(scope.root, "is_quiet", False):
        return
    if refused := scope.last_table().refusal(id):
        hidden, refusal = refused
        scope.owner.report(scope, _KIND, hidden.id, {**vars(refusal), "why": refusal.why})
