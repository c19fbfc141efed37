"""What became of a request that got no result: above all, whether the server may have acted on it."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto

import httpx2
from mcp import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError, types
from mcp.client.oauth import OAuthError

from agentroster.errors import RegistryError

_OWN_ERRORS_WITH_400 = (types.INVALID_PARAMS, types.HEADER_MISMATCH, types.MISSING_REQUIRED_CLIENT_CAPABILITY)
_REFUSALS = {401: "it refused access", 403: "it refused access", 429: "it limits the rate of requests"}


class ServerUnavailable(RegistryError, ConnectionError):
    """An MCP server could not be reached, was lost, or gave no usable answer. It may still have acted on the call."""


class Fault(Exception):
    """Its message was written here, so it is safe to show."""


class Fate(Enum):
    ANSWERED = auto()
    """The server itself answered with an error."""
    REFUSED = auto()
    """It was turned away for its credential or its rate, which a new connection would not mend."""
    UNCONNECTED = auto()
    """No connection could be opened for it."""
    UNSENT = auto()
    """It never left, since the connection had ended or the server was out of reach."""
    FORGOTTEN = auto()
    """The server no longer has the session."""
    NOT_UNDERSTOOD = auto()
    """A bare 400, which is also how many servers say that they no longer have the session."""
    LOST = auto()
    """It may have been carried out."""


@dataclass
class Attempt:
    """What HTTP told about one request. The SDK turns most statuses into errors that look like the server's own."""

    is_call: bool = False
    """Whether it is a tool's call, and so one caller's own."""
    status: int | None = None
    has_message: bool = True
    authorization: str = ""
    """The header as it was sent. An auth object's tokens are known from nowhere else."""


ATTEMPT: ContextVar[Attempt] = ContextVar("agentroster.mcp.attempt")
"""The SDK sends each request in its caller's context, which is how `note_response` finds this."""


async def note_response(response: httpx2.Response) -> None:
    if response.request.method == "POST" and (attempt := ATTEMPT.get(None)):
        kind = response.headers.get("content-type", "").lower()
        attempt.status = response.status_code
        attempt.has_message = kind.startswith(("application/json", "text/event-stream"))
        attempt.authorization = response.request.headers.get("authorization", "")


@dataclass(frozen=True)
class Failure:
    fate: Fate
    problem: str
    """Goes between the server and the request: `"was lost during"`."""
    reason: str
    authorization: str = ""
    oauth_error: OAuthError | None = None


def diagnose(error: BaseException, attempt: Attempt, timeout: float) -> Failure:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, OAuthError):
        return Failure(Fate.REFUSED, "refused", "authorization failed", oauth_error=error)
    if isinstance(error, TimeoutError | RequestTimeoutError):
        return Failure(Fate.LOST, "did not answer", f"{timeout:g} seconds have passed")
    return Failure(*_classify(error, attempt), authorization=attempt.authorization)


def _classify(error: BaseException, attempt: Attempt) -> tuple[Fate, str, str]:
    status = attempt.status or 200
    if isinstance(error, SessionNotFoundError):
        return Fate.FORGOTTEN, "had forgotten its session at", str(error)
    if attempt.status is None and isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
        return Fate.UNSENT, "could not be reached for", str(error)
    if status in _REFUSALS:
        return Fate.REFUSED, "refused", f"{_REFUSALS[status]} with HTTP {status}"
    if status >= 500:
        return Fate.LOST, "was lost during", f"it is out of service with HTTP {status}"
    if not isinstance(error, MCPError) or error.code == types.PARSE_ERROR:
        return Fate.LOST, "gave no usable answer to", _safe_reason(error)
    if _is_cut_short(error):
        return Fate.LOST, "was lost during", str(error)
    if attempt.has_message and (status == 200 or (status == 400 and error.code in _OWN_ERRORS_WITH_400)):
        return Fate.ANSWERED, "failed", str(error)
    fate = Fate.NOT_UNDERSTOOD if status == 400 else Fate.LOST
    return fate, "gave no usable answer to", f"HTTP {status}, {error}"


def _is_cut_short(error: MCPError) -> bool:
    """Also where a proxy, or a server that is shutting down, says so in an error of its own."""
    if isinstance(error, ConnectionClosedError) or error.code == types.REQUEST_TIMEOUT:
        return True
    # Many servers use this code for any error, so the SDKs' own uses of it are told by their wording.
    is_sdks = "Connection closed" in error.message or error.message.startswith("SSE stream")
    return error.code == types.CONNECTION_CLOSED and is_sdks


def _safe_reason(error: BaseException) -> str:
    """Other messages are left out, since they may quote a header, a URL, a command line or the answer."""
    if isinstance(error, Fault):
        return str(error)
    if isinstance(error, MCPError):
        return "a message could not be parsed"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return type(error).__name__
