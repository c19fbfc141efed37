"""An app for `gunicorn --preload`. All of it is set up, and its threads are at work, before the workers are forked."""

import json
import os
import threading
from pathlib import Path

import anyio

from agentroster import EventFilter, Registry, Tenant
from agentroster.events import JsonlListener, MemoryLog
from agentroster.sources import AgentFolder

HOME, MASTER = Path(os.environ["APP_HOME"]), os.getpid()

registry = Registry(tenants=lambda id: Tenant())
registry.events.record(log := MemoryLog(100))
registry.listeners.register("file", JsonlListener(os.devnull))
heard, refreshing = [], threading.Event()


async def later(event):
    heard.append(event.payload["pid"])


def hold_the_refresh(event):
    """The master's watcher stays in the middle of a refresh, with the folder's lock, until the test lets it go."""
    if os.getpid() == MASTER:
        refreshing.set()
        while not (HOME / "go on").exists():
            threading.Event().wait(0.02)


def note_the_masters_agent(report):
    if os.getpid() == MASTER:
        (HOME / "master").write_text(registry.root.agents.get("helper"))


def keep_busy():
    """So that the forks come while another thread is taking the registry's and the listeners' locks."""
    while not (HOME / "go on").exists():
        with registry.run(tenant="busy"):
            pass


registry.listeners.register("later", later, filter=EventFilter("my.request"))
AgentFolder(registry, HOME / "agents", builder=lambda manifest, _: manifest.instructions).watch(note_the_masters_agent)
registry.listeners.register("hold", hold_the_refresh, filter=EventFilter("registry.component_replaced"))
(HOME / "draft").write_text("id: helper\nname: Helper\ninstructions: preloaded\n")
(HOME / "draft").replace(HOME / "agents/helper/manifest.yaml")
refreshing.wait()
threading.Thread(target=keep_busy, daemon=True).start()


async def answer(cursor):
    heard.clear()
    async with registry:
        async with registry.run(tenant="acme"):
            registry.emit("my.request", None, {"pid": os.getpid()})
            agent = registry.agents.get("helper")
    page = await log.read(cursor or None)
    logged = [entry.event.payload["pid"] for entry in page.entries if entry.event.kind == "my.request"]
    return {
        "pid": os.getpid(),
        "agent": agent,
        "heard": heard,
        "logged": logged,
        "gap": page.gap,
        "cursor": page.cursor,
    }


registry.__enter__()


def app(environ, start_response):
    start_response("200 OK", [("content-type", "application/json")])
    return [json.dumps(anyio.run(answer, environ["QUERY_STRING"])).encode()]
