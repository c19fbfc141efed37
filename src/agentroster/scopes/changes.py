"""Changing an open scope's layer: adding, replacing and removing components, and renaming them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from agentroster.components.ids import ComponentId
from agentroster.errors import (
    ComponentNotFound,
    DependencyCycle,
    DuplicateComponent,
    RegistryLocked,
    ScopeError,
)
from agentroster.scopes.definition import Definition
from agentroster.scopes.layer import Layer
from agentroster.scopes.lookup import not_found
from agentroster.scopes.model_rules import refuse_label_clash
from agentroster.scopes.scope import Scope
from agentroster.scopes.table import Table


def add(definition: Definition, *, replace: bool) -> bool:
    """Put the definition in its scope's layer. Returns whether it replaced one there."""
    id, scope = definition.id, definition.scope
    with _changing(scope, id) as (layer, table):
        old = layer.exact(id.key, id.version)
        replaced = [old] if old and (old.required or (replace and not id.version)) else []
        _swap(scope, table, replaced, [definition])
    return bool(replaced)


def swap(scope: Scope, old: Sequence[Definition], new: Sequence[Definition]) -> None:
    """Take `old` out of the scope's layer and put `new` in: all of it, or nothing."""
    with _changing(scope, [*new, *old][0].id) as (_, table):
        _swap(scope, table, [definition for definition in old if not definition.retired], new)


def _swap(scope: Scope, table: Table, old: Sequence[Definition], new: Sequence[Definition]) -> None:
    layer, leaving = scope.own(), set(old)
    refuse_label_clash(scope.chain(), *(definition.id.key for definition in new))
    for id in (definition.id for definition in new):
        if (target := table.follow(id)[-1]) != id:
            raise DuplicateComponent(f'{id.label} is an alias of "{target.ref}". Register under that name')
        if (there := layer.exact(id.key, id.version)) and there not in leaving:
            fix = "A version is never replaced" if id.version else "To replace it, register it with replace=True"
            raise DuplicateComponent(f"{id.label} is already registered {scope.label}. {fix}")
    for definition in old:
        _retire(definition)
    for definition in new:
        layer.put(definition)
        if scope.run:
            scope.run.brought.append(definition.id)


def remove(scope: Scope, id: ComponentId) -> ComponentId:
    """Take an alias or a component out of the scope's own layer. Returns its full id."""
    with _changing(scope, id) as (layer, table):
        if layer.aliases.pop(id, None):
            return id
        if not (old := layer.pick([id.key], id.version)):
            if table.answer(id).definition is None:
                raise not_found(id, scope)
            raise ScopeError(f"{id.label} is inherited, so it cannot be removed here. Hide it with deny=...")
        _retire(old)
        return old.id


def alias(scope: Scope, old: ComponentId, new: ComponentId, reason: str) -> None:
    with _changing(scope, old) as (layer, table):
        refuse_label_clash(scope.chain(), old.key)
        path = table.follow(new)
        if any(old in (id, id.key) for id in path):
            raise DependencyCycle(f"the alias would make a loop: {' -> '.join([old, *path])}")
        if old in table.aliases():
            raise DuplicateComponent(f'{old.label} is already an alias of "{table.follow(old)[1].ref}"')
        if (shadowed := table.answer(old)).definition or shadowed.refused:
            raise DuplicateComponent(f"{old.label} is registered, and an alias would shadow it. Remove it first")
        if scope.run and table.answer(new).definition is None:  # only the app's may wait for its target
            raise ComponentNotFound(f"cannot make the alias: {not_found(new, scope)}")
        layer.aliases[old] = (new, reason)


def _retire(definition: Definition) -> None:
    definition.retired = True
    scope = definition.scope
    scope.own().drop(definition)
    if scope.run:
        scope.run.brought[:] = [id for id in scope.run.brought if id != definition.id]
    for run in [scope.root] if scope.root else scope.owner.reaper.open_runs:  # they may still hold it
        run.keep_credential(definition)


@contextmanager
def _changing(scope: Scope, id: ComponentId) -> Iterator[tuple[Layer, Table]]:
    app = scope.owner
    with app.lock:
        scope.check_open()
        if scope is app and app.locked:
            raise RegistryLocked(f"the registry is locked, so {id.label} cannot be changed in the app")
        yield scope.own(), Table(app, scope.chain(), ())
        scope.changed()
    if scope is app:
        app.reaper.sweep()
