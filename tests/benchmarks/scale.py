"""A warm lookup, a web request and a tenant's first run, each beside its baseline, at two sizes. Then the import.

Run it with `uv run python -m tests.benchmarks.scale`.
"""

import asyncio
import itertools
import multiprocessing
import os
import socket
import subprocess
import sys
import tracemalloc
from contextlib import ExitStack
from contextvars import ContextVar
from tempfile import TemporaryDirectory

import uvicorn
from dependency_injector import containers, providers
from fastapi import FastAPI

from agentroster import Component, Components, RegistryContainer, Tenant
from agentroster.integrations.asgi import RegistryMiddleware
from tests.benchmarks.requests import App, Client, Handler, Orders, Service, Session, Users, looking_session
from tests.benchmarks.timing import describe_machine, interleaved, report


def padded(components, tenants, max_tenants=None):
    """The request's app, with more components, and tenants that each override three and are all loaded."""

    def load(id):
        return Tenant(stores={f"c{number}": id for number in range(3)})

    more = {f"c{number}": Component(providers.Factory(Client), lifetime="app") for number in range(components)}
    more["holder"] = Component(providers.Factory(looking_session), lifetime="app")
    parts = {"stores": Components(**more), "tenants": providers.Object(load)}
    parts["registry_options"] = providers.Dict(max_tenants=max_tenants or tenants, max_age=1e9)
    registry = type(RegistryContainer)("Padded", (App,), parts)().registry()
    ids = [f"t{number}" for number in range(tenants)]
    requests(registry, ids)(3 * tenants)
    return registry, ids


def requests(registry, ids):
    tenants = itertools.cycle(ids)

    def run(count):
        for tenant in itertools.islice(tenants, count):
            with registry.run(tenant=tenant) as run:
                run.stores.get("handler")

    return run


def warm_gets(name, registry, ids):
    def run(count):
        with registry.run(tenant=ids[0]):
            for _ in range(count):
                registry.stores.get(name)

    return run


def singleton_calls(count):
    singleton = providers.Singleton(Client)
    for _ in range(count):
        singleton()


_current = ContextVar("current")


def least_gets(count):
    """The least that a lookup written in Python can do: read a `ContextVar`, and then a dict."""
    _current.set({"client": Client()})

    def get(ref):
        return _current.get()[ref]

    for _ in range(count):
        get("client")


def web_app(registry=None, ids=(), is_sync=False):
    app, client, tenants = FastAPI(), Client(), itertools.cycle(ids)

    @app.get("/")
    async def index() -> str:
        if registry:
            return type(await registry.stores.aget("handler")).__name__
        session = Session(client)
        return type(Handler(Service(Users(session), Orders(session)), client)).__name__

    async def tenant_of(request):
        return next(tenants)

    if registry:
        tenant = (lambda request: next(tenants)) if is_sync else tenant_of
        app.add_middleware(RegistryMiddleware, registry=registry, tenant=tenant)
    return app


def called_directly(runner, *size):
    """Straight into the ASGI app, so that no server or client dilutes the difference."""
    app = web_app(*size)

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        assert message.get("status", 200) == 200

    async def run(count):
        for _ in range(count):
            await app({"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}, receive, send)

    return lambda count: runner.run(run(count))


def served(stack, *size):
    """Through uvicorn in a process of its own, over loopback. Ten connections keep it busy, so it sets the pace."""
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(web_app(*size), log_level="error", timeout_keep_alive=600))
    process = multiprocessing.get_context("fork").Process(target=server.run, args=([listener],))
    process.start()
    stack.callback(process.kill)
    clients = [stack.enter_context(socket.create_connection(listener.getsockname(), timeout=30)) for _ in range(10)]

    def run(count):
        for _ in range(count // len(clients)):
            for client in clients:
                client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            for client in clients:
                reply = b""
                while not reply.endswith(b'"Handler"'):
                    reply += (chunk := client.recv(4096))
                    assert chunk and b"HTTP/1.1 200".startswith(reply[:12])

    return run


_fresh = itertools.count()


def first_runs(registry, ids):
    def run(count):
        for _ in range(count):
            with registry.run(tenant=f"new{next(_fresh)}") as run:
                run.stores.get("c0")

    return run


def containers_per_tenant(components):
    singletons = {f"c{number}": providers.Singleton(Client) for number in range(components)}
    cls = type(containers.DeclarativeContainer)("PerTenant", (containers.DeclarativeContainer,), singletons)
    return lambda count: [cls(c0="t", c1="t", c2="t") for _ in range(count)]


def bytes_each(fn, count):
    tracemalloc.start()
    try:
        _kept = fn(count)
        return tracemalloc.get_traced_memory()[0] // count
    finally:
        tracemalloc.stop()


def importing(statement, cache):
    """With compiled bytecode, as an installed package has. The first round writes it to `cache`."""
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
    return lambda count: subprocess.run([sys.executable, "-c", statement], env=env, check=True)


def main():
    describe_machine("dependency-injector", "fastapi", "uvicorn")
    sizes = {"1,000 of each": padded(1000, 1000), "10,000 of each": padded(10_000, 10_000)}

    def beside(title, baseline, make, count, *args):
        contenders = {name: (make(*args, *size), count) for name, size in sizes.items()}
        samples = interleaved(baseline | contenders, rounds=31)
        report(title, samples, next(iter(baseline or sizes)))
        if baseline:
            report("  and at ten times the size", {name: samples[name] for name in sizes}, next(iter(sizes)))

    beside("A request", {}, requests, 1000)
    baselines = {"Singleton": (singleton_calls, 20_000), "a ContextVar and a dict": (least_gets, 20_000)}
    beside("A warm get", baselines, warm_gets, 5000, "client")
    beside("A warm get of what has looked that up in its factory", baselines, warm_gets, 5000, "holder")
    with asyncio.Runner() as runner:
        by_hand = {"by hand": (called_directly(runner), 300)}
        beside("A FastAPI request, called directly", by_hand, called_directly, 300, runner)
        kinds = {"async def": False, "def": True}
        apps = {name: (called_directly(runner, *sizes["1,000 of each"], kinds[name]), 300) for name in kinds}
        report("  and by the kind of its tenant function", interleaved(apps, rounds=31), "async def")
    with ExitStack() as stack:
        beside("A FastAPI request, through uvicorn", {"by hand": (served(stack), 500)}, served, 500, stack)
    beside("A tenant's first run", {"a container": (containers_per_tenant(1000), 1)}, first_runs, 50)
    roomy, _ = padded(1000, 1, max_tenants=1000)
    ours, theirs = bytes_each(first_runs(roomy, ()), 200), bytes_each(containers_per_tenant(1000), 5)
    print(f"  memory: {ours} bytes, and {theirs} for a container ({ours / theirs:.2%})")

    four = "import dependency_injector.containers, anyio, blinker; from pydantic import BaseModel"
    imports = {"the four": four, "agentroster": "import agentroster", "Python alone": "pass"}
    with TemporaryDirectory() as cache:
        contenders = {name: (importing(statement, cache), 1) for name, statement in imports.items()}
        report("Importing", interleaved(contenders, rounds=31), "the four")


if __name__ == "__main__":
    main()
