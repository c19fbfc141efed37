"""A layer: the definitions, aliases and filters that one scope adds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from agentroster.components.access import Patterns
from agentroster.components.frozen import EMPTY
from agentroster.components.ids import ComponentId
from agentroster.components.policies import ModelResolverPolicy
from agentroster.models.catalog import Entries
from agentroster.scopes.definition import Definition

if TYPE_CHECKING:
    from agentroster.scopes.table import Table

_editions = itertools.count()


class Layer:
    """Once its scope is open, a layer is read and changed only under the app's lock."""

    __slots__ = (
        "accepted",
        "aliases",
        "allow",
        "catalog",
        "deny",
        "edition",
        "entries",
        "policies",
        "resolver",
        "tables",
    )

    def __init__(
        self,
        definitions: Iterable[Definition] = (),
        allow: Patterns = EMPTY,
        deny: Patterns = EMPTY,
        resolver: Callable[[ComponentId], Any] | None = None,
        policies: Iterable[ModelResolverPolicy | None] = (),
    ) -> None:
        self.entries: dict[str, dict[str | None, Definition]] = {}  # by key, then by version
        self.aliases: dict[ComponentId, tuple[ComponentId, str]] = {}  # old id: new id and reason
        self.allow = allow
        self.deny = deny
        self.resolver = resolver
        self.policies = tuple(filter(None, policies))  # several, in a run that continues nested ones
        self.catalog: Entries = {}
        self.accepted: dict[ComponentId, Definition] = {}  # what the resolver has supplied
        self.edition = next(_editions)
        self.tables: WeakSet[Table] = WeakSet()
        for definition in definitions:
            self.put(definition)

    def __bool__(self) -> bool:
        return bool(self.entries or self.aliases or self.allow or self.deny or self.resolver or self.has_model_rules)

    def __iter__(self) -> Iterator[Definition]:
        return (definition for versions in self.entries.values() for definition in versions.values())

    @property
    def has_model_rules(self) -> bool:
        return bool(self.policies or self.catalog)

    def supplied(self) -> list[Definition]:
        """Its own definitions, and those that its resolver has given."""
        return [*self, *self.accepted.values()]

    def exact(self, id: ComponentId) -> Definition | None:
        return self.entries.get(id.key, {}).get(id.version)

    def pick(self, keys: Iterable[str], version: str | None) -> Definition | None:
        """The definition under the first of `keys` that has one. No version means none, else the highest."""
        for key in keys:
            versions = self.entries.get(key, {})
            if version in versions:
                return versions[version]
            if versions and version is None:
                return max(versions.values(), key=lambda definition: definition.id.order)
        return None

    def unversioned(self, keys: Iterable[str]) -> Definition | None:
        return next(filter(None, (self.entries.get(key, {}).get(None) for key in keys)), None)

    def put(self, definition: Definition) -> None:
        self.entries.setdefault(definition.id.key, {})[definition.id.version] = definition

    def drop(self, definition: Definition) -> None:
        versions = self.entries[definition.id.key]
        del versions[definition.id.version]
        if not versions:
            del self.entries[definition.id.key]

    def changed(self) -> None:
        self.edition = next(_editions)
        self.outdate()

    def outdate(self) -> None:
        """Make every table over this layer start again."""
        for table in self.tables:
            table.stale = True
        self.tables.clear()
