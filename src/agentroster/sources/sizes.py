"""How much a `definition.json` may hold. Its bytes say little about the time that compiling its schemas takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from agentroster._values.json_schema import is_large_pattern

_VALUES = "values"
_IN_CONDITIONS = "values in display conditions"
_WITH_FIELDS = "properties of the types file_ref, resource_locator and resource_mapper"
_PATTERNS = "patterns"
_LARGE_PATTERNS = "patterns that are large, invalid, or repeat something many times"
_IN_PATTERNS = "characters in patterns"

_LIMITS = {
    _VALUES: 500_000,
    _IN_CONDITIONS: 20_000,
    _WITH_FIELDS: 5_000,
    _PATTERNS: 2_000,
    _LARGE_PATTERNS: 20,
    _IN_PATTERNS: 200_000,
}


def check_size(definition: Any) -> None:
    """Raises `ValueError` as soon as the JSON is found to pass a limit."""
    counts = Counter[str]()
    for what, count in _contents(definition):
        counts[what] += count
        if counts[what] > _LIMITS[what]:
            raise ValueError(f"it has more than {_LIMITS[what]:,} {what}. Split the plugin")


def _contents(definition: Any) -> Iterator[tuple[str, int]]:
    """Each thing is counted before any time is spent on it."""
    pending: list[tuple[Any, bool]] = [(definition, False)]
    while pending:
        holder, is_condition = pending.pop()
        yield _VALUES, len(holder)
        if is_condition:
            yield _IN_CONDITIONS, len(holder)
        for key, value in holder.items() if isinstance(holder, dict) else (("", item) for item in holder):
            if is_condition:
                yield _IN_CONDITIONS, key.count(".")  # each step of a path is a schema
            if isinstance(value, dict | list):
                pending.append((value, is_condition or key == "display"))
            elif key == "type" and value in ("file_ref", "resource_locator", "resource_mapper"):
                yield _WITH_FIELDS, 1
            elif key in ("pattern", "$regex") and isinstance(value, str):
                yield _PATTERNS, 1
                yield _IN_PATTERNS, len(value)
                yield _LARGE_PATTERNS, is_large_pattern(value)
