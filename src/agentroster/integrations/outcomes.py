"""How a web request has ended, as its teardowns and its `run.failed` event are told."""

from __future__ import annotations

from agentroster.errors import RegistryError


class RequestFailed(RegistryError):
    """The response's `status` stands for a failure, but no exception was seen."""

    def __init__(self, status: int) -> None:
        super().__init__(f"the response has the status {status}")
        self.status = status


class Cancelled(RegistryError):
    """The client left before the whole response was sent."""


def failure_of(status: int, *, raised: BaseException | None, sees_exceptions: bool) -> BaseException | None:
    """Why a request with this response has failed, or `None` if it has not.

    A 4xx that is returned on purpose is no failure. That can be known only where a raised one would have been seen.
    """
    if raised is not None:
        return raised
    if status >= 500 or (status >= 400 and not sees_exceptions):
        return RequestFailed(status)
    return None
