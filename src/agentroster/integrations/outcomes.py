"""How a web request has ended, as its teardowns, its `run.failed` event and its client are told."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import NamedTuple

from agentroster.errors import (
    BudgetExceeded,
    LimitUnavailable,
    RateLimited,
    RegistryError,
    TenantUnavailable,
    UnknownTenant,
)

OUTCOME = "agentroster.outcome"
"""The key of a request's `Outcome`, in its WSGI environ or ASGI scope."""


class RequestFailed(RegistryError):
    """The response's `status` stands for a failure, but no exception was seen."""

    def __init__(self, status: int) -> None:
        super().__init__(f"the response has the status {status}")
        self.status = status


class Cancelled(RegistryError):
    """The client left before the whole response was sent."""


class Outcome:
    """What the framework has told of a request, which its response alone does not show."""

    raised: BaseException | None = None
    """The first exception that the framework turned into a response."""
    sees_exceptions = False
    """Whether an exception would have been noted."""

    def note(self, error: BaseException) -> None:
        if self.raised is None:
            self.raised = error

    def failure(self, status: int) -> BaseException | None:
        """Why a request with this response has failed, or `None` if it has not.

        A 4xx that is returned on purpose is no failure. That can be known only where a raised one would have been seen.
        """
        if self.raised is not None:
            return self.raised
        if status >= 500 or (status >= 400 and not self.sees_exceptions):
            return RequestFailed(status)
        return None

    def raise_hidden_limit(self, status: int) -> None:
        """A framework answers 500 to an error that it does not know. A limit's is raised again, for a better answer."""
        if status == 500 and self.raised is not None and refusal_by_limit(self.raised):
            raise self.raised


class Refusal(NamedTuple):
    """An answer of the middleware's own. Its body is the JSON `{"detail": ...}`."""

    status: int
    detail: object
    headers: Mapping[str, str] | None = None


def refusal_of_tenant(error: BaseException) -> Refusal | None:
    """The answer to a request whose run could not be opened."""
    if isinstance(error, UnknownTenant):
        return Refusal(403, "unknown tenant")
    if isinstance(error, TenantUnavailable):
        return Refusal(503, "the tenant cannot be loaded")
    return refusal_by_limit(error)


def refusal_by_limit(error: BaseException) -> Refusal | None:
    """The answer to a call that a limit has refused. It gives no amounts, which are not every client's business."""
    if isinstance(error, BaseExceptionGroup):  # as from an agent's tools that ran side by side
        refusals = [refusal for inner in error.exceptions if (refusal := refusal_by_limit(inner))]
        if len(refusals) < len(error.exceptions):
            return None
        return max(refusals, key=lambda refusal: int((refusal.headers or {}).get("Retry-After", 0)))
    if not isinstance(error, BudgetExceeded | RateLimited | LimitUnavailable):
        return None
    headers = {}
    if error.retry_after is not None:
        headers["Retry-After"] = str(max(math.ceil(error.retry_after), 1))
    if isinstance(error, BudgetExceeded):
        return Refusal(429, "the budget has no room for this request", headers)
    if isinstance(error, RateLimited):
        return Refusal(429, "too many requests", headers)
    return Refusal(503, "a limit cannot be checked", headers)


class Progress:
    """How far a streamed body has got. Its status has gone out, so only the body can still tell of a refusal."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        """The names of `headers` are in lower case."""
        is_events = headers.get("content-type", "").lower().startswith("text/event-stream")
        self._takes_events = is_events and "content-encoding" not in headers
        self._tail = b"\n\n"

    def note(self, chunk: bytes) -> None:
        self._tail = (self._tail + chunk[-3:])[-3:]

    def last_words(self, error: BaseException) -> bytes:
        """A server-sent `error` event for a limit's refusal. Other formats, and half an event, get nothing added."""
        is_between_events = self._tail.endswith((b"\n\n", b"\n\r\n", b"\r\r"))
        if not (self._takes_events and is_between_events and (refusal := refusal_by_limit(error))):
            return b""
        wait = (refusal.headers or {}).get("Retry-After")
        data = {"status": refusal.status, "detail": refusal.detail, "retry_after": wait and int(wait)}
        return f"event: error\ndata: {json.dumps(data)}\n\n".encode()


def length_of_body(method: str, status: int, content_length: str | bytes | None) -> int | None:
    """After how many bytes the client takes the response for complete, if its head tells."""
    if method == "HEAD" or status in (204, 304):
        return 0
    if content_length is not None and content_length.isdigit():
        return int(content_length)
    return None
