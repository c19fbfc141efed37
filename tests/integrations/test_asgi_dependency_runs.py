"""A run that a plain FastAPI dependency opens commits before the client is told of success."""

from contextlib import AsyncExitStack, suppress

import anyio
import httpx2
import pytest
from fastapi import APIRouter, BackgroundTasks, Depends, FastAPI, Response, WebSocket
from fastapi.responses import FileResponse, StreamingResponse
from fastapi.testclient import TestClient

from agentroster import EventFilter, Registry, Tenant
from agentroster.integrations.asgi import RegistryMiddleware
from tests.integrations.test_asgi_outcomes import TABLE, Shop, leave_a_stream_that_goes_on_writing, served


@pytest.fixture(params=["", "ours", "base base", "gzip base"])
def shop(request, tmp_path):
    """Its middleware, if it has ours, excludes `/hooks`."""
    shop = Shop(tmp_path / "shop.db", request.param)

    async def as_acme():
        async with shop.registry.run(tenant="acme"):
            yield

    shop.in_a_run = [Depends(as_acme)]
    yield shop
    shop.engine.dispose()


@pytest.mark.parametrize("case", TABLE)
def test_it_ends_as_under_the_middleware(shop, case):
    act, status, stays, ending = TABLE[case]

    @shop.app.post("/hooks", dependencies=shop.in_a_run)
    def hook(tasks: BackgroundTasks):
        shop.write("paid", "missing" if case == "cannot commit" else None)
        return act(tasks)

    response = shop.client.post("/hooks", follow_redirects=False)
    assert (response.status_code, shop.notes() == ["paid"], shop.endings) == (status, stays, [ending])


@pytest.mark.parametrize("path", ["/hooks", "/under-the-middleware"])
@pytest.mark.parametrize("how", ["with", "on a stack", "as a new root", "in a dependency's dependency"])
def test_a_failed_commit_is_a_500_however_the_run_is_opened(shop, how, path):
    async def plainly():
        with shop.registry.run(tenant="acme"):
            yield

    async def on_a_stack():
        async with AsyncExitStack() as stack:
            yield await stack.enter_async_context(shop.registry.run(tenant="acme"))

    async def as_a_root():
        async with shop.registry.run(tenant="acme", parent=None):
            yield

    def further_in(run=Depends(on_a_stack)):
        return run

    ways = {"with": plainly, "on a stack": on_a_stack, "as a new root": as_a_root}
    shop.app.post(path, dependencies=[Depends(ways.get(how, further_in))])(lambda parent=None: shop.write("a", parent))
    assert (shop.client.post(path, params={"parent": "missing"}).status_code, shop.notes()) == (500, [])
    assert (shop.client.post(path).status_code, shop.notes()) == (200, ["a"])


@pytest.mark.parametrize("parent", [None, "missing"])
def test_a_stream_keeps_the_instances_and_is_whole_only_once_they_are_committed(shop, parent):
    @shop.app.get("/hooks", dependencies=shop.in_a_run)
    async def hook():
        session = shop.registry.stores.get("db")

        async def chunks():
            yield "a"
            await anyio.sleep(0.05)
            shop.write("streamed", parent, session)
            yield "b"

        return StreamingResponse(chunks())

    body = None
    with served(shop.app) as client, suppress(httpx2.RemoteProtocolError):
        body = client.get("/hooks").text
    assert (body, shop.notes()) == ((None, []) if parent else ("ab", ["streamed"]))


def test_a_stream_that_the_client_leaves_is_rolled_back(shop):
    async def chunks():
        shop.write("half")
        while True:
            yield "a"
            await anyio.sleep(0.01)

    shop.app.get("/hooks", dependencies=shop.in_a_run)(lambda: StreamingResponse(chunks()))
    with served(shop.app) as client:
        with client.stream("GET", "/hooks") as response:
            next(response.iter_bytes())
        assert shop.has_ended.wait(30)
    assert (shop.notes(), shop.endings) == ([], ["cancelled"])


@pytest.mark.parametrize("has_task", [False, True])
@pytest.mark.parametrize("path", ["/hooks", "/under-the-middleware"])
def test_a_stream_that_is_cut_off_commits_nothing_but_its_task(shop, path, has_task):
    leave_a_stream_that_goes_on_writing(shop, 0, has_task, path, shop.in_a_run)
    assert (shop.notes(), shop.endings) == (["task"] if has_task else [], ["cancelled"])


def test_a_background_task_stays_in_the_run(shop):
    @shop.app.post("/hooks", dependencies=shop.in_a_run)
    def hook(tasks: BackgroundTasks):
        shop.write("request")
        tasks.add_task(lambda: shop.write(f"task of {shop.registry.config.tenant}"))

    assert (shop.client.post("/hooks").status_code, shop.notes()) == (200, ["request", "task of acme"])


def test_a_file_is_read_before_the_commit_even_where_the_server_could_send_it(shop, tmp_path):
    (file := tmp_path / "receipt").write_text("paid")

    @shop.app.get("/hooks", dependencies=shop.in_a_run)
    def hook():
        shop.write("paid")
        return FileResponse(file)

    async def send(message):
        sent.append(message.get("body", b""))

    sent = []
    scope = {"type": "http", "method": "GET", "path": "/hooks", "headers": [], "query_string": b""}
    anyio.run(shop.app, {**scope, "extensions": {"http.response.pathsend": {}}}, anyio.sleep_forever, send)
    assert (b"".join(sent), shop.notes()) == (b"paid", ["paid"])


def test_a_websocket_commits_when_its_endpoint_returns(shop):
    @shop.app.websocket("/hooks", dependencies=shop.in_a_run)
    async def talk(socket: WebSocket):
        await socket.accept()
        shop.write(await socket.receive_text())

    with shop.client.websocket_connect("/hooks") as socket:
        socket.send_text("hello")
        assert shop.has_ended.wait(30)
    assert shop.notes() == ["hello"]


def test_static_files_are_served_in_the_run(shop, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "page.txt").write_text("hello")
    router = APIRouter(dependencies=shop.in_a_run)
    router.frontend("/hooks", directory=tmp_path / "site")
    shop.app.include_router(router)
    assert (shop.client.get("/hooks/page.txt").text, shop.endings) == ("hello", ["run.completed"])


def test_a_run_for_a_tenant_that_rolls_back_with_an_anonymous_request_has_failed():
    registry, app, endings = Registry({"acme": Tenant()}), FastAPI(), []
    app.add_middleware(RegistryMiddleware, registry=registry, tenant=lambda _: None, anonymous=True)
    registry.listeners.register("endings", endings.append, filter=EventFilter(["run.completed", "run.failed"]))

    async def as_acme():
        async with registry.run(tenant="acme"):
            yield

    app.get("/", dependencies=[Depends(as_acme)])(lambda: Response(status_code=503))
    TestClient(app).get("/")
    assert [(event.tenant, event.kind) for event in endings] == [("acme", "run.failed"), (None, "run.failed")]
