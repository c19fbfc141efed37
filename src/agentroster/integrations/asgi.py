"""A root run for each HTTP request and WebSocket."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

try:
    from starlette.exceptions import HTTPException
    from starlette.requests import HTTPConnection, Request
    from starlette.responses import JSONResponse
    from starlette.types import ASGIApp, Message, Receive, Scope, Send
except ImportError as error:
    raise ImportError('RegistryMiddleware needs Starlette: install "agentroster[asgi]"') from error

from agentroster.errors import InvalidDefinition, UnknownTenant
from agentroster.registry.registry import Registry

Identify = Callable[[Any], str | Awaitable[str | None] | None]
"""Takes a Starlette `Request` or, for a WebSocket, an `HTTPConnection`."""


class RegistryMiddleware:
    """Pure ASGI, so that the run stays open while a response streams and its background tasks run.

    No header is trusted: the app's own `tenant` function says whose request it is.
    """

    def __init__(
        self,
        app: ASGIApp,
        *,
        registry: Registry,
        tenant: Identify | None = None,
        user: Identify | None = None,
        anonymous: bool = False,
    ) -> None:
        if not all(each is None or callable(each) for each in (tenant, user)):
            raise InvalidDefinition("tenant and user are functions of the request")
        self._app, self._registry = app, registry
        self._tenant, self._user, self._anonymous = tenant, user, anonymous

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
            return
        entered = False
        try:
            async with await self._run_for(scope):
                entered = True
                await self._app(scope, receive, send)
        except (UnknownTenant, HTTPException) as error:
            if entered:
                raise
            await _refuse(error, scope, receive, send)

    async def _run_for(self, scope: Scope) -> Any:
        request = Request(scope) if scope["type"] == "http" else HTTPConnection(scope)
        tenant = await _ask(self._tenant, request)
        if tenant is None and self._registry._app.tenants.declared and not self._anonymous:
            raise UnknownTenant("the request names no tenant")
        named: dict[str, Any] = {} if tenant is None else {"tenant": tenant}
        if self._user and (user := await _ask(self._user, request)) is not None:
            named["user"] = user
        # Never a child: a server may start a request in the context of the one before it.
        return self._registry.run(parent=None, **named)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        heard = False

        async def listen() -> Message:
            nonlocal heard
            heard = True
            return await receive()

        async def answer(message: Message) -> None:
            if message["type"] != "lifespan.startup.complete":
                try:
                    await stack.aclose()  # first, because the server may exit as soon as it is told
                except Exception:
                    await send({"type": "lifespan.shutdown.failed", "message": "the registry's teardown failed"})
                    raise
            await send(message)

        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._registry)
            try:
                await self._app(scope, listen, answer)
            except Exception:
                if heard:
                    raise
            if not heard:  # the app has no lifespan of its own, but the registry needs one
                for step in ("startup", "shutdown"):
                    await receive()
                    await answer({"type": f"lifespan.{step}.complete"})


async def _ask(identify: Identify | None, request: HTTPConnection) -> str | None:
    answer = identify(request) if identify else None
    return answer if type(answer) is str or not inspect.isawaitable(answer) else await answer


async def _refuse(error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
    refusal = error if isinstance(error, HTTPException) else HTTPException(403, "unknown tenant")
    if scope["type"] == "websocket":  # servers answer a close before the handshake with 403
        await send({"type": "websocket.close", "code": 1008})
    else:
        await JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)(scope, receive, send)
