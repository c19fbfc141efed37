"""The ids that a server's tools get."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress

from agentroster import ComponentId
from agentroster._values.ids import MAX_LENGTH
from agentroster.errors import InvalidName

_INVALID = re.compile(r"[^A-Za-z0-9_.-]")


def plain_refs(namespace: str, name: str) -> list[str]:
    """What a `deny` list would call the tool: its name as it is, and with "_" for what an id cannot have."""
    refs = set()
    for spelling in (name, _INVALID.sub("_", name)):
        with suppress(InvalidName):
            refs.add(_id(namespace, spelling).path)
    return sorted(refs)


def tool_ids(namespace: str, names: Iterable[str]) -> dict[str, ComponentId]:
    """A name that is invalid, too long or taken gets a digest. The order of the server's list has no say."""
    room = MAX_LENGTH - len(namespace) - 1
    ids: dict[ComponentId, str] = {}
    # A name that is already in normal form goes first, so that it always means itself.
    for name in sorted(names, key=lambda name: (not re.fullmatch("[a-z0-9_]+", name), name)):
        spelling, digest = name, name
        while not 0 < len(spelling) <= room or _INVALID.search(spelling) or _id(namespace, spelling) in ids:
            digest = hashlib.sha256(digest.encode(errors="replace")).hexdigest()
            spelling = f"{_INVALID.sub('_', name)[: max(room - 9, 0)]}_{digest[:8]}"
            _id(namespace, spelling)  # raises if the namespace leaves no room
        ids[_id(namespace, spelling)] = name
    return {name: id for id, name in ids.items()}


def _id(namespace: str, name: str) -> ComponentId:
    return ComponentId(f"{namespace}/{name}", "tool")
