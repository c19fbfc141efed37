"""`create_app`: the routes, the inspector's files, and errors as JSON."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agentroster import Registry
from agentroster._values.faults import word_faults
from agentroster.adapters import check_type, unbound
from agentroster.errors import (
    InvalidDefinition,
    InvalidName,
    LedgerUnavailable,
    LogUnavailable,
    TenantUnavailable,
    UnknownTenant,
)
from agentroster.events.log import EventLog, MemoryLog
from agentroster.integrations.request_functions import RequestFunction
from agentroster.web import components, history, invoking, stream, table, usage
from agentroster.web.callers import Authorize, Caller, Service
from agentroster.web.mirror import Mirror
from agentroster.web.pauses import Pauses

_INSPECTOR = Path(__file__).with_name("inspector")
_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
_ERRORS: dict[type[Exception], tuple[int, str]] = {
    TenantUnavailable: (503, "the tenant cannot be loaded"),
    UnknownTenant: (403, "unknown tenant"),
    InvalidName: (422, "that is not a valid name"),
    LogUnavailable: (503, "the event log cannot be reached"),
    LedgerUnavailable: (503, "the ledger cannot be reached"),
    Exception: (500, "internal error"),
}


def create_app(
    registry: Registry,
    authorize: Authorize,
    *,
    log: EventLog | None = None,
    content: bool = False,
    max_body: int = 2**20,
) -> FastAPI:
    """An ASGI app to mount. From now on `log` gets the registry's events: summaries or, with `content`, all.

    `authorize(request)` is a sync or async function that returns an `Access`, or `None` for a 403. A sync one runs in a
    worker thread. An open stream asks it again every 10 to 20 seconds, and ends if the answer has changed. Cross-origin
    requests are refused, whatever your cookies and CORS policy.

    `log` holds the history, by default in a `MemoryLog`, and a worker that serves history keeps a copy of it in memory.
    With `content`, callers also see their runs' prompts, including the agents' instructions. `max_body` is in bytes.

    A run that pauses gives a `pause`, whose id resumes it once, within an hour, and only in the same process. About a
    thousand are kept, and the tenant that has the most loses its oldest. A limit's refusal is a 429 with `Retry-After`.

    A mounted app gets no lifespan, so yours must enter the registry. Keep it outside `RegistryMiddleware`, or each of
    its requests becomes a run. A client that reads nothing for 30 seconds loses its stream. Limit the number of
    requests and streams in your proxy.

    The page sends your site's cookies. Opened with `#token=a`, it also sends `Authorization: Bearer a`, and keeps the
    token in `sessionStorage` until you sign out. It returns the `fingerprint` from `/access` in the header
    `Agentroster-Caller`, and the API answers 409 to any other caller, so nothing that it sends runs as somebody else.
    """
    check_type("registry", registry, Registry)
    if not callable(authorize):
        raise InvalidDefinition("authorize is a function from a request to an Access, or to None to refuse it")

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with unbound(registry):
            yield

    app = FastAPI(title="agentroster", lifespan=lifespan, openapi_url=None)
    log = MemoryLog() if log is None else log
    app.state.service = Service(registry.root, RequestFunction(authorize), log, Mirror(log), Pauses(), max_body)
    registry.root.events.record(log, content=content)
    for module in (components, table, history, stream, invoking, usage):
        app.include_router(module.routes)

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi(request: Request, caller: Caller) -> dict[str, Any]:
        mounted_at = request.scope.get("root_path", "").rstrip("/")
        return {**app.openapi(), "servers": [{"url": mounted_at}]} if mounted_at else app.openapi()

    @app.get("/", include_in_schema=False)
    async def inspector() -> FileResponse:
        return FileResponse(_INSPECTOR / "index.html")

    app.mount("/inspector", StaticFiles(directory=_INSPECTOR))
    app.add_middleware(_Headers)
    for kind in (*_ERRORS, RequestValidationError):
        app.add_exception_handler(kind, _as_json)
    return app


async def _as_json(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        return JSONResponse({"detail": word_faults(error.errors()[:5], "body")}, 422)
    status, detail = next(answer for kind, answer in _ERRORS.items() if isinstance(error, kind))
    return JSONResponse({"detail": detail}, status)


class _Headers:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await self._app(scope, receive, with_headers)
