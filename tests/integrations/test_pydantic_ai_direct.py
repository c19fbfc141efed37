"""Requests that a tool sends with `pydantic_ai.direct`, or through a model itself."""

import asyncio
from datetime import timedelta

import pytest
from pydantic_ai import Agent, ModelRequest, RunContext
from pydantic_ai.direct import (
    model_request,
    model_request_batch,
    model_request_stream,
    model_request_stream_sync,
    model_request_sync,
)
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.batch import BatchRequest
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

from agentroster import ModelResolverPolicy
from agentroster.errors import NoModelAvailable
from agentroster.events import Usage
from agentroster.integrations.pydantic_ai import adapt
from agentroster.testing import EventRecorder

pytestmark = pytest.mark.anyio

MESSAGES = [ModelRequest.user_text_prompt("Sum it up.")]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def inner(registry):
    registry.models.register("inner", model := TestModel(custom_output_text="In short."))
    return model


@pytest.fixture
def billed(registry):
    billed = []

    @registry.middleware.register
    async def bill(call, next):
        result = await next(call)
        if call.id.kind == "model":
            billed.append((call.id.name, call.input.usage))
        return result

    return billed


def tool_that_asks(model, way):
    async def whole():
        return (await model_request(model, MESSAGES)).text

    async def streamed():
        async with model_request_stream(model, MESSAGES) as stream:
            async for _ in stream:
                pass
        return stream.get().text

    def sync():
        with asyncio.Runner():  # or Pydantic AI makes the thread a loop, and never closes it
            return model_request_sync(model, MESSAGES).text

    def sync_streamed():
        with asyncio.Runner(), model_request_stream_sync(model, MESSAGES) as stream:
            list(stream)
            return stream.response.text

    async def batch():
        requests = [BatchRequest(custom_id=name, messages=MESSAGES) for name in "ab"]
        return (await model_request_batch(model, requests, poll_interval=timedelta(milliseconds=1)))[0].text

    async def method():
        return (await model.request(MESSAGES, None, ModelRequestParameters())).text

    async def streaming_method():
        async with model.request_stream(MESSAGES, None, ModelRequestParameters()) as stream:
            async for _ in stream:
                pass
        return stream.get().text

    tools = whole, streamed, sync, sync_streamed, batch, method, streaming_method
    return {each.__name__: each for each in tools}[way]


def serve(registry, tool):
    registry.models.register("outer", outer := TestModel())
    registry.agents.register("a", adapt(Agent(outer, tools=[tool])))


every_way = pytest.mark.parametrize(
    "way", ["whole", "streamed", "sync", "sync_streamed", "batch", "method", "streaming_method"]
)


@every_way
async def test_a_direct_request_is_billed_and_counted(registry, inner, billed, way):
    serve(registry, tool_that_asks(inner, way))
    with EventRecorder(registry) as recorder:
        assert "In short." in (await registry.agents.invoke("a", "hi")).output
    assert [name for name, _ in billed] == ["outer", "inner", "outer"]
    usage = billed[1][1]
    assert usage.tokens["output_tokens"] > 0 and usage.estimated == (way == "batch")
    assert Usage(recorder.events).total.tokens["input_tokens"] == sum(each.tokens["input_tokens"] for _, each in billed)


@every_way
async def test_a_denied_model_is_never_asked(registry, inner, way):
    serve(registry, tool_that_asks(inner, way))
    async with registry.run(model_policy=ModelResolverPolicy(denied_models=["inner"])):
        with pytest.raises(NoModelAvailable):
            await registry.agents.invoke("a", "hi")
    assert inner.last_model_request_parameters is None


async def test_a_class_of_model_that_is_defined_later_is_billed_once(registry, billed):
    class Later(TestModel):
        async def request(self, *args):
            return await super().request(*args)

    registry.models.register("later", model := Later())
    serve(registry, tool_that_asks(model, "method"))
    await registry.agents.invoke("a", "hi")
    assert [name for name, _ in billed] == ["outer", "later", "outer"]


async def test_a_request_to_the_agents_own_model_is_billed_once(registry, billed):
    async def again(ctx: RunContext):
        return (await model_request(ctx.model, MESSAGES)).text

    serve(registry, again)
    await registry.agents.invoke("a", "hi")
    assert [name for name, _ in billed] == ["outer"] * 3


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_model_that_hands_its_request_on_is_billed_once(registry, inner, billed, streamed):
    async def reply(messages, info):
        return await model_request(inner, messages)

    async def stream(messages, info):
        yield (await reply(messages, info)).text

    registry.agents.register("a", adapt(Agent(FunctionModel(reply, stream_function=stream))))
    if streamed:
        async with registry.agents.stream("a", "hi") as answer:
            assert [text async for text in answer.text()] == ["In short."]
    else:
        assert (await registry.agents.invoke("a", "hi")).output == "In short."
    assert len(billed) == 1


@pytest.mark.parametrize("way", ["whole", "batch", "method", "streaming_method"])
async def test_outside_an_agent_nothing_changes(registry, inner, billed, way):
    async with registry.run(model_policy=ModelResolverPolicy(allowed_models=[])):
        assert await tool_that_asks(inner, way)() == "In short."
    assert billed == []
