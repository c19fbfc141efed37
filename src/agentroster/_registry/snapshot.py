"""A snapshot: what one scope sees, as a sorted record to store, diff or draw."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from agentroster._app.describe import describe
from agentroster._names.tables import LIST, Lookup, listed
from agentroster._reporting.redaction import redaction_for
from agentroster._scopes.position import Position
from agentroster._values.descriptors import Lifetime
from agentroster._values.diffs import Diff
from agentroster._values.ids import KINDS, ComponentId
from agentroster._values.policies import AgentModelPolicy
from agentroster.events.secrets import REDACTED, Scrubber, looks_secret


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class ComponentRecord(_Record):
    """One component of a snapshot, with the fields of its `ComponentDescriptor`."""

    id: ComponentId
    layer: Literal["app", "tenant", "run", "override"]
    lifetime: Lifetime | None
    required: bool
    dependencies: tuple[ComponentId, ...]
    event_kinds: tuple[str, ...]
    metadata: dict[str, Any]
    """The fields of `ComponentMetadata` that are set. The version that a release has chosen has why, as `release`."""


class AliasRecord(_Record):
    """One alias of a snapshot: `old` means `new`."""

    old: ComponentId
    new: ComponentId
    reason: str


class Snapshot(_Record):
    """What one scope sees, from `registry.snapshot()`. It holds no instance and no credential's value, so it is safe to
    commit.

        committed = Snapshot.model_validate_json(path.read_text())
        assert not registry.snapshot().diff(committed)
    """

    version: Literal[1] = 1
    tenant: str | None
    components: tuple[ComponentRecord, ...]
    aliases: tuple[AliasRecord, ...]

    def diff(self, older: Snapshot) -> Diff:
        """The ids that were `added`, `removed` and `changed` since `older`. It is false if there are none."""
        return Diff.between(older._by_id(), self._by_id())

    def _by_id(self) -> dict[str, dict[str, Any]]:
        records = {str(c.id): c.model_dump(mode="json", exclude={"id"}) for c in self.components}
        flat = {id: {**record.pop("metadata"), **record} for id, record in records.items()}
        return flat | {str(alias.old): {"alias_of": str(alias.new), "reason": alias.reason} for alias in self.aliases}

    def mermaid(self) -> str:
        """The dependency graph as a Mermaid flowchart. It shows ids only, which cannot hold markup."""
        meant = {c.id.key: c.id for c in self.components} | {c.id: c.id for c in self.components}
        edges = [(c.id, "-->", meant.get(id, id)) for c in self.components for id in c.dependencies]
        edges += [(alias.old, "-.->", meant.get(alias.new, alias.new)) for alias in self.aliases]
        ids: Iterable[str] = (*(c.id for c in self.components), *(id for a, _, b in edges for id in (a, b)))
        nodes = {id: f"n{number}" for number, id in enumerate(dict.fromkeys(ids))}
        lines = [f'{node}["{id}"]' for id, node in nodes.items()]
        lines += [f"{nodes[a]} {arrow} {nodes[b]}" for a, arrow, b in edges]
        return "\n    ".join(["flowchart LR", *lines]) + "\n"


def take_snapshot(position: Position) -> Snapshot:
    scope = position.scope
    table = scope.current_table()
    scrub = redaction_for(scope, table).scrub
    lookups = (lookup for kind in sorted(KINDS.values()) for lookup in listed(position.ask(LIST + kind)))
    records = [record_of(lookup, scrub) for lookup in lookups]
    released = {choice.id: choice.reason for choice in table.released()}
    for record in records:
        if record.id in released:
            record.metadata["release"] = released[record.id]
    aliases = [
        AliasRecord(old=old, new=new, reason=scrub(reason))
        for old, (new, reason) in sorted(table.aliases().items())
        if position.ask(old).definition
    ]
    return Snapshot(tenant=scope.tenant.id if scope.tenant else None, components=tuple(records), aliases=tuple(aliases))


def record_of(lookup: Lookup, scrub: Scrubber) -> ComponentRecord:
    """The component that a lookup has found."""
    assert lookup.declared is not None
    fields = vars(describe(lookup.declared, lookup.definition, lookup.lifetime))
    metadata = {
        name: value for name, value in vars(fields["metadata"]).items() if value and name not in ("id", "agent_dir")
    }
    return ComponentRecord(**{**fields, "metadata": _scrubbed(metadata, scrub)})


def _scrubbed(value: Any, scrub: Scrubber, key: str = "") -> Any:
    if isinstance(value, AgentModelPolicy):
        value = dataclasses.asdict(value)
    if key and looks_secret(key) and not isinstance(value, dict):  # as in the headers of `request_defaults`
        return REDACTED
    if isinstance(value, dict):
        hides = looks_secret(key)  # the schema of a parameter such as `api_key`
        return {k: REDACTED if hides and k == "default" and v else _scrubbed(v, scrub, k) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_scrubbed(item, scrub) for item in value]
    if isinstance(value, str):
        return scrub(value)
    return value if isinstance(value, int | float | None) else f"<{type(value).__name__}>"
