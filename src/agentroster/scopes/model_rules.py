"""Model policies as filters on the layers, so that `get`, `list`, `invoke` and `resolve` obey the same ones."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from agentroster.components.policies import as_name
from agentroster.errors import DuplicateComponent
from agentroster.models.catalog import synonyms
from agentroster.models.entries import key_of
from agentroster.scopes.definition import Definition

if TYPE_CHECKING:
    from agentroster.scopes.scope import Scope

_DATE = re.compile(r"[-@]\d{4}-?\d{2}-?\d{2}$")


def names_in(scopes: Iterable[Scope]) -> set[str]:
    """The names and aliases of models in those scopes' layers."""
    keys = (key for scope in scopes for key in (*scope.own().entries, *(old.key for old in scope.own().aliases)))
    return {key.removeprefix("model:") for key in keys if key.startswith("model:")}


def tags_of(model: Definition) -> set[str]:
    return set(filter(None, map(as_name, model.options.get("tags", ()))))


def provided_as(model: Definition) -> list[str]:
    """How a list can name the model by its provider: `provider/*` and `provider/model_id`."""
    return _spellings([model.options.get("provider", "")], [model.options.get("model_id", "")])


def _also_known_as(model: Definition, scopes: Sequence[Scope]) -> list[str]:
    """The same, by the provider's other names, by the catalog's aliases, and without a date at the end."""
    provider, model_id = key_of(model.options.get("provider", ""), model.options.get("model_id", ""))
    ids, loaded = {model_id, _DATE.sub("", model_id)}, scopes[0].owner.loaded_catalog
    for entries in (*(scope.own().catalog for scope in scopes), loaded.entries if loaded else {}):
        if entry := entries.get((provider, model_id)):
            ids |= {entry.model_id, *entry.aliases}
    return _spellings(synonyms(provider), ids)


def _spellings(providers: Iterable[str], model_ids: Collection[str]) -> list[str]:
    names = list(filter(None, map(as_name, providers)))
    exact = (as_name(f"{provider}/{model_id}") for provider in names for model_id in model_ids)
    return [*(f"{provider}/*" for provider in names), *filter(None, exact)]


def refusal(
    model: Definition, shadowed: Sequence[Definition], scopes: Sequence[Scope], keys_at: dict[Scope, list[str]]
) -> tuple[Scope, str] | None:
    """The outermost scope whose policy refuses the model, and why.

    A word denies the model in any meaning that it has. It allows the model only in its first meaning, by the
    aliases (`keys_at`), labels and tags of the policy's own scope and those outside it. So an inner scope
    cannot widen a list, or slip out of one, by giving a word a new meaning.
    """
    if not any(scope.own().policies for scope in scopes):
        return None
    # One that does not say what it is may be another client for the model whose name it has taken.
    same = [model] if "provider" in model.options else [model, *shadowed]
    suspect = {word for each in same for word in (*tags_of(each), *_also_known_as(each, scopes))}
    labels: dict[str, Sequence[str]] = {}
    for depth, scope in enumerate(scopes, 1):
        name, *former = (key.removeprefix("model:") for key in keys_at[scope])
        for policy in scope.own().policies:
            labels |= policy.labels
            if policy.denies([*(names := {name, *former, *suspect}), *_labels_of(names, labels)]):
                return scope, "denied"
            tags = tags_of(model) - labels.keys() if model.scope not in scopes[depth:] else set()
            tags -= names_in(scopes[:depth]) if tags else set()
            if not policy.allows(name, [*former, *_labels_of({name, *former}, labels), *tags, *provided_as(model)]):
                return scope, "not_allowed"
    return None


def _labels_of(names: set[str], labels: dict[str, Sequence[str]]) -> list[str]:
    return [label for label, refs in labels.items() if any(ref.partition("@")[0] in names for ref in refs)]


def refuse_label_clash(scopes: Sequence[Scope], *new_keys: str) -> None:
    labels = {label for scope in scopes if scope.layer for policy in scope.layer.policies for label in policy.labels}
    new = {key.removeprefix("model:") for key in new_keys if key.startswith("model:")}
    if labels and (clashes := labels & (names_in(scopes) | new)):
        raise DuplicateComponent(
            f'"{min(clashes)}" is both a label and the name or alias of a model. Rename one of them'
        )
