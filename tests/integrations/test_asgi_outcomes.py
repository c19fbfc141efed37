"""What becomes of a request's transaction, with SQLAlchemy, beside the same generator under FastAPI's `Depends`."""

import itertools
import socket
import threading
import time
from contextlib import contextmanager, suppress

import anyio
import httpx2
import pytest
import uvicorn
from fastapi import (
    BackgroundTasks,
    Depends,
    FastAPI,
    HTTPException,
    Request,
    Response,
    WebSocket,
    WebSocketDisconnect,
    WebSocketException,
)
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse, StreamingResponse
from fastapi.testclient import TestClient
from sqlalchemy import create_engine, event, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from starlette.middleware.base import BaseHTTPMiddleware

from agentroster import Registry, Tenant
from agentroster.integrations.asgi import RegistryMiddleware


class Declined(Exception):
    pass


class Shop:
    """An app on one table. A row whose parent is missing fails at the commit, and not before."""

    def __init__(self, path, outermost_first):
        self.path, self.engine = path, create_engine(f"sqlite:///{path}")
        event.listen(self.engine, "connect", lambda connection, _: connection.execute("pragma foreign_keys = on"))
        with self.engine.begin() as connection:
            connection.execute(
                text("create table note (text primary key, parent references note deferrable initially deferred)")
            )
        self.registry = Registry(tenants={"acme": Tenant()})
        self.registry.stores.register_factory("db", self.session, lifetime="run")
        self.registry.tools.register("refund", print)
        self.endings, self.has_ended = [], threading.Event()
        self.registry.listeners.register("endings", self.hear)
        self.app = FastAPI()
        self.app.add_exception_handler(Declined, lambda request, error: JSONResponse({}, 402))
        ours = {"registry": self.registry, "tenant": lambda _: "acme", "user": lambda _: "u", "exclude": ["/hooks"]}
        middleware = {
            "ours": (RegistryMiddleware, ours),
            "base": (BaseHTTPMiddleware, {"dispatch": lambda request, call_next: call_next(request)}),
            "gzip": (GZipMiddleware, {"minimum_size": 1}),
        }
        for name in reversed(outermost_first.split()):
            cls, options = middleware[name]
            self.app.add_middleware(cls, **options)
        self.client = TestClient(self.app, raise_server_exceptions=False)

    def session(self):
        with Session(self.engine) as session, session.begin():
            yield session

    def hear(self, event):
        if event.kind in ("run.completed", "run.failed") and event.run.parent_run_id is None:
            self.endings.append("cancelled" if event.payload.get("cancelled") else event.kind)
            self.has_ended.set()

    def write(self, note, parent=None, session=None):
        session = session or self.registry.stores.get("db")
        session.execute(text("insert into note values (:note, :parent)"), {"note": note, "parent": parent})

    def notes(self):
        with self.engine.connect() as connection:
            return sorted(connection.scalars(text("select text from note")))


@pytest.fixture(params=["ours", "ours base", "ours gzip base", "base ours"])
def shop(request, tmp_path):
    shop = Shop(tmp_path / "shop.db", request.param)
    yield shop
    shop.engine.dispose()


def fail(error):
    raise error


# What the endpoint does after its write, and then the status, whether the write stays, and how the run ends.
TABLE = {
    "succeeds": (lambda tasks: "saved", 200, True, "run.completed"),
    "has no content": (lambda tasks: Response(status_code=204), 204, True, "run.completed"),
    "raises HTTPException": (lambda tasks: fail(HTTPException(409)), 409, False, "run.failed"),
    "raises a redirect": (lambda tasks: fail(HTTPException(303)), 303, False, "run.failed"),
    "raises an error that has a handler": (lambda tasks: fail(Declined()), 402, False, "run.failed"),
    "raises another error": (lambda tasks: fail(KeyError()), 500, False, "run.failed"),
    "returns a 4xx": (lambda tasks: Response(status_code=401), 401, True, "run.completed"),
    "returns a 5xx": (lambda tasks: Response(status_code=503), 503, False, "run.failed"),
    "cannot commit": (lambda tasks: "saved", 500, False, "run.failed"),
    "has a failing task": (lambda tasks: tasks.add_task(fail, OSError()), 200, True, "run.failed"),
}
WHERE_DEPENDS_DIFFERS = {"returns a 5xx": (503, True)}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("row", TABLE)
def test_the_outcome_reaches_the_transaction(shop, row, is_async):
    then, status, is_kept, ending = TABLE[row]
    parent = "missing" if row == "cannot commit" else None

    def sync(tasks: BackgroundTasks):
        shop.write("ours", parent)
        return then(tasks)

    async def later(tasks: BackgroundTasks):
        return sync(tasks)

    @shop.app.post("/depends")
    def depends(tasks: BackgroundTasks, session=Depends(shop.session, scope="function")):
        shop.write("theirs", parent, session)
        return then(tasks)

    shop.app.post("/")(later if is_async else sync)
    assert (shop.client.post("/").status_code, "ours" in shop.notes(), shop.endings) == (status, is_kept, [ending])
    with_depends = shop.client.post("/depends").status_code, "theirs" in shop.notes()
    assert with_depends == WHERE_DEPENDS_DIFFERS.get(row, (status, is_kept))


