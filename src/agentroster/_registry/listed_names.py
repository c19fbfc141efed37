"""Names in lists that mean no component. A typo in `deny`, `approve` or a rate would leave the real tool unguarded."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import cached_property

from agentroster._scopes.scope import Scope
from agentroster._values.access import Patterns, covers
from agentroster._values.frozen import EMPTY
from agentroster._values.ids import KINDS, ComponentId
from agentroster._values.limits import Rate, patterns_of
from agentroster._values.plans import ALL_ALLOWED
from agentroster._values.settings import did_you_mean
from agentroster.errors import ComponentNotFound


def unknown_names(
    owner: Scope, scope: Scope, *, namespaces: bool = False
) -> Iterator[tuple[Hashable, ComponentNotFound]]:
    """Those in the lists of `owner`, the app or a tenant, that mean nothing in `scope`. Each comes with a key.

    With `namespaces`, also each `namespace/*` that covers nothing. That is for a registry that is running, since one
    that is only being validated has not connected to the servers which fill namespaces.
    """
    if scope.own().resolver:
        return
    known, tenant = _Known(scope), scope.tenant.id if scope.tenant else None
    for name, lists in _lists_of(owner):
        for view, patterns in lists.items():
            for pattern in patterns:
                problem = None
                if "*" not in pattern:
                    if not known.has(id := ComponentId(pattern, KINDS[view])):
                        hint = did_you_mean(id.ref, known.refs(id.kind))
                        message = f"{name} names {id.label} {owner.label}, which is not registered.{hint}"
                        problem = ComponentNotFound(message, id=id, tenant=tenant)
                elif namespaces and pattern != "*" and not known.fills(KINDS[view], pattern):
                    message = f'{name} names "{pattern}" {owner.label}, which covers none of the {view}.'
                    problem = ComponentNotFound(message, tenant=tenant)
                if problem:
                    yield (owner, name, view, pattern), problem


def _lists_of(owner: Scope) -> Iterator[tuple[str, Patterns]]:
    settings = owner.settings
    yield "allow", settings.get(ALL_ALLOWED) or settings.get("allow", EMPTY)
    yield "deny", settings.get("deny", EMPTY)
    yield "approve", settings.get("approve", EMPTY)
    for limit in settings.get("limits", ()):
        if isinstance(limit, Rate):
            yield "a rate", patterns_of(limit) or EMPTY


class _Known:
    """What a list can name in a scope, whether or not a filter hides it."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._table = scope, scope.plain_table()

    def has(self, id: ComponentId) -> bool:
        meant = self._table.follow(id)[-1]
        if not id.version and any(meant.key in layer.entries for layer in self._table.layers):
            return True  # without going through all components, as this is asked whenever a tenant loads
        return any(meant in (each, each.key) for each in self._ids)

    def fills(self, kind: str, pattern: str) -> bool:
        return any(covers([pattern], id.path) for id in (*self._ids, *self._table.aliases()) if id.kind == kind)

    def refs(self, kind: str) -> list[str]:
        return [id.ref for id in self._ids if id.kind == kind]

    @cached_property
    def _ids(self) -> list[ComponentId]:
        """With the tools that agents bring themselves, and what the tenant hides of its plan."""
        definitions, tenant = self._table.definitions(), self._scope.tenant
        native = [name for each in definitions for name in each.options.get("tools", ()) if "*" not in name]
        of_tenant = tenant.declared.sources if tenant else ()
        return [*(each.id for each in definitions), *(ComponentId(name, "tool") for name in native), *of_tenant]
