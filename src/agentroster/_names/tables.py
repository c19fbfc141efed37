"""A table: what each name means under one set of layers, worked out once and remembered.

Scopes that add nothing share the table of the scope outside them, so a plain run starts warm.
"""

from __future__ import annotations

import builtins
from collections.abc import Hashable, Iterable, Sequence, Set
from itertools import takewhile
from typing import Any
from weakref import WeakValueDictionary

from agentroster._names import model_rules
from agentroster._names.layers import APP, TENANT, Definition, Layer
from agentroster._values.access import RENAMED_FROM, admits, denies
from agentroster._values.descriptors import Lifetime
from agentroster._values.ids import ADDITIVE, KINDS, VIEWS, ComponentId
from agentroster._values.policies import ModelResolverPolicy

# A question is a reference such as "tool:refund", or one of these.
LIST = "list "  # + a kind
AT_ROOT = "root "  # + a question, put to the app's own layer
MODEL_RULES = "model rules"  # the policies and the catalog
EVERYTHING = "everything"  # the same only under the very same layers

MAX_MISSES = 1024  # names may come from a model or a request, so odd ones are not remembered for ever

MAX_VARIANTS = 64

_NARROWEST_FIRST: list[Lifetime] = ["call", "run", "thread", "user", "tenant", "app"]
_NO_KINDS = frozenset[str]()


class Lookup:
    """A question with its answer. Equal lookups are one object, so sets of them compare quickly."""

    __slots__ = (
        "__weakref__", "aliased", "declared", "definition", "fakes", "keys", "level", "lifetime", "parts", "question",
        "refusal", "refused",
    )  # fmt: skip

    question: str
    definition: Definition | None
    """What supplies the instance."""
    declared: Definition | None
    """What describes it: the same, or the real component behind a fake."""
    lifetime: Lifetime
    """The definition's own or, if it states none, that of what it replaces."""
    level: int
    """That of the innermost layer which added, renamed or filtered what was asked for."""
    fakes: tuple[Layer, ...]
    """The overrides that did."""
    keys: tuple[str, ...]
    """The names, or the general question, whose change may change the answer."""
    parts: tuple[Lookup, ...]
    aliased: bool
    refused: Definition | None
    """The model that would have been found but for a policy."""
    refusal: tuple[str, str] | None
    """The role of that policy's layer, and the reason."""


class Names:
    """What all of one registry's tables have in common."""

    def __init__(self, lock: Any) -> None:
        self.lock = lock
        self.lookups: WeakValueDictionary[Hashable, Lookup] = WeakValueDictionary()
        self.nodes: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self.loaded_catalog: Any = None
        self.catalog_edition = 0


