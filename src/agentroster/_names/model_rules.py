"""Model policies as filters on the layers, so that `get`, `list`, `invoke` and `resolve` obey the same ones."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

from agentroster._names.layers import Definition, Layer
from agentroster._values.policies import as_name
from agentroster.errors import DuplicateComponent
from agentroster.models.catalog import Entries, synonyms
from agentroster.models.entries import key_of

_DATE = re.compile(r"[-@]\d{4}-?\d{2}-?\d{2}$")


def names_in(layers: Iterable[Layer]) -> set[str]:
    """The names and aliases of models in those layers."""
    keys = (key for layer in layers for key in (*layer.entries, *(old.key for old in layer.aliases)))
    return {key.removeprefix("model:") for key in keys if key.startswith("model:")}


def tags_of(model: Definition) -> set[str]:
    return set(filter(None, map(as_name, model.options.get("tags", ()))))


def provided_as(model: Definition) -> list[str]:
    """How a list can name the model by its provider: `provider/*` and `provider/model_id`."""
    return _spellings([model.options.get("provider", "")], [model.options.get("model_id", "")])


def _also_known_as(model: Definition, catalogs: Iterable[Entries]) -> list[str]:
    """The same, by the provider's other names, by the catalog's aliases, and without a date at the end."""
    provider, model_id = key_of(model.options.get("provider", ""), model.options.get("model_id", ""))
    ids = {model_id, _DATE.sub("", model_id)}
    for entries in catalogs:
        if entry := entries.get((provider, model_id)):
            ids |= {entry.model_id, *entry.aliases}
    return _spellings(synonyms(provider), ids)


def _spellings(providers: Iterable[str], model_ids: Collection[str]) -> list[str]:
    names = list(filter(None, map(as_name, providers)))
    exact = (as_name(f"{provider}/{model_id}") for provider in names for model_id in model_ids)
    return [*(f"{provider}/*" for provider in names), *filter(None, exact)]


def refusal(
    model: Definition,
    shadowed: Sequence[Definition],
    layers: Sequence[Layer],
    keys_at: dict[Layer, list[str]],
    snapshot: Entries,
) -> tuple[Layer, str] | None:
    """The outermost layer whose policy refuses the model, and why.

    A word denies the model in any meaning that it has. It allows the model only in its first meaning, by the
    aliases (`keys_at`), labels and tags of the policy's own layer and those outside it. So an inner layer
    cannot widen a list, or slip out of one, by giving a word a new meaning.
    """
    if not any(layer.policies for layer in layers):
        return None
    # One that does not say what it is may be another client for the model whose name it has taken.
    same = [model] if "provider" in model.options else [model, *shadowed]
    catalogs = [*(layer.catalog for layer in layers), snapshot]
    suspect = {word for each in same for word in (*tags_of(each), *_also_known_as(each, catalogs))}
    labels: dict[str, Sequence[str]] = {}
    for depth, layer in enumerate(layers, 1):
        name, *former = (key.removeprefix("model:") for key in keys_at[layer])
        for policy in layer.policies:
            labels |= policy.labels
            if policy.denies([*(names := {name, *former, *suspect}), *_labels_of(names, labels)]):
                return layer, "denied"
            tags = tags_of(model) - labels.keys() if model.layer not in layers[depth:] else set()
            tags -= names_in(layers[:depth]) if tags else set()
            if not policy.allows(name, [*former, *_labels_of({name, *former}, labels), *tags, *provided_as(model)]):
                return layer, "not_allowed"
    return None


def _labels_of(names: set[str], labels: dict[str, Sequence[str]]) -> list[str]:
    return [label for label, refs in labels.items() if any(ref.partition("@")[0] in names for ref in refs)]


def refuse_label_clash(layers: Sequence[Layer], *new_keys: str) -> None:
    labels = {label for layer in layers for policy in layer.policies for label in policy.labels}
    new = {key.removeprefix("model:") for key in new_keys if key.startswith("model:")}
    if labels and (clashes := labels & (names_in(layers) | new)):
        raise DuplicateComponent(
            f'"{min(clashes)}" is both a label and the name or alias of a model. Rename one of them'
        )
