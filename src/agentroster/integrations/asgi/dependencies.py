"""A run that a FastAPI dependency holds open until the response has been sent."""

from __future__ import annotations

from types import FrameType
from typing import Any

from starlette.requests import empty_receive
from starlette.types import Message

from agentroster.adapters import RunBlock
from agentroster.errors import ScopeError
from agentroster.integrations.asgi.aftermath import Aftermath
from agentroster.integrations.asgi.exchange import Exchange
from agentroster.integrations.asgi.private import request_that_outlasts_response
from agentroster.integrations.asgi.strays import watch_async_generators
from agentroster.integrations.outcomes import OUTCOME


def settle_with_response(run: RunBlock[Any], solver: FrameType) -> None:
    """Have the run's instances close as under the middleware, or a failed commit would come after a 200.

    The core calls this when it finds that FastAPI is entering the run, in the frame `solver`.
    """
    try:
        request = request_that_outlasts_response(solver)
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise ScopeError(
            "under this version of FastAPI, a run in a dependency may end after the response, and a failed commit "
            "would be a 200. Open the run with RegistryMiddleware"
        ) from error
    if request is None or (OUTCOME in request.scope and (run.up or run.opened_in)):  # the middleware settles those
        return
    send = request.send.cell_contents
    exchange = Exchange(run, dict(request.scope), empty_receive, send)
    if "extensions" in exchange.scope:
        request.scope["extensions"] = exchange.scope["extensions"]

    def end(kind: object, error: BaseException | None, traceback: object) -> None:
        exchange.end(error)

    def notice_cut() -> None:
        if exchange.has_response:  # which has ended then, as no middleware stands between the two
            exchange.end(None)

    async def break_off(kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            await exchange.outbox.break_off(error)

    async def pass_on(message: Message) -> None:
        if run.closed:  # with an exception, to which this is a handler's answer
            await send(message)
            return
        if message["type"] == "http.response.start":
            request.stack.push_async_callback(aftermath.close_generators)
            request.stack.push(end)  # only now, so that these come before the run's own exit
        await exchange.send(message)

    watch_async_generators()
    aftermath = Aftermath(run, notice_cut)
    request.stack.push_async_callback(aftermath.end)
    request.stack.push_async_exit(break_off)  # now, so that it sees what is raised once the run has ended
    request.send.cell_contents = pass_on
