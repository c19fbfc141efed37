import json
import os
import signal
import socket
import subprocess
import sys
import traceback
from urllib.parse import urlsplit

import anyio
import pytest
from pydantic import ValidationError

from agentroster import Component, Ref, Registry, RegistryContainer, Required, Tenant
from agentroster.adapters import offered_tools
from agentroster.errors import (
    ComponentNotFound,
    DuplicateComponent,
    InvalidDefinition,
    MissingDependency,
    ScopeClosed,
    ScopeError,
)
from agentroster.integrations.mcp import (
    ServerUnavailable,
    ToolFailed,
    add_tools,
    create_server,
    http,
    limit_idle,
    manifest_tools,
    stdio,
)
from agentroster.sources import AgentFolder
from tests.integrations import mcp_server
from tests.integrations.mcp_http import serving
from tests.integrations.mcp_kit import SCRIPT, child, is_running, until, web

pytestmark = pytest.mark.anyio
once = pytest.mark.parametrize("anyio_backend", ["asyncio"])  # for tests that start several processes

KEY = Ref("credential:key")


@pytest.fixture(scope="module")
def url():
    with serving(web()) as url:
        yield url


async def test_every_page_of_tools_becomes_components(registry, url):
    registry.stores.register("hub", http(url))
    async with registry:
        assert await add_tools(registry, "hub") == [f"hub/{name}" for name in mcp_server.NAMES]
        metadata = registry.tools.describe("hub/add").metadata
        assert (metadata.description, metadata.schema["properties"]) == ("Does add.", mcp_server.ADD["properties"])
        assert await registry.tools.invoke("hub/add", {"a": 1, "b": 2}) == 3
        assert await registry.tools.invoke("hub/picture") == [
            {"type": "image", "data": "AAAA", "mimeType": "image/png"}
        ]
        with pytest.raises(ValidationError, match="'b' is a required property"):
            await registry.tools.invoke("hub/add", {"a": 1})


async def test_a_list_that_never_ends_is_refused(registry):
    with serving(web(endless=True)) as url:
        registry.stores.register("hub", http(url))
        async with registry:
            with pytest.raises(ServerUnavailable, match="pages do not end"):
                await add_tools(registry, "hub")
            assert registry.tools.list() == []


async def test_a_clash_adds_no_tool(registry, url):
    registry.stores.register("hub", http(url))
    registry.tools.register("hub/search", print)
    async with registry:
        with pytest.raises(DuplicateComponent):
            await add_tools(registry, "hub")
        assert len(registry.tools.list()) == 1


@once
async def test_odd_and_colliding_names_map_back(registry):
    names = ["get-user", "get_user", "Get.User", "a/b", "a b", "x@1", "größe", "n" * 200, "n" * 201, "tool:x"]
    with serving(web(names)) as url, serving(web(names[::-1])) as backwards:
        registry.stores.register("hub", http(url))
        other = Registry()
        other.stores.register("hub", http(backwards))
        async with registry, other:
            refs = await add_tools(registry, "hub")
            assert [await registry.tools.invoke(ref) for ref in refs] == names
            assert refs[1] == "hub/get_user"
            assert await add_tools(other, "hub") == refs[::-1]


@once
@pytest.mark.parametrize("layer", ["app", "run", "manifest"])
async def test_a_denied_name_covers_the_tools_that_were_renamed_from_it(layer):
    names, calls = ["get_user", "Get-User", "wipe all", "files/drop", "pay@2", "find one"], []
    deny = {"tools": ["hub/get-user", "hub/wipe_all", "hub/files/*", "hub/pay"]}
    registry = Registry(tenants={"acme": Tenant(deny=deny), "globex": Tenant()})

    async def reach(tenant):
        """The server's names for what the tenant is offered, and for what it can call."""
        async with registry.run(tenant=tenant) as run, manifest_tools(run, servers if layer == "manifest" else {}):
            if layer == "run":
                await add_tools(run, "hub")
            for tool in run.tools.list():
                await run.tools.invoke(tool.id)
            offered = [run.tools.describe(tool.ref) for tool in (await offered_tools(run)).values()]
        called, calls[:] = {name for name, _ in calls}, []
        return {tool.metadata.display_name for tool in offered}, called

    with serving(web(names, calls=calls)) as url:
        servers = {"hub": {"url": url}}
        registry.stores.register("hub", http(url))
        async with registry:
            if layer == "app":
                await add_tools(registry, "hub")
            assert await reach("acme") == ({"find one"}, {"find one"})
            assert await reach("globex") == (set(names), set(names))


