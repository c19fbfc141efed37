"""What a ledger can be given, and what it does when its database fails."""

import json
import sqlite3
import subprocess
import sys
import traceback
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import anyio
import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from agentroster import Registry
from agentroster.errors import BudgetExceeded, InvalidDefinition, LedgerUnavailable, LimitUnavailable
from agentroster.integrations.sql import Ledger
from agentroster.limits import Budget
from tests.ledger.kit import ask, begin, connected, eventually, finish, locked, on, registry_on, rows, total
from tests.ledger.postgres import PASSWORD, PATIENCE

pytestmark = pytest.mark.anyio

TWO_REQUESTS = Budget(usd="0.004", per="month")
ROOT = Path(__file__).parents[2]
SAMPLE = (ROOT / "tests/samples/ledger_v1.sql").read_text()


async def spends_a_budget(database):
    async with registry_on(database, TWO_REQUESTS) as registry:
        await ask(registry)
        await ask(registry)
        with pytest.raises(BudgetExceeded):
            await ask(registry)
        async with registry.run(tenant="acme"):
            (state,) = await registry.usage.budgets()
        line = await total(registry, by=("tenant", "model"))
    assert line.cost == state.spent == Decimal("0.004")


async def test_the_apps_engine_serves_even_when_its_pool_is_empty_and_stays_as_it_was(url):
    engine = sa.create_engine(url, pool_size=1, max_overflow=0)
    with engine.connect():
        await spends_a_budget(engine)
    engine.dispose()
    with engine.connect() as connection:
        assert connection.exec_driver_sql("DELETE FROM agentroster_usage").rowcount == 2
        connection.rollback()
    engine.dispose()
    assert len(rows(url)) == 2


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_the_apps_async_engine_serves_with_its_own_way_of_connecting(postgres, driver):
    url = sa.make_url(postgres.new_database())
    engine = create_async_engine(url.set(drivername=f"postgresql+{driver}", password="expired"))
    sa.event.listen(engine.sync_engine, "do_connect", lambda *given: given[-1].update(password=PASSWORD))
    await spends_a_budget(engine)
    async with engine.connect() as connection:
        assert await connection.scalar(sa.text("SELECT count(*) FROM agentroster_usage")) == 2
    await engine.dispose()


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_an_async_driver_needs_no_asyncio_in_the_app(postgres, sqlite, anyio_backend):
    await spends_a_budget(postgres.new_database().replace("psycopg", "asyncpg"))
    await spends_a_budget(create_async_engine(sqlite.replace("sqlite", "sqlite+aiosqlite", 1)))


async def test_a_relative_path_is_taken_from_where_the_ledger_was_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    registry = registry_on("sqlite:///usage.db")
    monkeypatch.chdir(tmp_path.parent)
    async with registry:
        await ask(registry)
    assert [file.name for file in tmp_path.iterdir()] == ["usage.db"]  # closing has folded its log in


@pytest.mark.parametrize(
    "wrong",
    [
        *({"database": each} for each in ("usage.db", "sqlite://", "sqlite:///:memory:", "mysql://a:secret@b/c", 5)),
        {"timeout": 0},
        {"max_wait": float("nan")},
        {"lease": "1"},
        {"max_backlog": 0},
    ],
)
def test_a_ledger_that_cannot_work_is_refused(sqlite, wrong):
    with pytest.raises(InvalidDefinition) as refused:
        Ledger(**{"database": sqlite, **wrong})
    assert "secret" not in str(refused.value)


def test_a_registry_takes_no_url_for_a_ledger(sqlite):
    with pytest.raises(InvalidDefinition, match="Ledger"):
        Registry(ledger=sqlite)


async def test_a_ledger_of_version_1_is_read_and_written(tmp_path, sqlite):
    with closing(sqlite3.connect(tmp_path / "usage.db")) as connection:
        connection.executescript(SAMPLE)
    async with registry_on(sqlite, Budget(usd="0.255", per="month")) as registry:
        lines = await registry.usage.report(by=("tenant", "user", "component", "agent", "version"))
        assert [(line.tenant, line.user, line.component, line.version, line.cost) for line in lines] == [
            ("acme", "ada", "model:priced", "2", Decimal("0.002")),
            ("acme", "ada", "tool:search", None, Decimal("0.25")),
            ("acme", "bo", "model:priced", None, Decimal("0.001001")),  # a dead worker's hold
            ("initech", None, "model:unpriced", None, None),
        ]
        with on(registry, 2026, 12, 31):
            await ask(registry, input=3000)
            with pytest.raises(BudgetExceeded):
                await ask(registry)


