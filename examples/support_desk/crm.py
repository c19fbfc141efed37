"""A stand-in for the tenants' CRM. A tenant's key opens its account, and a customer's token opens their orders.

The accounts have the same order numbers and customer ids, so the wrong key would give a wrong answer and no error.
"""

from dataclasses import dataclass, field

import sqlalchemy as sa
from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession

from agentroster import RunConfig
from examples.support_desk.database import read, table

accounts = table("accounts", "name", name=sa.Text, key=sa.Text)
customers = table("customers", "account id", account=sa.Text, id=sa.Text, token=sa.Text)
faq = table("faq", "account topic", account=sa.Text, topic=sa.Text, answer=sa.Text)
orders = table("orders", "token number", token=sa.Text, number=sa.BigInteger, item=sa.Text, status=sa.Text)


class Order(BaseModel):
    number: int
    item: str
    status: str


@dataclass
class Crm:
    """A client that has signed in to one tenant's account."""

    engine: AsyncEngine
    account: str

    async def search(self, question: str) -> str | None:
        rows = await read(self.engine, faq.select().where(faq.c.account == self.account))
        return next((row.answer for row in rows if row.topic in question.lower()), None)


async def sign_in(engine: AsyncEngine, key: str) -> Crm:
    for row in await read(engine, accounts.select().where(accounts.c.key == key)):
        return Crm(engine, row.name)
    raise PermissionError("the CRM does not know this key")


async def load_token(crm: Crm, config: RunConfig) -> str:
    """The token of the run's customer. One whom the CRM does not know gets a token that opens nothing."""
    rows = await read(crm.engine, customers.select().filter_by(account=crm.account, id=config.user))
    return str(rows[0].token) if rows else "guest"


@dataclass
class Orders:
    """A client that acts as one customer."""

    engine: AsyncEngine
    token: str = field(repr=False)

    async def find(self, number: int) -> Order | None:
        for row in await read(self.engine, orders.select().filter_by(token=self.token, number=number)):
            return Order(number=number, item=row.item, status=row.status)
        return None

    async def mark(self, transaction: AsyncSession, number: int, status: str) -> bool:
        """Whether the order took the status. A refunded one takes no other."""
        change = orders.update().filter_by(token=self.token, number=number).where(orders.c.status != "refunded")
        return await transaction.scalar(change.values(status=status).returning(orders.c.number)) is not None