@pytest.mark.parametrize("raises", [False, True])
def test_an_async_session_follows_the_outcome(shop, raises):
    async def session():
        engine = create_async_engine(f"sqlite+aiosqlite:///{shop.path}")
        try:
            async with AsyncSession(engine) as session, session.begin():
                yield session
        finally:
            await engine.dispose()

    @shop.app.post("/")
    async def post():
        await (await shop.registry.stores.aget("db")).execute(text("insert into note values ('a', null)"))
        if raises:
            raise HTTPException(409)

    shop.registry.stores.register_factory("db", session, lifetime="run", replace=True)
    shop.client.post("/")
    assert shop.notes() == ([] if raises else ["a"])


@pytest.mark.parametrize("dependency_adds", [{}, {"user": "named later"}, {"credentials": {"key": "k"}}])
@pytest.mark.parametrize("task_fails", [False, True])
def test_a_background_task_keeps_its_scope_and_has_its_own_transaction(shop, dependency_adds, task_fails):
    registry, seen = shop.registry, []

    async def read_only():
        async with registry.run(deny={"tools": ["refund"]}, **dependency_adds):
            yield

    def task(of_the_request):
        is_own = registry.stores["db"] is not of_the_request
        seen.extend([registry.config.tenant, registry.config.user, "refund" in registry.tools, is_own, shop.notes()])
        shop.write("task")
        if task_fails:
            raise OSError

    @shop.app.post("/", dependencies=[Depends(read_only)])
    def post(tasks: BackgroundTasks):
        shop.write("request")
        tasks.add_task(task, registry.stores["db"])

    assert shop.client.post("/").status_code == 200
    assert seen == ["acme", dependency_adds.get("user", "u"), False, True, ["request"]]
    assert shop.notes() == (["request"] if task_fails else ["request", "task"])


def test_no_background_task_runs_after_a_failed_commit(shop):
    @shop.app.post("/")
    def post(tasks: BackgroundTasks):
        shop.write("a", parent="missing")
        tasks.add_task(mails.append, "your order is saved")

    mails = []
    assert (shop.client.post("/").status_code, mails) == (500, [])


def test_a_mounted_app_is_watched_too(shop):
    shop.app.mount("/inner", inner := FastAPI())

    @inner.post("/{how}")
    def post(how: str):
        shop.write(how)
        return fail(HTTPException(401)) if how == "raised" else Response(status_code=401)

    assert [shop.client.post(f"/inner/{how}").status_code for how in ("raised", "returned")] == [401, 401]
    assert shop.notes() == ["returned"]


@pytest.mark.parametrize("is_mounted", [False, True])
def test_where_raised_cannot_be_told_from_returned_400_or_more_fails(shop, is_mounted):
    async def bare(scope, receive, send):
        shop.write(status := scope["path"][-3:])
        await PlainTextResponse("", int(status))(scope, receive, send)

    shop.app.mount("/bare", bare)
    alone = TestClient(RegistryMiddleware(bare, registry=shop.registry, tenant=lambda _: "acme"))
    for status in (200, 399, 400, 500):
        assert (shop.client if is_mounted else alone).get(f"/bare/{status}").status_code == status
    assert shop.notes() == ["200", "399"]


