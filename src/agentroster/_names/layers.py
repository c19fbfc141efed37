"""Layers, and the definitions in them."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol
from weakref import WeakSet

from agentroster._names.recipes import NOTHING, Recipe
from agentroster._values.access import Patterns
from agentroster._values.descriptors import Lifetime
from agentroster._values.frozen import EMPTY
from agentroster._values.ids import ComponentId
from agentroster._values.policies import ModelResolverPolicy
from agentroster._values.releases import Release, VersionChoice
from agentroster.errors import DuplicateComponent
from agentroster.models.catalog import Entries

Role = Literal["app", "tenant", "run", "override"]

APP, TENANT, USER, THREAD, RUN = range(5)
"""Levels, from the widest. `RUN` is that of a root run, and each child run is one level further in."""

MAX_RECIPES = 16

_NONE: Any = EMPTY  # one for all the layers that have no catalog or no resolver

_editions = itertools.count()


class Definition:
    """One registration of a component: a plain `value`, something to `compile` into a recipe, or a `Required()`.

    One with a `release` supplies nothing itself, and only says which version its name means.

    A run's own value is in a `slot` of that run instead, so that runs which bring the same names share their
    definitions. Definitions compare by identity, which is what "the same definition" means in the sharing rule.
    """

    __slots__ = (
        "__weakref__", "_memo", "_recipes", "compile", "content", "id", "layer", "lifetime", "options", "release",
        "retired", "slot", "value",
    )  # fmt: skip

    def __init__(
        self,
        id: ComponentId,
        layer: Layer,
        *,
        value: Any = NOTHING,
        slot: int | None = None,
        compile: Callable[[], Recipe] | None = None,
        release: Release | None = None,
        content: Callable[[], object] | None = None,
        options: Mapping[str, Any] = EMPTY,
    ) -> None:
        self.id = id
        self.layer = layer
        self.value = value
        self.slot = slot
        self.compile = compile
        self.release = release
        self.options = options
        self.content = content
        """For a version: gives what is equal for equal sources, and keeps neither them nor their secrets."""
        self.lifetime: Lifetime | None = options.get("lifetime")
        """As stated. For the one in force, ask `Table.lifetime_of`."""
        self.retired = False
        self._memo: dict[str, Any] | None = None
        self._recipes: tuple[Recipe, ...] = ()

    @property
    def memo(self) -> dict[str, Any]:
        """For what the registry derives from it. Most of a tenant's definitions never need one."""
        if self._memo is None:
            self._memo = {}
        return self._memo

    @property
    def required(self) -> bool:
        return self.compile is None and self.value is NOTHING and self.slot is None and self.release is None

    @property
    def is_final(self) -> bool:
        """False for a pre-release and a hidden version, which a name means only if it has no other."""
        return not (self.id.version and (self.id.is_prerelease or self.options.get("hidden")))

    def precedence(self) -> tuple[Any, ...]:
        """A sort key. Of one layer's entries for a name, the greatest is the default."""
        return self.id.version is None, self.is_final, self.id.order[1]

    def recipe(self) -> Recipe:
        """The one for DI's present overrides. When those end the earlier one returns, and its instances with it."""
        assert self.compile is not None
        if recipe := self._recipe_that_holds():
            return recipe
        compiled = self.compile()
        with self.layer.lock:  # racing threads must agree on one, or each would build its own instance
            if recipe := self._recipe_that_holds():
                return recipe
            earlier = self._recipes
            self._recipes = kept = (compiled, *(old for old in earlier[: MAX_RECIPES - 1] if not old.lapsed()))
        for old in earlier:
            if old not in kept:
                old.discard()
        return compiled

    def dependencies(self) -> tuple[ComponentId, ...]:
        references = self.recipe().references if self.compile else ()
        return tuple(dict.fromkeys((*references, *self.options.get("dependencies", ()))))

    def _recipe_that_holds(self) -> Recipe | None:
        for recipe in self._recipes:
            if recipe.holds():
                return recipe
        return None


class Derived(Protocol):
    """Something that was worked out from layers, and is wrong once one of them changes."""

    def outdate(self) -> None: ...


