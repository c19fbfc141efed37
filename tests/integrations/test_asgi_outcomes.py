"""What becomes of a request's transaction, with SQLAlchemy, beside the same generator under FastAPI's `Depends`."""

import itertools
import socket
import threading
from contextlib import contextmanager, suppress

import anyio
import httpx2
import pytest
import uvicorn
from fastapi import BackgroundTasks, Depends, FastAPI, HTTPException, Response, WebSocket, WebSocketException
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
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

    def __init__(self, path, between):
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
        if between:
            self.app.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))
        self.app.add_middleware(RegistryMiddleware, registry=self.registry, tenant=lambda _: "acme", user=lambda _: "u")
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


@pytest.fixture(params=["direct", "BaseHTTPMiddleware"])
def shop(request, tmp_path):
    shop = Shop(tmp_path / "shop.db", between=request.param != "direct")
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
            with httpx2.Client(base_url=f"http://127.0.0.1:{listening.getsockname()[1]}", trust_env=False) as client:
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
        if trouble == "the commit fails":
            with pytest.raises(httpx2.RemoteProtocolError):
                client.get("/")
        else:  # a BaseHTTPMiddleware ends such a stream as if it were whole
            with suppress(httpx2.RemoteProtocolError):
                client.get("/")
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
    assert "request" not in shop.notes()
