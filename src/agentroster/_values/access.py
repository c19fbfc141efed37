"""`allow` and `deny` lists: which inherited components a tenant or a run may see."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from agentroster._values.frozen import EMPTY, FrozenDict, freeze_strings
from agentroster._values.ids import ADDITIVE, KINDS, VIEWS, ComponentId, HasId, spelt_out
from agentroster.errors import InvalidDefinition

Patterns = Mapping[str, tuple[str, ...]]
"""Normalised names, `name@version`, `namespace/*` or `*`, by view: `{"tools": ("refund", "crm/*")}`."""

RENAMED_FROM = "agentroster.renamed_from"
"""In a component's `extra`: the refs that it would have had if its name had been valid and free. `deny` covers them."""

_FILTERED = [view for view, kind in KINDS.items() if kind not in ADDITIVE]


def parse_patterns(name: str, lists: Mapping[str, Iterable[str | HasId]] | None) -> Patterns:
    """Normalise what the user gave as `allow` or `deny`. A mistake raises, as it would widen access."""
    if lists is None or lists is EMPTY:
        return EMPTY
    if not isinstance(lists, Mapping):
        raise InvalidDefinition(f'{name} must be a mapping such as {{"tools": ["refund"]}}')
    parsed = {}
    for view, texts in lists.items():
        if view not in _FILTERED:
            raise InvalidDefinition(f"{name} cannot filter {view!r}. It takes: {', '.join(_FILTERED)}")
        if texts is None:
            raise InvalidDefinition(f"{name}[{view!r}] is None. Give a list, or leave the key out")
        parsed[view] = tuple(sorted({_pattern(text, KINDS[view]) for text in freeze_strings(name, spelt_out(texts))}))
    return FrozenDict(parsed)


@lru_cache(maxsize=1024)  # a run may bring its lists with every request
def _pattern(text: str, kind: str) -> str:
    if text == "*":
        return text
    id = ComponentId(text.removesuffix("/*"), kind)
    return f"{id.path}/*" if text.endswith("/*") else id.ref


@dataclass(frozen=True)
class Refusal:
    """Why a scope cannot see a component that is registered: the `layer` that hides it, and by which `rule`.

    `pattern` is the entry of a `deny` list that covers it. It is for operators: to a tenant, a hidden component must
    look like one that was never there.
    """

    layer: str
    rule: Literal["allow", "deny", "allowed_models", "denied_models"]
    pattern: str | None = None

    @property
    def why(self) -> str:
        """The same, as a clause for people."""
        if self.rule in ("allow", "allowed_models"):
            return f"the {self.layer}'s {self.rule} list does not have it"
        entry = f'"{self.pattern}"' if self.pattern else "it"
        return f"the {self.layer}'s {self.rule} list has {entry}"


def covers(patterns: Iterable[str], ref: str) -> bool:
    return not _covering(ref).isdisjoint(patterns)


def _covering(ref: str) -> set[str]:
    """Every pattern that covers `ref`. One without a version covers every version, and one with a version only that."""
    path = prefix = ref.partition("@")[0]
    patterns = {ref, path, "*"}
    while "/" in prefix:
        prefix = prefix.rpartition("/")[0]
        patterns.add(f"{prefix}/*")
    return patterns


def denies(deny: Patterns, kind: str, refs: Iterable[str]) -> bool:
    return any(covers(deny.get(VIEWS[kind], ()), ref) for ref in refs)


def names_version(lists: Patterns, id: ComponentId) -> bool:
    return id.ref in lists.get(VIEWS[id.kind], ())


def admits(allow: Patterns, deny: Patterns, id: ComponentId, former_keys: Collection[str] = ()) -> bool:
    """Whether the lists let `id` through."""
    return refusal_of("", allow, deny, id, former_keys) is None


def refusal_of(
    layer: str,
    allow: Patterns,
    deny: Patterns,
    id: ComponentId,
    former_keys: Collection[str] = (),
    renamed_from: Collection[str] = (),
) -> Refusal | None:
    """Why the lists of `layer` hide `id`, if they do. A list written before a rename still means the component."""
    view, version = VIEWS[id.kind], f"@{id.version}" if id.version else ""
    former = [key.partition(":")[2] + version for key in former_keys]
    for ref in (id.ref, *former, *renamed_from):
        if view in deny and (patterns := _covering(ref).intersection(deny[view])):
            return Refusal(layer, "deny", min(patterns))
    if view not in allow or covers(allow[view], id.ref):
        return None
    by_name = (pattern for ref in former for pattern in (ref, ref.partition("@")[0]))
    return None if any(pattern in allow[view] for pattern in by_name) else Refusal(layer, "allow")


def intersect(outer: Patterns, inner: Patterns) -> Patterns:
    """The `allow` lists that admit only what both admit."""
    merged = {**outer, **inner}
    for view in outer.keys() & inner.keys():
        a, b = outer[view], inner[view]
        merged[view] = tuple(sorted({p for p in a if covers(b, p)} | {p for p in b if covers(a, p)}))
    return FrozenDict(merged) if merged else EMPTY


def unite(outer: Patterns, inner: Patterns) -> Patterns:
    """The `deny` lists that refuse what either refuses."""
    views = sorted({*outer, *inner})
    merged = {view: tuple(sorted({*outer.get(view, ()), *inner.get(view, ())})) for view in views}
    return FrozenDict(merged) if merged else EMPTY
