import subprocess
import sys
import threading
import uuid

import anyio
import httpx2
import pytest
from dependency_injector import providers
from fastapi import BackgroundTasks, FastAPI, HTTPException, WebSocket, WebSocketDisconnect, WebSocketException
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

from agentroster import Ref, Registry
from agentroster.errors import InvalidDefinition, ScopeError, TypeMismatch
from agentroster.integrations.asgi import RegistryMiddleware


def from_header(request):
    if request.headers.get("x-tenant") == "expired":
        raise HTTPException(401, "sign in again")
    return request.headers.get("x-tenant")


async def user_from_header(request):
    return request.headers.get("x-user")


def make_app(registry, **options):
    app = FastAPI()
    app.add_middleware(RegistryMiddleware, registry=registry, **{"tenant": from_header, **options})

    @app.get("/who")
    def who():
        config = registry.config
        return [config.tenant, config.user, config.parent_run_id]

    @app.websocket("/socket")
    async def socket(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_text(registry.credentials["key"])
        await websocket.close()

    return app


def test_each_request_gets_a_root_run_for_its_tenant_and_user(shared):
    client = TestClient(make_app(shared, user=user_from_header))
    with shared.run(tenant="acme", user="u"):
        assert client.get("/who", headers={"x-tenant": "acme", "x-user": "u"}).json() == ["acme", "u", None]
        assert client.get("/who", headers={"x-tenant": "globex"}).json() == ["globex", None, None]


@pytest.mark.parametrize(
    ("headers", "options", "status"),
    [
        ({"x-tenant": "nobody"}, {}, 403),
        ({"x-tenant": ""}, {"anonymous": True}, 403),
        ({}, {}, 403),
        ({"x-tenant": "acme"}, {"tenant": None}, 403),
        ({}, {"anonymous": True}, 200),
        ({"x-tenant": "expired"}, {}, 401),
    ],
)
def test_a_request_without_a_known_tenant_is_refused(shared, headers, options, status):
    assert TestClient(make_app(shared, **options)).get("/who", headers=headers).status_code == status


def test_without_tenants_none_is_needed(registry):
    assert TestClient(make_app(registry)).get("/who").json() == [None, None, None]


def test_a_websocket_has_its_run(shared):
    client = TestClient(make_app(shared))
    with client.websocket_connect("/socket", headers={"x-tenant": "acme"}) as socket:
        assert socket.receive_text() == "acme-key-123"
    with pytest.raises(WebSocketDisconnect), client.websocket_connect("/socket"):
        pass


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_run_and_an_evicted_tenant_last_through_streaming_and_background_tasks(shared, ledger, backend):
    shared.stores.register("crm", providers.Factory(ledger.later("crm"), key=Ref("credential:key")), lifetime="tenant")
    shared.stores.register_factory("pool", ledger.later("pool"), lifetime="app")
    app, seen = make_app(shared), []

    async def use():
        await shared.stores.aget("pool")
        seen.append(((await shared.stores.aget("crm"))["key"], list(ledger.closed)))

    @app.get("/stream")
    async def stream(tasks: BackgroundTasks):
        async def chunks():
            await use()
            shared.tenants.invalidate("acme")
            yield "a"
            await use()

        tasks.add_task(use)
        return StreamingResponse(chunks())

    with TestClient(app, backend=backend) as client:
        assert client.get("/stream", headers={"x-tenant": "acme"}).text == "a"
        assert (seen, ledger.settle()) == ([("acme-key-123", [])] * 3, ["crm"])
    assert ledger.closed == ["crm", "pool"]


def test_an_app_without_a_lifespan_still_gets_the_registry_entered(registry, ledger):
    async def bare(scope, receive, send):
        assert scope["type"] == "http"
        await registry.stores.aget("pool")
        await StreamingResponse(iter(["ok"]))(scope, receive, send)

    registry.stores.register_factory("pool", ledger.later("pool"), lifetime="app")
    with TestClient(RegistryMiddleware(bare, registry=registry)) as client:
        assert client.get("/").text == "ok"
    assert ledger.closed == ["pool"]


@pytest.mark.anyio
async def test_concurrent_requests_do_not_mix(shared):
    replies = []

    async def ask(tenant):
        replies.append((await client.get("/who", headers={"x-tenant": tenant})).json()[0] == tenant)

    transport = httpx2.ASGITransport(make_app(shared))
    async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
        async with anyio.create_task_group() as group:
            for tenant in ["acme", "globex"] * 25:
                group.start_soon(ask, tenant)
    assert replies == [True] * 50


def test_without_its_extra_it_says_what_to_install():
    program = "import sys; sys.modules['starlette'] = None; import agentroster, agentroster.integrations.asgi"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "agentroster[asgi]" in result.stderr


@pytest.mark.parametrize("root_path", ["", "/api"])
def test_excluded_paths_get_no_run_and_so_no_key(shared, root_path):
    shared.credentials.register("key", "the app's")
    app = make_app(shared, exclude=["/health", "/docs/"])

    @app.get("/{rest:path}")
    def anything():
        with pytest.raises(ScopeError, match="outside any run"):
            shared.credentials.get("key")

    client = TestClient(app, root_path=root_path)
    statuses = {"/health": 200, "/health/db": 200, "/docs": 200, "/healthy": 403, "/health/%2e%2e/who": 403, "/": 403}
    with shared.run(tenant="acme"):
        assert {path: client.get(root_path + path).status_code for path in statuses} == statuses


@pytest.mark.parametrize(("path", "message"), [("health", "start with"), ("/a*", "pattern"), ("/x/{id}", "pattern")])
def test_exclude_takes_plain_paths(shared, path, message):
    with pytest.raises(InvalidDefinition, match=message):
        RegistryMiddleware(None, registry=shared, exclude=[path])


def test_excluding_the_root_excludes_nothing_else(shared):
    client = TestClient(make_app(shared, exclude=["/"]))
    assert [client.get(path).status_code for path in ("/", "/who")] == [404, 403]


@pytest.mark.parametrize("id", [7, uuid.UUID(int=7), b"acme"], ids=lambda id: type(id).__name__)
def test_an_id_that_is_no_string_is_a_type_error(shared, id):
    for option in ("tenant", "user"):
        with pytest.raises(TypeMismatch, match=f"`{option}` function must return a string.* {type(id).__name__}"):
            TestClient(make_app(shared, **{option: lambda request: id})).get("/who", headers={"x-tenant": "acme"})
    for invalidate in (shared.tenants.invalidate, shared.tenants.invalidate_here):
        with pytest.raises(TypeMismatch, match="is a string"):
            invalidate(id)


@pytest.mark.anyio
@pytest.mark.parametrize("option", ["tenant", "user"])
async def test_sync_look_ups_that_block_hold_up_no_other_tenant(shared, option):
    answered, waiting = threading.Event(), []

    def look_up(request):
        if request.headers["x-tenant"] == "acme":
            waiting.append(request)
            assert answered.wait(10)
        return request.headers["x-tenant"]

    async def ask(tenant):
        assert (await client.get("/who", headers={"x-tenant": tenant})).json()[0] == tenant

    transport = httpx2.ASGITransport(make_app(shared, **{option: look_up}))
    async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
        async with anyio.create_task_group() as group:
            for _ in range(45):  # more than the pool of the sync endpoints has
                group.start_soon(ask, "acme")
            while len(waiting) < 45:
                await anyio.sleep(0.001)
            await ask("globex")
            answered.set()


def test_a_sync_function_may_return_an_awaitable(shared):
    client = TestClient(make_app(shared, user=lambda request: user_from_header(request)))
    assert client.get("/who", headers={"x-tenant": "acme", "x-user": "u"}).json() == ["acme", "u", None]


def test_a_cors_preflight_gets_through_and_another_options_request_does_not(shared):
    app = RegistryMiddleware(CORSMiddleware(FastAPI(), allow_origins=["*"]), registry=shared, tenant=from_header)
    client, origin = TestClient(app), {"origin": "http://localhost"}
    assert client.options("/who", headers={**origin, "access-control-request-method": "GET"}).status_code == 200
    assert client.options("/who", headers=origin).status_code == 403


def test_a_websocket_exception_from_the_tenant_function_refuses_the_socket(shared):
    def refuse(connection):
        raise WebSocketException(4001, "sign in")

    with pytest.raises(WebSocketDisconnect) as refused:
        with TestClient(make_app(shared, tenant=refuse)).websocket_connect("/socket"):
            pass
    assert (refused.value.code, refused.value.reason) == (4001, "sign in")


def test_a_tenant_that_does_not_load_in_time_is_a_503():
    async def load(id):
        await anyio.sleep_forever()

    client = TestClient(make_app(Registry(load, load_timeout=0.01)))
    assert client.get("/who", headers={"x-tenant": "acme"}).status_code == 503


@pytest.mark.anyio
@pytest.mark.parametrize("teardown_fails", [False, True])
@pytest.mark.parametrize("framework_reports_it", [False, True])
async def test_a_failed_start_up_is_reported_as_one(registry, ledger, teardown_fails, framework_reports_it):
    registry.stores.register_factory("db", ledger.sync("db", teardown_fails and OSError()), lifetime="app")

    async def app(scope, receive, send):
        await receive()
        registry.stores.get("db")
        if framework_reports_it:
            await send({"type": "lifespan.startup.failed", "message": "cannot migrate"})
        raise ConnectionError("cannot migrate")

    async def receive():
        return {"type": "lifespan.startup"}

    async def send(message):
        sent.append((message["type"], "cannot migrate" in message["message"], list(ledger.closed)))

    sent = []
    with pytest.raises((ConnectionError, ExceptionGroup)):
        await RegistryMiddleware(app, registry=registry)({"type": "lifespan"}, receive, send)
    assert sent == [("lifespan.startup.failed", True, ["db"])]


def test_middleware_outside_still_finds_the_route(shared):
    app, routes = make_app(shared), []

    @app.middleware("http")
    async def metrics(request, call_next):
        response = await call_next(request)
        routes.append(request.scope["route"].path)
        return response

    TestClient(app).get("/who", headers={"x-tenant": "acme"})
    assert routes == ["/who"]