class Layer:
    """The definitions, aliases and filters that one scope adds. Once in use, it is read and changed under `lock`."""

    __slots__ = (
        "accepted", "aliases", "allow", "carried", "catalog", "closed", "deny", "derived", "edition", "entries",
        "is_shared", "level", "lock", "policies", "releases", "removed", "resolver", "role", "serial", "starts_thread",
    )  # fmt: skip

    def __init__(
        self,
        role: Role,
        level: int,
        lock: Any,
        allow: Patterns = EMPTY,
        deny: Patterns = EMPTY,
        resolver: Callable[[ComponentId], Any] | None = None,
        policies: Iterable[ModelResolverPolicy | None] = (),
    ) -> None:
        self.role = role
        self.level = level
        self.lock = lock
        self.entries: dict[str, tuple[Definition, ...]] = {}  # each key's versions
        self.releases: tuple[Definition, ...] = ()  # those of `entries` that are
        self.carried: Mapping[str, VersionChoice] = EMPTY
        """By key, the versions of an earlier run that this one continues."""
        self.removed: dict[ComponentId, object] = _NONE
        """The content of each version that it has had and has no longer."""
        self.aliases: dict[ComponentId, tuple[ComponentId, str]] = {}  # old id: new id and reason
        self.allow = allow
        self.deny = deny
        self.resolver = resolver
        self.policies = tuple(filter(None, policies))  # several, in a run that continues nested ones
        self.catalog: Entries = _NONE
        self.accepted: dict[ComponentId, Definition] = {} if resolver else _NONE  # what the resolver has supplied
        self.serial = self.edition = next(_editions)
        self.closed = False
        self.starts_thread = False
        """Whether it is that of a child run which names another thread than its parent."""
        self.is_shared = False
        """Whether it has only slots and filters, and serves all runs of its shape. One that changes it takes a copy."""
        self.derived: WeakSet[Derived] | None = None

    def __bool__(self) -> bool:
        adds_names = self.entries or self.aliases or self.resolver or self.carried
        return bool(adds_names or self.allow or self.deny or self.has_model_rules or self.starts_thread)

    def __iter__(self) -> Iterator[Definition]:
        return (definition for versions in self.entries.values() for definition in versions)

    @property
    def has_model_rules(self) -> bool:
        return bool(self.policies or self.catalog)

    def supplied(self) -> list[Definition]:
        """Its own definitions, and those that its resolver has given."""
        return [*self, *self.accepted.values()]

    def ids_beyond(self, versions: Sequence[VersionChoice]) -> list[ComponentId]:
        """What a run that continues this one must be given again: all but the releases whose choice it carries."""
        settled = {choice.id.key for choice in versions if choice.layer == "run"}
        return [each.id for each in self if not (each.release and each.id.key in settled)]

    def exact(self, key: str, version: str | None) -> Definition | None:
        return next((definition for definition in self.entries.get(key, ()) if definition.id.version == version), None)

    def suppliers(self, keys: Iterable[str]) -> list[Definition]:
        """The entries under `keys` that are no releases."""
        return [each for key in keys for each in self.entries.get(key, ()) if each.release is None]

    def supplier(self, keys: Iterable[str], version: str | None) -> Definition | None:
        """The entry with exactly that version, or with none, under the first of `keys` that has one."""
        for key in keys:
            for each in self.entries.get(key, ()):
                if each.id.version == version and each.release is None:
                    return each
        return None

    def default(self, keys: Iterable[str]) -> Definition | None:
        """What a name means here but for releases, under the first of `keys` that has anything."""
        for key in keys:
            if suppliers := self.suppliers([key]):
                return max(suppliers, key=Definition.precedence)
        return None

    def has_versions(self, keys: Iterable[str]) -> bool:
        for key in keys:
            if key in self.carried or any(each.id.version or each.release for each in self.entries.get(key, ())):
                return True
        return False

    def release(self, keys: Iterable[str]) -> Definition | None:
        return next((each for key in keys for each in self.entries.get(key, ()) if each.release), None)

    def pick(self, keys: Sequence[str], version: str | None) -> Definition | None:
        """The entry that a reference names in this layer alone. Without a version, a release comes first."""
        return self.supplier(keys, version) if version else self.release(keys) or self.default(keys)

    def put(self, definition: Definition) -> None:
        """Its id must be free."""
        self.entries[definition.id.key] = (*self.entries.get(definition.id.key, ()), definition)
        if definition.release:
            self.releases += (definition,)

    def drop(self, definition: Definition) -> None:
        key = definition.id.key
        self.entries[key] = tuple(other for other in self.entries[key] if other is not definition)
        if not self.entries[key]:
            del self.entries[key]
        if definition.release:
            self.releases = tuple(other for other in self.releases if other is not definition)
        if definition.content:
            self.removed = self.removed or {}
            self.removed[definition.id] = definition.content()

    def refuse_other_content(self, definition: Definition) -> None:
        """Logs, ledgers and paused graphs name a version, so it must mean one thing for good."""
        id = definition.id
        if id in self.removed and definition.content and definition.content() != self.removed[id]:
            message = f"{id.label} was removed, and cannot come back with other content. Give it a new version"
            raise DuplicateComponent(message, id=id)

    def private_copy(self) -> Layer:
        layer = copy.copy(self)
        layer.entries, layer.aliases, layer.is_shared, layer.derived = dict(self.entries), {}, False, None
        return layer

    def underlies(self, derived: Derived) -> None:
        if self.derived is None:
            self.derived = WeakSet()
        self.derived.add(derived)

    def changed(self) -> None:
        self.edition = next(_editions)

    def outdate(self) -> None:
        for derived in self.derived or ():
            derived.outdate()
        self.derived = None
