"""The statements that keep rows, holds and totals in step. All that write run under their tenant's lock.

A hold whose worker has stopped renewing it expires in two steps. Whoever first finds it expired gives it a time of
grace, and only after that does it become a row. Otherwise, the first request after an outage of the database would
take the holds of living workers, which have had no chance to renew them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from agentroster.integrations.sql.databases import Database
from agentroster.integrations.sql.tables import (
    Money,
    account_of,
    holds,
    row_of,
    storable,
    totals,
    usage,
    warnings,
)
from agentroster.models.spending import EXACT, Allowance, Hold, Standing

WARN_AT = Decimal("0.8")

Row = Mapping[Any, Any]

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
        self._find_expired = sa.select(*holds.c[_IN_TOTALS]).where(of_tenant, holds.c.expires < now)
        self._find_live = self._find_holds.where(holds.c.expires >= now)
        self._add_hold = holds.insert().values(lease=lease, expires=now + lease)
        this_hold = holds.c.id == given("which")
        self._renew = holds.update().where(this_hold).values(expires=now + lease, grace_ends=None)
        self._give_grace = holds.update().where(this_hold).values(grace_ends=now + holds.c.lease * 0.5)
        self._drop_hold = holds.delete().where(this_hold)
        self._take_estimate = self._drop_hold.returning(*holds.c[tuple(usage.c.keys())])

        self._add_row = usage.insert()
        self._take_row = usage.delete().where(usage.c.id == given("which")).returning(*usage.c[_IN_TOTALS])
        self._find_total = sa.select(totals.c.tokens, totals.c.usd).where(
            totals.c.account == given("account"), totals.c.period == given("period")
        )
        usd = database.plus.format(f"{totals.name}.usd", "excluded.usd")
        self._add_to_totals = sa.text(
            f"INSERT INTO {totals.name} (account, period, tokens, usd) VALUES (:account, :period, :tokens, :usd) "
            f"ON CONFLICT (account, period) DO UPDATE SET tokens = {totals.name}.tokens + excluded.tokens, usd = {usd}"
        ).bindparams(given("usd", type_=Money))
        self._note_warning = sa.text(
            f"INSERT INTO {warnings.name} (account, period, budget) VALUES (:account, :period, :budget) "
            "ON CONFLICT DO NOTHING"
        )

    def try_hold(self, hold: Hold, allowances: Sequence[Allowance], connection: sa.Connection) -> Standing | None:
        """Take the hold, or else return the allowance that is in its way, and a spent one if there is any."""
        row = row_of(hold.estimate)
        tenant = row["tenant"]
        held = self._holds_after_expiry(tenant, connection)
        standings = [self._standing(tenant, allowance, held, connection) for allowance in allowances]
        if full := [standing for standing in standings if not standing.has_room]:
            # Of several that are spent, the month is the one to wait for.
            return min(full, key=lambda standing: (not standing.is_spent, len(standing.allowance.period)))
        row |= {"account": account_of(tenant), "held_tokens": hold.tokens, "held_usd": hold.usd}
        connection.execute(self._add_hold, row)
        return None

    def renew(self, ids: Sequence[str], connection: sa.Connection) -> None:
        connection.execute(self._renew, [{"which": id} for id in ids])

    def erase(self, id: str, connection: sa.Connection) -> None:
        """Remove a request's hold or, if it has none, any row: an expired hold's estimate, or an earlier attempt's."""
        if not connection.execute(self._drop_hold, {"which": id}).rowcount:
            for earlier in connection.execute(self._take_row, {"which": id}).mappings().all():
                self._count(earlier, -1, connection)

    def record(self, row: Row, connection: sa.Connection) -> None:
        self.erase(row["id"], connection)
        self._add(row, connection)

    def new_warnings(
        self, tenant: str | None, allowances: Sequence[Allowance], connection: sa.Connection
    ) -> list[Standing]:
        """The allowances that are nearly spent, and that no worker has been told of."""
        found = []
        for allowance in allowances:
            standing = self._standing(tenant, allowance, (), connection)
            if standing.spent >= EXACT.multiply(allowance.limit, WARN_AT):
                budget = f"{EXACT.normalize(allowance.limit):f} {allowance.unit}"
                if connection.execute(self._note_warning, {**_key(tenant, allowance), "budget": budget}).rowcount:
                    found.append(standing)
        return found

    def standings(
        self, tenant: str | None, allowances: Sequence[Allowance], connection: sa.Connection
    ) -> list[Standing]:
        """It only reads, so it counts an expired hold as the estimate that it will become, as a report does."""
        of = {"of": account_of(tenant)}
        live = connection.execute(self._find_live, of).mappings().all()
        expired = connection.execute(self._find_expired, of).mappings().all()
        found = []
        for allowance in allowances:
            _, spent, held = self._standing(tenant, allowance, live, connection)
            for row in expired:
                if _counts_for(allowance, row):
                    spent = EXACT.add(spent, _amounts(row)[allowance.unit])
            found.append(Standing(allowance, spent, held))
        return found

    def _holds_after_expiry(self, tenant: str | None, connection: sa.Connection) -> list[Row]:
        held: list[Row] = []
        for hold in connection.execute(self._find_holds, {"of": account_of(tenant)}).mappings().all():
            if hold["is_lost"]:
                estimate = connection.execute(self._take_estimate, {"which": hold["id"]}).mappings().one()
                self._add(dict(estimate), connection)
                continue
            if hold["needs_grace"]:
                connection.execute(self._give_grace, {"which": hold["id"]})
            held.append(hold)
        return held

    def _standing(
        self, tenant: str | None, allowance: Allowance, of_tenant: Sequence[Row], connection: sa.Connection
    ) -> Standing:
        total = connection.execute(self._find_total, _key(tenant, allowance)).first()
        held = Decimal(0)
        for hold in of_tenant:
            if _counts_for(allowance, hold):
                held = EXACT.add(held, hold[f"held_{allowance.unit}"])
        return Standing(allowance, Decimal(getattr(total, allowance.unit, 0)), held)

    def _add(self, row: Row, connection: sa.Connection) -> None:
        connection.execute(self._add_row, row)
        self._count(row, 1, connection)

    def _count(self, row: Row, sign: int, connection: sa.Connection) -> None:
        """Every total is kept whether or not a budget reads it, so that a new budget counts what came before it."""
        amounts = _amounts(row)
        change = {"tokens": sign * amounts["tokens"], "usd": EXACT.multiply(sign, amounts["usd"])}
        accounts = account_of(row["tenant"]), account_of(row["tenant"], row["user_id"])
        periods = row["day"], row["day"][:7]
        changes = [{"account": account, "period": period, **change} for account in accounts for period in periods]
        connection.execute(self._add_to_totals, changes)


def _amounts(row: Row) -> dict[str, Any]:
    return {"tokens": row["input_tokens"] + row["output_tokens"], "usd": row["charged"]}


def _key(tenant: str | None, allowance: Allowance) -> dict[str, str]:
    account = account_of(tenant, storable(allowance.user)) if allowance.is_by_user else account_of(tenant)
    return {"account": account, "period": allowance.period}


def _counts_for(allowance: Allowance, row: Row) -> bool:
    is_theirs = not allowance.is_by_user or row["user_id"] == storable(allowance.user)
    return bool(is_theirs and row["day"].startswith(allowance.period))
