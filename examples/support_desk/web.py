"""The desk as a FastAPI app, with routes for a tenant's site, for its staff and for the desk's admin."""

import secrets
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Body, Depends, FastAPI, HTTPException, Path, Query, Request
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer

from agentroster import Spend, web
from agentroster.adapters import Decision
from agentroster.events import EventLog, MemoryLog
from agentroster.integrations.asgi import RegistryMiddleware
from agentroster.integrations.redis import RedisLog, share_invalidations
from containers.support_desk import SupportDesk
from examples.support_desk import jobs
from examples.support_desk.chat import Chat
from examples.support_desk.database import read, receipts

NO_NUL = r"^[^\x00]+$"  # PostgreSQL cannot store one
Name = Annotated[str, Query(max_length=200, pattern=NO_NUL)]
TenantId = Annotated[str, Path(pattern=r"^[a-z0-9-]{1,50}$")]


def create_app(desk: SupportDesk | None = None) -> FastAPI:
    desk = desk or SupportDesk()
    registry, engine, table, redis_url = desk.registry(), desk.engine(), desk.tenant_table(), desk.redis_url()
    chat = Chat(registry, engine)
    log: EventLog = RedisLog(redis_url) if redis_url else MemoryLog()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with ExitStack() as stack:
            if redis_url and isinstance(log, RedisLog):
                stack.enter_context(log)
                stack.enter_context(share_invalidations(registry, redis_url))
            async with registry, anyio.create_task_group() as group:
                group.start_soon(jobs.work, registry, engine)
                yield
                group.cancel_scope.cancel()
        await engine.dispose()

    # Who is asking

    def token_of(request: Request) -> str:
        return request.headers.get("authorization", "").removeprefix("Bearer ")

    async def tenant_of(request: Request) -> str | None:
        login = request.state.login = await table.login(token_of(request))
        return login.tenant if login else None

    async def customer_of(request: Request) -> str | None:
        return request.query_params.get("customer") or None  # a tenant's site vouches for its own customers

    async def thread_of(request: Request) -> str:
        return request.query_params.get("thread") or "main"

    async def a_customer(customer: Name, thread: Name = "main") -> None:
        """Checks and documents the parameters, which the run already has."""

    async def staff_name(request: Request) -> str:
        if not request.state.login.staff:
            raise HTTPException(403, "this is for the tenant's staff")
        return str(request.state.login.staff)

    async def admin_access(request: Request) -> web.Access:
        if not secrets.compare_digest(token_of(request).encode(), desk.admin_token().encode()):
            raise HTTPException(403, "this is for the desk's admin")
        return web.Access.operator(name="admin")

    # A tenant's site

    site = APIRouter(tags=["site"], dependencies=[Depends(a_customer)])

    @site.post("/chat")
    async def ask(text: Annotated[str, Body(embed=True, max_length=10_000, pattern=NO_NUL)]) -> StreamingResponse:
        pieces = chat.ask(text)
        first = await anext(pieces, "")  # so that a refusal is a 429, however late it comes

        async def answer() -> AsyncIterator[str]:
            yield first
            async for piece in pieces:
                yield piece

        return StreamingResponse(answer(), media_type="text/plain", headers={"run-id": registry.config.run_id})

    @site.get("/chat")
    async def history() -> list[dict[str, str]]:
        return [{"question": turn.question, "answer": turn.answer} for turn in await chat.history()]

    @site.get("/receipts")
    async def refunded_orders() -> list[int]:
        mine = receipts.select().filter_by(tenant=registry.config.tenant, customer=registry.config.user)
        return [receipt.number for receipt in await read(engine, mine)]

    # Its staff

    staff = APIRouter(tags=["staff"], dependencies=[Depends(staff_name)])

    @staff.get("/approvals")
    async def waiting() -> list[dict[str, Any]]:
        return await chat.waiting()

    @staff.post("/approvals/{turn}")
    async def decide(turn: Annotated[int, Path(ge=0, lt=2**31)], approved: bool, by: str = Depends(staff_name)) -> str:
        answer = await chat.decide(turn, Decision(approved=approved, by=by))
        if answer is None:
            raise HTTPException(404, "no such turn waits for a decision")
        return answer

    @staff.get("/bill")
    async def bill() -> list[Spend]:
        return await registry.usage.report(by="user")

    # The desk's admin

    admin = APIRouter(prefix="/admin", tags=["admin"], dependencies=[Depends(admin_access)])

    @admin.get("/tenants/{id}")
    async def tenant(id: TenantId) -> dict[str, Any]:
        data = await table.data(id)
        if data is None:
            raise HTTPException(404, "no such tenant")
        return data

    @admin.put("/tenants/{id}", status_code=204)
    async def save_tenant(id: TenantId, data: dict[str, Any]) -> None:
        if problems := await table.save(registry, id, data):
            raise HTTPException(422, problems)

    @admin.post("/tenants/{id}/tokens", dependencies=[Depends(tenant)])
    async def issue_token(id: TenantId, staff: Name | None = None) -> str:
        return await table.issue_token(id, staff)

    app = FastAPI(title="Support desk", lifespan=lifespan, dependencies=[Depends(HTTPBearer(auto_error=False))])
    for router in (site, staff, admin):
        app.include_router(router)
    app.mount("/inspector", web.create_app(registry, admin_access, log=log, content=True))
    app.add_middleware(
        RegistryMiddleware,
        registry=registry,
        tenant=tenant_of,
        user=customer_of,
        thread_id=thread_of,
        exclude=["/admin", "/inspector", "/docs", "/openapi.json"],
    )
    return app
