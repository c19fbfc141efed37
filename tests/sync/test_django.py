"""Runs that are opened among Django's own middleware, as its test client sees them."""

import io
from types import SimpleNamespace

import pytest
from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.core.wsgi import get_wsgi_application
from django.http import FileResponse, HttpResponse, StreamingHttpResponse
from django.test import AsyncClient, Client, RequestFactory
from werkzeug.test import Client as Server

from agentroster.errors import InvalidDefinition, ScopeError
from agentroster.integrations.django import registry_middleware
from tests.sync.shop import PASS_ON, Shop, set_up_django
from tests.sync.test_wsgi import TABLE

ADA = {"cookie": "login=acme-ada"}
runs = None


def authentication(get_response):
    def log_in(request):
        company, _, name = request.COOKIES.get("login", "").partition("-")
        request.user = SimpleNamespace(company=company or None, name=name)
        return get_response(request)

    return log_in


def company_of(request):
    if request.user.name == "banned":
        raise PermissionDenied
    return request.user.company


@pytest.fixture
def shop(tmp_path, monkeypatch):
    shop = Shop(tmp_path / "shop.db")
    middleware = registry_middleware(
        shop.registry,
        tenant=company_of,
        user=lambda request: request.user.name,
        thread_id=lambda request: request.GET.get("thread"),
        exclude=["/вход"],
    )
    monkeypatch.setitem(globals(), "runs", middleware)
    set_up_django(shop, [f"{__name__}.authentication", f"{__name__}.runs", "tests.sync.shop.Outer", PASS_ON])
    with shop.registry:
        yield shop


@pytest.fixture
def client(shop):
    return Client(headers=ADA, raise_request_exception=False)


def respond(view, path="/"):
    return authentication(runs(view))(RequestFactory(headers=ADA).get(path))


@pytest.mark.parametrize("path", TABLE)
@pytest.mark.parametrize("through", ["test client", "server"])
def test_the_outcome_reaches_the_transaction(shop, client, path, through):
    if through == "server":
        response = Server(get_wsgi_application(), use_cookies=False).get(path, headers=ADA, buffered=True)
    else:
        list(response := client.get(path))
    status, is_kept, ending = TABLE[path]
    assert (response.status_code, bool(shop.notes()), shop.endings) == (status, is_kept, [ending])


def test_the_run_is_that_of_the_logged_in_user(shop):
    def view(request):
        config = shop.registry.config
        response = HttpResponse(f"{config.tenant} {config.user} {config.thread_id}")
        response.set_cookie("seen", "yes")
        return response

    response = respond(view, "/?thread=billing")
    assert (response.content, response.cookies["seen"].value) == (b"acme ada billing", "yes")


@pytest.mark.parametrize("login", ["", "initech-ada", "acme-banned"])
def test_a_stranger_is_refused(shop, client, login):
    assert client.get("/saved", headers={"cookie": f"login={login}"}).status_code == 403
    assert (shop.notes(), shop.endings) == ([], [])


@pytest.mark.parametrize("path", ["/budget", "/stream?fails_at=0&with=budget"])
def test_a_spent_budget_is_a_429(shop, client, path):
    response = client.get(path)
    assert (response.status_code, response["Retry-After"]) == (429, "60")
    assert (response.json(), shop.notes()) == ({"detail": "the budget has no room for this request"}, [])


def test_a_failed_commit_is_a_500(shop, client):
    assert (client.get("/saved?parent=none").status_code, shop.endings) == (500, ["run.failed"])


def test_streams_that_are_read_in_turns_keep_their_own_runs(shop, client):
    shop.begin = lambda how, query: None
    acme, globex = client.get("/stream"), client.get("/stream", headers={"cookie": "login=globex-bob"})
    assert list(zip(acme, globex, strict=True)) == [(b"acme-key\n", b"globex-key\n")] * 2
    with pytest.raises(ScopeError):
        shop.registry.credentials["key"]


def test_a_stream_that_is_given_up_cleans_up_in_its_run_and_rolls_back(shop):
    last_words = []

    def chunks():
        shop.write("request")
        try:
            yield from "abc"
        finally:
            last_words.append(shop.registry.config.user)

    respond(lambda request: StreamingHttpResponse(chunks())).close()
    assert (last_words, shop.notes(), shop.endings) == (["ada"], [], ["cancelled"])


def test_a_file_is_sent_whole_and_closed(shop):
    file = io.BytesIO(b"x" * 10_000)
    response = respond(lambda request: FileResponse(file))
    assert (response.getvalue(), file.closed, shop.endings) == (b"x" * 10_000, True, ["run.completed"])


def test_an_excluded_path_has_no_run(shop):
    assert respond(lambda request: StreamingHttpResponse("hi"), "/вход").getvalue() == b"hi"
    assert shop.endings == []


def test_a_second_middleware_is_refused(shop):
    with pytest.raises(ImproperlyConfigured, match="not both"):
        respond(runs(lambda request: HttpResponse()))


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_asgi_is_sent_to_its_own_middleware(shop):
    with pytest.raises(ImproperlyConfigured, match="get_asgi_application"):
        await AsyncClient().get("/saved")


def test_an_async_function_is_refused(shop):
    async def user(request): ...

    with pytest.raises(InvalidDefinition, match="`user` is a sync function"):
        registry_middleware(shop.registry, user=user)
