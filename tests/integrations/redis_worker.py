"""One uvicorn worker of an app on Redis. Its arguments are the URL and the descriptor of a listening socket."""

import os
import socket
import sys

import uvicorn
from fastapi import FastAPI

from agentroster import Registry, RunConfig, Tenant
from agentroster.integrations.redis import RedisLog, share_invalidations
from agentroster.web import Access, create_app

registry = Registry(tenants=lambda id: Tenant())


@registry.tools.register
def pid() -> int:
    return os.getpid()


@registry.agents.register
async def support(question: str) -> int:
    return await registry.tools.invoke("pid", {})


@registry.agents.register
async def hand_over(question: str) -> str:
    return registry.config.to_json()


app = FastAPI()


@app.post("/jobs")
async def job(config: str) -> int:
    async with registry.run(parent=RunConfig.from_json(config)):
        return await registry.agents.invoke("support", "go on")


@app.get("/tenants")
async def loaded() -> list[str]:
    return registry.tenants.loaded()


@app.delete("/tenants/{id}")
async def invalidate(id: str) -> None:
    registry.tenants.invalidate(id)


def authorize(request):
    return Access(tenant=request.headers["x-tenant"], can_invoke=True)


if __name__ == "__main__":
    url, descriptor = sys.argv[1:]
    with RedisLog(url, max_events=50) as log, share_invalidations(registry, url):
        app.mount("/", create_app(registry, authorize=authorize, log=log))
        uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none")).run([socket.socket(fileno=int(descriptor))])
