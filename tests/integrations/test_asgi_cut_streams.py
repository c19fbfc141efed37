"""The `finally` of a stream whose client has left never runs as another tenant."""

import gc
import threading
import time

import anyio
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI
from fastapi.responses import StreamingResponse
from fastapi.sse import EventSourceResponse
from fastapi.testclient import TestClient
from starlette.concurrency import iterate_in_threadpool

from agentroster import Registry, Tenant
from agentroster.errors import RegistryError
from agentroster.integrations.asgi import RegistryMiddleware
from tests.integrations.test_asgi_outcomes import Shop, served


class Chat:
    """Its generators note whose request their `finally` finds itself in."""

    def __init__(self, has_inner_middleware):
        self.registry, self.app = Registry({"acme": Tenant(), "globex": Tenant()}), FastAPI()
        self.tenants, self.has_ended = [], threading.Event()
        self.registry.listeners.register("end", lambda event: event.kind == "run.failed" and self.has_ended.set())
        if has_inner_middleware:
            self.app.middleware("http")(lambda request, call_next: call_next(request))
        self.app.add_middleware(RegistryMiddleware, registry=self.registry, tenant=lambda r: r.headers["tenant"])
        self.app.get("/collect")(self.collect)

    async def collect(self):
        for _ in range(3):
            gc.collect()
            await anyio.sleep(0.01)

    def note_tenant(self):
        try:
            self.tenants.append(self.registry.config.tenant)
        except RegistryError:
            self.tenants.append(None)

    def sync(self):
        try:
            while True:
                yield "a"
                time.sleep(0.01)
        finally:
            self.note_tenant()

    async def without_pause(self):
        try:
            for _ in range(2000):  # far more than the sockets hold, so it is left at a `yield`
                yield "a" * 20_000
        finally:
            self.note_tenant()

    async def around_async(self):
        inner = self.without_pause()
        async for chunk in inner:
            yield chunk
            await anyio.sleep(0.01)

    async def around_sync(self):
        async for chunk in iterate_in_threadpool(self.sync()):
            yield chunk

    async def around_a_local(self):
        inner = self.sync()
        for chunk in inner:
            yield chunk
            await anyio.sleep(0.01)

    def leave_as_acme_and_collect_as_globex(self):
        gc.disable()
        try:
            with served(self.app) as client:
                with client.stream("GET", "/", headers={"tenant": "acme"}) as response:
                    next(response.iter_bytes())
                assert self.has_ended.wait(30)
                client.get("/collect", headers={"tenant": "globex"})
        finally:
            gc.enable()


@pytest.mark.parametrize("has_inner_middleware", [False, True])
@pytest.mark.parametrize("response", ["returned", "events", "lines", "raw"])
@pytest.mark.parametrize("generator", ["sync", "around_sync", "around_async", "around_a_local"])
def test_a_generators_clean_up_stays_out_of_the_next_request(generator, response, has_inner_middleware):
    chat = Chat(has_inner_middleware)
    chunks = getattr(chat, generator)
    if response == "returned":
        chat.app.get("/")(lambda: StreamingResponse(chunks()))
    else:
        classes = {"events": EventSourceResponse, "raw": StreamingResponse}
        chat.app.get("/", **{"response_class": classes[response]} if response in classes else {})(chunks)
    chat.leave_as_acme_and_collect_as_globex()
    assert chat.tenants == ["acme"] or (generator, chat.tenants) == ("around_async", [None])


@pytest.mark.parametrize("response", ["returned", "raw"])
def test_an_async_generator_that_is_left_at_a_yield_closes_in_its_request(response):
    chat = Chat(has_inner_middleware=True)  # without one, it never lets the server hear that the client has left
    if response == "returned":
        chat.app.get("/")(lambda: StreamingResponse(chat.without_pause()))
    else:
        chat.app.get("/", response_class=StreamingResponse)(chat.without_pause)
    chat.leave_as_acme_and_collect_as_globex()
    assert chat.tenants == ["acme"]


@pytest.mark.parametrize("has_inner_middleware", [False, True])
@pytest.mark.parametrize("given", ["in a closure", "as an argument"])
def test_a_sync_generator_that_the_endpoint_has_started_closes_with_the_stream(given, has_inner_middleware):
    async def pass_on(inner):
        for chunk in inner:
            yield chunk
            await anyio.sleep(0.01)

    def endpoint():
        async def chunks():
            for chunk in inner:
                yield chunk
                await anyio.sleep(0.01)

        next(inner := chat.sync())
        return StreamingResponse(chunks() if given == "in a closure" else pass_on(inner))

    chat = Chat(has_inner_middleware)
    chat.app.get("/")(endpoint)
    chat.leave_as_acme_and_collect_as_globex()
    assert chat.tenants == ["acme"]


@pytest.mark.parametrize("has_inner_middleware", [False, True])
def test_a_stream_that_raises_takes_the_generators_in_its_frame_along(has_inner_middleware):
    async def chunks():
        inner = chat.sync()
        yield next(inner)
        raise OSError

    chat = Chat(has_inner_middleware)
    chat.app.get("/")(lambda: StreamingResponse(chunks()))
    gc.disable()
    try:
        with TestClient(chat.app, raise_server_exceptions=False) as client:
            client.get("/", headers={"tenant": "acme"})
            client.get("/collect", headers={"tenant": "globex"})
    finally:
        gc.enable()
    assert chat.tenants == ["acme"]


def test_a_failing_clean_up_is_logged_without_its_message(caplog):
    def fail():
        raise OSError(secret)

    chat, secret = Chat(has_inner_middleware=False), "acme-key-123"
    chat.note_tenant = fail
    chat.app.get("/")(lambda: StreamingResponse(chat.sync()))
    chat.leave_as_acme_and_collect_as_globex()
    assert "closing a stream's generator raised OSError" in caplog.text
    assert secret not in caplog.text


def test_a_run_that_a_dependency_opens_closes_its_stream_too():
    async def as_acme():
        async with chat.registry.run(tenant="acme"):
            yield

    async def collect_as_globex():
        async with chat.registry.run(tenant="globex"):
            await chat.collect()

    chat = Chat(has_inner_middleware=False)
    chat.app = FastAPI()
    chat.app.get("/", dependencies=[Depends(as_acme)])(lambda: StreamingResponse(chat.sync()))
    chat.app.get("/collect")(collect_as_globex)
    chat.leave_as_acme_and_collect_as_globex()
    assert chat.tenants == ["acme"]


def test_a_task_commits_nothing_that_the_request_writes_after_it(tmp_path):
    shop = Shop(tmp_path / "shop.db", "ours")

    def audit(tasks: BackgroundTasks):
        tasks.add_task(shop.write, "task")
        yield
        shop.write("after the yield")

    @shop.app.get("/", response_class=EventSourceResponse, dependencies=[Depends(audit)])
    async def events():
        try:
            shop.write("question")
            yield "a"
            await anyio.sleep_forever()
        finally:
            shop.write("answer")

    with served(shop.app) as client:
        with client.stream("GET", "/") as response:
            next(response.iter_bytes())
        assert shop.has_ended.wait(30)
    assert (shop.notes(), shop.endings) == (["task"], ["cancelled"])
    shop.engine.dispose()
