"""Calls whose answer is lost, calls that never ran, and servers that stop answering."""

import json
import sys
from contextlib import asynccontextmanager

import anyio
import pytest

from agentroster import Registry
from agentroster.errors import TypeMismatch
from agentroster.integrations.mcp import (
    ServerUnavailable,
    ToolFailed,
    add_tools,
    create_server,
    http,
    stdio,
    transports,
)
from tests.integrations.mcp_http import serving
from tests.integrations.mcp_kit import TINY, Gateway, answer, is_running, reply, until, web

pytestmark = pytest.mark.anyio
once = pytest.mark.parametrize("anyio_backend", ["asyncio"])
both_protocols = pytest.mark.parametrize("older", [False, True])


@asynccontextmanager
async def session_with(app, **options):
    with serving(app) as url:
        async with Registry() as registry:
            registry.stores.register("hub", http(url, **options))
            yield await registry.stores.aget("hub")


async def discard(message):
    pass


def losing(*response):
    async def rule(message, headers, forward, send):
        await forward(discard)
        await reply(send, *response)

    return rule


def error(code, message):
    return json.dumps({"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": message}}).encode()


@once
@both_protocols
async def test_a_call_whose_answer_was_lost_is_not_a_failed_tool_and_is_not_repeated(older):
    responses = [
        *[(status,) for status in (202, 400, 408, 413, 429, 500, 502, 504, 524)],
        (500, error(-32603, "upstream reset"), "application/json"),
        (200, error(-32001, "Request timed out"), "application/json"),
        (200, error(-32000, "Connection closed"), "application/json"),
        (200, b"<html>Please log in</html>", "text/html"),
        (200, b'{"jsonrpc": "2.0", "id"', "application/json"),
        (200, b'event: message\ndata: {"jsonrpc"', "text/event-stream"),
        (200, b'event: message\ndata: {"jsonrpc"\n\n', "text/event-stream"),
    ]
    calls = []
    gateway = Gateway(web(calls=calls), older=older)
    async with session_with(gateway) as session:
        for count, response in enumerate(responses, 1):
            gateway.rules["tools/call"] = losing(*response)
            with pytest.raises(ServerUnavailable):
                await session.call_tool("search")
            assert len(calls) == count, response
        gateway.rules["tools/call"] = answer(lambda params: {"result": {"content": [{"type": "hologram"}]}})
        with pytest.raises(ServerUnavailable, match="no usable answer"):
            await session.call_tool("search")
    assert gateway.seen.count("initialize") == older  # the healthy session was kept throughout


@once
@pytest.mark.parametrize("code", [-32000, -32600, -32602, -32603])
async def test_the_servers_own_error_is_a_failed_tool(code):
    gateway = Gateway(web())
    gateway.rules["tools/call"] = answer(lambda params: {"error": {"code": code, "message": "No such invoice"}})
    async with session_with(gateway) as session:
        with pytest.raises(ToolFailed, match="No such invoice"):
            await session.call_tool("search")


@once
async def test_arguments_without_a_json_form_are_the_callers_fault():
    async with session_with(web()) as session:
        with pytest.raises(TypeMismatch, match="no JSON form"):
            await session.call_tool("search", {"a": object()})


@once
async def test_a_large_result_arrives_and_an_oversized_one_is_lost(monkeypatch):
    async with session_with(Gateway(web(sse=True), older=True)) as session:
        assert len(await session.call_tool("large", {"size": 5_000_000})) == 5_000_000
    monkeypatch.setattr(transports, "MAX_EVENT_BYTES", 10_000)
    async with session_with(Gateway(web(sse=True), older=True)) as session:
        with pytest.raises(ServerUnavailable, match="was lost"):
            await session.call_tool("large", {"size": 20_000})


@pytest.mark.parametrize("status", [404, 400])
async def test_calls_in_a_forgotten_session_are_sent_again_and_run_once(status):
    calls, sessions = [], []
    gateway = Gateway(web(calls=calls), older=True)

    async def forget_the_first(message, headers, forward, send):
        sessions.append(headers[b"mcp-session-id"])
        await (reply(send, status) if sessions[-1] == sessions[0] else forward())

    gateway.rules |= {"tools/call": forget_the_first, "ping": forget_the_first}
    async with session_with(gateway) as session, anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(session.call_tool, "search")
    assert (len(calls), len(set(sessions))) == (5, 2)


