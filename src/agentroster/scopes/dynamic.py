"""Dynamic components: names that a tenant's or a run's resolver accepts when they are asked for."""

from __future__ import annotations

from agentroster.components.ids import ComponentId
from agentroster.scopes.context import within
from agentroster.scopes.table import Table

MAX_ACCEPTED = 1000  # per scope; beyond it the oldest is forgotten, and asked for again if need be


def accept(id: ComponentId, table: Table) -> bool:
    """Offer an unregistered id to the resolvers, outermost first. Returns whether one took it."""
    for scope in table.resolvers(id):
        app, layer = scope.owner, scope.own()
        assert layer.resolver is not None
        with within(scope):  # the answer is kept for the whole scope, so it must not see more than that
            source = layer.resolver(id)
        if source is None:
            continue
        definition = app.define(id, source, scope)
        with app.lock:
            layer.accepted.setdefault(id, definition)
            if overflows := len(layer.accepted) > MAX_ACCEPTED:
                layer.accepted.pop(next(iter(layer.accepted))).retired = True
            scope.changed()
        if overflows:
            app.reaper.sweep()
        return True
    return False
