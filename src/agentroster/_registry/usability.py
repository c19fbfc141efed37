"""For `validate`: components that their kind cannot use, and releases that name no version."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from numbers import Number
from typing import Any

from dependency_injector.providers import ConfigurationOption

from agentroster._names.layers import Definition
from agentroster._names.recipes import NOTHING
from agentroster._names.search import keys_at
from agentroster._names.tables import Table
from agentroster._scopes.scope import Scope
from agentroster._values.foreign import converter_for
from agentroster._values.ids import ADDITIVE
from agentroster._values.releases import as_percent
from agentroster.errors import ComponentNotFound, InvalidDefinition, RegistryError, TypeMismatch

_PARAMETERS = {"middleware": ("call", "next"), "listener": ("event",)}
_DATA = (Number, type(None), bytes)


def unusable(definition: Definition) -> TypeMismatch | None:
    """What is wrong with a plain object. What a factory gives is not known until it has run."""
    id, value = definition.id, definition.value
    if value is NOTHING:
        return None
    if need := _unmet_need(id.kind, value):
        return TypeMismatch(f"{id.label} has the type {type(value).__name__}, but it must be {need}", id=id)
    if id.kind in _PARAMETERS and not _takes(value, len(_PARAMETERS[id.kind])):
        return TypeMismatch(f"{id.label} cannot be called as fn({', '.join(_PARAMETERS[id.kind])})", id=id)
    return None


def _unmet_need(kind: str, value: Any) -> str | None:
    """An app may `get` an agent, a graph or a model and run it itself, so of those only mere data is refused."""
    if kind == "prompt" and not isinstance(value, str):
        return "text. Register a function that writes it with register_factory"
    if kind == "tool" and not (callable(value) or converter_for(value)):
        return "a function, a callable object or a framework's tool"
    if kind in _PARAMETERS and not callable(value):
        return "callable"
    if kind in ("agent", "graph") and isinstance(value, (*_DATA, str)):
        return "something that can be run"
    if kind == "model" and isinstance(value, _DATA):
        return "a model, or its name"
    return None


def _takes(fn: Any, count: int) -> bool:
    try:
        inspect.signature(fn, follow_wrapped=False).bind(*range(count))
    except ValueError:  # it has no signature to read
        return True
    except TypeError:
        return False
    return True


def release_problems(release: Definition, table: Table, scope: Scope) -> Iterator[RegistryError]:
    id, given = release.id, release.release
    assert given is not None
    meant = table.follow(id)[-1]
    layers = keys_at([release.layer] if id.kind in ADDITIVE else table.layers, meant.key)
    known = sorted({each.id.version or "" for layer, keys in layers.items() for each in layer.suppliers(keys)} - {""})
    where = "in its own layer" if id.kind in ADDITIVE else scope.label
    for version in filter(None, (given.version, given.canary)):
        if version not in known and not table.resolvers(meant.at(version)):
            yield ComponentNotFound(
                f'the release of {id.label} names version "{version}", which is not registered {where}. '
                f"Its versions: {', '.join(known) or 'none'}",
                id=id.at(version),
            )
    # Any other provider is the app's code, which `validate` does not run.
    if isinstance(given.percent, ConfigurationOption) and (answer := given.percent()) is not None:
        try:
            as_percent(answer)
        except InvalidDefinition as error:
            yield InvalidDefinition(f"in the release of {id.label}, {error}")
