"""The ledger's tables, which are a stored format, and how a charge becomes a row of them.

`usage` has the rows. `totals` has their sums by account and period, and changes in the same transaction, so that
checking a budget reads no row of `usage`. A request under way has a row in `holds` instead.
"""

from __future__ import annotations

import hashlib
import json
import re
from decimal import Decimal
from functools import lru_cache, reduce
from typing import Any

import sqlalchemy as sa

from agentroster.errors import LedgerUnavailable
from agentroster.models.spending import EXACT, Charge

SCHEMA_VERSION = 1

_MAX_NAME = 200
_MARK = "\N{REPLACEMENT CHARACTER}"
_UNSTORABLE = re.compile(f"[\0\ud800-\udfff]|^{_MARK}")


class Money(sa.TypeDecorator[Decimal]):
    """An exact decimal. SQLite has none, so there it is text, and a sum arrives as its terms with commas between."""

    impl = sa.Numeric
    cache_ok = True

    def load_dialect_impl(self, dialect: sa.Dialect) -> sa.types.TypeEngine[Any]:
        return sa.Text() if dialect.name == "sqlite" else sa.Numeric()

    def process_bind_param(self, value: Decimal | None, dialect: sa.Dialect) -> Decimal | str | None:
        if value is None or dialect.name != "sqlite":
            return value
        return f"{value:f}"

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Decimal | None:
        if isinstance(value, str):
            return reduce(EXACT.add, map(Decimal, value.split(",")))
        return value  # type: ignore[no-any-return]


def _columns_of_a_charge() -> list[sa.Column[Any]]:
    names = "tenant", "user_id", "run_id", "root_run_id", "agent", "version", "releases", "component"
    return [
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("time", sa.DateTime(timezone=True), nullable=False),
        sa.Column("day", sa.Text, nullable=False),
        *(sa.Column(name, sa.Text) for name in (*names, "provider", "model_id")),
        sa.Column("input_tokens", sa.BigInteger, nullable=False),
        sa.Column("output_tokens", sa.BigInteger, nullable=False),
        sa.Column("counts", sa.Text, nullable=False),  # JSON with every unit, such as cache_read_tokens
        sa.Column("cost", Money),  # NULL is unknown
        sa.Column("charged", Money, nullable=False),
        sa.Column("estimated", sa.Boolean, nullable=False),
    ]


metadata = sa.MetaData()

schema = sa.Table("agentroster_schema", metadata, sa.Column("version", sa.Integer, nullable=False))

usage = sa.Table(
    "agentroster_usage",
    metadata,
    *_columns_of_a_charge(),
    sa.Index("agentroster_usage_by_time", "time"),
    sa.Index("agentroster_usage_by_tenant", "tenant", "time"),
)

holds = sa.Table(
    "agentroster_holds",
    metadata,
    *_columns_of_a_charge(),  # the estimate that is recorded if its worker dies
    sa.Column("account", sa.Text, nullable=False, index=True),
    sa.Column("held_tokens", sa.BigInteger, nullable=False),
    sa.Column("held_usd", Money, nullable=False),
    sa.Column("lease", sa.Double, nullable=False),  # the seconds for which its worker renews it
    sa.Column("expires", sa.Double, nullable=False),  # in seconds since 1970, by the database's clock
    sa.Column("grace_ends", sa.Double),  # set by whoever first finds it expired
)

totals = sa.Table(
    "agentroster_totals",
    metadata,
    sa.Column("account", sa.Text, primary_key=True),
    sa.Column("period", sa.Text, primary_key=True),
    sa.Column("tokens", sa.BigInteger, nullable=False),
    sa.Column("usd", Money, nullable=False),
    sqlite_with_rowid=False,
)

warnings = sa.Table(
    "agentroster_warnings",
    metadata,
    sa.Column("account", sa.Text, primary_key=True),
    sa.Column("period", sa.Text, primary_key=True),
    sa.Column("budget", sa.Text, primary_key=True),
)


def have_been_made(connection: sa.Connection) -> bool:
    """Raises if they are of a version that this release does not know."""
    if not sa.inspect(connection).has_table(schema.name):
        return False
    if (version := connection.scalar(sa.select(schema.c.version))) != SCHEMA_VERSION:
        raise LedgerUnavailable(
            f"the ledger's tables are of version {version}, and this release of agentroster knows only version "
            f"{SCHEMA_VERSION}. Upgrade agentroster"
        )
    return True


def make(connection: sa.Connection) -> None:
    """Call it in a transaction that keeps other workers out."""
    if not have_been_made(connection):
        metadata.create_all(connection)
        connection.execute(schema.insert(), {"version": SCHEMA_VERSION})


def row_of(charge: Charge) -> dict[str, Any]:
    """Names come from callers and providers. None may make a row that the database refuses."""
    counts = dict(charge.counts)
    names = "tenant", "run_id", "root_run_id", "agent", "version", "component", "provider", "model_id"
    return {
        **{name: storable(getattr(charge, name)) for name in names},
        "id": charge.id,
        "time": charge.time,
        "day": charge.time.date().isoformat(),
        "user_id": storable(charge.user),
        "releases": storable(charge.releases, longest=10_000),
        "input_tokens": int(counts.get("input_tokens", 0)),
        "output_tokens": int(counts.get("output_tokens", 0)),
        "counts": json.dumps(counts),
        "cost": charge.cost,
        "charged": charge.charged,
        "estimated": charge.estimated,
    }


def storable(name: str | None, longest: int = _MAX_NAME) -> str | None:
    """The name itself or, if a database could not store or index it, a stand-in that no other name has."""
    if name is None or (len(name) <= longest and not _UNSTORABLE.search(name)):
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return f"{_MARK}{_UNSTORABLE.sub(_MARK, name[:100])} {digest}"


@lru_cache(maxsize=4096)
def account_of(*names: str | None) -> str:
    """The key of a tenant's totals or, given its user too, of that user's. It takes names as they are stored."""
    return json.dumps(names, ensure_ascii=False)
