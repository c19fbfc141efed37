"""A server's list of tools: its pages, its bad entries, and its changes."""

import sys
from contextlib import asynccontextmanager

import pytest
from mcp import Client
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from pydantic import ValidationError

from agentroster import Ref
from agentroster.integrations.mcp import add_tools, create_server, following, http, manifest_tools, stdio
from tests.integrations.mcp_http import serving
from tests.integrations.mcp_kit import TINY, Gateway, answer, app_of, is_running, reply, until, web

pytestmark = pytest.mark.anyio
once = pytest.mark.parametrize("anyio_backend", ["asyncio"])

OBJECT = {"type": "object"}


def tool(name, schema=OBJECT, **more):
    return {"name": name, "inputSchema": schema, **more}


def names(registry):
    return {each.id.name for each in registry.tools.list()}


@asynccontextmanager
async def listing(registry, result_for):
    gateway = Gateway(web(), older=True)
    gateway.rules["tools/list"] = answer(result_for)
    with serving(gateway) as url:
        registry.stores.register("hub", http(url))
        async with registry:
            yield


def page(name, cursor):
    return {"result": {"tools": [tool(name)], "nextCursor": cursor}}


@once
@pytest.mark.parametrize(
    "pages",
    [
        {None: page("a", ""), "": page("b", None)},
        {None: page("a", "1"), "1": {"result": {"tools": [], "nextCursor": "2"}}, "2": page("b", None)},
        {None: page("a", "1"), "1": page("b", ""), "": page("a", "1")},
        {None: page("a", "1"), "1": page("b", ""), "": {"error": {"code": -32602, "message": "Invalid cursor"}}},
    ],
    ids=["an empty cursor", "an empty page", "an empty cursor that starts over", "an empty cursor that is refused"],
)
async def test_paging_goes_on_while_there_is_a_cursor(registry, pages):
    async with listing(registry, lambda params: pages[params.get("cursor")]):
        assert await add_tools(registry, "hub") == ["hub/a", "hub/b"]


@once
async def test_a_bad_tool_costs_only_itself_and_is_reported_once_by_name(registry, caplog):
    bad = {
        "scalar": {"type": "string"},
        "absent": None,
        "typo": {"type": "object", "properties": {"a": {"type": "str"}}},
        "pattern": {"type": "object", "properties": {"a": {"pattern": "("}}},
        "dangling": {"type": "object", "properties": {"a": {"$ref": "#/$defs/gone"}}},
    }
    letters = {"properties": {"a": {"pattern": r"^(?<word>\p{L}+)$"}}}
    tools = [tool("search", letters), tool("odd_output", outputSchema={"type": "array"}), 7]
    tools += [tool(name, schema) for name, schema in bad.items()]
    async with listing(registry, lambda params: {"result": {"tools": tools}}):
        for _ in range(2):
            assert await add_tools(registry, "hub") == ["hub/search", "hub/odd_output"]
        assert (await registry.stores.aget("hub")).skipped.keys() == {*bad, "(no name)"}
        assert await registry.tools.invoke("hub/search", {"a": "größe"}) == "found by "
        with pytest.raises(ValidationError):
            await registry.tools.invoke("hub/search", {"a": "1"})
    assert [caplog.text.count(f"the tool {name!r} of") for name in bad] == [1] * len(bad)


@once
async def test_a_bad_schema_of_our_own_costs_a_client_only_that_tool(registry, caplog):
    registry.tools.register("good", lambda: "ok")
    registry.tools.register("scalar", lambda: "ok", schema={"type": "string"})
    with serving(create_server(registry).http_app()) as url:
        async with Client(url) as client:
            assert [each.name for each in (await client.list_tools()).tools] == ["good"]
    assert "scalar is not offered" in caplog.text


async def test_a_second_call_applies_the_difference(registry):
    tools, events = [tool("same"), tool("edited"), tool("gone")], []
    async with listing(registry, lambda params: {"result": {"tools": tools}}):
        await add_tools(registry, "hub")
        registry.listeners.register("all", lambda event: events.append(event))
        tools[1:] = [tool("edited", description="New."), tool("new")]
        assert await add_tools(registry, "hub") == ["hub/same", "hub/edited", "hub/new"]
        assert names(registry) == {"same", "edited", "new"}
        assert registry.tools.describe("hub/edited").metadata.description == "New."
    changes = {
        (event.kind.removeprefix("registry.component_"), event.component.name)
        for event in events
        if event.kind.startswith("registry.component_") and event.component.kind == "tool"
    }
    assert changes == {("replaced", "edited"), ("registered", "new"), ("removed", "gone")}


@once
async def test_a_remote_list_is_read_again_and_undoes_nothing_that_the_app_did(registry, monkeypatch, caplog):
    monkeypatch.setattr(following, "POLL_SECONDS", 0.01)
    tools = [tool("removed"), tool("replaced")]
    async with listing(registry, lambda params: {"result": {"tools": tools}}):
        await add_tools(registry, "hub")
        registry.tools.remove("hub/removed")
        registry.tools.register("hub/replaced", lambda: "ours", replace=True)
        registry.tools.register("hub/taken", lambda: "ours")
        tools[:] = [tool(name, description="New.") for name in ("removed", "replaced", "taken", "new")]
        await until(lambda: "new" in names(registry))
        assert names(registry) == {"replaced", "taken", "new"}
        assert await add_tools(registry, "hub") == ["hub/removed", "hub/new"]
        assert [await registry.tools.invoke(ref) for ref in ("hub/replaced", "hub/taken")] == ["ours", "ours"]
    assert '"hub/taken", which is left out' in caplog.text


