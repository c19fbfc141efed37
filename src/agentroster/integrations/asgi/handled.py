"""Seeing the exceptions that Starlette turns into responses, which never reach a middleware."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from starlette.routing import Route

from agentroster.integrations.outcomes import OUTCOME, Outcome

HANDLERS = "starlette.exception_handlers"

_set_item: Any = dict.__setitem__  # quicker than `super()`, and a request sets many keys


class WatchedScope(dict[str, Any]):
    """A copy of an ASGI scope that notes the first exception that an endpoint raises.

    Starlette puts its handlers in the scope, and looks there for one while it is handling the exception. So this
    works across the tasks of a `BaseHTTPMiddleware`, and for mounted apps. A middleware that hands on a plain copy
    of the scope ends it, which `has_reached_an_endpoint` tells.
    """

    __slots__ = ("outcome",)

    def __init__(self, scope: Mapping[str, Any]) -> None:
        self.outcome = Outcome()
        self.update(scope)
        _set_item(self, OUTCOME, self.outcome)
        if HANDLERS in scope:
            self[HANDLERS] = scope[HANDLERS]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == HANDLERS:
            by_class, by_status = value
            value = _Handlers(by_class, self.outcome), _Handlers(by_status, self.outcome)
        _set_item(self, key, value)

    @property
    def has_reached_an_endpoint(self) -> bool:
        """Whether the request reached one of Starlette's endpoints, and not an app of another kind."""
        return HANDLERS in self and isinstance(self.get("route"), Route)

    def cause_of(self, error: Exception) -> Exception:
        """What the app has raised. Starlette wraps an exception whose handler comes too late for a stream."""
        if type(error) is RuntimeError and isinstance(cause := error.__cause__, Exception):
            return cause if cause is self.outcome.raised else error
        return error


class _Handlers:
    __slots__ = ("_handlers", "_outcome")

    def __init__(self, handlers: Mapping[Any, Any], outcome: Outcome) -> None:
        self._handlers, self._outcome = handlers, outcome

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None

    def __getitem__(self, key: Any) -> Any:
        return self._handlers[key]

    def get(self, key: Any, default: Any = None) -> Any:
        if (error := sys.exception()) is not None:
            self._outcome.note(error)
        return self._handlers.get(key, default)
