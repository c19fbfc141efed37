"""A root run for each HTTP request and WebSocket."""

from __future__ import annotations

import traceback
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from typing import Any

from starlette.exceptions import HTTPException, WebSocketException
from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agentroster import Registry
from agentroster._values.frozen import freeze_strings
from agentroster.adapters import RunBlock, has_tenants, outside_any_run, request_run
from agentroster.errors import InvalidDefinition, TenantUnavailable, TypeMismatch, UnknownTenant
from agentroster.integrations.asgi.exchange import Exchange
from agentroster.integrations.request_functions import RequestFunction

Identify = Callable[[Any], str | Awaitable[str | None] | None]
"""Takes a Starlette `Request` or, for a WebSocket, an `HTTPConnection`."""


class RegistryMiddleware:
    """Opens a run for each request or WebSocket, and enters the registry for the app's lifespan.

    The request's instances close, knowing its outcome, before the client has the whole response. Background tasks
    stay in the run, and get instances of their own.

    `tenant` and `user` are functions of the request. No header is trusted: they say whose it is. A sync one runs in
    a worker thread, so declare one that never blocks with `async def`, which is cheaper.
    With `anonymous`, a request for which `tenant` returns `None` gets the app's components and not a 403.
    `exclude` has the paths that get no run, each with all that is below it.

    The functions return a string or `None`, and any other result raises `TypeMismatch`. They can read all but the body,
    and may raise `HTTPException` or `WebSocketException`. Each sync one has up to 1,000 threads of its own, and context
    variables that it sets do not reach the endpoint. An unknown tenant gets a 403, and one that does not load in time a
    503. An anonymous request gets the app's keys with its components.

    In `exclude`, `"/"` is only the root, and patterns such as `/x*` are refused. A CORS preflight gets no run either.

    Write any middleware that is outside this one as plain ASGI middleware. A `BaseHTTPMiddleware`, which
    `@app.middleware("http")` makes, ends a broken stream as if it were whole. That is prevented for any number inside
    and for one outside, but not for two outside, or for one with `GZipMiddleware` in between. A compressed response
    without a length has its first chunk held for some 20 ms, in case it is the only one.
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
        if patterns := [path for path in paths if any(sign in path for sign in "*?{}")]:
            raise InvalidDefinition(
                f"exclude takes plain paths, not the pattern {patterns[0]!r}. Each path covers all that is below it"
            )
        self._excluded = {path.rstrip("/") or "/" for path in paths}
        self._excluded_below = tuple(f"{path}/" for path in self._excluded - {"/"})
        self._app, self._registry = app, registry
        self._tenant = None if tenant is None else _Identifier("tenant", tenant)
        self._user = None if user is None else _Identifier("user", user)
        self._anonymous = anonymous

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
        elif self._needs_run(scope):
            await self._serve(scope, receive, send)
        else:
            with outside_any_run():  # a server may start a request in the context of the one before it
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
                await exchange.send_rest()
        except Exception as error:
            if exchange is not None:
                await exchange.break_off(error)
                raise
            if not isinstance(error, UnknownTenant | TenantUnavailable | HTTPException | WebSocketException):
                raise
            await _refuse(error, scope, receive, send)

    async def _run_for(self, scope: Scope) -> RunBlock[Registry]:
        request = Request(scope) if scope["type"] == "http" else HTTPConnection(scope)
        tenant = await self._tenant.ask(request) if self._tenant else None
        if tenant is None and has_tenants(self._registry) and not self._anonymous:
            raise UnknownTenant("the request names no tenant")  # before `user` is asked
        user = await self._user.ask(request) if self._user else None
        return request_run(self._registry, tenant, user, anonymous=True)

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


class _Identifier:
    """The `tenant` or `user` function."""

    def __init__(self, option: str, identify: Identify) -> None:
        self._option, self._identify = option, RequestFunction(identify)

    async def ask(self, request: HTTPConnection) -> str | None:
        answer = await self._identify.ask(request)
        if answer is None or isinstance(answer, str):
            return answer
        raise TypeMismatch(f"the `{self._option}` function must return a string or None, not {type(answer).__name__}")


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
