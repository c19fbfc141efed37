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

_NONE: Any = EMPTY  # one for all the layers that have no catalog or no resolver

_editions = itertools.count()


class Layer:
    """Once its scope is open, a layer is read and changed only under the app's lock."""

    __slots__ = (
        "_tables",
        "accepted",
        "aliases",
        "allow",
        "catalog",
        "deny",
        "edition",
        "entries",
        "policies",
        "resolver",
    )

    def __init__(
        self,
        definitions: Iterable[Definition] = (),
        allow: Patterns = EMPTY,
        deny: Patterns = EMPTY,
        resolver: Callable[[ComponentId], Any] | None = None,
        policies: Iterable[ModelResolverPolicy | None] = (),
    ) -> None:
        self.entries: dict[str, tuple[Definition, ...]] = {}  # each key's versions
        self.aliases: dict[ComponentId, tuple[ComponentId, str]] = {}  # old id: new id and reason
        self.allow = allow
        self.deny = deny
        self.resolver = resolver
        self.policies = tuple(filter(None, policies))  # several, in a run that continues nested ones
        self.catalog: Entries = _NONE
        self.accepted: dict[ComponentId, Definition] = {} if resolver else _NONE  # what the resolver has supplied
        self.edition = next(_editions)
        self._tables: WeakSet[Table] | None = None
        for definition in definitions:
            self.put(definition)

    def __bool__(self) -> bool:
        return bool(self.entries or self.aliases or self.allow or self.deny or self.resolver or self.has_model_rules)

    def __iter__(self) -> Iterator[Definition]:
        return (definition for versions in self.entries.values() for definition in versions)

    @property
    def has_model_rules(self) -> bool:
        return bool(self.policies or self.catalog)

    def supplied(self) -> list[Definition]:
        """Its own definitions, and those that its resolver has given."""
        return [*self, *self.accepted.values()]

    def exact(self, key: str, version: str | None) -> Definition | None:
        return next((definition for definition in self.entries.get(key, ()) if definition.id.version == version), None)

    def pick(self, keys: Iterable[str], version: str | None) -> Definition | None:
        """The definition under the first of `keys` that has one. No version means none, else the highest."""
        for key in keys:
            if versions := self.entries.get(key):
                if definition := self.exact(key, version):
                    return definition
                if version is None:
                    return max(versions, key=lambda definition: definition.id.order)
        return None

    def unversioned(self, keys: Iterable[str]) -> Definition | None:
        return next(filter(None, (self.exact(key, None) for key in keys)), None)

    def put(self, definition: Definition) -> None:
        """Its id must be free."""
        self.entries[definition.id.key] = (*self.entries.get(definition.id.key, ()), definition)

    def drop(self, definition: Definition) -> None:
        key = definition.id.key
        self.entries[key] = tuple(other for other in self.entries[key] if other is not definition)
        if not self.entries[key]:
            del self.entries[key]

    def underlies(self, table: Table) -> None:
        """Note a table of a scope inside this layer's own."""
        if self._tables is None:
            self._tables = WeakSet()
        self._tables.add(table)

    def changed(self) -> None:
        self.edition = next(_editions)

    def outdate(self) -> None:
        """Make those tables start again."""
        for table in self._tables or ():
            table.stale = True
        self._tables = None
