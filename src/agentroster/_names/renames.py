"""Lists of patterns that are no layer's own filters, held against a component by every name that it has or had."""

from __future__ import annotations

from agentroster._names.tables import Table
from agentroster._values.access import RENAMED_FROM, Patterns, admits, denies
from agentroster._values.ids import ComponentId


def lists_admit(table: Table, allow: Patterns, deny: Patterns, id: ComponentId) -> bool:
    """Whether they would let it through as filters. No alias gets past `deny`, in either direction."""
    meant = table.follow(id)[-1].key
    keys = [meant, *(old.key for old in table.aliases() if table.follow(old)[-1].key == meant)]
    declared = table.answer(id).declared
    renamed_from = (declared.options.get("extra") or {}).get(RENAMED_FROM, ()) if declared else ()
    return admits(allow, deny, id, keys) and not denies(deny, id.kind, renamed_from)
