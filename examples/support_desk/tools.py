"""The agent's tools. The container gives each its fields, and the model gives the arguments."""

from dataclasses import dataclass

from sqlalchemy.ext.asyncio import AsyncSession

from agentroster import RunConfig
from examples.support_desk.crm import Crm, Order, Orders
from examples.support_desk.jobs import queue_receipt


@dataclass
class SearchFaq:
    crm: Crm

    async def __call__(self, question: str) -> str | None:
        """Find the tenant's answer to a common question."""
        return await self.crm.search(question)


@dataclass
class LookupOrder:
    orders: Orders

    async def __call__(self, number: int) -> Order | None:
        """Find one of the customer's orders."""
        return await self.orders.find(number)


@dataclass
class Refund:
    orders: Orders
    transaction: AsyncSession

    async def __call__(self, number: int, config: RunConfig) -> bool:
        """Refund one of the customer's orders. Returns false if it was refunded before."""
        refunded = await self.orders.mark(self.transaction, number, "refunded")
        if refunded:
            await queue_receipt(self.transaction, config, number)
        return refunded


@dataclass
class Escalate:
    orders: Orders
    transaction: AsyncSession

    async def __call__(self, number: int) -> None:
        """Hand an order to the tenant's staff."""
        await self.orders.mark(self.transaction, number, "with our staff")
