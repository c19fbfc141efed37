"""What a client is told when a stream fails after its status has gone out."""

import itertools
import threading

import anyio
import anyio.lowlevel
import flask
import httpx2
import pytest
import sse_starlette
from fastapi import Depends
from fastapi.responses import Response, StreamingResponse
from fastapi.sse import EventSourceResponse
from sse_starlette.sse import AppStatus
from werkzeug.test import create_environ

from agentroster import Registry
from agentroster.errors import RateLimited
from agentroster.integrations import wsgi
from tests.integrations.test_asgi_outcomes import Shop, served

EVENT = 'event: error\ndata: {"status": 429, "detail": "too many requests", "retry_after": 7}\n\n'


def read_broken(shop, path, has_head, after=""):
    """All that arrives of a stream, which must not look whole. `has_head` is set once `after` has arrived too."""
    body = ""
    with served(shop.app) as client, client.stream("GET", path) as response:
        with pytest.raises(httpx2.RemoteProtocolError):
            for chunk in itertools.chain([""], response.iter_text()):
                body += chunk
                if after in body:
                    has_head.set()
    shop.engine.dispose()
    return body


def broken(tmp_path, middleware, media_type, first, error):
    """All that arrives of a stream that raises once the client has its head."""
    shop, has_head = Shop(tmp_path / "shop.db", middleware), threading.Event()

    def chunks():
        yield from first
        assert has_head.wait(30)
        raise error

    shop.app.get("/")(lambda: StreamingResponse(chunks(), media_type=media_type))
    return read_broken(shop, "/", has_head)


@pytest.mark.parametrize(
    "middleware", ["ours", "base base ours", "base gzip ours", "base base gzip base ours", "base base ours gzip base"]
)
def test_a_broken_stream_never_looks_whole(tmp_path, middleware):
    assert broken(tmp_path, middleware, "text/plain", ["a"], OSError()) == "a"


@pytest.mark.parametrize(("middleware", "first"), [("ours", []), ("base base ours base", ["data: a\r\n\r", "\n"])])
def test_server_sent_events_end_with_a_limits_refusal(tmp_path, middleware, first):
    body = broken(tmp_path, middleware, "text/event-stream", first, RateLimited("secret", retry_after=6.5))
    assert body == "".join(first) + EVENT


@pytest.mark.parametrize(
    ("media_type", "first", "error"),
    [
        ("text/plain", "a\n\n", RateLimited()),
        ("text/event-stream", "data: half\n", RateLimited()),
        ("text/event-stream", "data: a\n\n", OSError("secret")),
    ],
)
def test_nothing_is_added_where_it_could_pass_for_the_answer(tmp_path, media_type, first, error):
    assert broken(tmp_path, "ours", media_type, [first], error) == first


def test_under_wsgi_server_sent_events_end_with_the_refusal_too():
    def events():
        yield "data: a\n\n"
        raise RateLimited(retry_after=7)

    app = flask.Flask(__name__)
    app.get("/")(lambda: flask.Response(events(), mimetype="text/event-stream"))
    body = iter(wsgi.RegistryMiddleware(app, registry=Registry())(create_environ(), lambda *head: print))
    assert [next(body), next(body)] == [b"data: a\n\n", EVENT.encode()]
    with pytest.raises(RateLimited):
        next(body)


@pytest.mark.parametrize("error", [RateLimited(retry_after=7), OSError()], ids=["refusal", "error"])
@pytest.mark.parametrize(
    ("middleware", "path"),
    [("ours", "/"), ("base ours", "/"), ("ours base", "/"), ("", "/hooks"), ("base gzip", "/hooks")],
)
def test_an_endpoint_that_yields_events_and_then_raises_is_rolled_back(tmp_path, middleware, path, error):
    """FastAPI reads such an endpoint in another task, and ends the body before it raises that task's error."""
    shop, has_head = Shop(tmp_path / "shop.db", middleware), threading.Event()

    async def as_acme():
        async with shop.registry.run(tenant="acme"):
            yield

    @shop.app.get(path, response_class=EventSourceResponse, dependencies=[Depends(as_acme)] * (path == "/hooks"))
    async def events():
        shop.write("half")
        yield "a"
        assert await anyio.to_thread.run_sync(has_head.wait, 30)
        raise error

    last_words = EVENT if isinstance(error, RateLimited) else ""
    assert read_broken(shop, path, has_head, after='"a"') == 'data: "a"\n\n' + last_words
    assert shop.notes() == []


