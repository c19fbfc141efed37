"""The SDK's auth objects, for each tenant or user."""

import base64
import json
import traceback
from urllib.parse import urlsplit

import anyio
import httpx2
import pytest
from dependency_injector import providers
from mcp.client.oauth import AuthorizationRequiredError, BearerAuth, ClientCredentialsAuth

from agentroster import Component, Ref, RunConfig
from agentroster.errors import InvalidDefinition
from agentroster.integrations.mcp import ServerUnavailable, ToolFailed, add_tools, http
from tests.integrations.mcp_http import serving
from tests.integrations.mcp_kit import reply, web

pytestmark = pytest.mark.anyio


class Protected:
    """The SDK's server, behind an authorization server that gives `<client secret>-<serial>` as a token."""

    def __init__(self):
        self.app, self.valid, self.serial = web(), set(), 0

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        origin, credential = f"http://{headers['host']}", headers.get("authorization", "").partition(" ")[2]
        if scope["path"] == "/mcp" and credential in self.valid:
            return await self.app(scope, receive, send)
        if scope["path"] == "/mcp":
            await send({"type": "http.response.start", "status": 401, "headers": [(b"www-authenticate", b"Bearer")]})
            return await send({"type": "http.response.body"})
        if scope["path"] == "/token":
            self.serial += 1
            self.valid.add(token := f"{base64.b64decode(credential).decode().partition(':')[2]}-{self.serial}")
            document = {"access_token": token, "token_type": "Bearer", "expires_in": 3600}
        elif "protected-resource" in scope["path"]:
            document = {"resource": f"{origin}/mcp", "authorization_servers": [origin]}
        else:
            document = {"issuer": origin, "token_endpoint": f"{origin}/token"}
        return await reply(send, 200, json.dumps(document).encode(), "application/json")


@pytest.fixture
def server():
    with serving(protected := Protected()) as protected.url:
        yield protected


async def whoami(registry, **who):
    async with registry.run(**who) as run:
        await add_tools(run, "hub")
        return (await run.tools.invoke("hub/whoami"))["token"]


async def test_each_tenant_has_its_own_oauth_client_which_renews_its_token(shared, server):
    issuer, key = f"http://{urlsplit(server.url).netloc}", Ref("credential:key")
    auth = providers.Factory(
        ClientCredentialsAuth, server.url, issuer=issuer, client_id="app", client_secret=key, scopes=[]
    )
    shared.stores.register("hub", http(server.url, auth=auth))
    async with shared:
        tokens = [await whoami(shared, tenant=tenant) for tenant in ("acme", "globex", "acme")]
        assert tokens == ["acme-key-123-1", "globex-key-456-2", "acme-key-123-1"]
        server.valid.clear()
        assert await whoami(shared, tenant="globex") == "globex-key-456-3"


async def test_each_user_has_its_own_auth_and_one_who_must_log_in_fails_alone(shared, server):
    def auth_for(config: RunConfig):
        return BearerAuth(f"{config.tenant}.{config.user}")

    server.valid |= {"acme.ann", "acme.bob"}
    shared.stores.register("hub", http(server.url, auth=Component(providers.Factory(auth_for), lifetime="run")))

    async def request(user):
        if user == "eve":
            with pytest.raises(AuthorizationRequiredError) as caught:
                await whoami(shared, tenant="acme", user=user)
            assert caught.value.challenge.server_url == server.url
        else:
            assert await whoami(shared, tenant="acme", user=user) == f"acme.{user}"

    async with shared, anyio.create_task_group() as tasks:
        for user in ["ann", "eve", "bob"] * 2:
            tasks.start_soon(request, user)


@pytest.mark.parametrize("tool", ["fail", "reject"])
async def test_an_auth_objects_token_is_in_no_error(registry, server, tool):
    server.valid.add("fetched-token")
    registry.stores.register("hub", http(server.url, auth=BearerAuth("fetched-token")))
    async with registry:
        await add_tools(registry, "hub")
        with pytest.raises(ToolFailed, match=r"\[redacted\]") as caught:
            await registry.tools.invoke(f"hub/{tool}")
    assert "fetched-token" not in "".join(traceback.format_exception(caught.value))


async def test_a_provider_that_gives_no_auth_opens_no_anonymous_session(registry, server):
    registry.stores.register("hub", http(server.url, auth=providers.Callable(lambda: None)))
    async with registry:
        with pytest.raises(InvalidDefinition, match="the auth of MCP server"):
            await add_tools(registry, "hub")


async def test_an_auth_object_that_crashes_costs_one_call(registry, server):
    class Flaky(httpx2.Auth):
        is_broken = False

        def auth_flow(self, request):
            if self.is_broken:
                raise KeyError("good")
            request.headers["Authorization"] = "Bearer good"
            yield request

    server.valid.add("good")
    registry.stores.register("hub", http(server.url, auth=(auth := Flaky())))
    async with registry:
        await add_tools(registry, "hub")
        auth.is_broken = True
        with pytest.raises(ServerUnavailable):
            await registry.tools.invoke("hub/search")
        auth.is_broken = False
        assert await registry.tools.invoke("hub/search") == "found by good"
