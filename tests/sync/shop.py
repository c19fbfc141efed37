"""One shop on SQLite, as a Flask app and as a Django app. Each view writes a note and then does what its path says."""

import os
import sqlite3
from contextlib import closing
from urllib.parse import parse_qs

import django
import flask
from django.conf import settings
from django.core.exceptions import PermissionDenied
from django.core.wsgi import get_wsgi_application
from django.http import Http404, HttpResponse, StreamingHttpResponse
from django.urls import path
from django.utils.deprecation import MiddlewareMixin

from agentroster import Registry, Tenant
from agentroster.errors import BudgetExceeded, LimitUnavailable, RateLimited
from agentroster.integrations.flask import pass_on_exceptions
from agentroster.integrations.wsgi import RegistryMiddleware


class Declined(Exception):
    pass


ERRORS = {
    "handled": Declined,
    "unhandled": KeyError,
    "budget": lambda: BudgetExceeded("50 dollars", retry_after=59.5),
    "rate": lambda: RateLimited(retry_after=0.0),
    "rates": lambda: ExceptionGroup("tools", [RateLimited(retry_after=2), RateLimited(retry_after=10)]),
    "storage": LimitUnavailable,
}


class Shop:
    """A note whose parent is missing fails at the commit, and not before. A connection belongs to its thread."""

    def __init__(self, file):
        self.file, self.endings = file, []
        with closing(sqlite3.connect(file)) as connection:
            columns = "text primary key, parent references note deferrable initially deferred"
            connection.execute(f"create table if not exists note ({columns})")
        self.registry = Registry({name: Tenant(credentials={"key": f"{name}-key"}) for name in ("acme", "globex")})
        self.registry.stores.register_factory("db", self.transaction, lifetime="run")
        self.registry.listeners.register("endings", self.hear)

    def transaction(self):
        with closing(sqlite3.connect(self.file, timeout=30)) as connection, connection:
            connection.execute("pragma foreign_keys = on")
            yield connection

    def hear(self, event):
        if event.kind in ("run.completed", "run.failed"):
            self.endings.append("cancelled" if event.payload.get("cancelled") else event.kind)

    def write(self, note, parent=None):
        self.registry.stores["db"].execute("insert into note values (?, ?)", (note, parent))

    def notes(self):
        with closing(sqlite3.connect(self.file, timeout=30)) as connection:
            return sorted(text for (text,) in connection.execute("select text from note"))

    def begin(self, how, query):
        self.write(query.get("note", "request"), query.get("parent"))
        if how in ERRORS:
            raise ERRORS[how]()

    def chunks(self, query):
        for number in range(int(query.get("chunks", 2))):
            if query.get("fails_at") == str(number):
                raise ERRORS[query.get("with", "unhandled")]()
            yield f"{self.registry.credentials['key']}\n"

    def guarded(self, app):
        return RegistryMiddleware(
            app,
            registry=self.registry,
            tenant=lambda environ: environ.get("HTTP_X_TENANT"),
            user=lambda environ: environ.get("HTTP_X_USER"),
            thread_id=lambda environ: parse_qs(environ["QUERY_STRING"]).get("thread", [None])[0],
            exclude=["/health", "/café"],
        )


def flask_app(shop, passes_on=True):
    app = flask.Flask(__name__)
    app.register_error_handler(Declined, lambda error: ("declined", 200))

    @app.before_request
    def check():
        if flask.request.path == "/refused":
            shop.write("request")
            flask.abort(403)

    @app.route("/<how>")
    def view(how):
        query = flask.request.args.to_dict()
        shop.begin(how, query)
        if how == "missing":
            flask.abort(404)
        if how == "stream":
            return flask.stream_with_context(shop.chunks(query))
        return "saved", int(query.get("status", 200))

    app.wsgi_app = shop.guarded(app.wsgi_app)
    if passes_on:
        pass_on_exceptions(app)
    return app


class Outer(MiddlewareMixin):
    def process_request(self, request):
        if request.path == "/refused":
            settings.SHOP.write("request")
            raise PermissionDenied

    def process_exception(self, request, exception):
        return HttpResponse("declined") if isinstance(exception, Declined) else None

    def process_response(self, request, response):
        if "late" in request.GET:
            raise PermissionDenied
        return response


def django_view(request, how):
    query = request.GET.dict()
    settings.SHOP.begin(how, query)
    if how == "missing":
        raise Http404
    if how == "stream":
        return StreamingHttpResponse(settings.SHOP.chunks(query))
    response = HttpResponse("saved", status=int(query.get("status", 200)))
    response.exception = how == "marked"
    return response


urlpatterns = [path("<how>", django_view)]
PASS_ON = "agentroster.integrations.django.PassOnExceptions"


def set_up_django(shop, middleware=(f"{__name__}.Outer", PASS_ON)):
    if not settings.configured:
        settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="test", LOGGING_CONFIG=None)
        django.setup()
    settings.SHOP, settings.MIDDLEWARE = shop, list(middleware)


def django_app(shop, passes_on=True):
    set_up_django(shop, [f"{__name__}.Outer", *[PASS_ON] * passes_on])
    return shop.guarded(get_wsgi_application())


def for_gunicorn(framework):
    """With async parts, which the master has used before it forks. They note what they do in a file."""
    home = os.environ["APP_HOME"]
    shop = Shop(f"{home}/shop.db")
    registry, begin = shop.registry, shop.begin

    def note(line):
        with open(f"{home}/log", "a") as log:
            log.write(f"{line} {os.getpid()}\n")

    async def client():
        yield os.getpid()
        note("closed")

    @registry.tools.register
    async def check():
        assert await registry.stores.aget("client") == os.getpid()

    @registry.listeners.register
    async def listener(event):
        if event.kind == "run.completed" and event.tenant:
            note("heard")

    registry.stores.register_factory("client", client, lifetime="app")
    with registry.run():
        registry.tools.invoke_sync("check")
    shop.begin = lambda how, query: registry.tools.invoke_sync("check") or begin(how, query)
    return {"flask": flask_app, "django": django_app}[framework](shop)