@pytest.mark.parametrize("middleware", ["ours", "ours base", "base ours"])
@pytest.mark.parametrize("pieces", [["abcd"], ["ab", "cd"], ["ab", "cd", ""]])
@pytest.mark.parametrize("fails", [False, True])
def test_a_stream_of_known_length_commits_only_when_its_code_has_ended(tmp_path, middleware, pieces, fails):
    shop = Shop(tmp_path / "shop.db", middleware)

    async def chunks():
        shop.write("charged", session=(session := shop.registry.stores.get("db")))
        for piece in pieces:
            yield piece
        await anyio.wait_all_tasks_blocked()
        if fails:
            raise OSError
        shop.write("delivered", session=session)

    shop.app.get("/")(lambda: StreamingResponse(chunks(), headers={"content-length": "4"}))
    with served(shop.app) as client:
        try:
            answer = client.get("/").text
        except httpx2.RemoteProtocolError:
            answer = None
    assert (answer == "abcd", shop.notes()) == (not fails, [] if fails else ["charged", "delivered"])
    shop.engine.dispose()


def test_a_stream_that_a_shutdown_cuts_off_is_rolled_back(tmp_path, monkeypatch):
    shop = Shop(tmp_path / "shop.db", "ours")

    async def events():
        shop.write("half")
        yield "a"
        monkeypatch.setattr(AppStatus, "should_exit", True)
        await anyio.sleep_forever()

    shop.app.get("/")(lambda: sse_starlette.EventSourceResponse(events()))
    assert (shop.client.get("/").text, shop.notes(), shop.endings) == ("data: a\r\n\r\n", [], ["cancelled"])
    shop.engine.dispose()


def test_an_endpoint_that_is_refused_before_it_yields_an_event_gets_a_429(tmp_path):
    shop = Shop(tmp_path / "shop.db", "ours")

    @shop.app.get("/", response_class=EventSourceResponse)
    async def events():
        shop.write("half")
        await anyio.lowlevel.checkpoint()
        raise RateLimited()
        yield

    assert (shop.client.get("/").status_code, shop.notes()) == (429, [])
    shop.engine.dispose()


def test_a_handler_that_comes_too_late_for_a_stream_does_not_hide_the_refusal(tmp_path):
    shop, has_head = Shop(tmp_path / "shop.db", "ours"), threading.Event()
    shop.app.add_exception_handler(RateLimited, lambda request, error: Response("slow down", 429))

    def chunks():
        yield "data: a\n\n"
        assert has_head.wait(30)
        raise RateLimited(retry_after=7)

    shop.app.get("/")(lambda: StreamingResponse(chunks(), media_type="text/event-stream"))
    assert read_broken(shop, "/", has_head) == "data: a\n\n" + EVENT


@pytest.mark.parametrize("middleware", ["ours", "base ours base"])
def test_the_refusal_is_sent_once_where_a_dependency_has_opened_another_root_run(tmp_path, middleware):
    shop, has_head = Shop(tmp_path / "shop.db", middleware), threading.Event()

    async def as_a_root():
        async with shop.registry.run(tenant="acme", parent=None):
            yield

    def chunks():
        yield "data: a\n\n"
        assert has_head.wait(30)
        raise RateLimited(retry_after=7)

    @shop.app.get("/", dependencies=[Depends(as_a_root)])
    def events():
        return StreamingResponse(chunks(), media_type="text/event-stream")

    assert read_broken(shop, "/", has_head) == "data: a\n\n" + EVENT
