"""Summing up the ledger's rows."""

from __future__ import annotations

from datetime import date
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from agentroster.integrations.sql.databases import Database
from agentroster.integrations.sql.tables import holds, storable, usage
from agentroster.models.spending import Group, Query, Spend

_COLUMNS = {"user": "user_id", "run": "root_run_id"}
"""The groups whose column has another name."""


def sum_up(database: Database, query: Query, connection: sa.Connection) -> list[Spend]:
    """An expired hold counts as its estimate, though only its tenant's next request makes a row of it."""
    expired = _rows(holds, query).where(holds.c.expires < database.now)
    rows = sa.union_all(_rows(usage, query), expired).subquery()
    groups = [rows.c[group] for group in query.by]
    sums = sa.select(
        *groups,
        sa.func.count().label("requests"),
        sa.func.sum(rows.c.input_tokens).label("input_tokens"),
        sa.func.sum(rows.c.output_tokens).label("output_tokens"),
        database.sum(rows.c.cost).label("cost"),
        sa.func.count(rows.c.cost).label("priced"),
        sa.func.count().filter(rows.c.estimated).label("estimated"),
    ).group_by(*groups)
    found = [line for line in connection.execute(sums) if line.requests]
    found.sort(key=lambda line: [(name is not None, name) for name in line[: len(groups)]])
    return [_spend(line, query) for line in found]


def _rows(table: sa.Table, query: Query) -> sa.Select[Any]:
    groups = (_column(table, group).label(group) for group in query.by)
    rows = sa.select(*groups, *table.c["input_tokens", "output_tokens", "cost", "estimated"])
    if query.since:
        rows = rows.where(table.c.time >= query.since)
    if query.until:
        rows = rows.where(table.c.time < query.until)
    for group, name in query.only.items():
        rows = rows.where(_column(table, group) == storable(name))
    return rows


def _column(table: sa.Table, group: Group) -> sa.ColumnElement[Any]:
    if group == "model":
        return sa.func.coalesce(table.c.provider + "/", "") + table.c.model_id
    return table.c[_COLUMNS.get(group, group)]


def _spend(line: Any, query: Query) -> Spend:
    names: dict[str, Any] = dict(zip(query.by, line, strict=False))
    if "day" in names:
        names["day"] = date.fromisoformat(names["day"])
    known_cost, unpriced = line.cost or Decimal(0), line.requests - line.priced
    return Spend(
        **names,
        requests=line.requests,
        input_tokens=int(line.input_tokens),
        output_tokens=int(line.output_tokens),
        cost=None if unpriced else known_cost,
        known_cost=known_cost,
        unpriced=unpriced,
        estimated=line.estimated,
    )
