"""Model policies as filters on the layers, so that `get`, `list`, `invoke` and `resolve` obey the same ones."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from agentroster.components.policies import as_name
from agentroster.errors import DuplicateComponent
from agentroster.scopes.definition import Definition

if TYPE_CHECKING:
    from agentroster.scopes.scope import Scope


def names_in(scopes: Iterable[Scope]) -> set[str]:
    """The names and aliases of models in those scopes' layers."""
    keys = (key for scope in scopes for key in (*scope.own().entries, *(old.key for old in scope.own().aliases)))
    return {key.removeprefix("model:") for key in keys if key.startswith("model:")}


def tags_of(model: Definition) -> set[str]:
    return set(filter(None, map(as_name, model.options.get("tags", ()))))


def provided_as(model: Definition) -> list[str]:
    """How a list can name the model by its provider: `provider/*` and `provider/model_id`."""
    if (provider := as_name(model.options.get("provider", ""))) is None:
        return []
    return list(filter(None, [f"{provider}/*", as_name(f"{provider}/{model.options.get('model_id', '')}")]))


def refusal(model: Definition, scopes: Sequence[Scope], keys_at: dict[Scope, list[str]]) -> tuple[Scope, str] | None:
    """The outermost scope whose policy refuses the model, and why.

    A policy's lists are read with the aliases (`keys_at`) and labels of its own scope and those outside
    it. So an inner scope cannot widen them, or slip out of them, by giving a word a new meaning.
    """
    labels: dict[str, Sequence[str]] = {}
    for depth, scope in enumerate(scopes):
        for policy in scope.own().policies:
            labels |= policy.labels
            name, *former = (key.removeprefix("model:") for key in keys_at[scope])
            own = {name, *former}
            labelled = [label for label, refs in labels.items() if any(ref.partition("@")[0] in own for ref in refs)]
            tags = tags_of(model) - labels.keys()
            tags -= names_in(scopes[: depth + 1]) if tags else set()  # a word is a name first, and a tag last
            if reason := policy.refusal(name, [*former, *labelled, *tags, *provided_as(model)]):
                return scope, reason
    return None


def refuse_label_clash(scopes: Sequence[Scope], *new_keys: str) -> None:
    labels = {label for scope in scopes if scope.layer for policy in scope.layer.policies for label in policy.labels}
    new = {key.removeprefix("model:") for key in new_keys if key.startswith("model:")}
    if labels and (clashes := labels & (names_in(scopes) | new)):
        raise DuplicateComponent(
            f'"{min(clashes)}" is both a label and the name or alias of a model. Rename one of them'
        )
