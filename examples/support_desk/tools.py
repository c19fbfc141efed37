"""The desk's tools. Each is built on the current tenant's CRM client and the current run's connection."""

import sqlite3

from pydantic import BaseModel

from agentroster import RunConfig
from examples.support_desk.crm import Crm


class Order(BaseModel):
    number: int
    item: str
    status: str


class _Tool:
    def __init__(self, crm: Crm, db: sqlite3.Connection, config: RunConfig) -> None:
        self.db = db
        self.whose = {"account": crm.account, "customer": config.user}


class LookupOrder(_Tool):
    def __call__(self, number: int) -> Order | None:
        """Find one of the customer's orders."""
        query = "SELECT item, status FROM orders WHERE account = :account AND customer = :customer AND number = :n"
        row = self.db.execute(query, {**self.whose, "n": number}).fetchone()
        return Order(number=number, item=row[0], status=row[1]) if row else None


class Refund(_Tool):
    def __call__(self, number: int) -> bool:
        """Refund one of the customer's orders. Returns false if it was refunded before."""
        query = """UPDATE orders SET status = 'refunded'
            WHERE account = :account AND customer = :customer AND number = :n AND status != 'refunded'"""
        with self.db:
            return self.db.execute(query, {**self.whose, "n": number}).rowcount == 1


class Escalate(_Tool):
    def __call__(self, number: int) -> None:
        """Hand an order to the tenant's staff."""
        with self.db:
            self.db.execute("INSERT OR IGNORE INTO escalations VALUES (:account, :n)", {**self.whose, "n": number})


class SearchFaq(_Tool):
    def __call__(self, question: str) -> str | None:
        """Find the tenant's answer to a common question."""
        query = "SELECT answer FROM faq WHERE account = :account AND instr(:question, topic)"
        row = self.db.execute(query, {**self.whose, "question": question.lower()}).fetchone()
        return row[0] if row else None
