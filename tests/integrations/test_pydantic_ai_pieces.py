"""In an adapted agent, a streamed answer is not held as its pieces, and nothing else about it differs."""

import re
import weakref

import pytest
from pydantic_ai import Agent
from pydantic_ai.models.function import FunctionModel

from agentroster.integrations.pydantic_ai import adapt
from tests.integrations.frameworks import FRAMEWORKS
from tests.integrations.providers import Reply, serving

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

WORDS = [f"wörd {number} " for number in range(150)]


def note(text: str) -> int:
    return len(text)


def script(request):
    calls = () if request.results else [("note", {"text": 'a "b"\n' * 100})]
    return Reply(WORDS, calls=calls, thoughts=WORDS, argument_piece=5)


async def adapted(registry, agent):
    registry.agents.register("desk", adapt(agent))
    async with registry.agents.stream("desk", "hi") as stream:
        return [event async for event in stream], stream.result


def told(events, result):
    parts = [message.parts for message in result.all_messages()]
    return re.sub(r"datetime\.datetime\(.*?\)", "", repr((events, parts))), result.usage


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
async def test_the_events_and_the_result_are_those_of_the_bare_agent(registry, provider):
    async def keep(ctx, stream):
        events.extend([event async for event in stream])

    with serving(script) as server:
        async with FRAMEWORKS["Pydantic AI"].model(server, provider, "any", "key") as model:
            agent, events = Agent(model, tools=[note]), []
            result = await agent.run("hi", event_stream_handler=keep)
            server.requests.clear()  # an answer's id is its number
            assert told(*await adapted(registry, agent)) == told(events, result)


async def test_few_pieces_are_alive_however_long_the_answer(registry):
    class Piece(str):
        pass

    async def speak(messages, info):
        made = []
        for _ in range(1000):
            made.append(weakref.ref(piece := Piece("word ")))
            yield piece
        alive.append(sum(each() is not None for each in made))

    alive = []
    registry.agents.register("desk", adapt(Agent(FunctionModel(stream_function=speak))))
    async with registry.agents.stream("desk", "hi") as stream:
        async for _ in stream:
            pass
    assert stream.result.output == "word " * 1000
    assert alive[0] < 200
