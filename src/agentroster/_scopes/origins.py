"""Which registered model an object is, when code inside an agent calls one that it got earlier."""

from __future__ import annotations

from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from agentroster._names.layers import Definition
from agentroster._scopes.scope import Scope


def note_model(definition: Definition, model: Any) -> None:
    """Remember, for as long as it lives, a model that no scope keeps."""
    with suppress(TypeError):  # a model's name is a string, which takes no weak reference
        definition.memo.setdefault("given", WeakValueDictionary())[id(model)] = model


def has_given(definition: Definition, model: Any, scope: Scope) -> bool:
    """Whether `model` is the definition's own object, or one that was built from it."""
    if definition.value is model or id(model) in definition.memo.get("given", ()):
        return True
    with scope.owner.lock:
        kept = [pair for home in scope.chain() for pair in home.cache.copy().items()]
        kept += [(each.node, each.value) for home in scope.chain() for each in home.instances()]
    return any(value is model and node.definition is definition for node, value in kept)