async def test_the_tables_are_those_of_the_sample(tmp_path, sqlite):
    """A change to them needs a new version, a migration and a new sample."""
    definitions = "SELECT sql FROM sqlite_master WHERE sql IS NOT NULL"
    async with registry_on(sqlite) as registry:
        await ask(registry)
    with closing(sqlite3.connect(":memory:")) as sample, closing(sqlite3.connect(tmp_path / "usage.db")) as made:
        sample.executescript(SAMPLE)
        old, new = ({"".join(sql.split()) for (sql,) in each.execute(definitions)} for each in (sample, made))
    assert old == new


async def test_a_ledger_of_a_later_version_is_refused_and_left_alone(url):
    async with registry_on(url, TWO_REQUESTS) as registry:
        await ask(registry)
    with connected(url) as connection:
        connection.exec_driver_sql("UPDATE agentroster_schema SET version = 2")
    async with registry:
        with pytest.raises(LimitUnavailable, match="version 2"):
            await ask(registry)
        with pytest.raises(LedgerUnavailable, match="version 2"):
            await registry.usage.report()
    assert len(rows(url)) == 1


async def test_while_the_database_is_down_budgets_refuse_and_no_row_is_lost(postgres, caplog):
    url = postgres.new_database()
    async with registry_on(url, TWO_REQUESTS, max_backlog=3) as registry, registry.run(tenant="acme"):
        under_way = await begin(registry)
        postgres.crash()
        await finish(under_way)
        with pytest.raises(LimitUnavailable, match="cannot be checked") as refused:
            await ask(registry)
        with pytest.raises(LedgerUnavailable):
            await registry.usage.report()
        for _ in range(3):
            await ask(registry, "initech")
        with pytest.raises(LimitUnavailable, match="3 rows unwritten"):
            await ask(registry, "initech")
        async with registry.run(parent=None):  # one tenant's backlog is not another's
            await finish(await begin(registry))

        postgres.start()

        async def all_are_written():
            return len(rows(url)) == 5

        await eventually(all_are_written)
        await ask(registry)
    assert rows(url, "agentroster_holds") == []
    assert refused.value.retry_after
    assert "the ledger's database raised OperationalError" in caplog.text
    assert PASSWORD not in caplog.text + "".join(traceback.format_exception(refused.value))


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
async def test_a_restart_between_two_requests_refuses_neither(postgres, driver):
    async with registry_on(postgres.new_database().replace("psycopg", driver), TWO_REQUESTS) as registry:
        await ask(registry)
        await total(registry)
        postgres.crash()
        postgres.start()
        await ask(registry)
        assert (await total(registry)).requests == 2


async def test_a_commit_whose_answer_is_lost_leaves_one_row_and_no_hold(postgres):
    url, losses = postgres.new_database(), []

    class LosingCursor(psycopg.Cursor):
        def execute(self, query, *arguments, **options):
            super().execute(query, *arguments, **options)
            if query == "COMMIT" and losses:
                raise losses.pop()
            return self

    engine = sa.create_engine(url, connect_args={"cursor_factory": LosingCursor})
    async with registry_on(engine, Budget(tokens=10_000, per="month")) as registry, registry.run(tenant="acme"):
        call = await begin(registry)
        losses.append(psycopg.OperationalError())
        await finish(call)
        await ask(registry)  # behind the second attempt at that row
        losses.append(psycopg.OperationalError())
        with pytest.raises(LimitUnavailable):
            await begin(registry)
        await ask(registry)
        (state,) = await registry.usage.budgets()
    assert (len(rows(url)), state.spent, state.held) == (3, 3300, 0)


async def test_a_database_that_does_not_answer_refuses_in_time_and_blocks_no_loop(url):
    async with registry_on(url) as patient:
        await ask(patient, "initech")
    async with registry_on(url, TWO_REQUESTS, timeout=0.2) as registry:
        with locked(url):  # by the loop's own thread, so a ledger that blocked the loop could never go on
            with pytest.raises(LimitUnavailable):
                await ask(registry)
            await ask(registry, "initech")

        async def both_are_written():
            return len(rows(url)) == 2

        await eventually(both_are_written)


