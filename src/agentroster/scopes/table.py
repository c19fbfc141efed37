"""A table: what each name means under one set of layers, worked out once and remembered.

Scopes that add nothing share the table of the scope outside them, so a plain run starts warm.
"""

from __future__ import annotations

import builtins
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence, Set
from typing import TYPE_CHECKING, Any

from agentroster.components.access import RENAMED_FROM, admits, denies
from agentroster.components.ids import ADDITIVE, KINDS, VIEWS, ComponentId
from agentroster.components.policies import ModelResolverPolicy
from agentroster.scopes import model_rules
from agentroster.scopes.definition import Definition

if TYPE_CHECKING:
    from agentroster.scopes.app import AppScope
    from agentroster.scopes.layer import Layer
    from agentroster.scopes.scope import Scope

# A question is a reference such as "tool:refund", or one of these.
LIST = "list "  # + a kind
AT_ROOT = "root "  # + a question, put to the app's own layer
MODEL_RULES = "model rules"  # the policies and the catalog
EVERYTHING = "everything"  # the same only under the very same layers

MAX_MISSES = 1024  # names may come from a model or a request, so odd ones are not remembered for ever

_NO_KINDS = frozenset[str]()


class Lookup:
    """A question with its answer. Equal lookups are one object, so sets of them compare quickly."""

    __slots__ = (
        "__weakref__",
        "aliased",
        "declared",
        "definition",
        "fakes",
        "home",
        "parts",
        "question",
        "refusal",
        "refused",
    )

    question: str
    definition: Definition | None
    """What supplies the instance."""
    declared: Definition | None
    """What describes it: the same, or the real component behind a fake."""
    home: Scope
    """The innermost tenant or run that had a say in the answer, else the app."""
    fakes: tuple[Scope, ...]
    """The overrides that had a say."""
    parts: tuple[Lookup, ...]
    aliased: bool
    refused: Definition | None
    """The model that would have been found but for a policy."""
    refusal: tuple[str, str] | None
    """The role of that policy's scope, and the reason."""


