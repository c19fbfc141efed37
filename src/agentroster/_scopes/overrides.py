"""Overrides: a layer that beats all others, for one task or for everyone."""

from __future__ import annotations

from agentroster._names.layers import APP, Layer
from agentroster._names.model_rules import refuse_label_clash
from agentroster._scopes.context import get_current, set_current
from agentroster._scopes.entering import leave, stand_before
from agentroster._scopes.scope import OverrideScope, Scope
from agentroster._scopes.teardown import Teardown, unfinished
from agentroster._values.policies import ModelResolverPolicy
from agentroster._values.settings import Sources


def open_override(
    parent: Scope, sources: Sources, policy: ModelResolverPolicy | None, *, everywhere: bool
) -> OverrideScope:
    app, scope = parent.owner, OverrideScope(parent)
    scope.layer = layer = Layer("override", APP, app.lock, policies=[policy])  # it narrows no instance's scope
    for id, source in sources.items():
        layer.put(app.define(id, source, scope))
    with app.lock:
        refuse_label_clash([*parent.layers(), layer])
        if everywhere:
            app.everywhere.append(scope)
            app.outdate()
    if not everywhere:
        stand_before(scope, get_current())
        scope.token = set_current(scope)
    return scope


def end_override(scope: OverrideScope, error: BaseException | None) -> Teardown:
    """Returns the teardown of all that was built on its fakes."""
    app = scope.owner
    batch = Teardown(app)
    with app.lock:
        if not scope.closed:
            if scope in app.everywhere:
                app.everywhere.remove(scope)
            scope.seal()
            tied = dict(scope.tied)
            for instance, home in tied.items():
                home.drop(instance)
            for home in set(tied.values()):
                batch.take(home, error if home.run else None, lambda closer: closer.instance in tied)
            if any(not part.home.run for part in batch.parts):
                batch.after += unfinished(app.in_background)
    leave(scope)
    return batch
