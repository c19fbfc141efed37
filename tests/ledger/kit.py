"""A registry with a ledger, and requests whose course a test decides."""

from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import anyio
import sqlalchemy as sa

from agentroster import AgentModelPolicy, CatalogEntry, Prices, Registry, Tenant
from agentroster.adapters import ModelGate
from agentroster.integrations.sql import Ledger
from agentroster.testing import FakeModel, deterministic
from tests.ledger.postgres import PATIENCE

PRICED = CatalogEntry(provider="lab", model_id="priced", context_window=50_000, prices=Prices(input=1, output=10))
"""With these prices, the usual request of 1,000 and 100 tokens costs $0.002."""


def registry_on(database, *limits, catalog=(), **options):
    """acme has the limits, and so has globex. initech has none."""
    tenants = {"acme": Tenant(limits=limits), "globex": Tenant(limits=limits), "initech": Tenant()}
    ledger = Ledger(database, **{"timeout": PATIENCE, "max_wait": PATIENCE, "lease": PATIENCE, **options})
    registry = Registry(tenants, ledger=ledger, catalog=[PRICED, *catalog])
    registry.models.register("priced", FakeModel("hello"), provider="lab", model_id="priced")
    registry.models.register("unpriced", FakeModel("hello"), provider="lab", model_id="unpriced")
    return registry


def on(registry, *moment):
    """Stops the registry's clock."""
    return deterministic(registry, datetime(*moment, tzinfo=UTC), timedelta(0))


async def new_call(registry, model="priced", *, prompt="hi", cap=100):
    gate = ModelGate(registry, AgentModelPolicy(default_model=model))
    return gate.request(await gate.choose(), None, prompt=prompt, max_output_tokens=cap)


async def begin(registry, model="priced", **options):
    """A request that has been admitted, and is under way until `finish`."""
    call = await new_call(registry, model, **options)
    await call.start()
    return call


async def finish(call, input=1000, output=100, **reported):
    call.report({"input_tokens": input, "output_tokens": output}, **reported)
    await call.end()


async def ask(registry, tenant="acme", user=None, model="priced", **used):
    """A whole request, in a run of its own."""
    async with registry.run(tenant=tenant, user=user, parent=None):
        await finish(await begin(registry, model), **used)


async def total(registry, **filters):
    (line,) = await registry.root.usage.report(**filters)
    return line


async def eventually(condition):
    """For what the ledger's own threads do, of which they tell nobody."""
    with anyio.fail_after(PATIENCE):
        while not await condition():
            await anyio.sleep(0.01)


@contextmanager
def connected(url):
    engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as connection:
        if url.startswith("sqlite"):
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {PATIENCE * 1000}").close()
        yield connection


def rows(url, table="agentroster_usage"):
    with connected(url) as connection:
        return connection.exec_driver_sql(f"SELECT * FROM {table}").mappings().all()


@contextmanager
def locked(url):
    """Nothing can be written to the ledger, whose tables must exist."""
    with connected(url) as connection:
        if url.startswith("sqlite"):
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.exec_driver_sql("BEGIN")
            connection.exec_driver_sql("LOCK agentroster_holds, agentroster_usage IN EXCLUSIVE MODE")
        yield
        connection.exec_driver_sql("ROLLBACK")
