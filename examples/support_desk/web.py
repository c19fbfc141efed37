"""The desk as a FastAPI app."""

from collections.abc import AsyncIterator

from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from agentroster import Registry
from agentroster.integrations.asgi import RegistryMiddleware

TOKENS = {"acme": "sample-token-of-acme", "globex": "sample-token-of-globex"}
"""What each tenant's own site sends to prove who it is. Sample data."""

_TENANT_BY_HEADER = {f"Bearer {token}": tenant for tenant, token in TOKENS.items()}


class Question(BaseModel):
    text: str


class Reply(BaseModel):
    text: str
    run_id: str


async def tenant_of(request: Request) -> str | None:
    return _TENANT_BY_HEADER.get(request.headers.get("authorization", ""))


async def customer_of(request: Request) -> str | None:
    return request.query_params.get("customer")  # a tenant's site vouches for its own customers


def create_app(registry: Registry) -> FastAPI:
    app = FastAPI(title="Support desk")
    app.add_middleware(RegistryMiddleware, registry=registry, tenant=tenant_of, user=customer_of)

    @app.post("/tickets")
    async def answer(question: Question) -> Reply:
        result = await registry.agents.invoke("support", question.text)
        return Reply(text=result.output, run_id=registry.config.run_id)

    @app.post("/tickets/stream")
    async def answer_as_it_comes(question: Question) -> StreamingResponse:
        async def words() -> AsyncIterator[str]:
            async with registry.agents.stream("support", question.text) as stream:
                async for text in stream.text():
                    yield text

        return StreamingResponse(words(), media_type="text/plain", headers={"run-id": registry.config.run_id})

    return app