def test_a_websocket_that_raises_rolls_back(shop):
    @shop.app.websocket("/{how}")
    async def socket(websocket: WebSocket, how: str):
        await websocket.accept()
        shop.write(how)
        if how == "raises":
            raise WebSocketException(1008)
        await websocket.close()

    for how in ("raises", "closes"):
        shop.has_ended.clear()
        with shop.client.websocket_connect(f"/{how}"):
            assert shop.has_ended.wait(5)
    assert (shop.notes(), shop.endings) == (["closes"], ["run.failed", "run.completed"])


@contextmanager
def served(app):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=([listening],))
        thread.start()
        try:
            url = f"http://127.0.0.1:{listening.getsockname()[1]}"
            with httpx2.Client(base_url=url, trust_env=False, timeout=30) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.parametrize("trouble", [None, "the commit fails", "the stream fails"])
def test_a_stream_is_whole_only_once_it_is_committed(shop, trouble):
    async def chunks():
        yield "a"
        shop.write("streamed", "missing" if trouble == "the commit fails" else None)
        if trouble == "the stream fails":
            raise OSError
        yield "b"

    shop.app.get("/")(lambda: StreamingResponse(chunks()))
    with served(shop.app) as client:
        if trouble is None:
            assert (client.get("/").text, shop.notes()) == ("ab", ["streamed"])
            return
        with suppress(httpx2.RemoteProtocolError):
            assert client.get("/").status_code == 500  # if nothing had been sent yet
    assert (shop.notes(), shop.endings) == ([], ["run.failed"])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_stream_that_the_client_leaves_is_cancelled_and_its_task_is_not(shop, is_async):
    async def chunks():
        while True:
            yield "a"
            await anyio.sleep(0.01)

    @shop.app.get("/")
    def get(tasks: BackgroundTasks):
        shop.write("request")
        tasks.add_task(shop.write, "task")  # SQLite would refuse this while the request's transaction is open
        return StreamingResponse(chunks() if is_async else itertools.repeat("a"))

    with served(shop.app) as client:
        with client.stream("GET", "/") as response:
            next(response.iter_bytes())
        assert shop.has_ended.wait(10)
    assert shop.endings == ["cancelled"]
    assert shop.notes() == ["task"]


def streams_that_write_after_the_client_has_left(shop, has_left):
    def wait():
        assert has_left.wait(10)
        time.sleep(0.05)  # for the server to notice

    def in_a_sync_step():
        yield "a"
        wait()
        shop.write("late")
        yield from itertools.repeat("b")

    async def after_a_thread():
        yield "a"
        await anyio.to_thread.run_sync(wait)
        shop.write("late")
        yield "b"
        await anyio.sleep_forever()

    async def when_cancelled():
        try:
            yield "a"
            await anyio.sleep_forever()
        finally:
            shop.write("late")

    return [in_a_sync_step, after_a_thread, when_cancelled]


def leave_a_stream_that_goes_on_writing(shop, which, has_task, path="/", dependencies=()):
    has_left = threading.Event()

    @shop.app.get(path, dependencies=dependencies)
    def get(tasks: BackgroundTasks):
        shop.write("request")
        if has_task:
            tasks.add_task(shop.write, "task")
        return StreamingResponse(streams_that_write_after_the_client_has_left(shop, has_left)[which]())

    with served(shop.app) as client:
        with client.stream("GET", path, headers={"accept-encoding": "identity"}) as response:
            next(response.iter_bytes())
        has_left.set()
        assert shop.has_ended.wait(10)


@pytest.mark.parametrize("has_task", [False, True])
@pytest.mark.parametrize("which", range(3))
def test_what_a_stream_writes_after_its_client_has_left_rolls_back_with_the_rest(shop, which, has_task):
    leave_a_stream_that_goes_on_writing(shop, which, has_task)
    assert (shop.notes(), shop.endings) == (["task"] if has_task else [], ["cancelled"])


@pytest.mark.parametrize("size", [10, 2**16, 200_000])
def test_a_file_is_whole_only_once_it_is_committed(shop, tmp_path, size):
    (file := tmp_path / "receipt.txt").write_bytes(b"a" * size)

    @shop.app.get("/")
    def get(parent: str | None = None):
        shop.write(f"child of {parent}", parent)
        return FileResponse(file)

    with served(shop.app) as client:
        assert len(client.get("/").content) == size
        with suppress(httpx2.RemoteProtocolError):
            assert client.get("/?parent=missing").status_code == 500
    assert shop.notes() == ["child of None"]


