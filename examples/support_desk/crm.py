"""The desk's CRM: one SQLite database for all tenants, in which an API key opens one account.

The tenants have the same order numbers and customer ids, so the wrong key would give a wrong answer and no error.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

KEYS = {"acme": "sample-key-for-acme", "globex": "sample-key-for-globex"}
"""Sample data. A real app keeps these in a vault."""

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE accounts (name TEXT PRIMARY KEY, key TEXT UNIQUE);
CREATE TABLE orders (account TEXT, number INT, customer TEXT, item TEXT, status TEXT, PRIMARY KEY (account, number));
CREATE TABLE faq (account TEXT, topic TEXT, answer TEXT);
CREATE TABLE escalations (account TEXT, number INT, PRIMARY KEY (account, number));
"""
_ITEMS = {"acme": ["Acme anvil", "Acme rocket skates"], "globex": ["Globex hammock", "Globex solar panel"]}
_FAQ = [
    ("acme", "ship", "Acme ships within two days."),
    ("acme", "hours", "Acme answers from 9 to 17, Berlin time."),
    ("globex", "ship", "Globex ships on Mondays."),
    ("globex", "hours", "Globex answers around the clock."),
]


def create_database() -> Iterator[Path]:
    """A temporary database. Each account has orders 1001 to 1100, and order 1000 + n is customer `c<n % 10>`'s."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "crm.sqlite")
        orders = [
            (account, 1000 + n, f"c{n % 10}", items[n % 2], "shipped" if n % 3 else "delivered")
            for account, items in _ITEMS.items()
            for n in range(1, 101)
        ]
        with closing(sqlite3.connect(path)) as db, db:
            db.executescript(_SCHEMA)
            db.executemany("INSERT INTO accounts VALUES (?, ?)", KEYS.items())
            db.executemany("INSERT INTO orders VALUES (?, ?, ?, ?, ?)", orders)
            db.executemany("INSERT INTO faq VALUES (?, ?, ?)", _FAQ)
        yield path


def connect(path: Path) -> Iterator[sqlite3.Connection]:
    """One connection for a run. Its tools take turns with it, in worker threads."""
    with closing(sqlite3.connect(path, check_same_thread=False, timeout=30)) as db:
        yield db


class Crm:
    """A client that has signed in to one account."""

    def __init__(self, key: str, database: Path) -> None:
        with closing(sqlite3.connect(database, timeout=30)) as db:
            row = db.execute("SELECT name FROM accounts WHERE key = ?", [key]).fetchone()
        if row is None:
            raise PermissionError("the CRM does not know this key")
        self.account: str = row[0]
