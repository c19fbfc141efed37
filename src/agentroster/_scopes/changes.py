"""Changing an open scope's layer: adding, replacing and removing components, and renaming them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from agentroster._names.layers import Definition, Layer
from agentroster._names.model_rules import refuse_label_clash
from agentroster._names.recipes import NOTHING
from agentroster._names.tables import EVERYTHING, LIST, Table
from agentroster._scopes import reaper
from agentroster._scopes.lookup import not_found
from agentroster._scopes.scope import Scope
from agentroster._values.ids import ComponentId
from agentroster.errors import (
    ComponentNotFound,
    DependencyCycle,
    DuplicateComponent,
    RegistryLocked,
    ScopeError,
)


def add(scope: Scope, definition: Definition, *, replace: bool) -> bool:
    """Put the definition in its scope's layer. Returns whether it replaced one there."""
    id = definition.id
    with _changing(scope, [id]) as (layer, table):
        old = layer.exact(id.key, id.version)
        replaced = [old] if old and (old.required or (replace and not id.version)) else []
        if old and replaced:
            definition.lifetime = definition.lifetime or old.lifetime
        _swap(scope, table, replaced, [definition])
    return bool(replaced)


def swap(scope: Scope, old: Sequence[Definition], new: Sequence[Definition]) -> None:
    """Take `old` out of the scope's layer and put `new` in: all of it, or nothing."""
    with _changing(scope, [definition.id for definition in (*new, *old)]) as (_, table):
        _swap(scope, table, [definition for definition in old if not definition.retired], new)


def _swap(scope: Scope, table: Table, old: Sequence[Definition], new: Sequence[Definition]) -> None:
    layer, leaving = scope.own(), set(old)
    refuse_label_clash(scope.layers(), *(definition.id.key for definition in new))
    for id in (definition.id for definition in new):
        if (target := table.follow(id)[-1]) != id:
            raise DuplicateComponent(f'{id.label} is an alias of "{target.ref}". Register under that name', id=id)
        if (there := layer.exact(id.key, id.version)) and there not in leaving:
            fix = "A version is never replaced" if id.version else "To replace it, register it with replace=True"
            raise DuplicateComponent(f"{id.label} is already registered {scope.label}. {fix}", id=id)
    for definition in new:
        layer.refuse_other_content(definition)
    for definition in old:
        _retire(scope, definition)
    for definition in new:
        layer.put(definition)


def remove(scope: Scope, id: ComponentId) -> ComponentId:
    """Take an alias or a component out of the scope's own layer. Returns its full id."""
    with _changing(scope, [id], renames=id in scope.own().aliases) as (layer, table):
        if layer.aliases.pop(id, None):
            return id
        if not (old := layer.pick([id.key], id.version)):
            if table.answer(id).definition is None:
                raise not_found(id, scope)
            raise ScopeError(f"{id.label} is inherited, so it cannot be removed here. Hide it with deny=...")
        _retire(scope, old)
        return old.id


def alias(scope: Scope, old: ComponentId, new: ComponentId, reason: str) -> None:
    with _changing(scope, [old], renames=True) as (layer, table):
        refuse_label_clash(scope.layers(), old.key)
        path = table.follow(new)
        if any(old in (id, id.key) for id in path):
            raise DependencyCycle(f"the alias would make a loop: {' -> '.join([old, *path])}", id=old, path=path)
        if old in table.aliases():
            raise DuplicateComponent(f'{old.label} is already an alias of "{table.follow(old)[1].ref}"', id=old)
        if (shadowed := table.answer(old)).definition or shadowed.refused:
            raise DuplicateComponent(
                f"{old.label} is registered, and an alias would shadow it. Remove it first", id=old
            )
        if scope.run and table.answer(new).definition is None:  # only the app's may wait for its target
            raise ComponentNotFound(f"cannot make the alias: {not_found(new, scope)}", id=new)
        layer.aliases[old] = (new, reason)


def _retire(scope: Scope, definition: Definition) -> None:
    definition.retired = definition.slot is None  # a slot's serves other runs too
    scope.own().drop(definition)
    if definition.id.kind == "credential" and (value := scope.value_of(definition)) is not NOTHING:
        for run in [scope.root] if scope.root else scope.owner.open_runs.copy():  # they may still hold it
            run.keep_secret(value)


@contextmanager
def _changing(scope: Scope, ids: Sequence[ComponentId], *, renames: bool = False) -> Iterator[tuple[Layer, Table]]:
    """Afterwards, retire what the change has outdated. An alias `renames`, which may concern any instance."""
    app = scope.owner
    with app.lock:
        scope.check_open()
        if scope is app and app.locked:
            raise RegistryLocked(f"the registry is locked, so {ids[0].label} cannot be changed in the app")
        yield scope.editable_layer(), scope.plain_table()
        scope.changed()
    if scope is app:
        keys = {EVERYTHING, *(id.key for id in ids), *(LIST + id.kind for id in ids)}
        reaper.sweep(app, None if renames else keys)