def test_a_streams_first_chunk_does_not_wait_for_its_second(shop):
    has_arrived = threading.Event()

    def chunks():
        yield "a"
        yield "b" if has_arrived.wait(3) else "too late"

    shop.app.get("/")(lambda: StreamingResponse(chunks()))
    with served(shop.app) as client, client.stream("GET", "/") as response:
        parts = response.iter_bytes()
        first = next(parts)
        has_arrived.set()
        assert (first, b"".join(parts)) == (b"a", b"b")


def test_the_server_gets_the_error_that_broke_a_stream(shop):
    def chunks():
        yield from "ab"
        raise OSError("the disk is gone")

    shop.app.get("/")(lambda: StreamingResponse(chunks()))
    with pytest.raises(OSError, match="the disk is gone"):
        TestClient(shop.app).get("/")


def test_a_handlers_stream_is_sent_whole(shop):
    shop.app.add_exception_handler(KeyError, lambda request, error: StreamingResponse(iter("ab")))
    shop.app.get("/")(lambda: fail(KeyError()))
    with served(shop.app) as client:
        assert client.get("/").text == "ab"


def test_a_client_that_leaves_a_plain_request_does_not_undo_it(shop):
    has_begun = threading.Event()

    @shop.app.get("/")
    async def get(request: Request):
        shop.write("request")
        has_begun.set()
        while (await request.receive())["type"] != "http.disconnect":
            pass
        return "saved"

    with served(shop.app) as client:
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
            connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert has_begun.wait(5)
        assert shop.has_ended.wait(5)
    assert (shop.notes(), shop.endings) == (["request"], ["run.completed"])


def test_a_websockets_teardown_writes_through_its_session(shop):
    def outbox():
        yield
        sessions.append(shop.registry.stores.get("db"))

    @shop.app.websocket("/")
    async def chat(websocket: WebSocket):
        await websocket.accept()
        sessions.append(shop.registry.stores.get("db"))
        shop.registry.stores.get("outbox")

    sessions = []
    shop.registry.stores.register_factory("outbox", outbox, lifetime="run")
    with shop.client.websocket_connect("/"):
        assert shop.has_ended.wait(5)
    assert sessions[0] is sessions[1]


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_websockets_disconnect_rolls_back_unless_it_is_caught(shop, is_caught):
    @shop.app.websocket("/")
    async def chat(websocket: WebSocket):
        await websocket.accept()
        with suppress(WebSocketDisconnect if is_caught else ()):
            while True:
                shop.write(await websocket.receive_text())

    with suppress(WebSocketDisconnect), shop.client.websocket_connect("/") as client:
        client.send_text("a")
        client.close()
        assert shop.has_ended.wait(5)
    assert (shop.notes(), shop.endings) == ((["a"], ["run.completed"]) if is_caught else ([], ["run.failed"]))


@pytest.mark.parametrize(("how", "notes"), [("returned", ["task"]), ("raised", [])])
def test_tasks_run_after_a_returned_5xx_in_a_transaction_of_their_own(shop, how, notes):
    @shop.app.post("/")
    def post(tasks: BackgroundTasks):
        shop.write("request")
        tasks.add_task(shop.write, "task")
        return Response(status_code=503) if how == "returned" else fail(HTTPException(503))

    assert (shop.client.post("/").status_code, shop.notes(), shop.endings) == (503, notes, ["run.failed"])


@pytest.mark.parametrize(("scope", "is_same"), [("request", False), ("function", True)])
def test_code_after_a_dependencys_yield_has_the_requests_instances_only_in_function_scope(shop, scope, is_same):
    async def audit():
        before = shop.registry.stores["db"]
        yield
        seen.append(shop.registry.stores["db"] is before)

    seen = []
    shop.app.post("/", dependencies=[Depends(audit, scope=scope)])(lambda: "saved")
    assert (shop.client.post("/").status_code, seen) == (200, [is_same])


@pytest.mark.parametrize(("parent", "status", "notes"), [(None, 200, ["paid"]), ("missing", 500, [])])
def test_a_run_of_a_function_scoped_dependency_ends_before_the_response(shop, parent, status, notes):
    async def as_tenant(tenant: str):
        async with shop.registry.run(tenant=tenant):
            yield

    @shop.app.post("/hooks/{tenant}", dependencies=[Depends(as_tenant, scope="function")])
    def hook():
        shop.write("paid", parent)

    assert (shop.client.post("/hooks/acme").status_code, shop.notes()) == (status, notes)
