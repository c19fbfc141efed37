"""Telling the WSGI or ASGI middleware of the exceptions that Django turns into responses."""

from __future__ import annotations

import sys
from typing import Any

from agentroster._system.extras import needs_extra

with needs_extra("django"):
    from django.conf import settings
    from django.core.exceptions import ImproperlyConfigured
    from django.core.signals import got_request_exception
    from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse
    from django.utils.deprecation import MiddlewareMixin
    from django.utils.module_loading import import_string

from agentroster.integrations.outcomes import OUTCOME, Outcome, RequestFailed, refusal_by_limit


class PassOnExceptions(MiddlewareMixin):
    """Lets `RegistryMiddleware` tell an error that a view raised from a status that it returned. Put it last:

        MIDDLEWARE = [..., "agentroster.integrations.django.PassOnExceptions"]

    An exception from a view then fails the run, even `Http404`, or one that other middleware or REST framework
    handles. A 4xx that the view returns does not, but one from other middleware does. A limit's refusal gets its 429
    or 503.

    Raises `ImproperlyConfigured` if a later middleware has `process_exception`, and so could hide an exception.
    """

    def __init__(self, get_response: Any) -> None:
        super().__init__(get_response)
        for path in reversed(settings.MIDDLEWARE):
            if (later := import_string(path)) is type(self):
                break
            if hasattr(later, "process_exception"):
                raise ImproperlyConfigured(f"put PassOnExceptions after {path} in MIDDLEWARE")

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        _outcome_of(request).note(exception)
        if refusal := refusal_by_limit(exception):
            return JsonResponse({"detail": refusal.detail}, status=refusal.status, headers=dict(refusal.headers or {}))
        return None

    def process_view(self, request: HttpRequest, *view: object) -> None:
        """Django calls it only if no other middleware has answered or raised in the view's place."""
        _outcome_of(request).sees_exceptions = True

    def process_response(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        outcome = _outcome_of(request)
        if getattr(response, "exception", None) is True:  # how REST framework marks what its handler has made
            outcome.note(RequestFailed(response.status_code))
        if response.status_code < 400:  # so a 4xx can only come from a middleware outside
            outcome.sees_exceptions = False
        return response


def _outcome_of(request: Any) -> Outcome:
    """A request without a run gets one that nobody reads."""
    given = request.scope if hasattr(request, "scope") else request.META
    return given.get(OUTCOME) or Outcome()


def _note_unhandled(request: HttpRequest | None = None, **others: object) -> None:
    """An error in other middleware reaches no `process_exception`, but Django is handling it during this signal."""
    if request is not None and (error := sys.exception()) is not None:
        _outcome_of(request).note(error)


got_request_exception.connect(_note_unhandled)
