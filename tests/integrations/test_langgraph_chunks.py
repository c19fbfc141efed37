"""Inside an adapted graph, a streamed answer is not held as its chunks, and nothing else about it differs."""

import asyncio
import random
import weakref
from functools import partial
from uuid import UUID

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGenerationChunk

from agentroster.integrations.langgraph import adapt
from tests.integrations.lang import claude, gpt, graph_of, listen
from tests.integrations.providers import Reply, Tokens, serving

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

WORDS = [f"wörd {number} " for number in range(100)]
REPLIES = {
    "text": Reply(WORDS),
    "blocks": Reply(WORDS, thoughts=WORDS[:40], usage=Tokens(searches=2)),
    "calls": Reply(calls=[("note", {"text": 'a "b"\n' * 30, "at": [1.5, None]})] * 2, argument_piece=5),
    "failure": Reply(WORDS, then="fail"),
}
MODELS = {
    "openai": gpt,
    "openai, v1": partial(gpt, output_version="v1", use_responses_api=False),
    "anthropic": claude,
    "anthropic, v1": partial(claude, output_version="v1"),
}


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


def note(text: str):
    """Write it down."""


async def ainvoke(model, config):
    return await model.ainvoke("hi", config, stream=True)


async def astream(model, config):
    return [chunk async for chunk in model.astream("hi", config)]


async def invoke(model, config):
    return await asyncio.to_thread(model.invoke, "hi", config, stream=True)


async def stream(model, config):
    return await asyncio.to_thread(lambda: list(model.stream("hi", config)))


WAYS = [ainvoke, astream, invoke, stream]


class Keeper(BaseCallbackHandler):
    """Keeps the very objects that it is given, so that a later change to one would show."""

    run_inline = True

    def __init__(self):
        self.heard = []

    def on_llm_new_token(self, token, *, chunk, **kwargs):
        self.heard.append((token, chunk))

    def on_llm_end(self, response, **kwargs):
        self.heard.append(response.generations)

    def on_llm_error(self, error, *, response, **kwargs):
        self.heard.append(response.generations[0] if len(response.generations) > 1 else None)


async def outcome(way, model):
    """The result or the error, and all that a callback has heard."""
    keeper = Keeper()
    try:
        result = await way(model, {"callbacks": [keeper], "run_id": UUID(int=1)})
    except Exception as error:
        result = repr(error)
    return result, keeper.heard


async def in_a_node(registry, work):
    async def node(state):
        return {"result": await work()}

    registry.graphs.register("flow", adapt(graph_of(node, dict)))
    return (await registry.graphs.invoke("flow", {}))["result"]


@pytest.mark.parametrize("reply", REPLIES)
@pytest.mark.parametrize("client", MODELS)
@pytest.mark.parametrize("way", [ainvoke, stream])
async def test_the_answer_and_the_callbacks_are_those_of_the_bare_model(registry, server, way, client, reply):
    async def ask():
        server.requests.clear()  # an answer's id is its number
        return await outcome(way, model)

    server.script, model = lambda request: REPLIES[reply], MODELS[client](server).bind_tools([note])
    bare = await ask()
    assert len(bare[1]) > 100
    assert await in_a_node(registry, ask) == bare


@pytest.mark.parametrize("client", MODELS)
async def test_the_streams_items_and_usage_are_whole(registry, server, client):
    async def node(state):
        return {"messages": [await model.ainvoke("hi")]}

    server.script, model = lambda request: REPLIES["text"], MODELS[client](server)
    events = listen(registry, "model.completed")
    registry.graphs.register("flow", adapt(graph_of(node)))
    async with registry.graphs.stream("flow", {"messages": []}) as items:
        chunks = [chunk async for chunk, _ in items]
    assert [chunk.text for chunk in chunks if chunk.text] == WORDS
    assert items.result["messages"][0].text == "".join(WORDS)
    usage = events[0].payload["usage"]
    assert (usage["input_tokens"], usage["output_tokens"], events[0].payload["estimated"]) == (1000, 200, False)


class Scripted(BaseChatModel):
    script: object
    _llm_type = "scripted"

    def _generate(self, *args, **kwargs):
        raise NotImplementedError

    def _stream(self, *args, **kwargs):
        return (ChatGenerationChunk(message=message) for message in self.script())

    async def _astream(self, *args, **kwargs):
        for chunk in self._stream():
            yield chunk


async def batch(model, config):
    return await model.agenerate([[HumanMessage("a")], [HumanMessage("b")]], stream=True)


@pytest.mark.parametrize("way", [*WAYS, batch])
@pytest.mark.parametrize(
    "piece",
    [
        {"content": "word"},
        {"content": [{"type": "text", "text": "word", "index": 0}]},
        {"content": "", "tool_call_chunks": [{"index": 0, "args": " "}]},
    ],
)
async def test_few_chunks_are_alive_however_long_the_answer(registry, way, piece):
    def script():
        made = []
        for _ in range(400):
            made.append(weakref.ref(message := AIMessageChunk(**piece)))
            yield message
        alive.append(sum(each() is not None for each in made))

    async def without_keeping():
        if way is astream:
            async for _ in model.astream("hi"):
                pass
        elif way is stream:
            await asyncio.to_thread(lambda: all(True for _ in model.stream("hi")))
        else:
            await way(model, {})

    alive, model = [], Scripted(script=script)
    await in_a_node(registry, without_keeping)
    assert 0 < max(alive) < 40
    await without_keeping()
    assert alive[-1] == 400  # outside an adapted graph nothing changes


def random_chunks(seed):
    """Also what no provider should send: mixed content, an early last chunk, and metadata that cannot be added."""
    pick = random.Random(seed)
    common = [
        {"content": "a"},
        {"content": ""},
        {"content": [{"type": "text", "text": "b", "index": 0}]},
        {"content": [{"type": "reasoning", "reasoning": "c", "index": 1}]},
        {"content": ["d"], "additional_kwargs": {"reasoning_content": "e", "count": 1}},
        {"content": "", "tool_call_chunks": [{"index": 0, "args": " "}]},
    ]
    rare = [
        {"content": "", "tool_call_chunks": [{"index": 0, "id": "call", "name": "note", "args": '{"a": '}]},
        {"content": "", "tool_call_chunks": [{"index": 0, "args": "1}"}]},
        {"content": "", "tool_calls": [{"id": "whole", "name": "note", "args": {"b": 2}}]},
        {"content": "", "usage_metadata": {"input_tokens": 3, "output_tokens": 1, "total_tokens": 4}},
        {"content": "", "id": "from the provider", "response_metadata": {"finish_reason": "stop"}},
        {"content": "", "chunk_position": "last"},
        {"content": "", "additional_kwargs": {"count": "one"}},
    ]
    common, rare = pick.sample(common, 3), pick.sample(rare, 4)
    return [AIMessageChunk(**pick.choice(rare if pick.random() < 0.05 else common)) for _ in range(100)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("output_version", ["v0", "v1"])
async def test_any_chunks_add_up_as_in_the_bare_model(registry, way, output_version):
    async def ask():
        scripts = [partial(random_chunks, seed) for seed in range(12)]
        return [await outcome(way, Scripted(script=script, output_version=output_version)) for script in scripts]

    assert await in_a_node(registry, ask) == await ask()
