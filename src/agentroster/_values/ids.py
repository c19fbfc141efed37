"""Component ids: parsing, normalising and ordering."""

from __future__ import annotations

import re
from collections.abc import Iterable, Set
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakValueDictionary

from pydantic_core import CoreSchema, core_schema

from agentroster.errors import InvalidName

KINDS = {
    "agents": "agent",
    "graphs": "graph",
    "models": "model",
    "tools": "tool",
    "prompts": "prompt",
    "stores": "store",
    "middleware": "middleware",
    "listeners": "listener",
    "credentials": "credential",
}
"""Each kind, by the name of its view."""

VIEWS = {kind: view for view, kind in KINDS.items()}

ADDITIVE = frozenset({"middleware", "listener"})
"""Kinds whose layers add up, so that no tenant or run can switch off the app's."""

MAX_LENGTH = 128

_WORD = r"[A-Za-z0-9_.-]+"
_ID = re.compile(rf"({_WORD}(?:/{_WORD})*)(?:@([A-Za-z0-9_.+-]+))?")

_in_use: WeakValueDictionary[tuple[str, str | None], ComponentId] = WeakValueDictionary()
"""Tenants bring the same few names, and an id takes more memory than its definition."""


class HasId:
    """Marks what may be given in place of a component's name, as a `Key` may."""

    if TYPE_CHECKING:

        @property
        def id(self) -> ComponentId: ...


class ComponentId(str):
    """A normalised `kind:namespace/name@version`. It equals that string, and knows its parts.

    id = ComponentId("tool:CRM/find-order@2")
    assert (id, id.namespace, id.name) == ("tool:crm/find_order@2", "crm", "find_order")

    A name has 1 to 128 ASCII letters, digits and `_-.`, and `spelling` keeps it as it was written.
    """

    kind: str
    namespace: str | None
    name: str
    version: str | None
    key: str
    """The id without its version."""
    spelling: str
    """`namespace/name` as it was typed."""

    def __new__(cls, text: str | HasId, kind: str | None = None) -> Self:
        """Parse `text`, which may leave out the kind when `kind` is given. Raises `InvalidName`."""
        if not isinstance(text, str):
            if not isinstance(text, HasId):
                raise InvalidName(f"a component's name must be a string or a Key, not {type(text).__name__}")
            if kind not in (None, text.id.kind):
                view = VIEWS[text.id.kind]
                raise InvalidName(f"{text!r} has the kind {text.id.kind}, where {kind} is expected. Use it with {view}")
            text = text.id
        if isinstance(text, cls) and kind in (None, text.kind):
            return text
        if (self := _in_use.get((text, kind))) is None:
            self = _in_use[text, kind] = cls._parse(text, kind)
        return self  # type: ignore[return-value]

    @classmethod
    def _parse(cls, text: str, kind: str | None) -> Self:
        kind, rest = _split_kind(text, kind)
        if len(rest) > MAX_LENGTH:
            raise InvalidName(f"{kind} name {rest[:24]!r}... is longer than {MAX_LENGTH} characters")
        if not (match := _ID.fullmatch(rest)):
            raise InvalidName(
                f"{rest!r} is not a valid {kind} name. Write name, namespace/name or name@version "
                'with ASCII letters, digits, "_", "-" and "."'
            )
        spelling, version = match[1], match[2] and match[2].lower()
        path = spelling.lower().replace("-", "_").replace(".", "_")
        namespace, _, name = path.rpartition("/")
        key = f"{kind}:{path}"
        self = super().__new__(cls, f"{key}@{version}" if version else key)
        vars(self).update(
            kind=kind, namespace=namespace or None, name=name, version=version, key=key, spelling=spelling
        )
        return self

    @classmethod
    def unnamed(cls, label: str) -> Self:
        """An id for a component that no view lists. It serves in messages."""
        self = super().__new__(cls, label)
        kind, _, name = label.partition(":")
        vars(self).update(kind=kind, namespace=None, name=name, version=None, key=label, spelling=name)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str.__new__, (type(self), str(self)), vars(self)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a ComponentId is frozen")

    @property
    def ref(self) -> str:
        """The id without its kind, as a view takes it."""
        return self.partition(":")[2]

    @property
    def path(self) -> str:
        """`namespace/name`, without the kind and the version."""
        return self.key.partition(":")[2]

    @property
    def label(self) -> str:
        """The id as messages write it: `tool "refund"`."""
        return f'{self.kind} "{self.ref}"'

    def at(self, version: str | None) -> ComponentId:
        """The same name with that version, or with none."""
        if version == self.version:
            return self
        return ComponentId(f"{self.key}@{version}" if version else self.key)

    @property
    def is_prerelease(self) -> bool:
        """Whether its version has a word in it, as `2rc1` and `2-beta` do. `v2`, `2.post1` and `2+eu` are final."""
        public = (self.version or "").removeprefix("v").partition("+")[0]
        return any(word != "post" for word in re.findall(r"[a-z]+", public))

    @property
    def order(self) -> tuple[str, tuple[tuple[int, int | str], ...]]:
        """A sort key: by name, and then `1.0rc1` < `1.0` < `1.9` < `1.10`."""
        if self.version is None:
            return self.key, ()
        parts = re.findall(r"\d+|[a-z]+", self.version.removeprefix("v"))
        return self.key, (*((2, int(part)) if part.isdigit() else (0, part) for part in parts), (1, 0))

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> CoreSchema:
        return core_schema.no_info_after_validator_function(cls, core_schema.str_schema())


def spelt_out(names: Any) -> Any:
    """One name or several, with the id of each `Key` in its place."""
    if isinstance(names, HasId):
        return names.id
    if isinstance(names, str) or not isinstance(names, Iterable):
        return names
    ids = [name.id if isinstance(name, HasId) else name for name in names]
    return set(ids) if isinstance(names, Set) else ids


def _split_kind(text: str, expected: str | None) -> tuple[str, str]:
    kind, colon, rest = text.partition(":")
    if colon and kind in VIEWS:
        if expected not in (None, kind, "component"):
            raise InvalidName(f"{text[:MAX_LENGTH]!r} has the kind {kind}, where {expected} is expected")
        return kind, rest
    if expected is None:
        raise InvalidName(
            f'{text[:MAX_LENGTH]!r} must start with its kind, as in "tool:refund". Kinds: {", ".join(VIEWS)}'
        )
    return expected, text
