"""`Ledger`: the registry's operations, as jobs for the threads that talk to the database."""

from __future__ import annotations

import atexit
import json
import os
import threading
import time
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

import sqlalchemy as sa

from agentroster._system.forks import repair_after_fork
from agentroster._system.loops import Steps, Wait, block_on, wait_on
from agentroster.errors import InvalidDefinition, LedgerUnavailable
from agentroster.events.failures import ThrottledLog, logger
from agentroster.integrations.sql import tables
from agentroster.integrations.sql.books import Books
from agentroster.integrations.sql.connections import Link, Work, WritingLink
from agentroster.integrations.sql.databases import REPORT_TIMEOUTS, database_at
from agentroster.integrations.sql.lanes import Job, Lanes
from agentroster.integrations.sql.leases import Leases
from agentroster.integrations.sql.reports import sum_up
from agentroster.integrations.sql.waiting import Lines
from agentroster.models.spending import Allowance, Charge, Hold, LedgerStore, Query, Refusal, Spend, Standing

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

T = TypeVar("T")

_ledgers: WeakSet[Ledger] = WeakSet()
_ledgers_lock = threading.Lock()
_paused: list[Lanes] = []


class Ledger(LedgerStore):
    """One row for each model request, in a database that all workers share. Budgets and usage reports read it.

        registry = Registry(tenants, ledger=Ledger("sqlite:///usage.db"))

    `database` is the URL of a SQLite file or of PostgreSQL, or the app's own sync or async engine. The ledger connects
    as that engine would, but keeps a few connections and threads of its own, so it never waits for the app's pool or
    blocks an event loop. It makes its tables, whose names start with `agentroster_`, at its first write.

    SQLite serves the workers of one machine. Give it a file of its own, since it has one writer at a time and is put in
    WAL mode. What is written survives a crash of the process, but a power cut can lose the last rows.

    A request ends once its row is written. If the database fails or is silent for `timeout`, the request ends
    anyway, and the row is kept in memory until it can be written. Meanwhile, requests under a budget are refused, and
    so are all of a tenant that has `max_backlog` unwritten rows. Closing the registry, or the end of the process, waits
    until `timeout` passes without a write, and then logs the unwritten rows as errors. A report may take ten times
    `timeout`.

    A request waits `max_wait` for other requests' holds to end. A worker renews its holds while it lives, and those of
    a dead one expire after `lease`, with half as long again of grace. All times are in seconds.

    Raises `InvalidDefinition` for a value that cannot work. It does not connect until it is used.
    """

    def __init__(
        self,
        database: str | sa.URL | sa.Engine | AsyncEngine,
        *,
        timeout: float = 10,
        max_wait: float = 30,
        lease: float = 15,
        max_backlog: int = 10_000,
    ) -> None:
        for name, seconds, least in (("timeout", timeout, 0.001), ("max_wait", max_wait, 0), ("lease", lease, 0.001)):
            if not isinstance(seconds, int | float) or not least <= seconds <= 86_400:
                raise InvalidDefinition(f"{name} is a number of seconds from {least} to 86400, not {seconds!r}")
        if type(max_backlog) is not int or max_backlog < 1:
            raise InvalidDefinition(f"max_backlog is a whole number of at least 1, not {max_backlog!r}")
        self._timeout, self._max_wait, self._lease, self._max_backlog = timeout, max_wait, lease, max_backlog
        self._database = database_at(database, timeout)
        self._books = Books(self._database, lease)
        self._log = ThrottledLog()
        self._start_afresh()
        repair_after_fork(self, Ledger._start_afresh)  # the parent writes its own rows and renews its own holds
        with _ledgers_lock:
            _ledgers.add(self)

    def check_backlog(self, tenant: str | None) -> None:
        if self._writers.has_backlog(_lane_of(tenant), self._max_backlog):
            raise LedgerUnavailable(f"the ledger's database is behind, with {self._max_backlog:,} rows unwritten")

    async def take_hold(self, hold: Hold, allowances: Sequence[Allowance]) -> Refusal | None:
        lane = _lane_of(hold.estimate.tenant)

        async def attempt() -> Standing | None:
            job = Job(lane, partial(self._books.try_hold, hold, allowances))
            try:
                return await wait_on(self._answer(self._writers, job, self._timeout))
            except BaseException:
                if job.may_have_run:
                    self.release(hold)
                raise

        refusal = await self._lines.admit(lane, allowances, attempt, self._max_wait)
        if refusal is None:
            self._leases.keep(hold)
        return refusal

    def record(self, charge: Charge, allowances: Sequence[Allowance]) -> Steps[list[Standing]]:
        row, to_warn_of = tables.row_of(charge), list(allowances)

        def write(connection: sa.Connection) -> list[Standing]:
            return self._books.record(row, tuple(to_warn_of), connection)

        def written() -> Steps[list[Standing]]:
            # Behind a row that has waited too long already, there is no point in waiting.
            patience = self._writers.waiting_since(job) + self._timeout - time.monotonic()
            cancelled = yield Wait(job.tried, max(patience, 0), shielded=True)
            to_warn_of.clear()  # nobody would hear of it any more, so it is left to the next request
            if cancelled:
                raise cancelled
            return job.result or []

        job = Job(_lane_of(charge.tenant), write, durable=row)
        self._writers.add(job)
        self._leases.drop(charge.id)
        return written()

    def release(self, hold: Hold) -> None:
        id = hold.estimate.id
        self._writers.add(Job(_lane_of(hold.estimate.tenant), partial(self._books.erase, id), durable={"unsent": id}))
        self._leases.drop(id)

    def standings(self, charge: Charge, allowances: Sequence[Allowance]) -> Steps[list[Standing]]:
        untouched = [Standing(allowance, Decimal(0), Decimal(0)) for allowance in allowances]
        work = partial(self._books.standings, tables.row_of(charge), allowances)
        return self._read(_lane_of(charge.tenant), work, untouched)

    def report(self, query: Query) -> Steps[list[Spend]]:
        lane = _lane_of(query.only["tenant"]) if "tenant" in query.only else "all tenants"
        return self._read(lane, partial(sum_up, self._database, query), [])

    def closing(self) -> Steps[None]:
        cancelled, began = None, time.monotonic()
        for lanes in (self._writers, self._readers):
            stopped = lanes.stop_when_done()
            while not stopped.is_set:
                # Others may go on using the ledger, so only the writing of older rows counts as progress.
                unwritten = self._unwritten(began)
                cancelled = (yield Wait(stopped, self._timeout, shielded=True)) or cancelled
                if self._unwritten(began) == unwritten:
                    break
        for job in self._unwritten(began):
            job.is_logged = True
            logger.error("the ledger could not write this row: %s", json.dumps(job.durable, default=str))
        self._log.flush()
        if cancelled:
            raise cancelled

    def _unwritten(self, added_before: float) -> list[Job[Any]]:
        return [job for job in self._writers.durable_jobs() if job.since <= added_before and not job.is_logged]

    def _read(self, lane: str, work: Work[T], without_tables: T) -> Steps[T]:
        def read(connection: sa.Connection) -> T:
            return work(connection) if tables.have_been_made(connection) else without_tables

        return self._answer(self._readers, Job(lane, read), self._timeout * REPORT_TIMEOUTS)

    def _answer(self, lanes: Lanes, job: Job[T], timeout: float) -> Steps[T]:
        lanes.add(job)
        try:
            yield Wait(job.tried, timeout)
        finally:
            if not job.tried.is_set:
                lanes.withdraw(job)
        if not job.tried.is_set:
            raise LedgerUnavailable(f"the ledger's database has not answered in {timeout:g} seconds")
        if isinstance(job.error, LedgerUnavailable):
            raise LedgerUnavailable(*job.error.args)
        if job.error:
            cause = getattr(job.error, "orig", None) or job.error
            raise LedgerUnavailable(f"the ledger's database has failed with {type(cause).__name__}") from cause
        return job.result  # type: ignore[return-value]

    def _renew(self, tenant: str | None, ids: list[str]) -> None:
        job = Job(_lane_of(tenant), partial(self._books.renew, ids))
        self._writers.add(job, first=True)

    def _start_afresh(self) -> None:
        database, log = self._database, self._log
        self._writers = Lanes(partial(WritingLink, database), threads=database.writers, jobs_per_turn=8, log=log)
        self._readers = Lanes(partial(Link, database), threads=4, jobs_per_turn=1, log=log)
        self._lines = Lines()
        self._leases = Leases(self._renew, every=self._lease / 6)


def _lane_of(tenant: str | None) -> str:
    return tables.account_of(tables.storable(tenant))


def _finish_writing() -> None:
    with _ledgers_lock:
        ledgers = list(_ledgers)
    for ledger in ledgers:
        if ledger._unwritten(time.monotonic()):
            block_on(ledger.closing())


def _disconnect_for_fork() -> None:
    """A child that inherited an open SQLite file would believe that it holds its parent's locks, and lose rows."""
    _ledgers_lock.acquire()
    for ledger in _ledgers:
        for lanes in (ledger._writers, ledger._readers):
            _paused.append(lanes)
            lanes.pause().block(ledger._timeout)


def _resume_in_parent() -> None:
    while _paused:
        _paused.pop().resume()
    _ledgers_lock.release()


def _forget_in_child() -> None:
    _paused.clear()
    _ledgers_lock.release()


atexit.register(_finish_writing)
if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(before=_disconnect_for_fork, after_in_parent=_resume_in_parent, after_in_child=_forget_in_child)