@once
async def test_an_allowed_name_admits_only_the_tool_that_has_it(registry):
    with serving(web(["get_user", "Get-User"])) as url:
        registry.stores.register("hub", http(url))
        async with registry, registry.run(allow={"tools": ["hub/get_user"]}) as run:
            assert await add_tools(run, "hub") == ["hub/get_user"]


async def test_no_call_carries_another_tenants_token(shared, url):
    shared.stores.register("hub", http(url, token=KEY))
    seen, sessions = [], set()

    async def request(tenant):
        async with shared.run(tenant=tenant):
            seen.append((tenant, (await shared.tools.invoke("hub/whoami"))["token"]))
            sessions.add(await shared.stores.aget("hub"))

    async with shared:
        async with shared.run(tenant="globex") as run:
            await add_tools(shared.root, "hub", via=run)
        async with anyio.create_task_group() as tasks:
            for tenant in ["acme", "globex"] * 10:
                tasks.start_soon(request, tenant)
    assert sorted(seen) == [("acme", "acme-key-123")] * 10 + [("globex", "globex-key-456")] * 10
    assert len(sessions) == 2


async def test_a_runs_token_gives_a_session_that_ends_with_the_run(shared, url):
    shared.stores.register("hub", http(url, token=KEY))
    async with shared:
        async with shared.run(tenant="acme", credentials={"key": "alice-key"}) as run:
            session = await run.stores.aget("hub")
            assert (await session.call_tool("whoami"))["token"] == "alice-key"
        with pytest.raises(ScopeClosed):
            await session.call_tool("whoami")


async def test_one_tenants_list_does_not_reach_another(shared, url):
    shared.credentials.register("key", Required())
    shared.stores.register("hub", http(url, token=KEY))
    async with shared:
        async with shared.run(tenant="acme") as run:
            with pytest.raises(ScopeError, match="ambiguous"):
                await add_tools(shared, "hub")
            with pytest.raises(MissingDependency):
                await add_tools(shared.root, "hub")
            assert "hub/audit" in await add_tools(run, "hub")
        async with shared.run(tenant="globex") as run:
            assert run.tools.list() == []
            assert "hub/audit" not in await add_tools(run, "hub")


async def test_tools_added_to_a_run_obey_its_tenants_filters(url):
    registry = Registry(tenants={"acme": Tenant(deny={"tools": ["hub/die", "old_search"]})})
    registry.stores.register("hub", http(url))
    registry.tools.alias("old_search", "hub/search", reason="moved")
    async with registry, registry.run(tenant="acme", allow={"tools": ["hub/add", "hub/die", "hub/search"]}) as run:
        assert await add_tools(run, "hub") == ["hub/add"]
        assert "hub/die" not in run.tools


async def test_a_fake_keeps_the_schema_and_starts_no_server(registry, url):
    registry.stores.register("hub", http(url))
    async with registry:
        await add_tools(registry, "hub")
        registry.stores.register("hub", stdio("./no-such-program"), replace=True)
        with registry.override(tools={"hub/add": lambda a, b: "faked"}):
            assert await registry.tools.invoke("hub/add", {"a": 1, "b": 2}) == "faked"
            with pytest.raises(ValidationError):
                await registry.tools.invoke("hub/add", {"a": "one", "b": 2})
        with pytest.raises(ServerUnavailable, match=r'"hub" could not be reached.*No such file'):
            await registry.tools.invoke("hub/add", {"a": 1, "b": 2})


async def test_a_killed_child_fails_the_call_and_the_next_reconnects(registry, tmp_path):
    registry.stores.register("hub", child())
    async with registry:
        await add_tools(registry, "hub")
        first = (await registry.tools.invoke("hub/whoami"))["pid"]
        with pytest.raises(ServerUnavailable, match="\"hub\" was lost during the call of 'die'"):
            await registry.tools.invoke("hub/die", {"log": str(tmp_path / "log")})
        second = (await registry.tools.invoke("hub/whoami"))["pid"]
    assert first != second
    assert (tmp_path / "log").read_text() == "called\n"
    assert not is_running(first) and not is_running(second)


