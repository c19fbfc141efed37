"""A request through each kind of server, beside the same work wired by hand, at two sizes.

The work finds a tenant's client by a header, builds five objects on it or fifty, and echoes 1 kB or 10 kB. Times are
CPU time, of the server where that is a process of its own. Run it with `uv run python -m tests.benchmarks.servers`.
"""

import asyncio
import multiprocessing
import socket
import statistics
import tempfile
import time
import warnings
from contextlib import ExitStack, contextmanager
from typing import Annotated

import flask
import uvicorn
from anyio.from_thread import start_blocking_portal
from celery import Celery
from celery.exceptions import SecurityWarning
from dependency_injector import providers
from fastapi import Depends, FastAPI, Request
from fastapi.responses import PlainTextResponse
from werkzeug.test import create_environ

from agentroster import Ref, Registry, Tenant
from agentroster.integrations import asgi, wsgi
from agentroster.integrations.celery import connect
from agentroster.integrations.flask import pass_on_exceptions
from tests.benchmarks.requests import Client, Handler, Orders, Service, Session, Users
from tests.benchmarks.timing import describe_machine, growth, ratio
from tests.integrations.redis_server import running

CLIENTS = {"acme": Client()}
NEEDS = {Session: [], Users: ["session"], Orders: ["session"], Service: ["users", "orders"], Handler: ["service"]}


class Work:
    def __init__(self, size):
        self.names, self.text = [f"handler{number}" for number in range(size)], "x" * 1000 * size
        self.registry = registry = Registry({"acme": Tenant()})
        registry.stores.register("client", providers.Factory(Client), lifetime="tenant")
        for number in range(size):
            for cls, needs in NEEDS.items():
                refs = [Ref(f"store:{name}{number}") for name in needs]
                refs += [Ref("store:client")] * (cls in (Session, Handler))
                registry.stores.register(
                    f"{cls.__name__.lower()}{number}", providers.Factory(cls, *refs), lifetime="run"
                )

    def by_hand(self, tenant):
        client = CLIENTS[tenant]
        for _ in self.names:
            session = Session(client)
            Handler(Service(Users(session), Orders(session)), client)
        return self.text

    def looked_up(self):
        for name in self.names:
            self.registry.stores.get(name)
        return self.text


async def tenant_of(request: Request):
    return request.headers["x-tenant"]


def fastapi_apps(work):
    inline, depends, least, ours = FastAPI(), FastAPI(), FastAPI(), FastAPI()

    @inline.get("/")
    async def wired_inline(request: Request):
        return PlainTextResponse(work.by_hand(request.headers["x-tenant"]))

    @depends.get("/")
    async def wired_by_depends(tenant: Annotated[str, Depends(tenant_of)]):
        return PlainTextResponse(work.by_hand(tenant))

    @least.get("/")
    @ours.get("/")
    async def looked_up():
        return PlainTextResponse(work.looked_up())

    def only_a_run(app):
        """The least that any middleware could do. It tells the teardowns nothing of the outcome."""

        async def serve(scope, receive, send):
            if scope["type"] == "http":
                async with work.registry.run(tenant=await tenant_of(Request(scope))):
                    await app(scope, receive, send)

        return serve

    least.add_middleware(only_a_run)
    ours.add_middleware(asgi.RegistryMiddleware, registry=work.registry, tenant=tenant_of)
    return {"by hand": inline, "by hand, with one Depends": depends, "only a run": least, "agentroster": ours}


def in_this_process(fn):
    def measure(count):
        start = time.process_time()
        fn(count)
        return time.process_time() - start

    return measure


def repeated(fn):
    def repeat(count):
        for _ in range(count):
            fn()

    return in_this_process(repeat)


def called_as_asgi(stack, app):
    runner = stack.enter_context(asyncio.Runner())
    scope = {"type": "http", "method": "GET", "path": "/", "headers": [(b"x-tenant", b"acme")], "query_string": b""}

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        assert message.get("status", 200) == 200

    async def run(count):
        for _ in range(count):
            await app(dict(scope), receive, send)

    return in_this_process(lambda count: runner.run(run(count)))


