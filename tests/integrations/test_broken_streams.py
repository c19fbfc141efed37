"""What a client is told when a stream fails after its status has gone out."""

import json
import threading

import flask
import httpx2
import pytest
from fastapi.responses import StreamingResponse
from werkzeug.test import create_environ

from agentroster import Registry
from agentroster.errors import RateLimited
from agentroster.integrations import wsgi
from tests.integrations.test_asgi_outcomes import Shop, served

REFUSAL = {"status": 429, "detail": "too many requests", "retry_after": 7}


def broken(tmp_path, middleware, media_type, first, error):
    """All that arrives of a stream that raises once the client has its head. It must not look whole."""
    shop, has_head, body = Shop(tmp_path / "shop.db", middleware), threading.Event(), b""

    def chunks():
        yield from first
        assert has_head.wait(30)
        raise error

    shop.app.get("/")(lambda: StreamingResponse(chunks(), media_type=media_type))
    with served(shop.app) as client, client.stream("GET", "/", timeout=30) as response:
        has_head.set()
        with pytest.raises(httpx2.RemoteProtocolError):
            for chunk in response.iter_bytes():
                body += chunk
    shop.engine.dispose()
    return body.decode()


@pytest.mark.parametrize(
    "middleware", ["ours", "base base ours", "base gzip ours", "base base gzip base ours", "base base ours gzip base"]
)
def test_a_broken_stream_never_looks_whole(tmp_path, middleware):
    assert broken(tmp_path, middleware, "text/plain", ["a"], OSError()) == "a"


@pytest.mark.parametrize(("middleware", "first"), [("ours", []), ("base base ours base", ["data: a\r\n\r", "\n"])])
def test_server_sent_events_end_with_a_limits_refusal(tmp_path, middleware, first):
    body = broken(tmp_path, middleware, "text/event-stream", first, RateLimited("secret", retry_after=6.5))
    assert body == "".join(first) + f"event: error\ndata: {json.dumps(REFUSAL)}\n\n"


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
    assert [next(body), next(body)] == [b"data: a\n\n", f"event: error\ndata: {json.dumps(REFUSAL)}\n\n".encode()]
    with pytest.raises(RateLimited):
        next(body)
