"""Telling the WSGI middleware of the exceptions that Flask turns into responses."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from agentroster._system.extras import needs_extra

with needs_extra("flask"):
    from flask import Flask, Response, got_request_exception, jsonify, request

from agentroster.errors import BudgetExceeded, LimitUnavailable, RateLimited
from agentroster.integrations.outcomes import OUTCOME, refusal_by_limit
from agentroster.integrations.wsgi import note_exception

__all__ = ["pass_on_exceptions"]


def pass_on_exceptions(app: Flask) -> None:
    """Let `RegistryMiddleware` tell an error that a view raised from a status that it returned.

        app.wsgi_app = RegistryMiddleware(app.wsgi_app, registry=registry, tenant=tenant_of)
        pass_on_exceptions(app)

    An exception from a view or a `before_request` function then fails the run, even `abort` or one that has an error
    handler. A 4xx that is returned does not. A limit's refusal gets its 429 or 503, unless the app has a handler for
    that very class.
    """
    for step in ("preprocess_request", "dispatch_request"):  # rather than the handling, which extensions replace
        setattr(app, step, _watched(getattr(app, step)))
    got_request_exception.connect(_note_unhandled, app)
    for refused in (BudgetExceeded, RateLimited, LimitUnavailable):
        if refused not in app.error_handler_spec[None][None]:
            app.register_error_handler(refused, _refuse)


def _watched(step: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(step)
    def watched(*args: Any, **kwargs: Any) -> Any:
        environ = request.environ
        if outcome := environ.get(OUTCOME):
            outcome.sees_exceptions = True
        try:
            return step(*args, **kwargs)
        except Exception as error:
            note_exception(environ, error)
            raise

    return watched


def _note_unhandled(app: Flask, exception: Exception, **others: object) -> None:
    note_exception(request.environ, exception)


def _refuse(error: Exception) -> tuple[Response, int, dict[str, str]]:
    refusal = refusal_by_limit(error)
    assert refusal is not None
    return jsonify(detail=refusal.detail), refusal.status, dict(refusal.headers or {})
