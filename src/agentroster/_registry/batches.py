"""Changing several components at once: all of them or none, with no lookup in between."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from agentroster._names.layers import Definition
from agentroster._providers.arguments import check_type
from agentroster._registry.registry import Registry
from agentroster._registry.view import announce
from agentroster._scopes import changes
from agentroster._values.ids import ComponentId


class Batches:
    """Writes to the layer that `register` would, and remembers which definitions there are its own."""

    def __init__(self, registry: Registry) -> None:
        check_type("registry", registry, Registry)
        self._scope = registry.tools._own("register")
        self.registry = registry._app.registry
        """The registry that follows the context, for factories."""
        self._own: dict[ComponentId, Definition] = {}

    def owns(self, id: ComponentId) -> bool:
        """Whether the layer's component under `id` came from `commit`."""
        return id in self._own and not self._own[id].retired

    def is_foreign(self, id: ComponentId) -> bool:
        """Whether someone else has the name, in any version or as an alias, here or in a layer outside."""
        with self._scope.owner.lock:
            for layer in (scope.own() for scope in self._scope.chain()):
                others = [d for d in layer.entries.get(id.key, ()) if d is not self._own.get(id)]
                if others or id in layer.aliases:
                    return True
        return False

    def sees(self, id: ComponentId) -> bool:
        """Whether a component is visible under `id` from this layer, fakes aside."""
        return self._scope.plain_table().answer(id).definition is not None

    def commit(self, sources: Mapping[ComponentId, Any], remove: Collection[ComponentId] = ()) -> None:
        """Add `sources`, in place of this batch's own earlier ones, and take out those of `remove` that it owns."""
        scope = self._scope
        new = [scope.owner.define(id, source, scope) for id, source in sources.items()]
        old = {id: self._own[id] for id in (*sources, *remove) if self.owns(id)}
        if not new and not old:
            return
        changes.swap(scope, list(old.values()), new)
        self._own = {id: d for id, d in self._own.items() if not d.retired} | {d.id: d for d in new}
        for id in sources:
            announce(scope, id, "replaced" if id in old else "registered")
        for id in old.keys() - sources.keys():
            announce(scope, id, "removed")