def growing(older):
    """The SDK's server, which announces a new tool in the way of either protocol."""
    server = MCPServer("growing")

    @server.tool()
    async def grow(name: str, context: Context) -> str:
        server.add_tool(lambda: name, name=name)
        await (context.session.send_tool_list_changed() if older else context.notify_tools_changed())
        return "grown"

    return Gateway(app_of(lambda: server), older=older)


@once  # under trio, the SDK warns of the streams that it leaves unfinished
@pytest.mark.parametrize("older", [False, True])
async def test_the_tools_follow_an_announced_change(registry, older):
    with serving(gateway := growing(older)) as url:
        registry.stores.register("hub", http(url))
        async with registry:
            await add_tools(registry, "hub")
            await until(lambda: "GET" in gateway.seen if older else gateway.seen.count("tools/list") == 2)
            await registry.tools.invoke("hub/grow", {"name": "leaf"})
            await until(lambda: "leaf" in names(registry))
            assert await registry.tools.invoke("hub/leaf") == "leaf"


async def test_a_call_that_adds_a_tool_returns_with_it_in_place(registry):
    async with registry, registry.run() as run:
        async with manifest_tools(run, {"hub": {"command": sys.executable, "args": ["-S", TINY]}}):
            await run.tools.invoke("hub/grow")
            assert "hub/grown" in run.tools
        assert run.tools.list() == []


@once
async def test_a_restarted_child_is_listed_again(registry):
    registry.stores.register("hub", stdio(sys.executable, "-S", TINY, max_idle=0.3))
    async with registry:
        await add_tools(registry, "hub")
        await registry.tools.invoke("hub/grow")
        assert "grown" in names(registry)
        first = int(await registry.tools.invoke("hub/pid"))
        await until(lambda: not is_running(first))
        await registry.tools.invoke("hub/pid")
        assert "grown" not in names(registry)


@once
@pytest.mark.parametrize("pinned_by", ["follow", "lock"])
async def test_a_list_can_be_pinned(registry, pinned_by):
    registry.stores.register("hub", stdio(sys.executable, "-S", TINY))
    async with registry:
        await add_tools(registry, "hub", follow=pinned_by != "follow")
        if pinned_by == "lock":
            registry.lock()
        await registry.tools.invoke("hub/grow")
        assert "grown" not in names(registry)


@once
async def test_a_change_in_one_tenants_session_reaches_no_other_and_obeys_its_filters(shared):
    shared.stores.register("hub", stdio(sys.executable, "-S", TINY, env={"KEY": Ref("credential:key")}))
    async with shared:
        async with shared.run(tenant="acme") as run:
            await add_tools(shared.root, "hub", via=run)
        async with (
            shared.run(tenant="globex") as globex,
            shared.run(tenant="acme", parent=None, deny={"tools": ["hub/grown"]}) as denied,
            shared.run(tenant="acme", parent=None) as acme,
        ):
            for run in (globex, denied, acme):
                await add_tools(run, "hub")
            await acme.tools.invoke("hub/grow")
            assert ["grown" in names(each) for each in (acme, denied, globex, shared.root)] == [True, *[False] * 3]


def by_key(gateway):
    """Each key sees one tool, of its own name. The key `revoked` works for one list only."""

    async def rule(message, headers, forward, send):
        key = headers[b"authorization"].decode().removeprefix("Bearer ")
        if key == "revoked" and gateway.seen.count("tools/list") > 1:
            await reply(send, 401)
        else:
            await answer(lambda params: {"result": {"tools": [tool(key)]}})(message, headers, forward, send)

    gateway.rules["tools/list"] = rule
    return gateway


@once
@pytest.mark.parametrize("closed_early", [False, True])
async def test_the_apps_list_is_followed_through_each_new_key(shared, caplog, closed_early):
    with serving(gateway := by_key(Gateway(web(), older=True))) as url:
        shared.credentials.register("hub", "first")
        shared.stores.register("hub", http(url, token=Ref("credential:hub")))
        async with shared:
            await add_tools(shared, "hub")
            for key in ("second", "third"):
                shared.credentials.register("hub", key, replace=True)
                await until(lambda key=key: f"hub/{key}" in shared.root.tools)
            assert not names(shared.root) & {"first", "second"}
            if closed_early:
                await shared.aclose()
    assert gateway.seen.count("initialize") == 3  # closing the registry is no reason for another session
    assert "following" not in caplog.text


@once
async def test_a_long_run_does_not_keep_the_apps_list_on_a_revoked_key(registry, monkeypatch):
    monkeypatch.setattr(following, "POLL_SECONDS", 0.01)
    with serving(by_key(Gateway(web(), older=True))) as url:
        registry.credentials.register("key", "revoked")
        registry.stores.register("hub", http(url, token=Ref("credential:key")))
        async with registry, registry.run():
            await add_tools(registry.root, "hub")
            registry.root.credentials.register("key", "fresh", replace=True)
            await until(lambda: names(registry) == {"fresh"})


@once
async def test_a_child_with_a_new_key_announces_its_changes(registry):
    registry.credentials.register("key", "first")
    registry.stores.register("hub", stdio(sys.executable, "-S", TINY, env={"KEY": Ref("credential:key")}))
    async with registry:
        await add_tools(registry, "hub")
        registry.credentials.register("key", "second", replace=True)
        await registry.tools.invoke("hub/grow")
        await until(lambda: "grown" in names(registry))
