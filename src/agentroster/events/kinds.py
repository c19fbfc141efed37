"""Event kinds and their levels."""

from __future__ import annotations

from typing import Literal, get_args

Level = Literal["trace", "debug", "info", "warn", "error"]
RANKS: dict[str, int] = {level: rank for rank, level in enumerate(get_args(Level))}

TRACED = tuple(
    f"registry.{step}_{end}" for step in ("lookup", "resolve", "instantiate") for end in ("started", "completed")
)

_KINDS: dict[Level, str] = {
    "debug": """registry.alias_resolved tool.progress model.delta store.read store.write
        model.resolution_started graph.step_started graph.route_selected graph.checkpoint_saved
        catalog.override_applied""",
    "info": """registry.component_registered registry.component_replaced registry.component_removed
        run.started run.completed
        agent.registered agent.started agent.completed agent.child_started agent.child_completed
        graph.registered graph.started graph.node_started graph.node_completed graph.interrupted graph.completed
        tool.registered tool.started tool.completed prompt.registered approval.needed approval.used
        model.registered model.alias_registered model.resolution_candidate_rejected model.resolved
        model.started model.completed store.registered listener.registered listener.removed
        catalog.snapshot_loaded catalog.refresh_started catalog.refresh_completed usage.charged""",
    "warn": """registry.validation_failed registry.component_refused tool.unknown model.override_skipped
        catalog.lookup_failed catalog.stale budget.nearly_spent""",
    "error": """run.failed agent.failed graph.failed graph.node_failed tool.failed model.failed store.failed
        model.resolution_failed listener.failed catalog.snapshot_failed catalog.refresh_failed""",
}

LEVELS: dict[str, Level] = {
    **dict.fromkeys(TRACED, "trace"),
    **{kind: level for level, kinds in _KINDS.items() for kind in kinds.split()},
}
"""Every kind that has a defined meaning. Apps may add their own."""

OPERATORS_ONLY = frozenset({"registry.component_refused"})
"""These tell what a tenant or a run is kept from, which its own callers must not learn."""


def level_of(kind: str) -> Level:
    return LEVELS.get(kind) or ("error" if kind.endswith("failed") else "info")


def prefix_of(kind: str) -> str:
    """What a span's events have in common: `graph.node_` for `graph.node_started`."""
    return kind.removesuffix("started").removesuffix("completed").removesuffix("failed")


def is_bookkeeping(kind: str) -> bool:
    """Whether the registry itself reports this kind, about itself."""
    return kind in LEVELS and (kind.startswith(("registry.", "listener.", "catalog.")) or kind.endswith("registered"))
