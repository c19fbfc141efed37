import sys
from contextlib import asynccontextmanager

import anyio
import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from starlette.applications import Starlette
from starlette.routing import Route

from agentroster import Ref, Registry, Tenant
from agentroster.adapters import offered_tools
from agentroster.errors import UnknownTenant
from agentroster.integrations.mcp import add_tools, create_server, http
from tests.integrations import mcp_roster
from tests.integrations.mcp_http import serving

pytestmark = pytest.mark.anyio
both_protocols = pytest.mark.parametrize("mode", ["auto", "legacy"])

LOGINS = {"Bearer acme-login": "acme", "Bearer globex-login": "globex", "Bearer former-login": "former"}
LIST = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def tenant_of(request):
    return LOGINS.get(request.headers.get("authorization"))


@pytest.fixture(scope="module")
def url():
    with serving(create_server(mcp_roster.build()).http_app(tenant=tenant_of, user=lambda request: "ann")) as url:
        yield url


@asynccontextmanager
async def connect(url, tenant, mode="auto"):
    async with httpx2.AsyncClient(headers={"Authorization": f"Bearer {tenant}-login"}) as web:
        async with Client(streamable_http_client(url, http_client=web), mode=mode) as client:
            yield client


async def names(client):
    return {tool.name for tool in (await client.list_tools()).tools}


async def post(url, **headers):
    async with httpx2.AsyncClient(headers={"Accept": "application/json, text/event-stream"}) as web:
        return await web.post(url, json=LIST, headers=headers)


@both_protocols
async def test_each_caller_lists_and_runs_its_own_tools(url, mode):
    async with connect(url, "acme", mode) as acme, connect(url, "globex", mode) as globex:
        assert await names(acme) == {"audit", "crm__whoami", "fail", "refund"}
        assert await names(globex) == {"crm__whoami", "fail"}
        refund = (await acme.list_tools()).tools[-1]
        assert (refund.description, refund.input_schema["required"]) == ("Pay back.", ["cents"])
        assert (await acme.call_tool("refund", {"cents": 5})).structured_content == {"result": 5}
        seen = []

        async def ask(tenant, client):
            seen.append((await client.call_tool("crm__whoami")).structured_content == {"tenant": tenant, "user": "ann"})

        async with anyio.create_task_group() as tasks:
            for caller in [("acme", acme), ("globex", globex)] * 10:
                tasks.start_soon(ask, *caller)
        assert seen == [True] * 20


@both_protocols
async def test_a_denied_hidden_or_foreign_tool_is_like_one_that_does_not_exist(url, mode):
    answers = set()
    async with connect(url, "globex", mode) as client:
        for name in ("refund", "internal", "audit", "nothing", "crm/whoami", "not a name"):
            with pytest.raises(MCPError) as caught:
                await client.call_tool(name, {"cents": "many"})
            answers.add(caught.value.error.model_dump_json(exclude_none=True).replace(name, "X"))
    assert answers == {'{"code":-32602,"message":"Unknown tool: X"}'}


async def test_arguments_are_validated(url):
    async with connect(url, "acme") as client:
        result = await client.call_tool("refund", {"cents": "many"})
    assert result.is_error
    assert result.content[0].text == 'Invalid arguments for refund: cents: it must meet type: "integer"'


@pytest.mark.parametrize(
    ("how", "text"),
    [
        ("crashing", "The tool fail failed"),
        ("validating", "The tool fail failed"),
        ("returning", "The tool fail ran, but its result cannot be sent"),
        ("relaying", "[redacted] has no such invoice"),
        ("garbling", "no file named ?.txt"),
        ("openly", "[redacted] is over quota"),
    ],
)
async def test_a_failure_shows_no_secret(url, how, text, caplog):
    async with connect(url, "acme") as client:
        result = await client.call_tool("fail", {"how": how})
    assert (result.is_error, [block.text for block in result.content]) == (True, [text])
    assert "acme-key-123" not in caplog.text


