"""Plans are code, and tenants are rows that an admin edits. A row names its plan, and can only narrow it."""

import hashlib
import secrets
from dataclasses import dataclass
from typing import Any

from dependency_injector import providers
from sqlalchemy.ext.asyncio import AsyncEngine

from agentroster import ModelResolverPolicy, Ref, Registry, Tenant
from agentroster.errors import InvalidTenant
from agentroster.limits import Budget, Concurrency, Rate
from examples.support_desk.database import TRANSACTION, logins, read, tenants
from examples.support_desk.tools import Escalate

PLANS = {
    "basic": Tenant(
        tools={"escalate": providers.Factory(Escalate, Ref("store:orders"), TRANSACTION)},
        model_policy=ModelResolverPolicy(denied_models=["large_stand_in"]),
        limits=[Budget(usd="5", per="month"), Concurrency(10)],
    ),
    "pro": Tenant(limits=[Budget(usd="50", per="month"), Concurrency(40)]),
}
EVERY_TENANTS_LIMITS = [Rate("3/hour", on="tool:refund", by="user")]


def digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


@dataclass
class TenantTable:
    engine: AsyncEngine

    async def data(self, id: str) -> dict[str, Any] | None:
        rows = await read(self.engine, tenants.select().filter_by(id=id))
        return rows[0].data if rows else None

    async def load(self, id: str) -> Tenant | None:
        data = await self.data(id)
        return None if data is None else Tenant.from_data(data, plans=PLANS)

    async def save(self, registry: Registry, id: str, data: dict[str, Any]) -> list[str]:
        """Makes the data live on every worker, or else returns what is wrong with it."""
        if not data.get("plan"):
            return [f"plan: choose one of {', '.join(PLANS)}"]  # without one, a tenant would have no budget
        try:
            problems = await registry.tenants.check(Tenant.from_data(data, plans=PLANS), id)
        except InvalidTenant as invalid:
            return [f"{field}: {fault}" for field, fault in invalid.fields.items()]
        if not problems:
            async with self.engine.begin() as connection:
                changed = await connection.execute(tenants.update().filter_by(id=id).values(data=data))
                if not changed.rowcount:
                    await connection.execute(tenants.insert().values(id=id, data=data))
            registry.tenants.invalidate(id)  # after the commit, or a worker might load the old row again
        return [str(problem) for problem in problems]

    async def issue_token(self, id: str, staff: str | None) -> str:
        """A token for one of the tenant's staff or, without a name, for its web site."""
        token = secrets.token_urlsafe()
        async with self.engine.begin() as connection:
            await connection.execute(logins.insert().values(digest=digest(token), tenant=id, staff=staff))
        return token

    async def login(self, token: str) -> Any:
        """The `tenant` and the `staff` name that the token was issued for, or `None`."""
        rows = await read(self.engine, logins.select().filter_by(digest=digest(token)))
        return rows[0] if rows else None
