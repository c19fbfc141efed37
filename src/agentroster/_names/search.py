"""Following one exact id through the layers, from the app inwards: who supplies it, and who hides it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from agentroster._names.layers import Definition, Layer
from agentroster._values.access import RENAMED_FROM, Refusal, refusal_of
from agentroster._values.ids import ADDITIVE, ComponentId

KeysAt = dict[Layer, list[str]]
"""For each layer, outermost first and the overrides last: a name, and then the former names that mean it there."""


class Search(NamedTuple):
    found: Definition | None
    shadowed: list[Definition]
    deciders: list[Layer]
    """The layers that supplied it, or hid what was supplied."""
    refuser: Layer | None
    """The layer whose filter hides the name, whether or not anything is registered under it."""
    refusal: Refusal | None
    hidden: Definition | None
    """What that filter hides."""


def keys_at(layers: Sequence[Layer], key: str) -> KeysAt:
    keys, found = [key], {}
    for layer in layers:
        for each in keys:  # grows as it goes, to take in chains
            keys += [
                old.key
                for old, (new, _) in layer.aliases.items()
                if new.key == each and not old.version and old.key not in keys
            ]
        found[layer] = list(keys)
    return found


def search(id: ComponentId, layers: KeysAt) -> Search:
    """An id without a version finds only an entry without one. Releases and overrides play no part here."""
    found = hidden = refuser = refusal = None
    shadowed: list[Definition] = []
    deciders: list[Layer] = []
    former: Sequence[str] = ()
    for layer, keys in layers.items():
        if layer.role == "override":
            break
        renamed_from = (found.options.get("extra") or {}).get(RENAMED_FROM, ()) if found and layer.deny else ()
        if refusal is None and (refusal := refused_by(layer, id, former, renamed_from)):
            deciders += [layer] if found else []
            found, hidden, refuser = None, found, layer
        former = keys[1:]
        # An unversioned entry stands for every version that its layer inherits, or a pin would get past it.
        own = layer.supplier(keys, id.version) or (layer.supplier(keys, None) if found else None)
        if own and not (found and id.kind in ADDITIVE and not found.required):
            shadowed += [found] if found else []
            found, hidden, refuser, refusal = own, None, None, None
            deciders.append(layer)
    return Search(found, shadowed, deciders, refuser, refusal, hidden)


def refused_by(
    layer: Layer, id: ComponentId, former_keys: Sequence[str], renamed_from: Sequence[str]
) -> Refusal | None:
    if not (layer.allow or layer.deny):
        return None
    return refusal_of(layer.role, layer.allow, layer.deny, id, former_keys, renamed_from)
