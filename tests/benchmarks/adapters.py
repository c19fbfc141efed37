"""Each adapted agent beside the bare framework: `python -m tests.benchmarks.adapters [ROUNDS [FRAMEWORK ...]]`.

Both use OpenAI's real client against the loopback server, which answers at once from another process. So the figure is
this process's CPU time, and no wait for a model hides any of the adapter's work. In one turn the model calls a tool and
then answers. The adapted turn includes opening a tenant's run, choosing the model and offering the registry's tools.
"""

import asyncio
import gc
import itertools
import multiprocessing
import statistics
import sys
import time
import tracemalloc
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import agents
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import tool
from langgraph.config import get_stream_writer
from langgraph.prebuilt import ToolNode
from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers.openai import OpenAIProvider

from agentroster import AgentModelPolicy, Registry, Tenant
from agentroster.integrations.langgraph import adapt
from tests.benchmarks.timing import describe_machine
from tests.integrations.frameworks import FRAMEWORKS, loop_of
from tests.integrations.lang import graph_of
from tests.integrations.providers import Reply, serving


class Size(NamedTuple):
    prompt_words: int
    tools: int
    answer_words: int


SIZES = {"small": Size(10, 3, 20), "large": Size(40_000, 40, 500)}
LENGTHS = (500, 5000)
NETWORK = ("asyncio/selector_events.py", "/anyio/_backends/", "/h11/", "/httpcore", "/httpx", "openai/_streaming.py")
"""What is allocated there is the part of the response that has arrived and not been read, which depends on timing."""


def _serve(connection):
    def script(request):
        server.requests.clear()
        words = ["word "] * int(request.model)  # the model's name is the length of its answer
        return Reply(words, calls=() if request.results else [("tool_0", {"order": 7})])

    with serving(script) as server:
        connection.send(server.openai_url)
        connection.recv()


@contextmanager
def provider():
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=_serve, args=[theirs], daemon=True)
    process.start()
    try:
        yield SimpleNamespace(openai_url=ours.recv())
    finally:
        ours.send("stop")
        process.join()


def functions(count):
    def make(number):
        async def function(order: int, note: str = "") -> str:
            """Look an order up."""
            return f"order {order}"

        function.__name__ = f"tool_{number}"
        return function

    return [make(number) for number in range(count)]


def ignore(*args):
    pass


# Each gives the framework's own way to invoke and to stream the same agent.


def bare_pydantic_ai(model, tools):
    agent = Agent(model, tools=tools)

    async def stream(prompt, on_item=ignore):
        async with agent.run_stream_events(prompt) as events:
            async for _ in events:
                on_item()

    return agent.run, stream


def bare_graph(graph):
    async def stream(prompt, on_item=ignore):
        async for _ in graph.astream({"messages": prompt}, stream_mode="messages"):
            on_item()

    return lambda prompt: graph.ainvoke({"messages": prompt}), stream


def bare_langgraph(model, tools):
    tools = [tool(function) for function in tools]
    bound = model.bind_tools(tools)

    async def think(state):
        return {"messages": [await bound.ainvoke(state["messages"])]}

    return bare_graph(loop_of(think, ToolNode(tools)))


def bare_openai_agents(model, tools):
    agent = FRAMEWORKS["OpenAI Agents"].sdk_agent(tools, model=model)

    async def stream(prompt, on_item=ignore):
        async for _ in agents.Runner.run_streamed(agent, prompt).stream_events():
            on_item()

    return lambda prompt: agents.Runner.run(agent, prompt), stream


BARE = {
    "Pydantic AI": bare_pydantic_ai,
    "LangChain": lambda model, tools: bare_graph(create_agent(model, tools)),
    "LangGraph": bare_langgraph,
    "OpenAI Agents": bare_openai_agents,
}


async def pass_on(call, next):
    return await next(call)


def adapted(framework, model, tools, is_watched):
    registry = Registry(tenants={"acme": Tenant()})
    if is_watched:
        registry.credentials.register("key", "a secret that each piece is checked for")
        registry.listeners.register("everything", ignore, content=True)
        registry.middleware.register(pass_on)
    registry.models.register("main", model, provider="openai", model_id="gpt-4.1")
    for function in tools:
        registry.tools.register(function)
    names, policy = [function.__name__ for function in tools], AgentModelPolicy(default_model="main")
    view = framework.view(registry)
    view.register("desk", framework.agent(registry, names, [], policy))

    async def invoke(prompt):
        async with registry.run(tenant="acme"):
            await view.invoke("desk", framework.input(prompt))

    async def stream(prompt, on_item=ignore):
        async with registry.run(tenant="acme"), view.stream("desk", framework.input(prompt)) as items:
            async for _ in items.text():
                on_item()

    return invoke, stream


@asynccontextmanager
async def model_of(server, name, size):
    """Pydantic AI's provider makes its own client, as in most apps, so a run that closed it would show in the time."""
    if name == "Pydantic AI":
        provider = OpenAIProvider(base_url=server.openai_url, api_key="key")
        async with provider.client:
            yield OpenAIChatModel(str(size.answer_words), provider=provider)
    else:
        async with FRAMEWORKS[name].model(server, "openai", str(size.answer_words), "key") as model:
            yield model


@asynccontextmanager
async def pairs(server, name, size, is_watched=False):
    """The bare and the adapted way to invoke, and then to stream."""
    framework, tools = FRAMEWORKS[name], functions(size.tools)
    async with model_of(server, name, size) as model:
        yield list(zip(BARE[name](model, tools), adapted(framework, model, tools, is_watched), strict=True))