@once
async def test_a_child_killed_between_calls_costs_no_call(registry):
    registry.stores.register("hub", child())
    async with registry:
        session = await registry.stores.aget("hub")
        first = (await session.call_tool("whoami"))["pid"]
        os.kill(first, signal.SIGKILL)
        await until(lambda: not is_running(first))
        for _ in range(20):  # the loop takes several turns to read the end of the pipe, with no task awake meanwhile
            await anyio.sleep(0.001)
            await anyio.wait_all_tasks_blocked()
        assert (await session.call_tool("whoami"))["pid"] != first


async def test_an_http_server_that_goes_away_fails_the_call_and_the_next_reconnects(registry):
    async with registry:
        with serving(web()) as url:
            registry.stores.register("hub", http(url))
            await add_tools(registry, "hub")
        with pytest.raises(ServerUnavailable, match="could not be reached"):
            await registry.tools.invoke("hub/search")
        with serving(web(), urlsplit(url).port):
            assert await registry.tools.invoke("hub/add", {"a": 1, "b": 1}) == 2


@once
async def test_an_http_server_killed_during_a_call_fails_it(registry, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen([sys.executable, SCRIPT, str(listener.fileno())], pass_fds=[listener.fileno()])
        registry.stores.register("hub", http(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"))
    try:
        async with registry:
            await add_tools(registry, "hub")
            with pytest.raises(ServerUnavailable, match="was lost during the call of 'die'"):
                await registry.tools.invoke("hub/die", {"log": str(tmp_path / "log")})
    finally:
        process.kill()
        process.wait()


@once
async def test_a_rotated_key_opens_a_new_session_and_the_old_closes_after_its_last_run(shared, tenants):
    shared.stores.register("hub", child(TOKEN=KEY))

    async def whoami(run):
        return await (await run.stores.aget("hub")).call_tool("whoami")

    async with shared:
        async with shared.run(tenant="acme") as before:
            old = await whoami(before)
            tenants["acme"] = Tenant(credentials={"key": "acme-key-new"})
            shared.tenants.invalidate("acme")
            async with shared.run(tenant="acme", parent=None) as after:
                new = await whoami(after)
            assert (old["token"], new["token"]) == ("acme-key-123", "acme-key-new")
            assert await whoami(before) == old
        await until(lambda: not is_running(old["pid"]))
        assert is_running(new["pid"])
    assert not is_running(new["pid"])


async def test_a_reloaded_tenant_with_equal_settings_keeps_its_session(url):
    def load(id):
        return Tenant(credentials={"key": "k"}, stores={"hub": http(url, token=KEY, headers={"X-Team": "a"})})

    sessions = []
    async with Registry(tenants=load, max_age=0) as registry:
        for _ in range(2):
            async with registry.run(tenant="acme") as run:
                sessions.append(await run.stores.aget("hub"))
    assert sessions[0] is sessions[1]


async def test_a_child_gets_only_its_own_environment_and_ends_with_a_failing_run(registry, monkeypatch):
    monkeypatch.setenv("APP_SECRET", "not for children")
    registry.stores.register("hub", Component(child(MODE="test"), lifetime="run"))
    with pytest.raises(KeyError):
        async with registry.run() as run:
            await add_tools(run, "hub")
            environment = await run.tools.invoke("hub/environment")
            pid = (await run.tools.invoke("hub/whoami"))["pid"]
            raise KeyError
    assert environment["MODE"] == "test" and "APP_SECRET" not in environment
    assert not is_running(pid)


async def test_a_child_that_never_answers_ends_with_the_registry(registry, tmp_path):
    file = tmp_path / "pid"
    registry.stores.register("hub", stdio("sh", "-c", 'echo $$ > "$0"; while read line; do :; done', file))
    async with registry, anyio.create_task_group() as tasks:
        tasks.start_soon(add_tools, registry, "hub")
        while not (file.exists() and file.read_text()):
            await anyio.sleep(0.01)
        tasks.cancel_scope.cancel()
    assert not is_running(int(file.read_text()))


async def test_a_cancelled_call_leaves_the_session_usable(registry):
    calls = []
    with serving(web(calls=calls)) as url:
        registry.stores.register("hub", http(url))
        async with registry:
            await add_tools(registry, "hub")
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(registry.tools.invoke, "hub/hang")
                while not calls:
                    await anyio.sleep(0.01)
                tasks.cancel_scope.cancel()
            assert await registry.tools.invoke("hub/add", {"a": 1, "b": 2}) == 3


async def test_a_silent_server_times_out(registry):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        registry.stores.register("hub", http(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.05))
        async with registry:
            with pytest.raises(ServerUnavailable, match="could not be reached"):
                await add_tools(registry, "hub")


@pytest.mark.parametrize("tool", ["fail", "reject"])
async def test_a_token_that_the_server_echoes_is_in_no_error_or_event(registry, url, tool):
    source, events = http(url, token="literal-token"), []
    registry.stores.register("hub", source)
    registry.listeners.register("all", lambda event: events.append(event), content=True)
    async with registry:
        await add_tools(registry, "hub")
        with pytest.raises(ToolFailed, match=r"\[redacted\] (is over quota|has expired)") as caught:
            await registry.tools.invoke(f"hub/{tool}")
        shown = [source, await registry.stores.aget("hub"), registry.snapshot(), events]
    assert caught.value.__context__ is None
    assert "tool.failed" in [event.kind for event in events]
    assert "literal-token" not in repr(shown) + "".join(traceback.format_exception(caught.value))


@once
@pytest.mark.parametrize(("status", "meaning"), [(401, "refused access"), (502, "is out of service")])
async def test_a_refused_token_or_a_failing_gateway_says_so(registry, status, meaning):
    async def refuse(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": status})
            await send({"type": "http.response.body"})

    with serving(refuse) as url:
        registry.stores.register("hub", http(url, token="wrong"))
        async with registry:
            with pytest.raises(ServerUnavailable, match=f"{meaning} with HTTP {status}"):
                await add_tools(registry, "hub")


@pytest.mark.parametrize("token", [None, "", "hunter2\n", {"key": "hunter2"}])
async def test_an_unusable_token_is_refused_without_being_shown(registry, url, token):
    registry.credentials.register("key", token)
    registry.stores.register("hub", http(url, token=KEY))
    async with registry:
        with pytest.raises(InvalidDefinition, match='of MCP server "hub" must be') as caught:
            await add_tools(registry, "hub")
    assert "hunter2" not in str(caught.value)


@once
async def test_a_manifests_tools_last_for_the_block_and_its_sessions_longer(shared):
    env = {"TOKEN": {"credential": "key"}, "NAMES": json.dumps(["whoami"])}
    servers = {"my-hub": {"command": sys.executable, "args": [SCRIPT], "env": env}}
    shared.lock()
    seen = []
    async with shared:
        for tenant in ("acme", "globex", "acme"):
            async with shared.run(tenant=tenant):
                async with manifest_tools(shared, servers) as refs:
                    assert ("my_hub/audit" in refs) == (tenant == "acme")
                    seen.append(await shared.tools.invoke(refs[0]))
                assert shared.tools.list() == []
    assert [who["token"] for who in seen] == ["acme-key-123", "globex-key-456", "acme-key-123"]
    assert seen[0]["pid"] == seen[2]["pid"] != seen[1]["pid"]
    assert not any(is_running(who["pid"]) for who in seen)


async def test_a_manifests_tools_obey_the_filters(url):
    tenant = Tenant(credentials={"login": {"api_key": "k-123"}}, deny={"tools": ["hub/die", "off/*"]})
    servers = {
        "hub": {"url": url, "token": {"credential": "login", "field": "api_key"}},
        "off": {"command": "./no-such-program"},
        "unlisted": {"command": "./no-such-program"},
    }
    allow = {"tools": ["hub/die", "hub/search", "off/*"]}
    async with Registry(tenants={"acme": tenant}) as registry, registry.run(tenant="acme", allow=allow) as run:
        for each in (registry, run):
            async with manifest_tools(each, servers) as refs:
                assert refs == ["hub/search"]
                assert await each.tools.invoke("hub/search") == "found by k-123"
                with pytest.raises(ComponentNotFound):
                    await each.tools.invoke("hub/die")
            assert run.tools.list() == []


async def test_a_folders_agent_uses_its_manifests_servers(shared, url, tmp_path):
    def builder(manifest, registry):
        async def agent(input):
            async with manifest_tools(registry, manifest.mcp_servers):
                return await registry.tools.invoke("hub/search")

        return agent

    (tmp_path / "finder").mkdir()
    (tmp_path / "finder/agent.yaml").write_text(
        f"id: finder\nname: Finder\nmcp_servers:\n  hub:\n    url: {url}\n    token: {{credential: key}}\n"
    )
    assert not AgentFolder(shared, tmp_path, builder=builder, trusted=True).discover().problems
    async with shared:
        for tenant, key in {"acme": "acme-key-123", "globex": "globex-key-456"}.items():
            async with shared.run(tenant=tenant):
                assert await shared.agents.invoke("finder") == f"found by {key}"


async def test_a_manifests_servers_need_a_run_where_there_are_tenants(shared, url):
    with pytest.raises(ScopeError, match="outside any run"):
        await manifest_tools(shared, {"hub": {"url": url}}).__aenter__()


@once
@pytest.mark.parametrize(
    ("servers", "message"),
    [
        ({"hub": {}}, "mcp_servers.hub needs either a command or a url"),
        ({"hub": {"command": "x", "url": "y"}}, "either a command or a url"),
        ({"hub": {"command": "x", "headers": {}}}, "unknown key 'headers'. It takes: command, args, env"),
        ({"hub": {"command": "x", "env": ["A"]}}, "mcp_servers.hub.env must be a mapping"),
        ({"hub": {"command": "x", "env": {"A": {"credentials": "key"}}}}, "mcp_servers.hub.env.A must be text"),
        ({"hub": {"command": "x", "args": [{"credential": "a b"}]}}, "not a valid credential name"),
        ({"hub": {"command": "x", "args": [{"credential": "key", "field": "f"}]}}, "the field 'f'"),
        ({"hub": {"command": "x", "max_idle": "soon"}}, "max_idle must be a positive number"),
        ({"a b": {"command": "x"}}, "'a b' must be a name"),
        ({"a-b": {"command": "x"}, "a_b": {"command": "x"}}, "two servers"),
    ],
)
async def test_bad_settings_say_where(shared, servers, message):
    async with shared, shared.run(tenant="acme"):
        with pytest.raises(InvalidDefinition, match=message):
            await manifest_tools(shared, servers).__aenter__()


@once
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda registry: stdio("x", env=["A=1"]), "env must be a Mapping, not list"),
        (lambda registry: stdio("x", env={1: "a"}), "each name in env must be a str, not int"),
        (lambda registry: http("x", headers=[("A", "1")]), "headers must be a Mapping, not list"),
        (lambda registry: http("x", token="t", headers={b"A": "1"}), "each name in headers must be a str, not bytes"),
        (lambda registry: stdio("x", max_idle=0), "max_idle is a positive number"),
        (lambda registry: http("x", auth="token"), "auth must be a Auth, not str"),
        (lambda registry: http("x", token="t", auth=KEY), "only one of"),
        (lambda registry: limit_idle(registry, stdio=-1), "stdio is a number of connections"),
        (lambda registry: create_server("crm"), "registry must be a Registry, not str"),
        (lambda registry: create_server(RegistryContainer()), r"Pass its registry\(\)"),
        (lambda registry: create_server(registry, name=None), "name must be a str, not NoneType"),
        (lambda registry: add_tools(registry.tools, "hub"), "registry must be a Registry, not KindView"),
        (lambda registry: add_tools(registry, "hub", via="acme"), "via must be a Registry, not str"),
        (lambda registry: manifest_tools(None, {}).__aenter__(), "registry must be a Registry"),
        (lambda registry: manifest_tools(registry, ["hub"]).__aenter__(), "mcp_servers must be a mapping, not list"),
    ],
)
async def test_an_argument_of_the_wrong_type_is_named(registry, call, message):
    with pytest.raises(InvalidDefinition, match=message):
        await call(registry)


def test_importing_without_mcp_says_what_to_install():
    code = "import sys; sys.modules['mcp'] = None; import agentroster.integrations.mcp"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'install "agentroster[mcp]"' in result.stderr