async def test_a_tool_that_cannot_be_built_shows_no_secret(caplog):
    def build():
        raise RuntimeError("the password is hunter2")

    registry = Registry()
    registry.tools.register_factory("broken", build)
    with serving(create_server(registry).http_app()) as url:
        response = await post(url)
    assert response.json()["error"]["message"] == "Internal server error"
    assert "hunter2" not in response.text + caplog.text


async def test_only_the_apps_function_names_the_tenant(url):
    assert (await post(url, **{"X-Tenant": "acme"})).status_code == 403
    assert (await post(url, Authorization="Bearer former-login")).status_code == 403
    assert (await post(url, Authorization="Bearer acme-login")).status_code == 200


async def test_there_is_no_session_to_ride(url):
    first = await post(url, Authorization="Bearer acme-login")
    second = await post(url, Authorization="Bearer globex-login", **{"Mcp-Session-Id": "acme"})
    assert "mcp-session-id" not in first.headers
    assert [tool["name"] for tool in second.json()["result"]["tools"]] == ["crm__whoami", "fail"]


async def test_unknown_hosts_and_origins_are_refused(url):
    assert (await post(url, Authorization="Bearer acme-login", Host="other.test")).status_code == 421
    assert (await post(url, Authorization="Bearer acme-login", Origin="https://other.test")).status_code == 403


async def test_it_can_be_a_route_of_another_app_and_offer_fewer_tools():
    endpoint = create_server(mcp_roster.build(), tools=["crm/*"]).http_app(tenant=tenant_of)
    with serving(Starlette(routes=[Route("/mcp", endpoint)])) as url:
        async with connect(url, "acme") as client:
            assert await names(client) == {"crm__whoami"}
            with pytest.raises(MCPError, match="Unknown tool: refund"):
                await client.call_tool("refund", {"cents": 5})


async def test_stdio_serves_one_tenant():
    async with Client(StdioServerParameters(command=sys.executable, args=[mcp_roster.__file__, "globex"])) as client:
        assert await names(client) == {"crm__whoami", "fail"}
        assert (await client.call_tool("crm__whoami")).structured_content == {"tenant": "globex", "user": None}
        with pytest.raises(MCPError, match="Unknown tool: refund"):
            await client.call_tool("refund", {"cents": 5})


@pytest.mark.parametrize("tenant", [None, "former"])
async def test_stdio_needs_a_known_tenant(tenant):
    with pytest.raises(UnknownTenant):
        await create_server(mcp_roster.build()).serve_stdio(tenant=tenant)


async def test_two_servers_with_one_tool_name_and_a_long_name_get_distinct_wire_names():
    def upstream(answer):
        registry = Registry()
        registry.tools.register("search", lambda: answer)
        return serving(create_server(registry).http_app())

    long = "l" * 70
    gateway = Registry()
    with upstream("docs") as first, upstream("mail") as second:
        for name, url in {"docs": first, "mail": second, f"{long}1": first, f"{long}2": second}.items():
            gateway.stores.register(name, http(url))
        async with gateway:
            for store in gateway.stores.list():
                await add_tools(gateway, store.id.ref)
            offer = await offered_tools(gateway)
            answers = {tool.ref: await gateway.tools.invoke(tool.ref) for tool in offer.values()}
    assert max(map(len, offer)) <= 64
    assert answers == {
        "docs/search": "docs",
        "mail/search": "mail",
        f"{long}1/search": "docs",
        f"{long}2/search": "mail",
    }


async def test_the_adapters_client_gets_its_own_tenants_view(url):
    registry = Registry(tenants={name: Tenant(credentials={"key": f"{name}-login"}) for name in ("acme", "globex")})
    registry.stores.register("desk", http(url, token=Ref("credential:key")))
    async with registry:
        for tenant in ("acme", "globex"):
            async with registry.run(tenant=tenant) as run:
                assert ("desk/refund" in await add_tools(run, "desk")) == (tenant == "acme")
                assert (await run.tools.invoke("desk/crm__whoami"))["tenant"] == tenant
