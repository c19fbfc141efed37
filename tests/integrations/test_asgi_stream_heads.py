"""A stream's head waits for its first chunk, so that what fails at once still gets its status."""

import anyio
import pytest
from fastapi import FastAPI
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from starlette.middleware.base import BaseHTTPMiddleware

from agentroster import Registry
from agentroster.integrations.asgi import RegistryMiddleware
from agentroster.limits import Rate
from agentroster.testing import FakeAgent


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr("agentroster.integrations.asgi.exchange._WAIT_FOR_FIRST_CHUNK", 60)


def chat(registry, inside=None):
    web = FastAPI()
    if inside == "gzip":
        web.add_middleware(GZipMiddleware)
    if inside == "base":
        web.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, next: next(request))
    web.add_middleware(RegistryMiddleware, registry=registry)

    @web.post("/chat")
    async def answer():
        async def pieces():
            async with registry.agents.stream("support", "Where is it?") as stream:
                async for text in stream.text():
                    yield text

        return StreamingResponse(pieces(), media_type="text/plain")

    return TestClient(web, raise_server_exceptions=False)


@pytest.mark.parametrize("inside", [None, "gzip", "base"])
def test_a_chat_that_a_limit_refuses_is_a_429(patient, inside):
    registry = Registry(limits=[Rate("1/hour")])
    registry.agents.register("support", FakeAgent("It has shipped."))
    with chat(registry, inside) as client:
        first, second = client.post("/chat"), client.post("/chat")
    assert (first.text, second.status_code, "retry-after" in second.headers) == ("It has shipped.", 429, True)


def test_a_chat_that_fails_before_its_first_piece_is_a_500(patient):
    with chat(Registry()) as client:
        assert client.post("/chat").status_code == 500


@pytest.mark.anyio
async def test_a_quiet_stream_still_opens():
    has_opened = anyio.Event()

    async def quiet(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await has_opened.wait()
        await send({"type": "http.response.body", "body": b"at last"})

    async def send(message):
        sent.append(message["type"])
        has_opened.set()

    sent = []
    scope = {"type": "http", "method": "GET", "path": "/", "headers": []}
    await RegistryMiddleware(quiet, registry=Registry())(scope, anyio.sleep_forever, send)
    assert sent == ["http.response.start", "http.response.body"]