class Table:
    """What each name means under one set of layers, worked out on demand.

    A table never follows a change. It becomes `stale` instead, which empties `nodes`, and its scopes make a new one.
    """

    __slots__ = (
        "__weakref__", "_chain", "_misses", "answers", "base", "graph", "has_tenant", "inherited", "known", "layers",
        "memo", "names", "nodes", "overrides", "stale", "variants",
    )  # fmt: skip

    def __init__(self, names: Names, layers: Sequence[Layer], overrides: Iterable[Layer] = ()) -> None:
        """`layers` are the app's, the tenant's and the runs', outermost first. `overrides` has the oldest first."""
        self.names = names
        self.layers = layers
        self._chain = [layer for layer in layers if layer]
        self.has_tenant = any(layer.level == TENANT for layer in layers)
        self.overrides = tuple(overrides)
        self.base: Table | None = None
        self.inherited: Set[str] = _NO_KINDS  # those whose answers are the base's
        self._misses = 0
        self.answers: dict[str, Lookup] = {}
        self.known: set[Lookup] = set()
        self.memo: dict[str, Any] = {}  # for what the registry derives from these layers
        self.graph: dict[Definition, Any] = {}  # each definition's node
        self.nodes: dict[str, dict[str, Any]] = {}  # by kind and reference, those that `get` needs no more than
        self.variants: dict[Hashable, Table] = {}  # with a layer of slots on top, by its level and names
        self.stale = False

    def outdate(self) -> None:
        self.stale = True
        self.nodes.clear()
        for variant in self.variants.values():
            variant.outdate()
        self.variants = {}

    def add_variant(self, key: Hashable, slots: Layer) -> Table:
        """This table with `slots` on top, for all runs that bring those names. Call under the lock."""
        if len(self.variants) >= MAX_VARIANTS:
            self.variants.pop(next(iter(self.variants))).outdate()
        slots.is_shared = True
        variant = self.variants[key] = Table(self.names, [*self.layers, slots], self.overrides)
        variant.inherit(self, slots)
        return variant

    def lifetime_of(self, definition: Definition) -> Lifetime:
        if definition.lifetime or definition.id.kind not in VIEWS:  # an unnamed component replaces nothing
            return definition.lifetime or "call"
        lookup = self.answer(definition.id)
        return lookup.lifetime if lookup.definition is definition else "call"

    def answer(self, question: str) -> Lookup:
        if lookup := self.answers.get(question):
            return lookup
        with self.names.lock:
            lookup = self.answers[question] = self._work_out(question)
            self.known.add(lookup)
            if question != lookup.question or not (lookup.definition or lookup.parts):
                self._misses += 1
                if self._misses > MAX_MISSES:
                    self._misses, self.answers, self.known = 0, {}, set()
        return lookup

    def inherit(self, base: Table, layer: Layer) -> None:
        """This table is `base` plus `layer`. For the kinds that `layer` leaves alone, take the answers of `base`."""
        if not (layer.aliases or layer.resolver or layer.policies):
            touched = {key.partition(":")[0] for key in layer.entries}
            touched.update(KINDS[view] for view in (*layer.allow, *layer.deny))
            self.inherited = (base.inherited if base.base else VIEWS.keys()) - touched
            self.base = base.base or base

    def agrees(self, lookups: Set[Lookup]) -> bool:
        """Whether each of `lookups` would get the same answer here."""
        return lookups <= self.known or all(self.answer(x.question) is x for x in lookups)

    def visible(self, kind: str) -> list[Lookup]:
        return listed(self.answer(LIST + kind))

    def definitions(self) -> list[Definition]:
        """Every definition in the layers, outermost first, whether or not it is shadowed or filtered."""
        with self.names.lock:
            return [definition for layer in (*self._chain, *self.overrides) for definition in layer]

    def stack(self, kind: str) -> list[tuple[Definition, Definition]]:
        """All listeners or middleware, outermost first, each with what declares it: the real one, for a fake."""
        with self.names.lock:
            stack: list[tuple[Definition, Definition]] = []
            for layer in (*self._chain, *self.overrides):
                for key in [key for key in layer.entries if key.startswith(f"{kind}:")]:
                    own = layer.pick([key], None)
                    assert own is not None
                    if layer.role == "override" and any(real.id.key == key for _, real in stack):
                        stack = [(own if real.id.key == key else old, real) for old, real in stack]
                    else:
                        stack = [(old, real) for old, real in stack if not (old.required and real.id.key == key)]
                        stack.append((own, own))
            return stack

    def policies(self) -> list[ModelResolverPolicy]:
        return [policy for layer in (*self._chain, *self.overrides) for policy in layer.policies]

    def restricts_models(self) -> bool:
        lists = (each for layer in self._chain for each in (layer.allow, layer.deny))
        by_policy = any(p.allowed_models is not None or p.denied_models for p in self.policies())
        return by_policy or any("models" in each for each in lists)

    def resolvers(self, id: ComponentId) -> list[Layer]:
        """The layers whose resolver may supply an unregistered id: none, if any filter hides it."""
        layers = [layer for layer in self._chain if layer.resolver]
        if not layers or id.kind in ADDITIVE:
            return []
        return layers if self.admits(id) else []

    def admits(self, id: ComponentId, renamed_from: Sequence[str] = ()) -> bool:
        """Whether every layer's filter lets an unregistered id through."""
        former = [old.key for old in self.aliases() if self.follow(old)[-1].key == id.key]
        return all(_lets_through(layer, id, former, renamed_from) for layer in self._chain)

    def aliases(self) -> dict[ComponentId, tuple[ComponentId, str]]:
        with self.names.lock:
            return {old: new for layer in self._chain for old, new in layer.aliases.items()}

    def follow(self, id: ComponentId) -> list[ComponentId]:
        """`id`, and then each id that aliases lead it to."""
        path, aliases = [id], self.aliases()
        while step := aliases.get(id) or aliases.get(ComponentId(id.key)):
            new = step[0]
            keeps_version = id.version and not new.version and id not in aliases
            id = ComponentId(f"{new}@{id.version}") if keeps_version else new
            if id in path:  # possible when the app adds an alias that closes a loop with a run's
                break
            path.append(id)
        return path

    def _work_out(self, question: str) -> Lookup:
        if self.base and question.partition(":")[0] in self.inherited:
            return self.base.answer(question)
        if question.startswith(AT_ROOT):
            root = Table(self.names, self.layers[:1], self.overrides)
            return at_root(self.names, root.answer(question.removeprefix(AT_ROOT)))
        if question == EVERYTHING:
            editions = tuple(layer.edition for layer in self._chain)
            return _intern(self.names, question, layers=[*self._chain, *self.overrides], detail=editions)
        if question == MODEL_RULES:
            layers = [layer for layer in (*self._chain, *self.overrides) if layer.has_model_rules]
            # A layer's rules are fixed, all but the app's catalog.
            detail = self.names.catalog_edition, *(layer.serial for layer in layers)
            return _intern(self.names, question, layers=layers, detail=detail)
        if question.startswith(LIST):
            kind = question.removeprefix(LIST)
            ids = sorted({d.id for d in self.definitions() if d.id.kind == kind}, key=lambda id: id.order)
            return _intern(self.names, question, parts=tuple(self.answer(str(id)) for id in ids))
        return self._find(ComponentId(question))

    def _find(self, asked: ComponentId) -> Lookup:
        *renamed, id = self.follow(asked)
        deciders = [s for s in self._chain if any(old.key == a.key for a in s.aliases for old in renamed)]
        found: Definition | None = None
        refuser = None  # the layer whose filter hides the name
        keys = [id.key]  # the name, and the former names that mean it so far
        keys_at, shadowed = {}, []
        for layer in self._chain:
            renamed_from = (found.options.get("extra") or {}).get(RENAMED_FROM, ()) if found and layer.deny else ()
            if refuser is None and not _lets_through(layer, id, keys[1:], renamed_from):
                deciders += [layer] if found else []
                found, refuser = None, layer
            for key in keys:  # grows as it goes, to take in chains
                keys += [
                    old.key
                    for old, (new, _) in layer.aliases.items()
                    if new.key == key and not old.version and old.key not in keys
                ]
            keys_at[layer] = list(keys)
            # An unversioned entry stands for every version that its layer inherits, or a pin would get past it.
            own = layer.pick(keys, id.version) or (layer.unversioned(keys) if found else None)
            if own and not (found and id.kind in ADDITIVE and not found.required):
                shadowed += [found] if found else []
                found, refuser = own, None
                deciders.append(layer)
        if found is None and (resolvers := self.resolvers(id)):
            deciders += resolvers
            found = next(filter(None, (layer.accepted.get(id) for layer in resolvers)), None)
        fakes = (s.pick(keys, id.version) or s.pick(keys, None) for s in reversed(self.overrides))
        fake = next(filter(None, fakes), None)
        if fake and refuser:
            fake = None
            deciders.append(refuser)
        watched = tuple(each.key for each in (*renamed, id))
        if id.kind == "model" and (model := found or fake):
            keys_at |= dict.fromkeys(self.overrides, keys)
            snapshot = self.names.loaded_catalog.entries if self.names.loaded_catalog else {}
            if refusal := model_rules.refusal(model, shadowed, [*self._chain, *self.overrides], keys_at, snapshot):
                by, reason = refusal
                layers, detail = [by, model.layer, *deciders], (builtins.id(model), by.role, reason)
                lookup = _intern(self.names, str(asked), layers=layers, keys=watched, detail=detail)
                lookup.refused, lookup.refusal = model, (by.role, reason)
                return lookup
        return _intern(
            self.names,
            str(asked),
            fake or found,
            found or fake,
            [*deciders, fake.layer] if fake else deciders,
            lifetime=self._lifetime(fake or found, keys),
            keys=watched,
            aliased=bool(renamed),
        )

    def _lifetime(self, definition: Definition | None, keys: Sequence[str]) -> Lifetime:
        """A replacement may stand for several versions, so it takes the narrowest of their lifetimes."""
        if definition is None or definition.lifetime or definition.compile is None:
            return (definition and definition.lifetime) or "call"
        outer = takewhile(lambda layer: layer is not definition.layer, (*self._chain, *self.overrides))
        for layer in reversed(list(outer)):
            replaced = [each for key in keys for each in layer.entries.get(key, ())]
            if any(each.lifetime for each in replaced):
                lifetimes = (each.lifetime or "call" for each in replaced if each.lifetime or each.compile)
                return min(lifetimes, key=_NARROWEST_FIRST.index)
        return "call"