def through_uvicorn(stack, app):
    """Ten connections keep it busy."""

    @app.get("/cpu")
    async def cpu():
        return PlainTextResponse(f"{time.process_time():020.9f}x")

    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_keep_alive=600))
    process = multiprocessing.get_context("fork").Process(target=server.run, args=([listener],))
    process.start()
    stack.callback(process.kill)
    clients = [stack.enter_context(socket.create_connection(listener.getsockname(), timeout=60)) for _ in range(10)]
    replies = [stack.enter_context(client.makefile("rb")) for client in clients]

    def get(path, connections):
        for client in clients[:connections]:
            client.sendall(b"GET %b HTTP/1.1\r\nHost: localhost\r\nX-Tenant: acme\r\n\r\n" % path)
        for reply in replies[:connections]:
            assert reply.readline().startswith(b"HTTP/1.1 200")
            headers = dict(line.split(b": ") for line in iter(reply.readline, b"\r\n"))
            body = reply.read(int(headers[b"content-length"]))
        return body

    def measure(count):
        start = float(get(b"/cpu", 1)[:-1])
        for _ in range(count // len(clients)):
            get(b"/", len(clients))
        return float(get(b"/cpu", 1)[:-1]) - start

    return measure


def flask_requests(stack, work):
    plain, ours = flask.Flask("plain"), flask.Flask("ours")
    plain.add_url_rule("/", "index", lambda: work.by_hand(flask.request.headers["x-tenant"]))
    ours.add_url_rule("/", "index", lambda: work.looked_up())
    ours.wsgi_app = wsgi.RegistryMiddleware(
        ours.wsgi_app, registry=work.registry, tenant=lambda environ: environ["HTTP_X_TENANT"]
    )
    pass_on_exceptions(ours)
    environ = create_environ(headers={"x-tenant": "acme"})

    def request(app):
        body = app(dict(environ), lambda status, headers: print)
        assert len(b"".join(body)) == len(work.text)
        body.close()

    return {"by hand": repeated(lambda: request(plain)), "agentroster": repeated(lambda: request(ours))}


def sync_calls(stack, work):
    """An async tool. By hand, it is sent to a portal that is kept open."""
    portal, tools = stack.enter_context(start_blocking_portal()), work.registry.tools
    stack.enter_context(work.registry)

    async def by_hand(text: str):
        return work.by_hand("acme")

    async def later(text: str):
        return work.looked_up()

    def now(text: str):
        return work.looked_up()

    def invoke(name):
        with work.registry.run(tenant="acme"):
            tools.invoke_sync(name, {"text": work.text})

    tools.register(later)
    tools.register(now)
    return {
        "by hand": repeated(lambda: portal.call(by_hand, work.text)),
        "by hand, with asyncio.run": repeated(lambda: asyncio.run(by_hand(work.text))),
        "agentroster": repeated(lambda: invoke("later")),
        "agentroster, a sync tool": repeated(lambda: invoke("now")),
    }


@contextmanager
def celery_worker(app):
    """One that runs tasks in its own process, so that a task can read all the CPU time that it has used."""
    arguments = ["-q", "worker", "--pool=solo", "--loglevel=ERROR", "--without-gossip", "--without-mingle"]
    process = multiprocessing.get_context("fork").Process(target=app.start, args=(arguments,))
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def celery_tasks(stack, work):
    """Through Redis. The time is the sender's and the worker's together."""
    url = stack.enter_context(running(stack.enter_context(tempfile.TemporaryDirectory()))).url

    def contender(database, function, *arguments):
        app = Celery(broker=f"{url}/{database}", backend=f"{url}/{database}", set_as_current=False)
        if not arguments:
            connect(app, work.registry)
        task = app.task(function, name="work", ignore_result=True, shared=False)
        cpu = app.task(cpu_time, name="cpu", shared=False)
        stack.enter_context(celery_worker(app))

        def measure(count):
            start = cpu.delay().get(60) + time.process_time()
            with work.registry.run(tenant="acme"):
                for _ in range(count):
                    task.delay(work.text, *arguments)
            return time.process_time() + cpu.delay().get(60) - start

        return measure

    def cpu_time():
        return time.process_time()

    def by_hand(text, tenant):
        work.by_hand(tenant)

    def looked_up(text):
        work.looked_up()

    return {"by hand": contender(0, by_hand, "acme"), "agentroster": contender(1, looked_up)}


def with_each_app(serve):
    return lambda stack, work: {name: serve(stack, app) for name, app in fastapi_apps(work).items()}


ROWS = {  # those that fork come first, while this process has one thread
    "FastAPI through uvicorn": (with_each_app(through_uvicorn), 300),
    "A Celery task": (celery_tasks, 50),
    "FastAPI, called as an ASGI app": (with_each_app(called_as_asgi), 300),
    "Flask, called as a WSGI app": (flask_requests, 300),
    "invoke_sync, in a run of its own": (sync_calls, 100),
}


def main(rounds=31):
    warnings.simplefilter("ignore", SecurityWarning)  # of a worker that runs as root, as in a container
    describe_machine("fastapi", "uvicorn", "flask", "celery")
    for title, (make, count) in ROWS.items():
        for size in (1, 10):
            with ExitStack() as stack:
                contenders = make(stack, Work(size))
                samples = {name: [] for name in contenders}
                for _ in range(rounds + 1):  # the first warms up
                    for name, measure in contenders.items():
                        samples[name].append(measure(count) / count)
                print(f"\n{title}, with {5 * size} objects and {size} kB")
                for name, times in samples.items():
                    kept = ratio(samples["by hand"][1:], times[1:])
                    print(f"  {name:<30}{statistics.median(times[1:]) * 1e6:>9.1f} us{kept:>7.0%} of the throughput")
                if size == 1 and "uvicorn" not in title:
                    print(f"  memory left by {10 * count:,}: {growth(contenders['agentroster'], 10 * count)} bytes")


if __name__ == "__main__":
    main()
