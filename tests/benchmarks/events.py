"""What events cost. Run it with `uv run python -m tests.benchmarks.events`."""

import asyncio

import blinker
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import tool

from agentroster import EventFilter, Registry, Tenant
from tests.benchmarks.timing import describe_machine, growth, interleaved, report


def make_registry():
    return Registry(tenants={"acme": Tenant(credentials={"key": "acme-key-123"})})


def unheard():
    signal, silent, busy = blinker.Signal(), make_registry(), make_registry()
    busy.listeners.register("other", lambda event: None, filter=EventFilter(kinds=["model.*"]))
    payload = {"percent": 50}

    def send(count):
        for _ in range(count):
            signal.send("tool:x", event=payload)

    def emitting(registry):
        def emit(count):
            with registry.run(tenant="acme"):
                for _ in range(count):
                    registry.emit("tool.progress", "tool:x", payload)

        return emit

    contenders = {"blinker": send, "no receivers": emitting(silent), "a listener for other kinds": emitting(busy)}
    report(
        "An event that nobody hears", interleaved({name: (fn, 10_000) for name, fn in contenders.items()}), "blinker"
    )


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class Handler(BaseCallbackHandler):
    calls = 0

    def on_tool_start(self, *args, **kwargs):
        self.calls += 1

    on_tool_end = on_tool_start


def invoking():
    registry, handler, inline, langchain_tool, heard = make_registry(), Handler(), Handler(), tool(add), []
    registry.tools.register(add)
    registry.listeners.register("count", lambda event: heard.append(None), filter=EventFilter(kinds=["tool.*ed"]))
    heard.clear()

    async def ours(count):
        async with registry.run(tenant="acme"):
            for _ in range(count):
                await registry.tools.invoke("add", {"a": 1, "b": 2})

    async def theirs(count, handler):
        for _ in range(count):
            await langchain_tool.ainvoke({"a": 1, "b": 2}, {"callbacks": [handler]})

    inline.run_inline = True  # LangChain's quickest way: by default each callback goes to a thread
    with asyncio.Runner() as runner:
        contenders = {
            "agentroster": ours,
            "LangChain": lambda count: theirs(count, handler),
            "LangChain, with run_inline": lambda count: theirs(count, inline),
        }
        samples = interleaved({name: (lambda n, fn=fn: runner.run(fn(n)), 50) for name, fn in contenders.items()})
    assert len(heard) == handler.calls == inline.calls > 0
    report("Invoking an async tool, with one listener or handler", samples, "LangChain")


async def stalled():
    registry = make_registry()

    def emit(count):
        for number in range(count):
            registry.emit("tool.progress", "tool:x", {"number": number})

    async with registry.run(tenant="acme"), registry.events.subscribe() as events:
        grown = growth(emit, 100_000)
    print(f"\nMemory left by 100,000 events into a stalled subscriber: {grown} bytes ({events.dropped} dropped)")


if __name__ == "__main__":
    describe_machine("blinker", "langchain-core")
    unheard()
    invoking()
    asyncio.run(stalled())