async def seconds(turn, prompt):
    start = time.process_time()
    await turn(prompt)
    return time.process_time() - start


async def compare(bare, ours, prompt, rounds):
    """The median times, and the median of the ratios within a round. The two take turns to go first."""
    samples = []
    for number in range(-3, rounds):  # the first three warm up
        times = {turn: await seconds(turn, prompt) for turn in ((bare, ours) if number % 2 else (ours, bare))}
        samples.append((times[bare], times[ours], times[ours] / times[bare]))
    return [statistics.median(column) for column in zip(*samples[3:], strict=True)]


async def peak(turn, argument):
    """The most memory that a turn holds at once, in bytes."""
    await turn(argument)
    gc.collect()
    tracemalloc.start()
    try:
        await turn(argument)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


async def held_for_each_piece(stream, length):
    """How much more is alive near the end of one stream than near its start, in bytes for each piece between."""
    counter, marks, held = itertools.count(), (length // 10, length * 9 // 10), []

    def measure():
        if next(counter) in marks:
            gc.collect()
            files = tracemalloc.take_snapshot().statistics("filename")
            held.append(sum(each.size for each in files if not any(part in str(each.traceback) for part in NETWORK)))

    await stream("hi")
    tracemalloc.start()
    try:
        await stream("hi", measure)
    finally:
        tracemalloc.stop()
    return (held[1] - held[0]) / (marks[1] - marks[0])


def streams_without_a_model():
    """Nothing else keeps their items, so they show what the registry's own stream holds. Each takes a length."""

    async def count(length: int):
        for number in range(length):
            yield f"word {number}"

    async def write(state):
        async for word in count(state["length"]):
            get_stream_writer()(word)
            await asyncio.sleep(0)  # as a node does that waits for what it writes

    registry = Registry()
    registry.tools.register(count)
    registry.graphs.register("write", adapt(graph_of(write, dict)))

    async def read(stream):
        async with stream:
            async for _ in stream:
                pass

    return {
        "generator tool": lambda length: read(registry.tools.stream("count", {"length": length})),
        "graph, custom mode": lambda length: read(
            registry.graphs.stream("write", {"length": length}, stream_mode="custom")
        ),
    }


async def report_times(server, names, rounds):
    print(f"\nCPU time of a turn, median of {rounds} rounds{'bare':>14}{'adapted':>12}")
    for name in names:
        for label, size in SIZES.items():
            async with pairs(server, name, size) as ways:
                for way, (bare, ours) in zip(("invoked", "streamed"), ways, strict=True):
                    theirs, own, ratio = await compare(bare, ours, "word " * size.prompt_words, rounds)
                    print(
                        f"  {f'{name}, {label}, {way}':<40}{theirs * 1e3:>7.2f} ms{own * 1e3:>9.2f} ms{ratio:>7.2f} x"
                    )


class EmptyHandler(BaseCallbackHandler):
    run_inline = True

    def on_chat_model_start(self, *args, **kwargs):
        pass


class EmptyCapability(AbstractCapability):
    def get_ordering(self):
        return CapabilityOrdering(position="innermost")

    def get_wrapper_model(self, model):
        return WrapperModel(model)


async def report_langchains_floor(server, rounds):
    """What LangChain itself takes for a callback handler, by which the adapter checks and reports nodes."""
    size, tools = SIZES["small"], functions(SIZES["small"].tools)
    async with model_of(server, "LangChain", size) as model:
        extended = create_agent(model, tools).with_config(callbacks=[EmptyHandler()])
        *_, ratio = await compare(BARE["LangChain"](model, tools)[0], bare_graph(extended)[0], "hi", rounds)
    print(f"  LangChain alone, small, invoked, with an empty callback handler: {ratio:.2f} x")


async def report_pydantic_ais_floor(server, rounds):
    """What Pydantic AI itself takes for a run's capability and a wrapper around its model, which the gate needs."""
    size, tools = SIZES["small"], functions(SIZES["small"].tools)
    async with model_of(server, "Pydantic AI", size) as model:
        agent = Agent(model, tools=tools)
        *_, ratio = await compare(agent.run, partial(agent.run, capabilities=[EmptyCapability()]), "hi", rounds)
    print(f"  Pydantic AI alone, small, invoked, with an empty capability: {ratio:.2f} x")


async def report_memory(server, names):
    short, long = LENGTHS
    print(f"\nGrowth of a stream's peak memory from {short} to {long} pieces, in bytes for each piece")
    for name, stream in streams_without_a_model().items():
        print(f"  {name:<22}{(await peak(stream, long) - await peak(stream, short)) / (long - short):>8.0f}")
    print(f"\nBytes held for each piece of a model's answer of {long}, with middleware and a listener for all events")
    for name in names:
        async with pairs(server, name, Size(1, 1, long), is_watched=True) as (_, streams):
            bare, ours = [await held_for_each_piece(stream, long) for stream in streams]
        print(f"  {name:<22}{ours:>8.0f} adapted{bare:>8.0f} bare")


async def main(server, rounds=41, *names):
    describe_machine("pydantic-ai-slim", "langchain", "langgraph", "openai-agents", "openai")
    await report_times(server, names or FRAMEWORKS, int(rounds))
    await report_langchains_floor(server, int(rounds))
    await report_pydantic_ais_floor(server, int(rounds))
    await report_memory(server, names or FRAMEWORKS)


if __name__ == "__main__":
    with provider() as server:
        asyncio.run(main(server, *sys.argv[1:]))
