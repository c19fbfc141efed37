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
from agentroster.adapters import outside_any_run
from agentroster.integrations.asgi.aftermath import Aftermath
from agentroster.integrations.asgi.exchange import Exchange
from agentroster.integrations.asgi.strays import watch_async_generators
from agentroster.integrations.outcomes import Refusal, refusal_by_limit, refusal_of_tenant
from agentroster.integrations.request_functions import RequestFunctions
from agentroster.integrations.request_runs import RequestRuns

Identify = Callable[[Any], str | Awaitable[str | None] | None]
"""Takes a Starlette `Request` or, for a WebSocket, an `HTTPConnection`."""


class RegistryMiddleware:
    """Opens a run for each request or WebSocket, and enters the registry for the app's lifespan.

    The request's instances close, knowing its outcome, before the client has the whole response. Background tasks
    stay in the run, and get instances of their own.

    `tenant`, `user` and `thread_id` are functions of the request. No header is trusted: they say whose it is. A sync
    one runs in a worker thread, so declare one that never blocks with `async def`, which is cheaper.
    With `anonymous`, a request for which `tenant` returns `None` gets the app's components and not a 403.
    `exclude` has the paths that get no run, each with all that is below it.

    The functions return a string or `None`, and any other result raises `TypeMismatch`. They can read all but the body,
    and may raise `HTTPException` or `WebSocketException`. Sync ones have up to 1,000 threads of their own, and context
    variables that they set do not reach the endpoint. An unknown tenant gets a 403, and one that does not load in time
    a 503. An anonymous request gets the app's keys with its components.

    Unless the app handles them or has begun its response, `BudgetExceeded` and `RateLimited` get a 429 with
    `Retry-After`, and `LimitUnavailable` a 503. A stream begins with its first chunk, or after a second without one.
    From then on an error breaks the connection off, also behind `BaseHTTPMiddleware`. Server-sent events first get an
    `error` event for a limit's refusal, whose data has `status`, `detail` and `retry_after`.

    In `exclude`, `"/"` is only the root, and patterns such as `/x*` are refused. A CORS preflight gets no run either.

    A compressed response without a length has its first chunk held for some 20 ms, in case it is the only one.
    """

    def __init__(
        self,
        app: ASGIApp,
        *,
        registry: Registry,
        tenant: Identify | None = None,
        user: Identify | None = None,
        thread_id: Identify | None = None,
        anonymous: bool = False,
        exclude: Iterable[str] = (),
    ) -> None:
        functions = {"tenant": tenant, "user": user, "thread_id": thread_id}
        self._runs = RequestRuns(registry, functions, anonymous=anonymous, exclude=exclude)
        self._functions = RequestFunctions(self._runs.functions)
        self._app, self._registry = app, registry

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
            return
        if not self._needs_run(scope):
            with outside_any_run():  # a server may start a request in the context of the one before it
                await self._app(scope, receive, send)
            return
        exchange = None
        watch_async_generators()
        try:
            request = Request(scope) if scope["type"] == "http" else HTTPConnection(scope)
            answers = await self._functions.ask(request, self._runs.checked)
            async with (run := self._runs.run_for(answers)):
                exchange = Exchange(run, scope, receive, send)
                aftermath = Aftermath(run)
                try:
                    await self._app(exchange.scope, exchange.receive, exchange.send)
                except BaseException as error:
                    exchange.end(error)
                    raise
                else:
                    exchange.end(None)
                finally:
                    await aftermath.end()
                if exchange.is_end_in_doubt:  # the app has returned, so it was the true end
                    await exchange.outbox.flush()
        except Exception as error:
            if exchange is None:
                if not await _refuse_request(error, scope, receive, send):
                    raise
                return
            cause = exchange.scope.cause_of(error)
            await exchange.outbox.break_off(cause)
            if scope["type"] != "http" or exchange.outbox.has_begun or not (refusal := refusal_by_limit(cause)):
                raise
            await _answer(refusal, scope, receive, send)

    def _needs_run(self, scope: Scope) -> bool:
        if scope.get("method") == "OPTIONS":
            names = {name for name, _ in scope["headers"]}
            if {b"origin", b"access-control-request-method"} <= names:  # a CORS preflight, which has no credentials
                return False
        if not self._runs.excluded:
            return True
        path, root = scope["path"], scope.get("root_path", "")
        if root and (path == root or path.startswith(f"{root}/")):
            path = path.removeprefix(root) or "/"
        return not self._runs.excludes(path)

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


async def _refuse_request(error: Exception, scope: Scope, receive: Receive, send: Send) -> bool:
    """Answer a request whose run could not be opened. Returns whether there is an answer to that error."""
    refusal = refusal_of_tenant(error)
    if isinstance(error, HTTPException):
        refusal = Refusal(error.status_code, error.detail, error.headers)
    elif isinstance(error, WebSocketException):
        refusal = Refusal(403, "unknown tenant")
    if refusal is None:
        return False
    if scope["type"] == "websocket":  # servers answer a close before the handshake with 403
        close = error if isinstance(error, WebSocketException) else WebSocketException(1008)
        await send({"type": "websocket.close", "code": close.code, "reason": close.reason})
    else:
        await _answer(refusal, scope, receive, send)
    return True


async def _answer(refusal: Refusal, scope: Scope, receive: Receive, send: Send) -> None:
    await JSONResponse({"detail": refusal.detail}, refusal.status, refusal.headers)(scope, receive, send)