async def test_on_postgresql_a_tenant_whose_rows_are_stuck_holds_up_no_other(postgres):
    url = postgres.new_database()
    async with registry_on(url, Budget(usd=100, per="month")) as registry, registry.run(tenant="acme"):
        await ask(registry)
        calls = [await begin(registry) for _ in range(30)]
        async with anyio.create_task_group() as tasks:
            with connected(url) as connection:
                connection.exec_driver_sql("BEGIN")
                connection.exec_driver_sql("SELECT * FROM agentroster_totals FOR UPDATE")
                for call in calls:
                    tasks.start_soon(finish, call)
                await anyio.wait_all_tasks_blocked()
                for _ in range(3):
                    await ask(registry, "globex")
                assert (await total(registry, tenant="acme")).requests == 1
        assert (await total(registry, tenant="acme")).requests == 31


async def test_an_answer_that_comes_after_its_hold_has_expired_replaces_the_estimate(url):
    budget = Budget(tokens=100_000, per="month")
    async with registry_on(url, budget, lease=3600) as registry, registry.run(tenant="acme"):
        slow = await begin(registry)
        with connected(url) as connection:
            connection.exec_driver_sql("UPDATE agentroster_holds SET expires = 0")
            (state,) = await registry.usage.budgets()
            assert (state.spent, state.held, (await total(registry)).estimated) == (101, 0, 1)
            await ask(registry)
            assert len(rows(url, "agentroster_holds")) == 1  # its worker gets time to renew it, as after an outage
            connection.exec_driver_sql("UPDATE agentroster_holds SET grace_ends = 0")
        await ask(registry)
        assert sorted(bool(row["estimated"]) for row in rows(url)) == [False, False, True]
        await finish(slow)
        line, (state,) = await total(registry), await registry.usage.budgets()
    assert (line.requests, line.estimated, state.spent) == (3, 0, 3300)


async def test_closing_logs_the_rows_that_it_cannot_write_and_they_are_still_written_later(tmp_path, caplog):
    folder = tmp_path / "missing"
    url = f"sqlite:///{folder}/usage.db"
    async with registry_on(url, timeout=0.1) as registry:
        await ask(registry, user="ada")
    (logged,) = (message for message in caplog.messages if "could not write" in message)
    assert json.loads(logged.partition(": ")[2]).items() >= {"user_id": "ada", "input_tokens": 1000}.items()
    folder.mkdir()
    async with registry_on(url) as reader:
        await eventually(reader.usage.report)
    await registry.aclose()


def run_program(code, *arguments):
    command = [sys.executable, "-W", "error", "-c", code, *arguments]
    subprocess.run(command, check=True, cwd=ROOT, timeout=PATIENCE)


def test_a_process_that_ends_without_closing_its_registry_writes_its_rows(sqlite):
    program = """
import asyncio, sys
from agentroster import Registry
from agentroster.integrations.sql import Ledger

async def main():
    registry = Registry(ledger=Ledger(sys.argv[1], timeout=60))
    for _ in range(300):
        registry.usage.charge("1")

asyncio.run(main())
"""
    run_program(program, sqlite)
    assert len(rows(sqlite)) == 300


def test_a_forked_child_writes_its_own_rows_even_after_its_parent_has_closed(url):
    program = """
import asyncio, os, sys, warnings
from agentroster import Registry
from agentroster.integrations.sql import Ledger

warnings.filterwarnings("ignore", ".*multi-threaded")
registry = Registry(ledger=Ledger(sys.argv[1], timeout=60))

async def leave_rows_unwritten():
    for _ in range(100):
        registry.usage.charge("1")

registry.usage.charge("1")
asyncio.run(leave_rows_unwritten())
to_child, to_parent = os.pipe(), os.pipe()
if child := os.fork():
    os.close(to_parent[1])
    os.read(to_parent[0], 1)
    registry.close()
    os.write(to_child[1], b"!")
    assert os.waitpid(child, 0)[1] == 0
else:
    os.close(to_child[1])
    registry.usage.charge("1000")
    os.write(to_parent[1], b"!")
    os.read(to_child[0], 1)
    registry.usage.charge("1000")
    os._exit(0)
"""
    run_program(program, url)
    assert sum(Decimal(row["cost"]) for row in rows(url)) == 2101
