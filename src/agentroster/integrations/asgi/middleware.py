"""A root run for each HTTP request and WebSocket."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from typing import Any

from starlette.exceptions import HTTPException, WebSocketException
from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agentroster.components.frozen import freeze_strings
from agentroster.errors import InvalidDefinition, TenantUnavailable, UnknownTenant
from agentroster.integrations.asgi.exchange import Exchange
from agentroster.registry.blocks import RunBlock
from agentroster.registry.registry import Registry
from agentroster.scopes.context import within

Identify = Callable[[Any], str | Awaitable[str | None] | None]
"""Takes a Starlette `Request` or, for a WebSocket, an `HTTPConnection`."""


class RegistryMiddleware:
    """Opens a run for each request or WebSocket, and enters the registry for the app's lifespan.

    The request's instances close, knowing its outcome, before the client has the whole response. Background tasks
    stay in the run, and get instances of their own.

    `tenant` and `user` are sync or async functions of the request. No header is trusted: they say whose it is.
    With `anonymous`, a request for which `tenant` returns `None` gets the app's components and not a 403.
    `exclude` has the paths that get no run, each with all that is below it.
    """

    def __init__(
        self,
        app: ASGIApp,
        *,
        registry: Registry,
        tenant: Identify | None = None,
        user: Identify | None = None,
        anonymous: bool = False,
        exclude: Iterable[str] = (),
    ) -> None:
        if not all(each is None or callable(each) for each in (tenant, user)):
            raise InvalidDefinition("tenant and user are functions of the request")
        paths = freeze_strings("exclude", exclude)
        if not all(path.startswith("/") for path in paths):
            raise InvalidDefinition('exclude is a list of paths that start with "/"')
        self._excluded = {path.rstrip("/") or "/" for path in paths}
        self._excluded_below = tuple(f"{path}/" for path in self._excluded - {"/"})
        self._app, self._registry = app, registry
        self._tenant, self._user, self._anonymous = tenant, user, anonymous

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
        elif self._needs_run(scope):
            await self._serve(scope, receive, send)
        else:
            with within(None):  # a server may start a request in the context of the one before it
                await self._app(scope, receive, send)

    def _needs_run(self, scope: Scope) -> bool:
        if scope.get("method") == "OPTIONS":
            names = {name for name, _ in scope["headers"]}
            if {b"origin", b"access-control-request-method"} <= names:  # a CORS preflight, which has no credentials
                return False
        if not self._excluded:
            return True
        path, root = scope["path"], scope.get("root_path", "")
        if root and (path == root or path.startswith(f"{root}/")):
            path = path.removeprefix(root) or "/"
        is_excluded = path in self._excluded or path.startswith(self._excluded_below)
        return not is_excluded or ".." in path.split("/")  # which an app further in might resolve

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = None
        try:
            async with (run := await self._run_for(scope)):
                exchange = Exchange(run, scope, receive, send)
                try:
                    await self._app(exchange.scope, exchange.receive, exchange.send)
                except BaseException as error:
                    exchange.end(error)
                    raise
                exchange.end(None)
        except (UnknownTenant, TenantUnavailable, HTTPException, WebSocketException) as error:
            if exchange is not None:
                raise
            await _refuse(error, scope, receive, send)

    async def _run_for(self, scope: Scope) -> RunBlock:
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
        """The server hears of every failure, since one that only gets an exception goes on without a lifespan."""
        step, app_has_lifespan, has_ended = "startup", False, False

        async def listen() -> Message:
            nonlocal app_has_lifespan
            app_has_lifespan = True
            return await receive()

        async def answer(message: Message) -> None:
            nonlocal step, has_ended
            if message["type"] == "lifespan.startup.complete":
                step = "shutdown"
                await send(message)
                return
            has_ended = True
            try:
                await stack.aclose()  # first, because the server may exit as soon as it is told
            except Exception:
                cause = f"{message.get('message', '')}\nthe registry's teardown failed"
                await send({"type": f"lifespan.{step}.failed", "message": cause.strip()})
                raise
            await send(message)

        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._registry)
                try:
                    await self._app(scope, listen, answer)
                except Exception:
                    if app_has_lifespan:
                        raise
                if not app_has_lifespan:  # but the registry needs one
                    for _ in range(2):
                        await receive()
                        await answer({"type": f"lifespan.{step}.complete"})
            except Exception:
                if not has_ended:
                    await answer({"type": f"lifespan.{step}.failed", "message": traceback.format_exc()})
                raise


async def _ask(identify: Identify | None, request: HTTPConnection) -> str | None:
    answer = identify(request) if identify else None
    return answer if type(answer) is str or not inspect.isawaitable(answer) else await answer


async def _refuse(error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket":  # servers answer a close before the handshake with 403
        close = error if isinstance(error, WebSocketException) else WebSocketException(1008)
        await send({"type": "websocket.close", "code": close.code, "reason": close.reason})
        return
    if isinstance(error, HTTPException):
        refusal = error
    elif isinstance(error, TenantUnavailable):
        refusal = HTTPException(503, "the tenant cannot be loaded")
    else:
        refusal = HTTPException(403, "unknown tenant")
    await JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)(scope, receive, send)
