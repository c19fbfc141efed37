"""What becomes of a request's run and its transaction, under Flask, Django and bare WSGI."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import ContextVar
from wsgiref.validate import validator

import flask
import httpx2
import pytest
from django.core.asgi import get_asgi_application
from django.core.cache import caches
from django.core.exceptions import ImproperlyConfigured
from django.core.wsgi import get_wsgi_application
from werkzeug.test import Client, create_environ

from agentroster import Registry, Tenant
from agentroster.errors import BudgetExceeded, InvalidDefinition, ScopeError, TenantUnavailable, TypeMismatch
from agentroster.integrations import asgi
from agentroster.integrations.flask import pass_on_exceptions
from agentroster.integrations.wsgi import RegistryMiddleware, note_exception
from tests.sync.shop import PASS_ON, Shop, django_app, flask_app, set_up_django

ACME = {"x-tenant": "acme"}


@pytest.fixture
def shop(tmp_path):
    shop = Shop(tmp_path / "shop.db")
    with shop.registry:
        yield shop


@pytest.fixture(params=[flask_app, django_app])
def make_app(request):
    return request.param


def get(app, path="/", method="GET", headers=ACME):
    return Client(app).open(path, method=method, headers=headers, buffered=True)


def begin(app, path="/", tenant="acme"):
    """The statuses that the server has been given so far, and the unread body."""
    statuses = []
    environ = create_environ(path, headers={"x-tenant": tenant})
    return statuses, app(environ, lambda status, headers: statuses.append(status) or statuses.append)


def answering(text):
    def app(environ, start_response):
        start_response("200 OK", [("Content-Type", "text/plain")])
        return [str(text(environ)).encode()]

    return app


# The status, whether the write stays, and how the run ends.
TABLE = {
    "/saved": (200, True, "run.completed"),
    "/saved?status=204": (204, True, "run.completed"),
    "/saved?status=401": (401, True, "run.completed"),
    "/saved?status=503": (503, False, "run.failed"),
    "/missing": (404, False, "run.failed"),
    "/refused": (403, False, "run.failed"),
    "/handled": (200, False, "run.failed"),
    "/unhandled": (500, False, "run.failed"),
    "/stream": (200, True, "run.completed"),
    "/stream?chunks=0": (200, True, "run.completed"),
}


@pytest.mark.parametrize("path", TABLE)
def test_the_outcome_reaches_the_transaction(shop, make_app, path):
    status, is_kept, ending = TABLE[path]
    assert (get(make_app(shop), path).status_code, bool(shop.notes()), shop.endings) == (status, is_kept, [ending])


def test_where_exceptions_are_not_passed_on_any_4xx_fails_the_run(shop, make_app):
    assert get(make_app(shop, passes_on=False), "/saved?status=401").status_code == 401
    assert (shop.notes(), shop.endings) == ([], ["run.failed"])


@pytest.mark.parametrize("path", ["/saved", "/stream?chunks=0&"])
def test_a_failed_commit_is_raised_before_the_server_has_a_status(shop, make_app, path):
    statuses = []
    environ = create_environ(path + "?" * ("?" not in path) + "parent=none", headers=ACME)
    with pytest.raises(ExceptionGroup, match="store:db"):
        make_app(shop)(environ, lambda status, headers: statuses.append(status))
    assert (statuses, shop.notes(), shop.endings) == ([], [], ["run.failed"])


def test_a_stream_commits_at_its_end_and_breaks_off_if_it_cannot(shop, make_app):
    _, body = begin(make_app(shop), "/stream")
    assert [next(body), next(body), shop.notes()] == [b"acme-key\n", b"acme-key\n", []]
    assert (list(body), shop.notes()) == ([], ["request"])

    _, body = begin(make_app(shop), "/stream?note=second&parent=none")
    with pytest.raises(ExceptionGroup, match="store:db"):
        list(body)


def test_a_stream_that_raises_rolls_back(shop, make_app):
    with pytest.raises(KeyError):
        get(make_app(shop), "/stream?fails_at=1")
    assert (shop.notes(), shop.endings) == ([], ["run.failed"])


@pytest.mark.parametrize("reads", [0, 1])
@pytest.mark.parametrize("is_closed", [True, False])
def test_a_stream_that_the_client_leaves_is_cancelled(shop, make_app, reads, is_closed):
    _, body = begin(make_app(shop), "/stream")
    for _ in range(reads):
        next(body)
    if is_closed:
        body.close()
    del body
    gc.collect()
    assert (shop.notes(), shop.endings) == ([], ["cancelled"])


def test_streams_keep_their_runs_and_leave_no_thread_in_one(shared):
    def app(environ, start_response):
        start_response("200 OK", [])
        with shared.span("tool:stream"):
            for _ in range(3):
                yield shared.credentials["key"].encode()

    def read(body):
        chunk = next(body)
        with pytest.raises(ScopeError, match="outside any run"):
            shared.credentials["key"]
        return chunk

    guarded = RegistryMiddleware(app, registry=shared, tenant=lambda environ: environ["HTTP_X_TENANT"])
    bodies = [begin(guarded, tenant=tenant)[1] for tenant in ("acme", "globex")]
    with ThreadPoolExecutor(1) as pool:
        chunks = [*map(read, bodies), *pool.map(read, bodies), *map(read, bodies)]
        assert chunks == [b"acme-key-123", b"globex-key-456"] * 3
        assert list(pool.map(list, bodies)) == [[], []]
        with pytest.raises(ScopeError, match="outside any run"):
            pool.submit(shared.credentials.get, "key").result()


@pytest.mark.parametrize("path", ["/{}", "/stream?fails_at=0&with={}"])
@pytest.mark.parametrize(
    ("error", "status", "seconds"),
    [("budget", 429, "60"), ("rate", 429, "1"), ("rates", 429, "10"), ("storage", 503, None)],
)
def test_a_limit_is_answered_with_when_to_retry(shop, make_app, path, error, status, seconds):
    response = get(make_app(shop), path.format(error))
    assert (response.status_code, response.headers.get("Retry-After")) == (status, seconds)
    assert "dollars" not in response.text
    assert (shop.notes(), shop.endings) == ([], ["run.failed"])


def test_flasks_own_handler_for_a_limit_is_kept(shop):
    app = flask_app(shop, passes_on=False)
    app.register_error_handler(BudgetExceeded, lambda error: ("upgrade", 402))
    pass_on_exceptions(app)
    assert get(app, "/budget").status_code == 402


@pytest.mark.parametrize("task_fails", [False, True])
def test_what_runs_on_closing_keeps_the_run_and_has_its_own_transaction(shop, task_fails):
    app, seen = flask_app(shop), []

    def task():
        seen.extend([shop.registry.config.tenant, shop.notes()])
        shop.write("task")
        if task_fails:
            raise OSError

    @app.after_request
    def add_task(response):
        response.call_on_close(task)
        return response

    statuses, body = begin(app, "/saved")
    assert (statuses, next(body), seen) == (["200 OK"], b"saved", [])
    if task_fails:
        with pytest.raises(OSError):
            body.close()
    body.close()
    assert seen == ["acme", ["request"]]
    assert shop.notes() == (["request"] if task_fails else ["request", "task"])


def test_the_functions_say_whose_the_run_is(shop):
    names = ("tenant", "user", "thread_id", "parent_run_id")
    config = shop.guarded(answering(lambda _: [getattr(shop.registry.config, each) for each in names]))
    with shop.registry.run(tenant="globex"):
        response = get(validator(config), "/?thread=t", headers=ACME | {"x-user": "ada"})
    assert response.text == str(["acme", "ada", "t", None])


@pytest.mark.parametrize("headers", [{}, {"x-tenant": "nobody"}])
def test_a_request_without_a_known_tenant_is_refused(shop, make_app, headers):
    response = get(validator(make_app(shop)), "/saved", headers=headers)
    assert (response.status_code, response.json, shop.notes()) == (403, {"detail": "unknown tenant"}, [])


def test_what_the_tenant_function_raises_or_returns_wrongly(shared):
    def ask(tenant, **options):
        return get(
            RegistryMiddleware(answering(lambda _: shared.config.tenant), registry=shared, tenant=tenant, **options)
        )

    def unavailable(environ):
        raise TenantUnavailable

    async def later(environ): ...

    assert ask(lambda environ: flask.abort(401)).status_code == 401
    assert ask(unavailable).status_code == 503
    assert ask(lambda environ: None, anonymous=True).text == "None"
    with pytest.raises(TypeMismatch, match="`tenant` function"):
        ask(lambda environ: 7)
    with pytest.raises(InvalidDefinition, match="sync function"):
        ask(later)


def test_excluded_paths_and_preflights_get_no_run(shop):
    app = shop.guarded(answering(lambda _: hasattr(shop.registry, "config")))
    preflight = {"origin": "http://localhost", "access-control-request-method": "GET"}
    assert [get(app, path).text for path in ("/health", "/health/db", "/café")] == ["False"] * 3
    assert [get(app, path).text for path in ("/healthy", "/health/../x")] == ["True"] * 2
    assert get(app, method="OPTIONS", headers=preflight).text == "False"
    assert get(app, method="OPTIONS", headers={}).status_code == 403


def test_a_body_that_raises_takes_the_generators_in_its_frame_along(shop):
    def inner():
        try:
            yield b"a"
        finally:
            tenants.append(shop.registry.config.tenant)

    def app(environ, start_response):
        start_response("200 OK", [])
        chunks = inner()
        yield next(chunks)
        raise OSError

    tenants = []
    with pytest.raises(OSError):
        get(shop.guarded(app))
    assert tenants == ["acme"]


def test_what_an_app_stores_after_its_write_has_failed_rolls_back_with_the_rest(shop):
    def hang_up(chunk):
        raise BrokenPipeError

    def app(environ, start_response):
        shop.write("before")
        with pytest.raises(BrokenPipeError):
            start_response("200 OK", [])(b"a")
        shop.write("after")
        return []

    body = shop.guarded(app)(create_environ("/", headers=ACME), lambda status, headers: hang_up)
    assert (list(body), shop.notes()) == ([], [])


def test_an_app_that_writes_commits_before_its_last_bytes(shop):
    def app(environ, start_response):
        shop.write("request")
        write = start_response("200 OK", [("Content-Length", "2")])
        write(b"a")
        assert shop.notes() == []
        write(b"b")
        assert shop.notes() == ["request"]
        return []

    sent, body = begin(shop.guarded(app))
    assert (sent, list(body)) == (["200 OK", b"a", b"b"], [])


@pytest.mark.parametrize("fails", [False, True])
def test_a_body_of_known_length_commits_only_when_its_code_has_ended(shop, fails):
    def app(environ, start_response):
        start_response("200 OK", [("Content-Length", "2")])
        shop.write("charged")
        yield from (b"a", b"b", b"")
        if fails:
            raise OSError
        shop.write("delivered")

    body = iter(begin(shop.guarded(app))[1])
    assert next(body) == b"a"
    with pytest.raises(OSError) if fails else nullcontext():
        assert next(body) == b"b"
    assert shop.notes() == ([] if fails else ["charged", "delivered"])
    body.close()


@pytest.mark.parametrize("how", ["exc_info", "note_exception"])
def test_any_app_can_pass_on_an_exception(shop, how):
    def app(environ, start_response):
        shop.write("request")
        try:
            raise KeyError
        except KeyError as error:
            if how == "note_exception":
                note_exception(environ, error)
            start_response("200 OK", [], sys.exc_info() if how == "exc_info" else None)
        return [b"sorry"]

    assert (get(shop.guarded(app)).text, shop.notes()) == ("sorry", [])


def test_async_loaders_listeners_and_teardowns_need_no_async_with(ledger):
    async def load(id):
        return Tenant()

    async def listener(event):
        heard.append(event.kind)

    registry, heard = Registry(load), []
    registry.listeners.register(listener)
    registry.stores.register_factory("db", ledger.later("db"), lifetime="run")

    @registry.tools.register
    async def use():
        return (await registry.stores.aget("db"))["name"]

    app = answering(lambda _: registry.tools.invoke_sync("use"))
    with registry:
        _, body = begin(RegistryMiddleware(app, registry=registry, tenant=lambda _: "acme"))
        assert ledger.closed == ["db"]
        assert list(body) == [b"db"]
    assert heard[-1] == "run.completed"


def test_django_keeps_its_cache_clients_between_requests(shop):
    set_up_django(shop)
    seen = []
    app = shop.guarded(answering(lambda _: seen.append(caches["default"])))
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(get, [app, app]))
    assert seen[0] is seen[1]


def test_a_variable_that_middleware_outside_has_reset_stays_reset(shop):
    outside = ContextVar("outside", default=None)
    token = outside.set("acme's")
    _, body = begin(shop.guarded(answering(lambda _: outside.get())))
    outside.reset(token)
    assert (list(body), outside.get()) == ([b"acme's"], None)


@pytest.mark.parametrize("path", ["/marked?status=400", "/saved?late"])
def test_a_4xx_that_djangos_view_did_not_choose_rolls_back(shop, path):
    assert get(django_app(shop), path).status_code in (400, 403)
    assert shop.notes() == []


def test_djangos_middleware_must_be_the_first_to_see_an_exception(shop):
    set_up_django(shop, [PASS_ON, "tests.sync.shop.Outer"])
    with pytest.raises(ImproperlyConfigured, match=r"after tests\.sync\.shop\.Outer"):
        get_wsgi_application()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("path", "status", "ending"),
    [("/saved?status=401", 401, "run.completed"), ("/handled", 200, "run.failed"), ("/budget", 429, "run.failed")],
)
async def test_django_passes_on_exceptions_under_asgi_too(shop, path, status, ending):
    set_up_django(shop)
    shop.write = lambda *note: None
    app = asgi.RegistryMiddleware(get_asgi_application(), registry=shop.registry, tenant=lambda _: "acme")
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://test") as client:
        assert ((await client.get(path)).status_code, shop.endings) == (status, [ending])