class Table:
    __slots__ = (
        "__weakref__",
        "_app",
        "_chain",
        "_misses",
        "answers",
        "base",
        "inherited",
        "is_shared",
        "known",
        "memo",
        "overrides",
        "plans",
        "stale",
    )

    def __init__(self, app: AppScope, chain: Sequence[Scope], overrides: Iterable[Scope]) -> None:
        """`chain` has the app, the tenant and the runs, outermost first. `overrides` has the oldest first."""
        self._app = app
        self._chain = [scope for scope in chain if scope.layer]
        self.overrides = tuple(overrides)
        self.base: Table | None = None
        self.inherited: Set[str] = _NO_KINDS  # those whose answers are the base's
        self._misses = 0
        self.answers: dict[str, Lookup] = {}
        self.known: set[Lookup] = set()
        self.memo: dict[str, Any] = {}  # for what the registry derives from these layers
        self.is_shared = not self.overrides and not any(scope.run for scope in self._chain)
        self.plans: defaultdict[str, dict[str, Any]] = defaultdict(dict)  # for `plans`, by kind and reference
        self.stale = False

    def answer(self, question: str) -> Lookup:
        if lookup := self.answers.get(question):
            return lookup
        with self._app.lock:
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
            self.plans = base.plans

    def agrees(self, lookups: Set[Lookup]) -> bool:
        """Whether each of `lookups` would get the same answer here."""
        return lookups <= self.known or all(self.answer(x.question) is x for x in lookups)

    def visible(self, kind: str) -> list[Lookup]:
        return listed(self.answer(LIST + kind))

    def definitions(self) -> list[Definition]:
        """Every definition in the layers, outermost first, whether or not it is shadowed or filtered."""
        with self._app.lock:
            return [definition for scope in (*self._chain, *self.overrides) for definition in scope.own()]

    def stack(self, kind: str) -> list[tuple[Definition, Definition]]:
        """All listeners or middleware, outermost first, each with what declares it: the real one, for a fake."""
        with self._app.lock:
            stack: list[tuple[Definition, Definition]] = []
            for scope in (*self._chain, *self.overrides):
                layer = scope.own()
                for key in [key for key in layer.entries if key.startswith(f"{kind}:")]:
                    own = layer.pick([key], None)
                    assert own is not None
                    if scope.role == "override" and any(real.id.key == key for _, real in stack):
                        stack = [(own if real.id.key == key else old, real) for old, real in stack]
                    else:
                        stack = [(old, real) for old, real in stack if not (old.required and real.id.key == key)]
                        stack.append((own, own))
            return stack

    def policies(self) -> list[ModelResolverPolicy]:
        return [policy for scope in (*self._chain, *self.overrides) for policy in scope.own().policies]

    def restricts_models(self) -> bool:
        lists = (each for scope in self._chain for each in (scope.own().allow, scope.own().deny))
        by_policy = any(p.allowed_models is not None or p.denied_models for p in self.policies())
        return by_policy or any("models" in each for each in lists)

    def resolvers(self, id: ComponentId) -> list[Scope]:
        """The scopes whose resolver may supply an unregistered id: none, if any filter hides it."""
        scopes = [scope for scope in self._chain if scope.own().resolver]
        if not scopes or id.kind in ADDITIVE:
            return []
        return scopes if self.admits(id) else []

    def admits(self, id: ComponentId, renamed_from: Sequence[str] = ()) -> bool:
        """Whether every layer's filter lets an unregistered id through."""
        former = [old.key for old in self.aliases() if self.follow(old)[-1].key == id.key]
        return all(_lets_through(scope.own(), id, former, renamed_from) for scope in self._chain)

    def aliases(self) -> dict[ComponentId, tuple[ComponentId, str]]:
        with self._app.lock:
            return {old: new for scope in self._chain for old, new in scope.own().aliases.items()}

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
        app = self._app
        if self.base and question.partition(":")[0] in self.inherited:
            return self.base.answer(question)
        if question.startswith(AT_ROOT):
            return at_root(app, Table(app, [app], self.overrides).answer(question.removeprefix(AT_ROOT)))
        if question == EVERYTHING:
            editions = tuple(scope.own().edition for scope in self._chain)
            return _intern(app, question, scopes=self._chain, fakes=self.overrides, detail=editions)
        if question == MODEL_RULES:
            scopes, fakes = ([s for s in each if s.own().has_model_rules] for each in (self._chain, self.overrides))
            # A scope's rules are fixed, all but the app's catalog.
            detail = app.catalog_edition, *map(id, scopes)
            return _intern(app, question, scopes=scopes, fakes=tuple(fakes), detail=detail)
        if question.startswith(LIST):
            kind = question.removeprefix(LIST)
            ids = sorted({d.id for d in self.definitions() if d.id.kind == kind}, key=lambda id: id.order)
            return _intern(app, question, parts=tuple(self.answer(str(id)) for id in ids))
        return self._find(ComponentId(question))

    def _find(self, asked: ComponentId) -> Lookup:
        *renamed, id = self.follow(asked)
        deciders = [s for s in self._chain if any(old.key == a.key for a in s.own().aliases for old in renamed)]
        found: Definition | None = None
        refuser = None  # the scope whose filter hides the name
        keys = [id.key]  # the name, and the former names that mean it so far
        keys_at, shadowed = {}, []
        for scope in self._chain:
            layer = scope.own()
            renamed_from = (found.options.get("extra") or {}).get(RENAMED_FROM, ()) if found and layer.deny else ()
            if refuser is None and not _lets_through(layer, id, keys[1:], renamed_from):
                deciders += [scope] if found else []
                found, refuser = None, scope
            for key in keys:  # grows as it goes, to take in chains
                keys += [
                    old.key
                    for old, (new, _) in layer.aliases.items()
                    if new.key == key and not old.version and old.key not in keys
                ]
            keys_at[scope] = list(keys)
            # An unversioned entry stands for every version that its layer inherits, or a pin would get past it.
            own = layer.pick(keys, id.version) or (layer.unversioned(keys) if found else None)
            if own and not (found and id.kind in ADDITIVE and not found.required):
                shadowed += [found] if found else []
                found, refuser = own, None
                deciders.append(scope)
        if found is None and (resolvers := self.resolvers(id)):
            deciders += resolvers
            found = next(filter(None, (scope.own().accepted.get(id) for scope in resolvers)), None)
        fakes = (s.own().pick(keys, id.version) or s.own().pick(keys, None) for s in reversed(self.overrides))
        fake = next(filter(None, fakes), None)
        if fake and refuser:
            fake = None
            deciders.append(refuser)
        if id.kind == "model" and (model := found or fake):
            keys_at |= dict.fromkeys(self.overrides, keys)
            if refusal := model_rules.refusal(model, shadowed, [*self._chain, *self.overrides], keys_at):
                by, reason = refusal
                had_a_say = [by, model.scope, *deciders]
                lookup = _intern(
                    self._app,
                    str(asked),
                    scopes=[scope for scope in had_a_say if scope not in self.overrides],
                    fakes=tuple(scope for scope in had_a_say if scope in self.overrides),
                    detail=(builtins.id(model), by.role, reason),
                )
                lookup.refused, lookup.refusal = model, (by.role, reason)
                return lookup
        return _intern(
            self._app,
            str(asked),
            fake or found,
            found or fake,
            deciders,
            fakes=(fake.scope,) if fake else (),
            aliased=bool(renamed),
        )


def listed(listing: Lookup) -> list[Lookup]:
    """One lookup for each component that a `LIST` question finds, in the order of their ids."""
    found = {part.declared: part for part in listing.parts if part.declared}
    return [found[declared] for declared in sorted(found, key=lambda definition: definition.id.order)]


def at_root(app: AppScope, lookup: Lookup) -> Lookup:
    """`lookup` as one made through `registry.root`, which tenants and runs cannot change."""
    if lookup.question.startswith(AT_ROOT):
        return lookup
    with app.lock:
        return _intern(app, AT_ROOT + lookup.question, parts=(lookup,))


def _lets_through(layer: Layer, id: ComponentId, former_keys: Sequence[str], renamed_from: Sequence[str]) -> bool:
    return admits(layer.allow, layer.deny, id, former_keys) and not denies(layer.deny, id.kind, renamed_from)


def _intern(
    app: AppScope,
    question: str,
    definition: Definition | None = None,
    declared: Definition | None = None,
    scopes: Sequence[Scope] = (),
    *,
    fakes: tuple[Scope, ...] = (),
    parts: tuple[Lookup, ...] = (),
    aliased: bool = False,
    detail: Hashable = None,
) -> Lookup:
    home = max((app, *scopes, *(part.home for part in parts)), key=lambda scope: scope.depth)
    fakes = tuple(dict.fromkeys((*fakes, *(fake for part in parts for fake in part.fakes))))
    # The key holds ids, so that it keeps nothing alive. The lookup does, for as long as the key lasts.
    key = (question, aliased, detail, *map(id, (definition, declared, home, *fakes, *parts)))
    if (lookup := app.lookups.get(key)) is None:
        lookup = app.lookups[key] = Lookup()
        lookup.question, lookup.definition, lookup.declared = question, definition, declared
        lookup.home, lookup.fakes, lookup.parts, lookup.aliased = home, fakes, parts, aliased
        lookup.refused = lookup.refusal = None
    return lookup
