"""An app's own callback handlers hear of an adapted graph what they hear of a bare one."""

import asyncio
import threading

import pytest
from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.runnables import RunnableLambda

from agentroster.integrations.langgraph import adapt, scoped_tools
from tests.integrations.lang import graph_of

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


async def node(state):
    return {}


async def test_inline_handlers_come_first_and_a_sync_one_that_is_not_inline_gets_a_thread(registry):
    heard = []

    class Handler(BaseCallbackHandler):
        def __init__(self, run_inline):
            self.run_inline = run_inline

        def on_chain_end(self, *args, **kwargs):
            heard.append((self.run_inline, threading.current_thread() is loops_thread))

    loops_thread = threading.current_thread()
    graph = graph_of(node, dict).with_config(callbacks=[Handler(False), Handler(True)])
    registry.graphs.register("flow", adapt(graph))
    async with registry.run():
        await registry.graphs.invoke("flow", {})
    assert heard == [(True, True), (False, False)] * 2


async def test_a_cancellation_does_not_cut_short_a_handler_that_waits(registry):
    has_begun, may_end, has_ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

    class Slow(AsyncCallbackHandler):
        run_inline = True

        async def on_chain_end(self, *args, **kwargs):
            has_begun.set()
            await may_end.wait()
            has_ended.set()

    registry.graphs.register("flow", adapt(graph_of(node, dict).with_config(callbacks=[Slow()])))
    async with registry.run():
        task = asyncio.create_task(registry.graphs.invoke("flow", {}))
        await has_begun.wait()
        task.cancel()
        await asyncio.wait([task])
    may_end.set()
    await asyncio.wait_for(has_ended.wait(), 60)


async def test_a_registered_function_is_heard_as_a_tool_with_its_inner_steps_and_its_error(registry):
    heard = []

    class Handler(BaseCallbackHandler):
        run_inline = True

        def on_tool_start(self, serialized, text, *, run_id, inputs, tags, tool_call_id, **kwargs):
            self.tool_run = run_id
            heard.append((serialized["name"], inputs, tags, tool_call_id))

        def on_chain_start(self, *args, parent_run_id, **kwargs):
            heard.append(parent_run_id == self.tool_run)

        def on_tool_end(self, output, **kwargs):
            heard.append(output.content)

        def on_tool_error(self, error, **kwargs):
            heard.append(type(error))

    @registry.tools.register
    async def invert(number: int) -> float:
        return 1 / await RunnableLambda(abs).ainvoke(number)

    async with registry.run():
        [tool] = await scoped_tools(registry)
        call, config = {"type": "tool_call", "name": "invert", "id": "7"}, {"callbacks": [Handler()], "tags": ["sum"]}
        await tool.ainvoke(call | {"args": {"number": 2}}, config)
        with pytest.raises(ZeroDivisionError):
            await tool.ainvoke(call | {"args": {"number": 0}}, config)
    assert heard[:3] == [("invert", {"number": 2}, ["sum"], "7"), True, "0.5"]
    assert heard[3:] == [("invert", {"number": 0}, ["sum"], "7"), True, ZeroDivisionError]
