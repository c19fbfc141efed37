"""Chromium, real servers on loopback, and the apps that the tests of the API and of the page share."""

import os
import shutil
import threading
from contextlib import ExitStack, suppress

import anyio
import pytest
from fastapi import FastAPI
from playwright.sync_api import expect, sync_playwright

from agentroster import Registry, Tenant
from agentroster.web import create_app
from tests.web.browsing import MARKUP
from tests.web.servers import authorize, serving_at
from tests.web.shop import Shop

PATIENCE_MS = 90_000
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    """For one module at a time, since Playwright keeps an event loop running in the thread."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("Chromium is not on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=OFFLINE)
        yield browser
        browser.close()


@pytest.fixture
def servers():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def page(browser, servers):
    """It closes before the servers, which would wait for its stream. An uncaught error fails the test."""
    errors = []
    with browser.new_context(viewport={"width": 1280, "height": 900}, timezone_id="Asia/Tokyo") as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        yield page
    assert not errors


@pytest.fixture
def visit(page, servers):
    """Serves a registry under a prefix, and opens its inspector at a place such as `tenant=acme`."""

    def visit(registry, place="", token="operator", content=True, **options):
        app = FastAPI()
        app.mount("/roster", create_app(registry, authorize, content=content, **options))
        url = f"{servers.enter_context(serving_at(app))}/roster/"
        page.goto(f"{url}#token={token}{place and '&'}{place}")
        return url

    return visit


@pytest.fixture
def shop(tmp_path, servers):
    """It closes after the servers that serve it."""
    shop = Shop(tmp_path)
    servers.enter_context(shop.registry)
    return shop


@pytest.fixture
def proceed():
    """The desk's agent waits for this between its two tools."""
    event = threading.Event()
    event.set()
    yield event
    event.set()


@pytest.fixture
def desk(proceed):
    def escalate() -> None:
        """Only globex has it."""

    registry = Registry(tenants={"acme": Tenant(), "globex": Tenant(tools={"escalate": escalate})})

    @registry.tools.register
    def search(query: str) -> str:
        return query

    @registry.tools.register
    def refund(reason: str) -> None:
        raise ConnectionError(f"the bank refused {reason}")

    async def support(question: str) -> str:
        await registry.tools.invoke("search", {"query": question})
        while not proceed.is_set():
            await anyio.sleep(0.01)
        with suppress(ConnectionError):
            await registry.tools.invoke("refund", {"reason": question})
        return f"Sorry about {question}"

    registry.agents.register("support", support, tools=["*"], description=MARKUP)
    return registry
