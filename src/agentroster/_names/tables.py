"""A table: what each name means under one set of layers, worked out once and remembered.

Scopes that add nothing share the table of the scope outside them, so a plain run starts warm.
"""

from __future__ import annotations

import builtins
from collections import deque
from collections.abc import Hashable, Iterable, Sequence, Set
from itertools import takewhile
from typing import Any
from weakref import WeakValueDictionary, ref

from agentroster._names import model_rules
from agentroster._names.layers import APP, TENANT, Definition, Layer
from agentroster._names.search import KeysAt, keys_at, refused_by, search
from agentroster._names.versions import Picks, Subject, choose, choose_within
from agentroster._values.access import Refusal
from agentroster._values.descriptors import Lifetime
from agentroster._values.ids import ADDITIVE, KINDS, VIEWS, ComponentId
from agentroster._values.policies import ModelResolverPolicy
from agentroster._values.releases import VersionChoice

# A question is a reference such as "tool:refund", or one of these.
LIST = "list "  # + a kind
AT_ROOT = "root "  # + a question, put to the app's own layer
MODEL_RULES = "model rules"  # the policies and the catalog
EVERYTHING = "everything"  # the same only under the very same layers

MAX_MISSES = 1024  # names may come from a model or a request, so odd ones are not remembered for ever

MAX_VARIANTS = 64  # of one table

MAX_FILTERED = 1024  # variants with a filter, in all. Each keeps an answer of its own for every name of a filtered kind

_NARROWEST_FIRST: list[Lifetime] = ["call", "run", "thread", "user", "tenant", "app"]
_NO_KINDS = frozenset[str]()
_NOBODY = Subject()