@once
async def test_a_restarted_server_costs_no_call(registry):
    async with registry:
        with serving(Gateway(web(), older=True)) as url:
            registry.stores.register("hub", http(url))
            await add_tools(registry, "hub")
        with serving(Gateway(web(), older=True), int(url.split(":")[2].removesuffix("/mcp"))):
            assert await registry.tools.invoke("hub/add", {"a": 1, "b": 1}) == 2


@once
async def test_a_server_that_forgets_every_session_is_not_asked_for_ever():
    gateway = Gateway(web(), older=True)
    gateway.rules["tools/call"] = lambda message, headers, forward, send: reply(send, 404)
    async with session_with(gateway) as session:
        with pytest.raises(ServerUnavailable, match="forgotten"):
            await session.call_tool("search")
    assert gateway.seen.count("tools/call") == 2


@once
@both_protocols
async def test_one_slow_call_costs_a_healthy_server_neither_its_session_nor_another_call(older):
    gateway, timed_out, results = Gateway(web(), older=older), [], []

    async def hold_back(message, headers, forward, send):
        if message["params"]["name"] == "add":
            await until(lambda: timed_out)
        await forward()

    async def overlap():
        await anyio.sleep(0.9)
        results.append(await session.call_tool("add", {"a": 1, "b": 2}))

    gateway.rules["tools/call"] = hold_back
    async with session_with(gateway, timeout=1) as session:
        await session.list_tools()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(overlap)
            with pytest.raises(ServerUnavailable, match="did not answer"):
                await session.call_tool("hang")
            timed_out.append(True)
        await session.call_tool("search")
    assert results == [3]
    assert gateway.seen.count("server/discover") + gateway.seen.count("ping") == 2  # one to connect, and one probe


@pytest.mark.parametrize("gives_up", ["the timeout", "the caller"])
async def test_a_session_that_has_stopped_answering_is_replaced(gives_up):
    gateway, wedged = Gateway(web(), older=True), []

    async def wedge_the_first(message, headers, forward, send):
        wedged.append(headers[b"mcp-session-id"])
        await (anyio.sleep_forever() if wedged[-1] == wedged[0] else forward())

    async def end(message, headers, forward, send):
        await reply(send, 200)

    gateway.rules |= {"tools/call": wedge_the_first, "ping": wedge_the_first, "DELETE": end}
    async with session_with(gateway, timeout=0.5) as session:
        await session.list_tools()
        if gives_up == "the timeout":
            with pytest.raises(ServerUnavailable, match="did not answer"):
                await session.call_tool("search")
        else:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(session.call_tool, "search")
                await until(lambda: wedged)
                tasks.cancel_scope.cancel()
            await until(lambda: "DELETE" in gateway.seen)
        assert await session.call_tool("add", {"a": 1, "b": 2}) == 3


@once
async def test_a_child_that_has_stopped_answering_is_replaced_for_every_tenant(shared):
    shared.stores.register("hub", stdio(sys.executable, "-S", TINY, timeout=1, shared_by="app"))

    async def call(tenant, tool):
        async with shared.run(tenant=tenant):
            return int(await shared.tools.invoke(tool))

    async with shared:
        await add_tools(shared, "hub")
        first = await call("globex", "hub/pid")
        with pytest.raises(ServerUnavailable, match="did not answer"):
            await call("acme", "hub/wedge")
        assert await call("globex", "hub/pid") != first
    assert not is_running(first)


@once
async def test_a_served_tool_whose_own_answer_was_lost_is_not_reported_as_failed(registry):
    @registry.tools.register
    def pay() -> None:
        raise ServerUnavailable("lost, with details that are not for the client")

    async with session_with(create_server(registry).http_app()) as session:
        with pytest.raises(ServerUnavailable, match=r"before the tool pay answered\. It may have run$"):
            await session.call_tool("pay")
