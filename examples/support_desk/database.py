"""The desk's tables, on SQLite or PostgreSQL, and the two ways to use them: a short read, and the run's transaction."""

import atexit
import shutil
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, create_async_engine

from agentroster import Key
from agentroster.integrations.sql import Ledger

TRANSACTION = Key[AsyncSession]("store:transaction")

TABLES = sa.MetaData()


def table(name: str, key: str, /, **columns: Any) -> sa.Table:
    """A table whose primary key is the columns that `key` names."""
    made = [sa.Column(column, kind, primary_key=column in key.split()) for column, kind in columns.items()]
    return sa.Table(name, TABLES, *made)


tenants = table("tenants", "id", id=sa.Text, data=sa.JSON)
logins = table("logins", "digest", digest=sa.Text, tenant=sa.Text, staff=sa.Text)
turns = table(
    "turns",
    "id",
    id=sa.Integer,
    tenant=sa.Text,
    customer=sa.Text,
    thread=sa.Text,
    question=sa.Text,
    answer=sa.Text,
)
sa.Index("turns_by_thread", turns.c.tenant, turns.c.customer, turns.c.thread)
approvals = table("approvals", "turn", turn=sa.Integer, tenant=sa.Text, run=sa.Text, pause=sa.Text)
jobs = table("jobs", "id", id=sa.Text, run=sa.Text, number=sa.Integer, due=sa.Double)
receipts = table("receipts", "tenant customer number", tenant=sa.Text, customer=sa.Text, number=sa.Integer)


def locate(url: str | None) -> sa.URL:
    """The given database, or else a SQLite file that lasts as long as the process."""
    if url:
        return sa.make_url(url)
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return sa.URL.create("sqlite", database=str(Path(folder, "desk.db")))


def connect(url: sa.URL) -> AsyncEngine:
    if url.get_backend_name() == "sqlite":
        url = url.set(drivername="sqlite+aiosqlite")
        return create_async_engine(url, poolclass=sa.NullPool, connect_args={"timeout": 30})
    return create_async_engine(url, max_overflow=25, pool_pre_ping=True)


def open_ledger(url: sa.URL) -> Ledger:
    """SQLite has one writer at a time, so there the ledger gets a file of its own."""
    if url.get_backend_name() == "sqlite":
        url = url.set(database=f"{url.database}.usage")
    return Ledger(url)


async def read(engine: AsyncEngine, query: sa.Select[Any]) -> Sequence[Any]:
    """Gives its connection back at once, so that none is held while a model thinks."""
    async with engine.connect() as connection:
        return (await connection.execute(query)).all()


async def transaction(engine: AsyncEngine) -> AsyncIterator[AsyncSession]:
    """All that a run writes. It connects at the first write, and commits only if the whole run succeeds.

    From then on, SQLite makes every other writer wait, whatever its tenant. PostgreSQL locks only the rows.
    """
    async with AsyncSession(engine) as session, session.begin():
        yield session