class Lookup:
    """A question with its answer. Equal lookups are one object, so sets of them compare quickly."""

    __slots__ = (
        "__weakref__", "aliased", "declared", "definition", "fakes", "is_chosen", "keys", "level", "lifetime", "parts",
        "question", "refusal", "refused",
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
    """The lookups of a list, or that of the version which an unversioned name means."""
    is_chosen: bool
    """Whether a release or a filter has ever led to this answer. Then other scopes may get another at the same time."""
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
        self.filtered: deque[tuple[ref[Table], Hashable]] = deque()
        """The variants with a filter, each as a table and its key there, the oldest first."""
        self.loaded_catalog: Any = None
        self.catalog_edition = 0


class Table:
    """What each name means under one set of layers, worked out on demand.

    A table never follows a change. It becomes `stale` instead, which empties `nodes`, and its scopes make a new one.
    """

    __slots__ = (
        "__weakref__", "_chain", "_misses", "answers", "base", "graph", "has_tenant", "inherited", "known", "layers",
        "memo", "names", "nodes", "overrides", "picks", "stale", "subject", "variants",
    )  # fmt: skip

    def __init__(
        self,
        names: Names,
        layers: Sequence[Layer],
        overrides: Iterable[Layer] = (),
        picks: Picks | None = None,
        subject: Subject = _NOBODY,
    ) -> None:
        """`layers` are the app's, the tenant's and the runs', outermost first. `overrides` has the oldest first."""
        self.names = names
        self.layers = layers
        self._chain = [layer for layer in layers if layer]
        self.has_tenant = any(layer.level == TENANT for layer in layers)
        self.overrides = tuple(overrides)
        self.picks = picks or Picks()
        self.subject = subject
        self.base: Table | None = None
        self.inherited: Set[str] = _NO_KINDS  # the kinds whose answers are the base's
        self._misses = 0
        self.answers: dict[str, Lookup] = {}
        self.known: set[Lookup] = set()
        self.memo: dict[str, Any] = {}  # for what the registry derives from these layers
        self.graph: dict[Definition, Any] = {}  # each definition's node
        self.nodes: dict[str, dict[str, Any]] = {}  # by kind and reference, those that `get` needs no more than
        self.variants: dict[Hashable, Table] = {}
        """With a run's layer on top, by its level and shape. Or with other picks, by the outcome of the draws."""
        self.stale = False

    def outdate(self) -> None:
        self.stale = True
        self.nodes.clear()
        for variant in self.variants.values():
            variant.outdate()
        self.variants = {}

    def add_variant(self, key: Hashable, layer: Layer) -> Table:
        """This table with `layer` on top, for all runs of that shape. Call under the lock."""
        layer.is_shared = True
        if layer.allow or layer.deny:
            self._count_filtered(key)
        variant = self._add(key, [*self.layers, layer], self.picks)
        variant.inherit(self, layer)
        return variant

    def _count_filtered(self, key: Hashable) -> None:
        self.names.filtered.append((ref(self), key))
        if len(self.names.filtered) > MAX_FILTERED:
            oldest, its_key = self.names.filtered.popleft()
            if table := oldest():
                table._drop(its_key)

    def _drop(self, key: Hashable) -> None:
        """The runs that are open on that variant will each make a table of their own."""
        if variant := self.variants.pop(key, None):
            variant.outdate()

    def add_drawn(self, key: Hashable, picks: Picks) -> Table:
        """This table with other picks, for all runs whose draws have that outcome. Call under the lock."""
        return self._add(key, self.layers, picks)

    def _add(self, key: Hashable, layers: Sequence[Layer], picks: Picks) -> Table:
        if len(self.variants) >= MAX_VARIANTS:
            self._drop(next(iter(self.variants)))
        variant = self.variants[key] = Table(self.names, layers, self.overrides, picks, self.subject)
        if self.stale:
            self.outdate()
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
        if base.picks is self.picks and not (layer.aliases or layer.resolver or layer.policies):
            touched = {key.partition(":")[0] for key in (*layer.entries, *layer.carried)}
            touched.update(KINDS[view] for view in (*layer.allow, *layer.deny))
            self.inherited = (base.inherited if base.base else VIEWS.keys()) - touched
            self.base = base.base or base

    def agrees(self, lookups: Set[Lookup]) -> bool:
        """Whether each of `lookups` would get the same answer here."""
        return lookups <= self.known or all(self.answer(x.question) is x for x in lookups)

    def upholds(self, lookups: Set[Lookup]) -> bool:
        """Like `agrees`, but a version that was chosen need only be there still, since some run may choose it."""
        return self.agrees({x.parts[0] if x.is_chosen else x for x in lookups})

    def choice(self, asked: ComponentId) -> VersionChoice | None:
        """The version that an unversioned name means, and why. That version may be missing or filtered out."""
        with self.names.lock:
            id = self.follow(asked)[-1]
            return None if id.version else self._choose(id, self._keys_at(id))

    def meant(self, asked: ComponentId) -> ComponentId:
        """The id that `asked` stands for, after aliases and the choice of a version."""
        choice = self.choice(asked)
        return choice.id if choice else self.follow(asked)[-1]

    def lost(self, asked: ComponentId) -> VersionChoice | None:
        """The choice of a version that is not there. Of one that is hidden, only a run that carries it may know."""
        with self.names.lock:
            choice = self.choice(asked)
            if choice is None or self.answer(asked).definition:
                return None
            is_carried = any(choice.id.key in layer.carried for layer in self._chain)
            return choice if is_carried or not self._is_hidden(choice.id) else None

    def released(self) -> tuple[VersionChoice, ...]:
        """The choice for each name that a release decides here, unless a filter hides it."""
        choices: tuple[VersionChoice, ...] | None = self.memo.get("released")
        if choices is None:
            with self.names.lock:
                keys = self.picks.released()
                for layer in (*self._chain, *self.overrides):
                    keys.update(layer.carried, (each.id.key for each in layer.releases))
                found = {choice.id: choice for key in keys if (choice := self.choice(ComponentId(key)))}
                choices = self.memo["released"] = tuple(found[id] for id in sorted(found) if not self._is_hidden(id))
        return choices

    def refusal(self, asked: ComponentId) -> tuple[Definition, Refusal] | None:
        """What `asked` would find but for a filter or a model policy, and why it does not."""
        with self.names.lock:
            lookup, id = self.answer(asked), self.meant(asked)
            if lookup.refused and lookup.refusal:
                role, reason = lookup.refusal
                return lookup.refused, Refusal(role, "denied_models" if reason == "denied" else "allowed_models")
            result = search(id, self._keys_at(id))
            if lookup.definition is None and result.hidden and result.refusal:
                return result.hidden, result.refusal
        return None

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
                    if (own := self._added_by(layer, key)) is None:
                        continue
                    if layer.role == "override" and any(real.id.key == key for _, real in stack):
                        stack = [(own if real.id.key == key else old, real) for old, real in stack]
                    else:
                        stack = [(old, real) for old, real in stack if not (old.required and real.id.key == key)]
                        stack.append((own, own))
            return stack

    def _added_by(self, layer: Layer, key: str) -> Definition | None:
        """A listener or middleware whose chosen version is gone falls back on another, and is never left out."""
        declared = self._work_out(key).declared  # not remembered, or an idle tenant would keep a removed listener
        if declared and declared.layer is layer:
            return declared
        return choose_within(layer, key, self.subject)

    def policies(self) -> list[ModelResolverPolicy]:
        return [policy for layer in (*self._chain, *self.overrides) for policy in layer.policies]

    def restricts_models(self) -> bool:
        if "restricts models" not in self.memo:
            lists = (each for layer in self._chain for each in (layer.allow, layer.deny))
            by_policy = any(p.allowed_models is not None or p.denied_models for p in self.policies())
            self.memo["restricts models"] = by_policy or any("models" in each for each in lists)
        return bool(self.memo["restricts models"])

    def resolvers(self, id: ComponentId) -> list[Layer]:
        """The layers whose resolver may supply an unregistered id: none, if any filter hides it."""
        layers = [layer for layer in self._chain if layer.resolver]
        if not layers or id.kind in ADDITIVE:
            return []
        return layers if self.admits(id) else []

    def admits(self, id: ComponentId, renamed_from: Sequence[str] = ()) -> bool:
        """Whether every layer's filter lets an unregistered id through."""
        former = [old.key for old in self.aliases() if self.follow(old)[-1].key == id.key]
        return not any(refused_by(layer, id, former, renamed_from) for layer in self._chain)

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
            ids = {d.id for d in self.definitions() if d.id.kind == kind and d.release is None}
            return _intern(
                self.names, question, parts=tuple(self.answer(str(id)) for id in sorted(ids, key=lambda id: id.order))
            )
        return self._find(ComponentId(question))

    def _find(self, asked: ComponentId) -> Lookup:
        *renamed, id = self.follow(asked)
        layers = self._keys_at(id)
        if id.version or (choice := self._choose(id, layers)) is None:
            return self._find_exactly(id, layers, renamed)
        # How it was chosen is no part of the lookup, so all who arrive at one version share what is built on it.
        version = self._find_exactly(choice.id, layers)
        lookup = _intern(
            self.names,
            str(asked),
            version.definition,
            version.declared,
            self._renamers(renamed),
            lifetime=version.lifetime,
            keys=tuple(each.key for each in (*renamed, id)),
            parts=(version,),
            aliased=bool(renamed),
        )
        lookup.refused, lookup.refusal = version.refused, version.refusal
        has_release = any(layer.release(keys) for layer, keys in layers.items())
        lookup.is_chosen |= has_release or choice.reason not in ("latest", "unfinished")
        return lookup

    def _find_exactly(self, id: ComponentId, layers: KeysAt, renamed: Sequence[ComponentId] = ()) -> Lookup:
        """`renamed` are the aliases that have led to `id`."""
        asked = renamed[0] if renamed else id
        keys = next(reversed(layers.values()), [id.key])
        found, shadowed, deciders, refuser, _, _ = search(id, layers)
        deciders += self._renamers(renamed)
        watched = tuple(each.key for each in (*renamed, id))
        if found is None and (resolvers := self.resolvers(id)):
            deciders += resolvers
            found = next(filter(None, (layer.accepted.get(id) for layer in resolvers)), None)
        fakes = (s.supplier(keys, id.version) or s.default(keys) for s in reversed(self.overrides))
        fake = next(filter(None, fakes), None)
        if fake and refuser:
            fake = None
            deciders.append(refuser)
        if id.kind == "model" and (model := found or fake):
            snapshot = self.names.loaded_catalog.entries if self.names.loaded_catalog else {}
            if refusal := model_rules.refusal(model, shadowed, list(layers), layers, snapshot):
                by, reason = refusal
                deciders, detail = [by, model.layer, *deciders], (builtins.id(model), by.role, reason)
                lookup = _intern(self.names, str(asked), layers=deciders, keys=watched, detail=detail)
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

    def _keys_at(self, id: ComponentId) -> KeysAt:
        return keys_at([*self._chain, *self.overrides], id.key)

    def _renamers(self, renamed: Sequence[ComponentId]) -> list[Layer]:
        return [layer for layer in self._chain if any(old.key == a.key for old in renamed for a in layer.aliases)]

    def _choose(self, id: ComponentId, layers: KeysAt) -> VersionChoice | None:
        return choose(id, layers, self.picks, self.subject, self._is_hidden)

    def _is_hidden(self, id: ComponentId) -> bool:
        """Whether a filter or a model policy refuses exactly this id."""
        layers = self._keys_at(id)
        return bool(search(id, layers).refusal or self._find_exactly(id, layers).refused)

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
        lookup.is_chosen = False
    return lookup
