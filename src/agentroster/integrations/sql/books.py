"""The statements that keep rows, holds and totals in step. All that write run under their tenant's lock.

A hold whose worker has stopped renewing it expires in two steps. Whoever first finds it expired gives it a time of
grace, and only after that does it become a row. Otherwise, the first request after an outage of the database would
take the holds of living workers, which have had no chance to renew them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import reduce
from typing import Any

import sqlalchemy as sa

from agentroster.integrations.sql.databases import Database
from agentroster.integrations.sql.tables import (
    Money,
    account_of,
    holds,
    row_of,
    totals,
    usage,
    warnings,
)
from agentroster.models.spending import EXACT, Allowance, Hold, Standing

WARN_AT = Decimal("0.8")

Row = Mapping[Any, Any]
Sums = Sequence[Any]
"""Rows of `totals`."""

_IN_TOTALS = "tenant", "user_id", "day", "input_tokens", "output_tokens", "charged"


class Books:
    def __init__(self, database: Database, lease: float) -> None:
        now, given = database.now, sa.bindparam
        of_tenant = holds.c.account == given("of")
        self._find_holds = sa.select(
            *holds.c["id", "user_id", "day", "held_tokens", "held_usd"],
            sa.and_(holds.c.expires < now, holds.c.grace_ends.is_(None)).label("needs_grace"),
            (holds.c.grace_ends < now).label("is_lost"),
        ).where(of_tenant)
        self._inspect_holds = sa.select(holds, (holds.c.expires < now).label("has_expired")).where(of_tenant)
        self._add_hold = holds.insert().values(lease=lease, expires=now + lease)
        this_hold = holds.c.id == given("which")
        self._renew = holds.update().where(this_hold).values(expires=now + lease, grace_ends=None)
        self._give_grace = holds.update().where(this_hold).values(grace_ends=now + holds.c.lease * 0.5)
        self._drop_hold = holds.delete().where(this_hold)
        self._take_estimate = self._drop_hold.returning(*holds.c[tuple(usage.c.keys())])

        self._add_row = usage.insert()
        self._take_row = usage.delete().where(usage.c.id == given("which")).returning(*usage.c[_IN_TOTALS])
        self._find_totals = sa.select(totals).where(
            sa.or_(totals.c.account == given("tenant"), totals.c.account == given("user")),
            sa.or_(totals.c.period == given("day"), totals.c.period == given("month")),
        )
        usd = database.plus.format(f"{totals.name}.usd", "excluded.usd")
        self._add_to_totals = (
            sa.text(
                f"INSERT INTO {totals.name} (account, period, tokens, usd) VALUES "
                "(:tenant, :day, :tokens, :usd), (:tenant, :month, :tokens, :usd), "
                "(:user, :day, :tokens, :usd), (:user, :month, :tokens, :usd) "
                "ON CONFLICT (account, period) "
                f"DO UPDATE SET tokens = {totals.name}.tokens + excluded.tokens, usd = {usd} "
                "RETURNING account, period, tokens, usd"
            )
            .bindparams(given("usd", type_=Money))
            .columns(*totals.c)
        )
        self._note_warning = sa.text(
            f"INSERT INTO {warnings.name} (account, period, budget) VALUES (:account, :period, :budget) "
            "ON CONFLICT DO NOTHING"
        )

    def try_hold(self, hold: Hold, allowances: Sequence[Allowance], connection: sa.Connection) -> Standing | None:
        """Take the hold, or else return the allowance that is in its way, and a spent one if there is any."""
        row = row_of(hold.estimate)
        keys = _keys_of(row)
        held = self._holds_after_expiry(keys["tenant"], connection)
        sums = connection.execute(self._find_totals, keys).all()
        standings = [_standing(allowance, row, sums, held) for allowance in allowances]
        if full := [standing for standing in standings if not standing.has_room]:
            # Of several that are spent, the month is the one to wait for.
            return min(full, key=lambda standing: (not standing.is_spent, standing.allowance.per == "day"))
        row |= {"account": keys["tenant"], "held_tokens": hold.tokens, "held_usd": hold.usd}
        connection.execute(self._add_hold, row)
        return None

    def renew(self, ids: Sequence[str], connection: sa.Connection) -> None:
        connection.execute(self._renew, [{"which": id} for id in ids])

    def erase(self, id: str, connection: sa.Connection) -> None:
        """Remove a request's hold or, if it has none, any row: an expired hold's estimate, or an earlier attempt's."""
        if not connection.execute(self._drop_hold, {"which": id}).rowcount:
            for earlier in connection.execute(self._take_row, {"which": id}).mappings().all():
                self._count(earlier, -1, connection)

    def record(self, row: Row, allowances: Sequence[Allowance], connection: sa.Connection) -> list[Standing]:
        """Returns the allowances that are now nearly spent, and that no worker has been told of."""
        self.erase(row["id"], connection)
        sums, found = self._add(row, connection), []
        for allowance in allowances:
            standing = _standing(allowance, row, sums, ())
            if standing.spent >= EXACT.multiply(allowance.limit, WARN_AT):
                account, period = _key_of(allowance, row)
                budget = f"{EXACT.normalize(allowance.limit):f} {allowance.unit}"
                warning = {"account": account, "period": period, "budget": budget}
                if connection.execute(self._note_warning, warning).rowcount:
                    found.append(standing)
        return found

    def standings(self, whose: Row, allowances: Sequence[Allowance], connection: sa.Connection) -> list[Standing]:
        """It only reads, so it counts an expired hold as the estimate that it will become, as a report does."""
        keys = _keys_of(whose)
        sums = connection.execute(self._find_totals, keys).all()
        of_tenant = connection.execute(self._inspect_holds, {"of": keys["tenant"]}).mappings().all()
        live = [hold for hold in of_tenant if not hold["has_expired"]]
        found = []
        for allowance in allowances:
            _, spent, held = _standing(allowance, whose, sums, live)
            for hold in _sharing(allowance, whose, of_tenant):
                if hold["has_expired"]:
                    spent = EXACT.add(spent, _amounts(hold)[allowance.unit])
            found.append(Standing(allowance, spent, held))
        return found

    def _holds_after_expiry(self, account: str, connection: sa.Connection) -> list[Row]:
        held: list[Row] = []
        for hold in connection.execute(self._find_holds, {"of": account}).mappings().all():
            if hold["is_lost"]:
                estimate = connection.execute(self._take_estimate, {"which": hold["id"]}).mappings().one()
                self._add(dict(estimate), connection)
                continue
            if hold["needs_grace"]:
                connection.execute(self._give_grace, {"which": hold["id"]})
            held.append(hold)
        return held

    def _add(self, row: Row, connection: sa.Connection) -> Sums:
        connection.execute(self._add_row, row)
        return self._count(row, 1, connection)

    def _count(self, row: Row, sign: int, connection: sa.Connection) -> Sums:
        """Every total is kept whether or not a budget reads it, so that a new budget counts what came before it."""
        amounts = _amounts(row)
        change = {"tokens": sign * amounts["tokens"], "usd": EXACT.multiply(sign, amounts["usd"])}
        return connection.execute(self._add_to_totals, _keys_of(row) | change).all()


