"""What is used of Starlette and FastAPI beyond their public API."""

from __future__ import annotations

import sys
import traceback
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
    stack: AsyncExitStack
    """It leaves the dependencies, after the response."""
    send: CellType
    """Holds the function that is given the response's messages."""


def request_that_outlasts_response(solver: FrameType) -> FastAPIRequest | None:
    """The HTTP request whose dependency FastAPI is entering in this frame, if it will leave it after the response.

    FastAPI has done that since 0.118, which is also when it began to keep that stack in the scope. A dependency is not
    given `send`. Starlette's wrapper around the endpoint has it, in a closure.
    """
    stack, frames = solver.f_locals["stack"], (frame for frame, _ in traceback.walk_stack(solver))
    request = next((frame.f_locals["request"] for frame in frames if "request" in frame.f_locals), None)
    if request is None or request.scope["type"] != "http" or stack is not request.scope.get("fastapi_inner_astack"):
        return None
    for frame in frames:
        if frame.f_code.co_name == "_solve_dependencies":  # those of static files, which have no endpoint
            return None
        if frame.f_globals.get("__name__") == "fastapi.routing" and "send" in frame.f_locals:
            sender = frame.f_locals["send"]
            return FastAPIRequest(request.scope, stack, sender.__closure__[sender.__code__.co_freevars.index("send")])
    raise LookupError("the function that sends the response was not found")


def generators_of_endpoint(maker: FrameType) -> list[object]:
    """Those that FastAPI wraps, outermost first, if it is making a generator endpoint's response in that frame."""
    while maker.f_code.co_name == "__init__" and maker.f_back:  # of a subclass
        maker = maker.f_back
    if maker.f_globals.get("__name__") != "fastapi.routing":
        return []
    generator = maker.f_locals.get("gen")
    frame = getattr(generator, "ag_frame", None)
    return [generator, frame.f_locals.get("async_gen")] if frame and frame.f_globals is maker.f_globals else [generator]