def listed(listing: Lookup) -> list[Lookup]:
    """One lookup for each component that a `LIST` question finds, in the order of their ids."""
    found = {part.declared: part for part in listing.parts if part.declared}
    return [found[declared] for declared in sorted(found, key=lambda definition: definition.id.order)]


def at_root(names: Names, lookup: Lookup) -> Lookup:
    """`lookup` as one made through `registry.root`, which tenants and runs cannot change."""
    if lookup.question.startswith(AT_ROOT):
        return lookup
    with names.lock:
        return _intern(names, AT_ROOT + lookup.question, parts=(lookup,), keys=lookup.keys)


def _lets_through(layer: Layer, id: ComponentId, former_keys: Sequence[str], renamed_from: Sequence[str]) -> bool:
    return admits(layer.allow, layer.deny, id, former_keys) and not denies(layer.deny, id.kind, renamed_from)


def _intern(
    names: Names,
    question: str,
    definition: Definition | None = None,
    declared: Definition | None = None,
    layers: Sequence[Layer] = (),
    *,
    lifetime: Lifetime = "call",
    keys: tuple[str, ...] = (),
    parts: tuple[Lookup, ...] = (),
    aliased: bool = False,
    detail: Hashable = None,
) -> Lookup:
    """`layers` are those that took part in the answer."""
    level = max((APP, *(each.level for each in layers), *(part.level for part in parts)))
    own_fakes = (layer for layer in layers if layer.role == "override")
    fakes = tuple(dict.fromkeys((*own_fakes, *(fake for part in parts for fake in part.fakes))))
    keys = keys or (question,)
    # The key holds ids, so that it keeps nothing alive. The lookup does, for as long as the key lasts.
    key = (question, aliased, detail, level, lifetime, keys, *map(id, (definition, declared, *fakes, *parts)))
    if (lookup := names.lookups.get(key)) is None:
        lookup = names.lookups[key] = Lookup()
        lookup.question, lookup.definition, lookup.declared, lookup.lifetime = question, definition, declared, lifetime
        lookup.level, lookup.fakes, lookup.keys, lookup.parts, lookup.aliased = level, fakes, keys, parts, aliased
        lookup.refused = lookup.refusal = None
    return lookup
