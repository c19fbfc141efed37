"""Lists of patterns that are no layer's own filters, held against a component by every name that it has or had."""

from __future__ import annotations

from collections.abc import Sequence

from agentroster._names.tables import Table
from agentroster._values.access import RENAMED_FROM, Patterns, refusal_of
from agentroster._values.ids import ComponentId


def lists_admit(table: Table, allow: Patterns, deny: Patterns, id: ComponentId) -> bool:
    """Whether they would let it through as filters. No alias gets past `deny`, in either direction."""
    known = table.memo.setdefault("other names", {})
    if id not in known:
        known[id] = _other_names(table, id)
    keys, renamed_from = known[id]
    return refusal_of("", allow, deny, id, keys, renamed_from) is None


def _other_names(table: Table, id: ComponentId) -> tuple[list[str], Sequence[str]]:
    """The keys that aliases give it, and the refs that its source would have given it."""
    meant = table.follow(id)[-1].key
    keys = [meant, *(old.key for old in table.aliases() if table.follow(old)[-1].key == meant)]
    declared = table.answer(id).declared
    return keys, (declared.options.get("extra") or {}).get(RENAMED_FROM, ()) if declared else ()
