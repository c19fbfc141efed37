"""What is used of Starlette and FastAPI beyond their public API."""

from __future__ import annotations

import sys
from contextlib import AsyncExitStack
from types import CellType, FrameType
from typing import Any, NamedTuple

from starlette.types import Scope


class UnfinishedChunk(dict[str, Any]):
    """An empty chunk, after which no `BaseHTTPMiddleware` completes the response.

    ASGI has no message for a broken response: an app raises instead. But a `BaseHTTPMiddleware` completes the body as
    if all were well, and raises only afterwards. It leaves the body open only after a chunk that is itself a message,
    which it passes on as it is. So to that reader alone, this message is its own body.
    """

    def __init__(self) -> None:
        super().__init__(type="http.response.body", body=b"", more_body=True)

    def get(self, key: str, default: Any = None) -> Any:
        if key == "body" and sys._getframe(1).f_globals.get("__name__") == "starlette.middleware.base":
            return self
        return super().get(key, default)


class FastAPIRequest(NamedTuple):
    scope: Scope
    around_endpoint: AsyncExitStack
    around_response: AsyncExitStack
    send: CellType
    """Holds the function that is given the response's messages."""


def request_that_outlasts_response(solver: FrameType) -> FastAPIRequest | None:
    """The HTTP request whose dependency FastAPI is entering in this frame, if it will leave it after the response.

    A dependency is not given `send`. Starlette's wrapper around the endpoint has it, in a closure.
    """
    request, stack = solver.f_locals["request"], solver.f_locals["stack"]
    if request is None or request.scope["type"] != "http" or stack is request.scope["fastapi_function_astack"]:
        return None
    frame: FrameType | None = solver
    while frame is not None:
        if frame.f_code.co_name == "_solve_dependencies":  # those of static files, which have no endpoint
            return None
        if frame.f_code.co_name == "app" and frame.f_locals.get("request_stack") is stack:
            names = frame.f_locals
            sender = names["send"]
            send = sender.__closure__[sender.__code__.co_freevars.index("send")]
            return FastAPIRequest(request.scope, names["function_stack"], names["request_stack"], send)
        frame = frame.f_back
    raise LookupError("the function that sends the response was not found")
