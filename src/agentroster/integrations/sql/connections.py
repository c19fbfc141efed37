"""One thread's connection to the database, whether its driver is sync or async."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.util import greenlet_spawn

from agentroster.integrations.sql import tables
from agentroster.integrations.sql.databases import Database

T = TypeVar("T")
Work = Callable[[sa.Connection], T]


class Link:
    """Connects on first use, and again after any failure. An async driver gets an event loop of its own."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._engine: sa.Engine | None = None
        self._connection: sa.Connection | None = None
        self._runner = asyncio.Runner()

    def begin(self, lock: str) -> None:
        """If this fails, nothing has been written."""
        was_connected = self._connection is not None
        try:
            self._run(lambda connection: self._begin(connection, lock))
        except sa.exc.DBAPIError as error:
            if not (was_connected and error.connection_invalidated):
                raise
            self.begin(lock)  # the server has restarted since the last transaction

    def commit(self, works: Sequence[Work[Any]]) -> list[Any]:
        """Do the works, and end the transaction. If this fails, they may or may not have taken effect."""

        def all_of_them(connection: sa.Connection) -> list[Any]:
            results = [work(connection) for work in works]
            self._database.commit(connection)
            return results

        return self._run(all_of_them)

    def close(self) -> None:
        self._disconnect()
        self._runner.close()

    def _begin(self, connection: sa.Connection, lock: str) -> None:
        self._database.begin_reading(connection)

    def _run(self, work: Work[T]) -> T:
        def connected() -> T:
            assert self._engine
            self._connection = self._connection or self._engine.connect()
            return work(self._connection)

        self._engine = self._engine or self._database.new_engine()
        try:
            return self._drive(connected)
        except Exception:
            self._disconnect()  # which also rolls back
            raise

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(Exception):
                self._drive(connection.invalidate)
                self._drive(connection.close)

    def _drive(self, fn: Callable[[], T]) -> T:
        if self._engine and self._engine.dialect.is_async:
            return self._runner.run(greenlet_spawn(fn))
        return fn()


class WritingLink(Link):
    """Makes the tables if they are missing, and takes a lock for each transaction."""

    _prepared: sa.Connection | None = None

    def _begin(self, connection: sa.Connection, lock: str) -> None:
        if connection is not self._prepared:
            self._database.prepare(connection)
            self._database.begin(connection, "the tables")
            tables.make(connection)
            self._database.commit(connection)
            self._prepared = connection
        self._database.begin(connection, lock)
