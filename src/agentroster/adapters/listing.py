"""What a scope has, for a server that shows it a page at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from agentroster._registry.registry import Registry
from agentroster._registry.snapshot import ComponentRecord, record_of
from agentroster._reporting.redaction import redaction_for
from agentroster._scopes.position import locate
from agentroster._values.descriptors import in_seconds
from agentroster._values.ids import KINDS, ComponentId


class Listing:
    """The components of the scope that `registry` is in. It builds nothing.

    The lists are sorted as text. They are worked out once for each change of the scope's layers, so that a page of them
    costs no more in a large registry than in a small one.
    """

    def __init__(self, registry: Registry) -> None:
        scope = locate(registry._app, registry._bound, "a listing", needs_run=False).tie()
        self._table = scope.current_table()
        self._scrub = redaction_for(scope, self._table).scrub

    @property
    def ids(self) -> Sequence[ComponentId]:
        """The ids of what the scope can use, apart from those that are `hidden`."""
        memo = self._table.memo
        if "listed ids" not in memo:
            found = (lookup.declared for kind in KINDS.values() for lookup in self._table.visible(kind))
            memo["listed ids"] = sorted(each.id for each in found if each and not each.options.get("hidden"))
        ids: list[ComponentId] = memo["listed ids"]
        return ids

    @property
    def names(self) -> Sequence[str]:
        """The ids without their versions, each once."""
        memo = self._table.memo
        if "listed names" not in memo:
            memo["listed names"] = sorted({id.key for id in self.ids})
        names: list[str] = memo["listed names"]
        return names

    @property
    def declared_names(self) -> Sequence[str]:
        """Like `names`, with those that a filter or a policy keeps from the scope. They are not for a tenant to see."""
        memo = self._table.memo
        if "declared names" not in memo:
            shown = (each for each in self._table.definitions() if not each.options.get("hidden"))
            memo["declared names"] = sorted({each.id.key for each in shown})
        names: list[str] = memo["declared names"]
        return names

    def has(self, id: str) -> bool:
        """Whether the scope can use it, even if it is `hidden`."""
        return self._table.answer(id).declared is not None

    def ttl(self, id: str) -> float | Literal["function"] | None:
        """The component's `ttl` in seconds, if it has one."""
        definition = self._table.answer(id).definition
        ttl = definition.options.get("ttl") if definition else None
        return "function" if callable(ttl) else in_seconds(ttl)

    def record(self, id: str) -> ComponentRecord | None:
        """What `id` means here, as a snapshot has it, or `None` if the scope has no such component."""
        lookup = self._table.answer(id)
        return record_of(lookup, self._scrub) if lookup.declared else None
