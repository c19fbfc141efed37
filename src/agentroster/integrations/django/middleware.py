"""The WSGI middleware as one of Django's own, where the request's user is known."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from agentroster._system.extras import needs_extra

with needs_extra("django"):
    from django.core.exceptions import ImproperlyConfigured
    from django.http import HttpRequest, HttpResponse, HttpResponseBase

from agentroster import Registry
from agentroster._values.signatures import is_async
from agentroster.errors import InvalidDefinition
from agentroster.integrations.outcomes import OUTCOME
from agentroster.integrations.wsgi import Identify, RegistryMiddleware

_Handler = Callable[[HttpRequest], HttpResponseBase]

_BRIDGE = "agentroster.django"
"""The key of a request's `_Bridge`, in the environ that the WSGI middleware is given."""


def registry_middleware(
    registry: Registry,
    *,
    tenant: Callable[[Any], str | None] | None = None,
    user: Callable[[Any], str | None] | None = None,
    thread_id: Callable[[Any], str | None] | None = None,
    anonymous: bool = False,
    exclude: Iterable[str] = (),
) -> Callable[[_Handler], _Handler]:
    """The WSGI `RegistryMiddleware` as an entry of `MIDDLEWARE`, whose functions take Django's request.

        # in shop/roster.py
        runs = registry_middleware(registry, tenant=tenant_of, user=lambda request: request.user.get_username())

        # in settings.py, after AuthenticationMiddleware
        MIDDLEWARE = [..., "shop.roster.runs", "agentroster.integrations.django.PassOnExceptions"]

    So the functions can read `request.user` and the session, and Django's test client gets runs too. They may raise
    `PermissionDenied` or `Http404`. A visitor without a tenant gets a 403, so put the login page in `exclude`. REST
    framework authenticates only in the view, so for its tokens the functions must call the authenticator themselves.

    The run covers later middleware, the view and a streamed body. Earlier middleware is outside it and cannot roll it
    back, as with `ATOMIC_REQUESTS`.

    A request raises `ImproperlyConfigured` if it has passed a `RegistryMiddleware` already, or came by ASGI. There,
    wrap `get_asgi_application()` in `agentroster.integrations.asgi.RegistryMiddleware`.
    """
    with_runs = RegistryMiddleware(
        lambda environ, start_response: environ[_BRIDGE].call_django(environ, start_response),
        registry=registry,
        tenant=_of_environ("tenant", tenant),
        user=_of_environ("user", user),
        thread_id=_of_environ("thread_id", thread_id),
        anonymous=anonymous,
        exclude=exclude,
    )

    def middleware(get_response: _Handler) -> _Handler:
        return lambda request: _Bridge(request, get_response).respond(with_runs)

    return middleware


def _of_environ(option: str, function: Callable[[Any], str | None] | None) -> Identify | None:
    if function is None:
        return None
    if not callable(function) or is_async(function):
        raise InvalidDefinition(f"`{option}` is a sync function of Django's request")
    return lambda environ: function(environ[_BRIDGE].request)


class _Bridge:
    """Takes one request through the WSGI middleware, by being both its server and its app."""

    def __init__(self, request: HttpRequest, get_response: _Handler) -> None:
        if hasattr(request, "scope"):
            raise ImproperlyConfigured(
                "registry_middleware is for WSGI. Under ASGI, wrap get_asgi_application() in "
                "agentroster.integrations.asgi.RegistryMiddleware instead"
            )
        if OUTCOME in request.META:
            raise ImproperlyConfigured("use registry_middleware or RegistryMiddleware, and not both")
        self.request, self._get_response = request, get_response
        self._response: Any = None
        self._streams_in_run = False
        self._head_of_django: tuple[str, list[tuple[str, str]]] | None = None

    def respond(self, with_runs: RegistryMiddleware) -> HttpResponseBase:
        path = self.request.path_info.encode().decode("latin-1")  # as WSGI has it, which Django has decoded
        body = with_runs({**self.request.META, "PATH_INFO": path, _BRIDGE: self}, self._note_head)
        if self._head != self._head_of_django:  # the middleware has refused the request
            status, headers = self._head
            return HttpResponse(body, status=int(status[:3]), headers=dict(headers))
        if self._streams_in_run:
            self._response.streaming_content = body
        else:
            list(body)  # it is empty, and its end is the run's
        response: HttpResponseBase = self._response
        return response

    def call_django(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if has_run := OUTCOME in environ:
            self.request.META[OUTCOME] = environ[OUTCOME]
        self._response = response = self._get_response(self.request)
        self._head_of_django = f"{response.status_code} {response.reason_phrase}", list(response.items())
        start_response(*self._head_of_django)
        self._streams_in_run = has_run and response.streaming
        return _Stream(response) if self._streams_in_run else []

    def _note_head(self, status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> Callable[[bytes], None]:
        self._head = status, headers
        return lambda chunk: None  # Django never calls `write`


class _Stream:
    """A response's body and its clean-up, which Django would do outside the run."""

    def __init__(self, response: Any) -> None:
        self._chunks: Iterable[bytes] = response
        self._clean_up = ExitStack()
        while response._resource_closers:
            self._clean_up.callback(response._resource_closers.pop())

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._chunks)

    def close(self) -> None:
        self._clean_up.close()
