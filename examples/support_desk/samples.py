"""Sample data for an empty database. Your app has migrations instead, and none of these public tokens."""

import sqlalchemy as sa

from examples.support_desk.crm import accounts, customers, faq, orders
from examples.support_desk.database import TABLES, logins, tenants
from examples.support_desk.tenants import digest

KEYS = {name: f"sample-key-for-{name}" for name in ("acme", "globex", "initech")}
"""The CRM's accounts. Initech is no tenant until an admin adds it."""

TENANTS = {
    "acme": {"plan": "pro", "credentials": {"crm_key": KEYS["acme"]}},
    "globex": {"plan": "basic", "credentials": {"crm_key": KEYS["globex"]}, "deny": {"tools": ["refund"]}},
}
_ITEMS = {
    "acme": ["Acme anvil", "Acme rocket skates"],
    "globex": ["Globex hammock", "Globex solar panel"],
    "initech": ["Initech stapler", "Initech printer"],
}
_FAQ = [
    ("acme", "ship", "Acme ships within two days."),
    ("acme", "hours", "Acme answers from 9 to 17, Berlin time."),
    ("globex", "ship", "Globex ships on Mondays."),
    ("globex", "hours", "Globex answers around the clock."),
]


def prepare(url: sa.URL) -> sa.URL:
    """Makes the tables and fills them, unless they exist."""
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        if url.get_backend_name() == "sqlite":
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")  # readers do not wait for a writer
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.exec_driver_sql("SELECT pg_advisory_xact_lock(1)")  # workers start at the same time
        if not sa.inspect(connection).has_table(tenants.name):
            TABLES.create_all(connection)
            _fill(connection)
    return url


def _fill(connection: sa.Connection) -> None:
    """Each account has orders 1001 to 1100, and order 1000 + n is customer `c<n % 10>`'s."""
    connection.execute(tenants.insert().values(list(TENANTS.items())))
    for id in TENANTS:
        connection.execute(logins.insert().values((digest(f"{id}-site"), id, None)))
        connection.execute(logins.insert().values((digest(f"{id}-staff"), id, f"{id}'s manager")))
    connection.execute(accounts.insert().values(list(KEYS.items())))
    connection.execute(faq.insert().values(_FAQ))
    for account, items in _ITEMS.items():
        tokens = [f"sample-token-of-{account}-c{n}" for n in range(10)]
        connection.execute(customers.insert().values([(account, f"c{n}", token) for n, token in enumerate(tokens)]))
        rows = [(tokens[n % 10], 1000 + n, items[n % 2], "shipped" if n % 3 else "delivered") for n in range(1, 101)]
        connection.execute(orders.insert().values(rows))
