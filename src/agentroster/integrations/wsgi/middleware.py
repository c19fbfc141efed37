"""A root run for each request."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from http import HTTPStatus
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from agentroster import Registry
from agentroster._values.signatures import is_async
from agentroster.adapters import outside_any_run, serve_sync
from agentroster.errors import InvalidDefinition
from agentroster.integrations.outcomes import OUTCOME, Refusal, refusal_by_limit, refusal_of_tenant
from agentroster.integrations.process_exit import close_at_exit
from agentroster.integrations.request_runs import RequestRuns
from agentroster.integrations.wsgi.exchange import Exchange

Identify = Callable[[WSGIEnvironment], str | None]
"""Takes the request's WSGI environ."""


class RegistryMiddleware:
    """Opens a run for each request, and closes the registry when the process exits.

        app.wsgi_app = RegistryMiddleware(app.wsgi_app, registry=registry, tenant=tenant_of)

    `tenant`, `user` and `thread_id` are sync functions from the environ to a string or `None`. No header is trusted:
    they say whose the request is. They may raise an exception that is a WSGI app, as Flask's `abort` does, to answer
    with it. `anonymous` and `exclude` are those of the ASGI middleware, and so are the answers 403, 429 and 503.

    The run lasts through a streamed body, whichever thread reads it, and is current for the app's code alone. The
    request's instances close, knowing its outcome, before the client has the whole response. So the middleware reads
    the first chunk itself, and a file is not left to the server to send. What runs when the response is closed stays
    in the run, and gets instances of its own.

    A framework turns exceptions into responses before they get here, so any status of 400 or more fails the run. With
    `agentroster.integrations.flask` or `agentroster.integrations.django`, an exception fails it whatever the status,
    and a 4xx that a view returns does not.
    """

    def __init__(
        self,
        app: WSGIApplication,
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
        for option, function in self._runs.functions.items():
            if is_async(function):
                raise InvalidDefinition(f"under WSGI, `{option}` is a sync function")
        self._app, self._registry = app, registry
        close_at_exit(registry)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        serve_sync(self._registry)
        if not self._needs_run(environ):
            with outside_any_run():
                return self._app(environ, start_response)
        runs = self._runs
        try:
            answers = {option: runs.checked(option, function(environ)) for option, function in runs.functions.items()}
            exchange = Exchange(runs.run_for(answers), environ, start_response)
        except Exception as error:
            if refusal := refusal_of_tenant(error):
                return _refuse(refusal, environ, start_response)
            if callable(error):
                answer: WSGIApplication = error
                return answer(environ, start_response)
            raise
        try:
            return exchange.start(self._app)
        except Exception as error:
            if not exchange.has_sent_head and (refusal := refusal_by_limit(error)):
                return _refuse(refusal, environ, start_response)
            raise

    def _needs_run(self, environ: WSGIEnvironment) -> bool:
        if environ["REQUEST_METHOD"] == "OPTIONS":
            if "HTTP_ORIGIN" in environ and "HTTP_ACCESS_CONTROL_REQUEST_METHOD" in environ:  # a CORS preflight
                return False
        if not self._runs.excluded:
            return True
        path = environ.get("PATH_INFO") or "/"
        return not self._runs.excludes(path.encode("latin-1").decode(errors="replace"))


def note_exception(environ: WSGIEnvironment, error: BaseException) -> None:
    """Fail the request's run with an exception that is being turned into a response, whatever status that has.

    Call it from a handler that the framework's own hooks do not see, such as one of Django Ninja's. It does nothing
    for a request without a run.
    """
    if outcome := environ.get(OUTCOME):
        outcome.note(error)


def _refuse(refusal: Refusal, environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    body = json.dumps({"detail": refusal.detail}).encode()
    headers = {"Content-Type": "application/json", "Content-Length": str(len(body)), **(refusal.headers or {})}
    start_response(f"{refusal.status} {HTTPStatus(refusal.status).phrase}", list(headers.items()))
    return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]
