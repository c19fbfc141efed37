"""The plugin, as an app's suite meets it: through its entry point, in a pytest of its own."""

import pytest

APP = """
from dependency_injector import providers
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from agentroster import Ref, Registry, Tenant
from agentroster.integrations.asgi import RegistryMiddleware

closed = []

async def connect(tool):
    yield tool
    closed.append(tool())

registry = Registry(tenants={"acme": Tenant(tools={"greet": lambda: "real"})})
registry.tools.register("greet", lambda: "the app's")
registry.stores.register("cached", providers.Factory(lambda tool: tool, Ref("tool:greet")), lifetime="app")
registry.stores.register("client", providers.Factory(connect, Ref("tool:greet")), lifetime="app")

async def hello(request):
    await registry.stores.aget("client")
    return PlainTextResponse(await registry.tools.invoke("greet"))

tenancy = Middleware(RegistryMiddleware, registry=registry, tenant=lambda request: "acme")
web = Starlette(routes=[Route("/", hello)], middleware=[tenancy])
"""

SUITE = """
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.testclient import TestClient

import app
from agentroster.testing import FakeTool
{header}

{registry}

@pytest.fixture
def faked_by_sync_fixture(override):
    override(tools={{"greet": FakeTool("fake")}})

@{async_fixture}
async def faked_by_async_fixture(override):
    override(tools={{"greet": FakeTool("fake")}})

def greeting(registry):
    with registry.run(tenant="acme"):
        return registry.stores.get("cached")()

async def check(registry, recorder, expected):
    async with registry.run(tenant="acme"):
        assert await registry.tools.invoke("greet") == (await registry.stores.aget("client"))() == expected
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(greeting, registry).result() == expected
    assert recorder.saw("tool.started", "greet").saw("tool.completed").event.payload["output"] == expected
    assert [event.kind for event in recorder.events].count("tool.started") == 1
"""

ASYNC_TESTS = """
async def test_in_the_test(registry, override, recorder):
    override(tools={"greet": FakeTool("fake")})
    await check(registry, recorder, "fake")

async def test_no_fake_is_left(registry, recorder):
    assert app.closed == ["fake"]
    await check(registry, recorder, "real")
    app.closed.clear()

async def test_sync_fixture(registry, faked_by_sync_fixture, recorder):
    await check(registry, recorder, "fake")

async def test_async_fixture(registry, faked_by_async_fixture, recorder):
    await check(registry, recorder, "fake")

async def test_none_is_left_again(registry, recorder):
    await check(registry, recorder, "real")
    app.closed.clear()

@pytest.fixture(autouse=True, scope="module")
def fresh():
    app.closed.clear()
"""

SYNC_TESTS = """
def test_in_the_test(registry, override):
    assert greeting(registry) == "real"
    override(tools={"greet": FakeTool("fake")})
    assert greeting(registry) == "fake"

@pytest.mark.xfail(strict=True)
def test_that_fails(registry, faked_by_sync_fixture):
    assert greeting(registry) == "real"

def test_no_fake_is_left(registry):
    assert greeting(registry) == "real"

@pytest.mark.parametrize("reply", ["fake", "real", "another fake"])
def test_client(override, recorder, reply):
    if reply != "real":
        override(tools={"greet": FakeTool(reply)})
    with TestClient(app.web) as client:
        assert client.get("/").text == reply
    recorder.saw("run.started").saw("tool.completed", "greet").saw("run.completed")
"""

SYNC_REGISTRY = "@pytest.fixture\ndef registry():\n    return app.registry"
ASYNC_REGISTRY = "@{}\nasync def registry():\n    async with app.registry:\n        yield app.registry"
ONLY = ["-p", "no:langsmith_plugin", "-p", "no:hypothesispytest", "-W", "error"]


def test_sync_tests_and_the_test_client(pytester):
    suite = SUITE.format(header="", registry=SYNC_REGISTRY, async_fixture="pytest.fixture")
    pytester.makepyfile(app=APP, test_suite=suite + SYNC_TESTS)
    pytester.runpytest_subprocess(*ONLY, "-p", "no:asyncio", timeout=60).assert_outcomes(passed=5, xfailed=1)


@pytest.mark.parametrize("runner", ["anyio on asyncio", "anyio on trio", "pytest-asyncio"])
def test_async_tests_and_fixtures(pytester, runner):
    if runner == "pytest-asyncio":
        header, fixture, other = (
            "import pytest_asyncio\npytestmark = pytest.mark.asyncio",
            "pytest_asyncio.fixture",
            "anyio",
        )
    else:
        backend = f"@pytest.fixture\ndef anyio_backend():\n    return {runner.split()[-1]!r}"
        header, fixture, other = f"pytestmark = pytest.mark.anyio\n{backend}", "pytest.fixture", "asyncio"
    suite = SUITE.format(header=header, registry=ASYNC_REGISTRY.format(fixture), async_fixture=fixture)
    pytester.makepyfile(app=APP, test_suite=suite + ASYNC_TESTS)
    options = ["-o", "asyncio_default_fixture_loop_scope=function"] if runner == "pytest-asyncio" else []
    pytester.runpytest_subprocess(*ONLY, *options, "-p", f"no:{other}", timeout=60).assert_outcomes(passed=5)


def test_a_failed_listener_or_a_dropped_event_fails_a_test_that_uses_a_fixture(pytester):
    pytester.makepyfile(
        """
        import pytest
        from agentroster import EventFilter, Registry

        pytestmark = pytest.mark.anyio

        @pytest.fixture
        def anyio_backend():
            return "asyncio"

        @pytest.fixture
        async def registry():
            async with Registry() as registry:
                yield registry

        async def test_failed_listener(registry, override):
            registry.listeners.register("broken", lambda event: 1 / 0)

        async def test_dropped_event(registry, recorder):
            async with registry.events.subscribe(buffer=1), registry.run():
                registry.emit("my.event")

        async def test_listener_that_fails_while_draining(registry, recorder):
            async def broken(event):
                await __import__("anyio").sleep(0.05)
                raise OSError

            registry.listeners.register("broken", broken, filter=EventFilter("my.event"))
            registry.emit("my.event")

        async def test_without_the_fixtures(registry):
            registry.listeners.register("broken", lambda event: 1 / 0)
        """
    )
    result = pytester.runpytest_subprocess(*ONLY, "-p", "no:asyncio", timeout=60)
    result.assert_outcomes(failed=2, passed=2, errors=1)
    result.stdout.fnmatch_lines(["*listener failures: 0, dropped events: 2*"])


def test_a_suite_that_does_not_use_it_imports_nothing_of_the_package(pytester):
    pytester.makepyfile(
        """
        import sys

        def test_other_things():
            assert "pytest_agentroster" in sys.modules
            assert not {"agentroster", "dependency_injector", "pydantic", "blinker"} & set(sys.modules)
        """
    )
    pytester.runpytest_subprocess(*ONLY, "-p", "no:asyncio", timeout=60).assert_outcomes(passed=1)
