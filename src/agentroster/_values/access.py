"""`allow` and `deny` lists: which inherited components a tenant or a run may see."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from agentroster._values.frozen import EMPTY, FrozenDict, freeze_strings
from agentroster._values.ids import ADDITIVE, KINDS, VIEWS, ComponentId, HasId, spelt_out
from agentroster.errors import InvalidDefinition

Patterns = Mapping[str, tuple[str, ...]]
"""Normalised names, `namespace/*` or `*`, by view: `{"tools": ("refund", "crm/*")}`."""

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


def _pattern(text: str, kind: str) -> str:
    if text == "*":
        return text
    path = ComponentId(text.removesuffix("/*"), kind).path
    return f"{path}/*" if text.endswith("/*") else path


def covers(patterns: Iterable[str], path: str) -> bool:
    return any(path.startswith(p[:-1]) if p.endswith("*") else path == p for p in patterns)


def denies(deny: Patterns, kind: str, paths: Iterable[str]) -> bool:
    return any(covers(deny.get(VIEWS[kind], ()), path) for path in paths)


def admits(allow: Patterns, deny: Patterns, id: ComponentId, former_keys: Collection[str] = ()) -> bool:
    """Whether the lists let `id` through. A list written before a rename still means the component."""
    view = VIEWS[id.kind]
    paths = [key.partition(":")[2] for key in (id.key, *former_keys)]
    if denies(deny, id.kind, paths):
        return False
    return view not in allow or covers(allow[view], paths[0]) or any(path in allow[view] for path in paths)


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