def _amounts(row: Row) -> dict[str, Any]:
    return {"tokens": row["input_tokens"] + row["output_tokens"], "usd": row["charged"]}


def _keys_of(row: Row) -> dict[str, Any]:
    """The two accounts and the two periods that a row counts for."""
    tenant, day = row["tenant"], row["day"]
    return {"tenant": account_of(tenant), "user": account_of(tenant, row["user_id"]), "day": day, "month": day[:7]}


def _key_of(allowance: Allowance, row: Row) -> tuple[str, str]:
    keys = _keys_of(row)
    return keys[allowance.by], keys[allowance.per]


def _sharing(allowance: Allowance, row: Row, of_tenant: Sequence[Row]) -> list[Row]:
    """Of a tenant's holds, those that draw on the same allowance as the row."""
    in_period = [hold for hold in of_tenant if hold["day"].startswith(allowance.period)]
    return [hold for hold in in_period if allowance.by == "tenant" or hold["user_id"] == row["user_id"]]


def _standing(allowance: Allowance, row: Row, sums: Sums, of_tenant: Sequence[Row]) -> Standing:
    key = _key_of(allowance, row)
    spent = next((getattr(total, allowance.unit) for total in sums if total[:2] == key), 0)
    amounts = (hold[f"held_{allowance.unit}"] for hold in _sharing(allowance, row, of_tenant))
    return Standing(allowance, Decimal(spent), reduce(EXACT.add, amounts, Decimal(0)))
