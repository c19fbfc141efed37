"""What the ledger and budgets add to a request to a model.

python -m tests.benchmarks.ledger [--rows 1000000] [--url postgresql+psycopg://...]

The model answers at once, so the times are the registry's own. With --url, give it an empty database.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from contextlib import ExitStack

import sqlalchemy as sa

from agentroster import AgentModelPolicy, Registry, Tenant
from agentroster.adapters import ModelGate
from agentroster.integrations.sql import Ledger
from agentroster.limits import Budget
from tests.benchmarks.timing import describe_machine, interleaved

BUDGETS = [Budget(usd=10**9, per="month"), Budget(tokens=10**12, per="day", by="user")]
PROMPT = [{"role": "user", "content": "Where is my order? " * 20}] * 5
POLICY = AgentModelPolicy(default_model="large")
PER_ROUND = 20


def app(url, *, budgets=BUDGETS):
    registry = Registry({"free": Tenant(), "limited": Tenant(limits=budgets)}, ledger=url and Ledger(url))
    registry.models.register("large", object(), provider="openai", model_id="gpt-4.1")
    return registry


async def requests(registry, tenant, count):
    async with registry.run(tenant=tenant, user="user 1"):
        gate = ModelGate(registry, POLICY)
        choice = await gate.choose()
        for _ in range(count):
            async with gate.request(choice, None, prompt=PROMPT, max_output_tokens=500) as call:
                call.report({"input_tokens": 500, "output_tokens": 100})


async def crowd(registry):
    """One tenant's 50 runs keep the ledger busy, while another sends one request after the other."""
    began, waits = time.perf_counter(), []
    busy = asyncio.gather(*(requests(registry, "limited", PER_ROUND) for _ in range(50)))
    while not busy.done():
        sent = time.perf_counter()
        await requests(registry, "free", 1)
        waits.append(time.perf_counter() - sent)
    await busy
    each_second = 50 * PER_ROUND / (time.perf_counter() - began)
    print(f"\n50 runs at once under budgets: {each_second:,.0f} requests a second")
    print(f"Another tenant's request meanwhile, median: {statistics.median(waits) * 1000:.1f} ms")


def grow(url, rows):
    """Copies a row, for 10,000 users, and gives each of them totals for a month."""
    engine = sa.create_engine(url)
    numbers = "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {})"
    same = "time, day, tenant, provider, model_id, input_tokens, output_tokens, counts, cost, charged, estimated"
    with engine.begin() as connection:
        connection.execute(
            sa.text(
                f"INSERT INTO agentroster_usage (id, user_id, {same}) {numbers.format(rows)} "
                f"SELECT '0 ' || n, 'user ' || (n % 10000), {same} "
                "FROM numbers, (SELECT * FROM agentroster_usage WHERE tenant = 'limited' LIMIT 1) AS one"
            )
        )
        connection.execute(
            sa.text(
                f"INSERT INTO agentroster_totals {numbers.format(rows * 3 // 10)} "
                "SELECT '[\"limited\", \"user ' || (n % 10000) || '\"]', 'day ' || (n / 10000), 600, 1 FROM numbers"
            )
        )
    engine.dispose()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--url", help="in place of the SQLite file that grows")
    options = parser.parse_args()
    describe_machine("sqlalchemy")
    with ExitStack() as stack:
        folder, runner = stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_context(asyncio.Runner())
        small_url, large_url = f"sqlite:///{folder}/small.db", options.url or f"sqlite:///{folder}/large.db"
        bare, small, large = (stack.enter_context(app(url)) for url in (None, small_url, large_url))
        without_limits = stack.enter_context(app(f"sqlite:///{folder}/plain.db", budgets=[]))
        runner.run(requests(large, "limited", 1))
        grow(large_url, options.rows)

        cases = {
            "no ledger": (bare, "free"),
            "ledger, nobody has limits": (without_limits, "free"),
            "ledger, only another tenant has budgets": (small, "free"),
            "ledger and two budgets": (small, "limited"),
            f"the same with {options.rows:,} rows": (large, "limited"),
        }
        cpu = {name: [] for name in cases}

        def contender(name):
            def run(count):
                began = time.process_time()
                runner.run(requests(*cases[name], count))
                cpu[name].append((time.process_time() - began) / count)

            return run, PER_ROUND

        wall = interleaved({name: contender(name) for name in cases})
        print(f"\n{'A request, median of 101 rounds':<44}{'elapsed':>10}{'CPU':>12}")
        for name in cases:
            elapsed, used = (statistics.median(times[name]) * 1000 for times in (wall, cpu))
            print(f"  {name:<42}{elapsed:>7.3f} ms{used:>9.3f} ms")

        runner.run(crowd(large))
        began = time.perf_counter()
        large.usage.report_sync(by=("tenant", "model"))
        print(f"A report of all rows by tenant and model: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
