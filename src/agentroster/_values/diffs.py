"""The difference between two sets of records."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Records = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Diff:
    """The ids that were added, removed and changed. It is false if there are none."""

    added: tuple[str, ...]
    removed: tuple[str, ...]
    changed: dict[str, dict[str, tuple[Any, Any]]]
    """By id and then by field, the old value and the new."""

    @classmethod
    def between(cls, old: Records, new: Records) -> Diff:
        changed = {
            id: {
                name: pair
                for name in {**old[id], **fields}
                if (pair := (old[id].get(name), fields.get(name)))[0] != pair[1]
            }
            for id, fields in new.items()
            if old.get(id, fields) != fields
        }
        return cls(tuple(sorted(new.keys() - old.keys())), tuple(sorted(old.keys() - new.keys())), changed)

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)

    def __str__(self) -> str:
        return f"{len(self.added)} added, {len(self.removed)} removed, {len(self.changed)} changed"
