"""All that differs between SQLite and PostgreSQL: connecting, locking, the clock, and adding decimals."""

from __future__ import annotations

import hashlib
import math
import sqlite3
import time
from abc import ABC, abstractmethod
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar, cast

import sqlalchemy as sa

from agentroster.errors import InvalidDefinition
from agentroster.integrations.sql.tables import Money
from agentroster.models.spending import EXACT

REPORT_TIMEOUTS = 10
"""How many times the ledger's timeout a report may take."""

# Each transaction is begun by a statement of our own, since no driver's way takes the lock that it needs.
_OPTIONS: dict[str, Any] = {"isolation_level": "AUTOCOMMIT", "hide_parameters": True}


class Database(ABC):
    writers: ClassVar[int]
    """How many threads of a process can write at once."""
    now: ClassVar[sa.ColumnElement[float]]
    """Seconds since 1970, on a clock that all workers share."""
    plus: ClassVar[str]
    """A format for the SQL that adds two amounts of money."""

    @abstractmethod
    def new_engine(self) -> sa.Engine:
        """An engine for one thread. Its driver may be async."""

    @abstractmethod
    def prepare(self, connection: sa.Connection) -> None:
        """Set up a new connection that will write."""

    @abstractmethod
    def begin(self, connection: sa.Connection, lock: str) -> None:
        """Begin a transaction, during which no worker runs another with the same `lock`."""

    @abstractmethod
    def commit(self, connection: sa.Connection) -> None:
        """End a transaction of either kind."""

    @abstractmethod
    def begin_reading(self, connection: sa.Connection) -> None:
        """Begin a transaction that sees one moment, and that no writer waits for."""

    @abstractmethod
    def sum(self, money: sa.ColumnElement[Decimal]) -> sa.ColumnElement[Decimal]:
        """The exact sum."""


class SQLite(Database):
    writers = 1
    now = sa.literal_column("((julianday('now') - 2440587.5) * 86400)", sa.Double)
    plus = "agentroster_add({}, {})"

    def __init__(self, url: sa.URL, timeout: float) -> None:
        if url.database in (None, "", ":memory:", "file::memory:") or url.query.get("mode") == "memory":
            raise InvalidDefinition(
                'a ledger in memory would be lost, and no other worker would see it. Name a file: "sqlite:///usage.db"'
            )
        if "uri" not in url.query:  # the app may change its directory before the first request
            url = url.set(database=str(Path(url.database).absolute()))
        self.url, self._timeout = url.set(drivername="sqlite"), timeout

    def new_engine(self) -> sa.Engine:
        return sa.create_engine(self.url, connect_args={"timeout": self._timeout}, **_OPTIONS)

    def prepare(self, connection: sa.Connection) -> None:
        driver = _driver_of(connection)
        driver.create_function("agentroster_add", 2, _add_texts, deterministic=True)
        self._use_write_ahead_log(driver)
        driver.execute("PRAGMA synchronous = NORMAL")

    def begin(self, connection: sa.Connection, lock: str) -> None:
        _driver_of(connection).execute("BEGIN IMMEDIATE")

    def commit(self, connection: sa.Connection) -> None:
        _driver_of(connection).commit()

    def begin_reading(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    def sum(self, money: sa.ColumnElement[Decimal]) -> sa.ColumnElement[Decimal]:
        return sa.func.group_concat(money, type_=Money)

    def _use_write_ahead_log(self, driver: sqlite3.Connection) -> None:
        """When workers start together, SQLite refuses this one statement at once instead of waiting its turn."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                driver.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)


def _driver_of(connection: sa.Connection) -> sqlite3.Connection:
    return cast(sqlite3.Connection, connection.connection.driver_connection)


def _add_texts(first: str, second: str) -> str:
    return f"{EXACT.add(Decimal(first), Decimal(second)):f}"


class PostgreSQL(Database):
    writers = 4
    now = sa.literal_column("date_part('epoch', clock_timestamp())", sa.Double)
    plus = "{} + {}"

    # The second timeout frees the lock of a worker that has frozen, or lost its network, inside a transaction.
    _LOCK = sa.text(
        "SELECT set_config('lock_timeout', :wait, true), set_config('idle_in_transaction_session_timeout', :wait, true)"
        ", pg_advisory_xact_lock(CAST(:key AS BIGINT))"
    )

    def __init__(self, url: sa.URL, model: sa.Engine | None, timeout: float) -> None:
        """`model` is the app's engine, whose way of connecting is copied."""
        self._model = model or sa.create_engine(url, connect_args=_giving_up_after(timeout, url))
        self._milliseconds = str(math.ceil(timeout * 1000))

    def new_engine(self) -> sa.Engine:
        # A pool of its own: requests that wait for the ledger may be holding every connection of the app's.
        url, pool = self._model.url, self._model.pool.recreate()
        if self._model.dialect.is_async:
            from sqlalchemy.ext.asyncio import create_async_engine  # which needs greenlet

            return create_async_engine(url, pool=pool, **_OPTIONS).sync_engine
        return sa.create_engine(url, pool=pool, **_OPTIONS)

    def prepare(self, connection: sa.Connection) -> None:
        """Nothing is set for the session, which a pooler such as PgBouncer would hand to others."""

    def begin(self, connection: sa.Connection, lock: str) -> None:
        key = int.from_bytes(hashlib.sha256(f"agentroster {lock}".encode()).digest()[:8], signed=True)
        connection.exec_driver_sql("BEGIN ISOLATION LEVEL READ COMMITTED")
        connection.execute(self._LOCK, {"wait": self._milliseconds, "key": key}).close()

    def commit(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("COMMIT")

    def begin_reading(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def sum(self, money: sa.ColumnElement[Decimal]) -> sa.ColumnElement[Decimal]:
        return sa.func.sum(money, type_=Money)


def _giving_up_after(timeout: float, url: sa.URL) -> dict[str, Any]:
    """Left to itself, a driver waits for many minutes for a server that has vanished."""
    if url.get_driver_name() == "asyncpg":
        return {"timeout": timeout, "command_timeout": timeout * REPORT_TIMEOUTS}
    if not url.get_driver_name().startswith("psycopg"):
        return {}
    seconds = math.ceil(timeout)
    settings = {"connect_timeout": seconds, "keepalives_idle": seconds, "tcp_user_timeout": seconds * 1000}
    return {name: value for name, value in settings.items() if name not in url.query}


def database_at(given: object, timeout: float) -> Database:
    """No message quotes the URL, which may hold a password."""
    engine = getattr(given, "sync_engine", given)
    if isinstance(engine, sa.Engine):
        url = engine.url
    elif isinstance(given, str | sa.URL):
        try:
            url, engine = sa.make_url(given), None
        except (sa.exc.ArgumentError, ValueError):
            raise InvalidDefinition(
                'a ledger\'s URL looks like "sqlite:///usage.db" or "postgresql+psycopg://user@host/database"'
            ) from None
    else:
        raise InvalidDefinition(f"a ledger takes a URL or a SQLAlchemy engine, not a {type(given).__name__}")

    if url.drivername == "postgres":  # as many hosts spell it
        url = url.set(drivername="postgresql")
    if url.get_backend_name() == "sqlite":
        return SQLite(url, timeout)
    if url.get_backend_name() != "postgresql":
        raise InvalidDefinition(f"a ledger is kept in SQLite or PostgreSQL, not in {url.get_backend_name()}")
    try:
        return PostgreSQL(url, engine, timeout)
    except ImportError as error:
        raise ImportError(f"{error}. A ledger in PostgreSQL needs a driver, such as psycopg[binary]") from error
