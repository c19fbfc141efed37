"""Tenants and users whose settings for a server are the same."""

import gc
import sys
import weakref

import anyio
import pytest
from dependency_injector import providers
from mcp.shared import _otel
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agentroster import Ref, RunConfig
from agentroster.errors import InvalidDefinition, ScopeError
from agentroster.integrations.mcp import ToolFailed, add_tools, following, http, manifest_tools, stdio
from tests.integrations.mcp_http import serving
from tests.integrations.mcp_kit import TINY, Gateway, is_running, until, web

pytestmark = pytest.mark.anyio

CALLERS = [("acme", "ann"), ("acme", "ann"), ("acme", "bob"), ("globex", "ann")]
GROUPS = pytest.mark.parametrize(
    ("options", "groups"),
    [({}, [0, 0, 2, 3]), ({"shared_by": "tenant"}, [0, 0, 0, 3]), ({"shared_by": "app"}, [0, 0, 0, 0])],
)


@pytest.fixture
def anyio_backend():
    return "asyncio"


def tiny(**options):
    return stdio(sys.executable, "-S", TINY, **options)


async def call(registry, tenant, tool, user="ann"):
    async with registry.run(tenant=tenant, user=user):
        return await registry.tools.invoke(tool)


@GROUPS
async def test_who_shares_a_child(shared, options, groups):
    shared.stores.register("hub", tiny(**options))
    async with shared:
        await add_tools(shared, "hub")
        pids = [await call(shared, tenant, "hub/pid", user) for tenant, user in CALLERS]
    assert [pids.index(pid) for pid in pids] == groups
    assert not any(is_running(int(pid)) for pid in pids)


@GROUPS
async def test_who_shares_a_manifests_child(shared, options, groups):
    servers, pids = {"hub": {"command": sys.executable, "args": ["-S", TINY], **options}}, []
    async with shared:
        for tenant, user in CALLERS:
            async with shared.run(tenant=tenant, user=user), manifest_tools(shared, servers):
                pids.append(await shared.tools.invoke("hub/pid"))
    assert [pids.index(pid) for pid in pids] == groups


async def test_without_tenants_what_is_built_from_a_list_is_still_shared(registry):
    async def menu(session):
        return await session.list_tools()

    registry.stores.register("hub", tiny())
    registry.stores.register("menu", providers.Factory(menu, Ref("store:hub")), lifetime="app")
    menus = []
    async with registry:
        for _ in range(2):
            async with registry.run():
                menus.append(await registry.stores.aget("menu"))
    assert menus[0] is menus[1]


async def test_an_unknown_way_of_sharing_is_refused(shared):
    with pytest.raises(InvalidDefinition, match="shared_by"):
        tiny(shared_by="everyone")
    async with shared, shared.run(tenant="acme"):
        with pytest.raises(InvalidDefinition, match=r"mcp_servers\.hub\.shared_by"):
            async with manifest_tools(shared, {"hub": {"command": "hub", "shared_by": "everyone"}}):
                pass


async def test_a_call_that_hangs_holds_up_no_other_tenant(shared):
    shared.stores.register("hub", tiny())
    async with shared, anyio.create_task_group() as tasks:
        await add_tools(shared, "hub")
        await call(shared, "acme", "hub/pid")
        tasks.start_soon(call, shared, "acme", "hub/wedge")
        await anyio.wait_all_tasks_blocked()
        with anyio.fail_after(20):
            assert await call(shared, "globex", "hub/pid")
        tasks.cancel_scope.cancel()


async def test_what_one_tenant_does_to_its_server_shows_in_no_other_list(shared):
    shared.stores.register("hub", tiny())
    async with shared:
        await add_tools(shared, "hub")
        async with shared.run(tenant="globex") as globex, shared.run(tenant="acme") as acme:
            await add_tools(acme, "hub")
            await acme.tools.invoke("hub/grow")
            await add_tools(globex, "hub")
            assert ["hub/grown" in each.tools for each in (acme, globex, shared.root)] == [True, False, False]


async def test_a_session_keeps_nothing_of_a_tenant_whose_connection_has_closed(shared, monkeypatch):
    monkeypatch.setattr(following, "POLL_SECONDS", 0.01)
    # asyncio keeps a cancelled timer, with the run in its context, while an earlier one such as `until`'s is pending.
    shared.stores.register("hub", tiny(max_idle=0.05, timeout=10))
    async with shared:
        async with shared.run(tenant="acme") as run:
            await add_tools(run, "hub")
            session = await run.stores.aget("hub")
            line = weakref.ref(session.line(run))
        del run

        def is_gone():
            gc.collect()
            return line() is None

        await until(is_gone)


async def test_a_cookie_that_one_users_call_earns_goes_out_with_no_other(shared):
    gateway, sent = Gateway(web(), older=True), []

    def setting(cookie):
        async def rule(message, headers, forward, send):
            async def with_cookie(event):
                if event["type"] == "http.response.start":
                    event["headers"] = [*event["headers"], (b"set-cookie", cookie)]
                await send(event)

            sent.append(headers.get(b"cookie"))
            await forward(with_cookie)

        return rule

    gateway.rules |= {"initialize": setting(b"backend=7"), "tools/call": setting(b"login=ann")}
    with serving(gateway) as url:
        shared.stores.register("hub", http(url, shared_by="tenant"))
        async with shared:
            await add_tools(shared, "hub")
            for user in ("ann", "bob"):
                await call(shared, "acme", "hub/search", user)
    assert sent[-2:] == [b"backend=7"] * 2


async def test_a_token_in_a_servers_error_reaches_none_of_the_sdks_spans(registry, monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(_otel, "_tracer", provider.get_tracer("sdk"))  # the global provider can be set only once
    with serving(web()) as url:
        registry.stores.register("hub", http(url, token="globex-key-456"))
        async with registry:
            with pytest.raises(ToolFailed):
                await (await registry.stores.aget("hub")).call_tool("reject")
    [span] = [span for span in exporter.get_finished_spans() if span.name == "MCP send tools/call reject"]
    assert span.status.description == "[redacted] has expired"


async def test_a_server_on_a_users_token_starts_once_for_each_user_and_stops_when_they_are_invalidated(shared):
    def token(config: RunConfig):
        return f"token-of-{config.user}"

    shared.credentials.register("token", providers.Factory(token), lifetime="user")
    shared.stores.register("hub", tiny(env={"TOKEN": Ref("credential:token")}, shared_by="app"))
    async with shared:
        with pytest.raises(ScopeError, match="via=run"):
            await add_tools(shared, "hub")
        async with shared.run(tenant="acme", user="ann") as run:
            await add_tools(shared.root, "hub", via=run)
        pids = [await call(shared, "acme", "hub/pid", user) for user in ("ann", "bob", "ann", "bob")]
        assert [pids.index(pid) for pid in pids] == [0, 1, 0, 1]
        shared.tenants.invalidate("acme", user="ann")
        await until(lambda: not is_running(int(pids[0])))
        assert await call(shared, "acme", "hub/pid", "bob") == pids[1]
