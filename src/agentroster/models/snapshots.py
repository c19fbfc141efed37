"""Catalog snapshots: versioned files of entries, and the difference between two."""

from __future__ import annotations

import datetime
import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from agentroster._system.files import write_whole
from agentroster._values.diffs import Diff
from agentroster._values.faults import word_faults
from agentroster.errors import InvalidDefinition
from agentroster.models.entries import CatalogEntry, Record, index

MAX_BYTES = 64 * 2**20

FilePath = str | os.PathLike[str]


def read_json(path: FilePath, **options: Any) -> Any:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MB")
        return json.loads(data, **options)
    except (OSError, ValueError, RecursionError, ArithmeticError) as error:
        cause = "it nests too deeply" if isinstance(error, RecursionError) else getattr(error, "strerror", error)
        raise InvalidDefinition(f"cannot read {path} as JSON: {cause}") from None


def _checksum(entries: Any) -> str:
    """Over the JSON as it is stored, and not over the models, which a later release may give more fields."""
    return "sha256:" + hashlib.sha256(json.dumps(entries, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _stored(entries: Iterable[CatalogEntry]) -> list[Any]:
    return [entry.model_dump(mode="json", exclude_defaults=True) for entry in entries]


class CatalogSnapshot(Record):
    """A dated list of catalog entries with a checksum, to commit and to give to `registry.catalog.load`."""

    version: Literal[1] = 1
    source: str
    date: datetime.date
    checksum: str
    entries: tuple[CatalogEntry, ...]

    @classmethod
    def of(cls, entries: Iterable[CatalogEntry], *, source: str, date: datetime.date) -> CatalogSnapshot:
        """A snapshot of `entries`, with its checksum worked out."""
        ordered = sorted({id(entry): entry for entry in index(entries).values()}.values(), key=lambda entry: entry.id)
        return cls(source=source, date=date, checksum=_checksum(_stored(ordered)), entries=tuple(ordered))

    @classmethod
    def read(cls, path: FilePath) -> CatalogSnapshot:
        """Read what `save` wrote."""
        data = read_json(path)
        try:
            snapshot = cls.model_validate(data)
        except ValidationError as error:
            cause = word_faults(error.errors()[:1])
            raise InvalidDefinition(f"{path} is not a catalog snapshot of version 1 ({cause})") from None
        index(snapshot.entries)
        if _checksum(data["entries"]) != snapshot.checksum:
            raise InvalidDefinition(f"{path} does not match its checksum. To change an entry, use an override")
        return snapshot

    def save(self, path: FilePath) -> None:
        """Write it, one entry to a line so that diffs are short. A crash leaves the old file whole."""
        path, entries = Path(path).expanduser(), _stored(self.entries)
        head = self.model_dump(mode="json", exclude={"entries"}) | {"checksum": _checksum(entries)}
        lines = ",\n".join(map(json.dumps, entries))
        write_whole(path, f'{json.dumps(head)[:-1]}, "entries": [\n{lines}\n]}}\n'.encode())

    def diff(self, older: CatalogSnapshot | None) -> Diff:
        """The models that were `added`, `removed` and `changed` since `older`."""
        old, new = ({entry.id: vars(entry) for entry in each.entries} if each else {} for each in (older, self))
        return Diff.between(old, new)
