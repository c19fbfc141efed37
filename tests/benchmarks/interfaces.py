"""DI wiring, an MCP tool and the command, each beside the same work without agentroster, small and ten times larger.

Run it with `uv run python -m tests.benchmarks.interfaces`.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from statistics import median

from dependency_injector import containers, providers
from dependency_injector.wiring import Provide, inject
from mcp import Client, StdioServerParameters

from agentroster import Component, Components, Ref, Registry, RegistryContainer, Tenant
from agentroster.integrations.mcp import add_tools, stdio
from tests.benchmarks.timing import describe_machine, growth, interleaved, ratio

SERVER = """
from mcp.server import MCPServer

server = MCPServer("echo", log_level="ERROR")
server.tool(name="echo", structured_output=False)(lambda text: text)
server.run()
"""

APP = """
from dependency_injector import containers, providers

class Plain(containers.DeclarativeContainer):
    locals().update({{f"s{{n}}": providers.Factory(dict) for n in range({count})}})
"""
REGISTRY_APP = """
from dependency_injector import providers
from agentroster import Components, RegistryContainer

class App(RegistryContainer):
    stores = Components({{f"s{{n}}": providers.Factory(dict) for n in range({count})}})
"""
PEAK = """
import resource, subprocess, sys

subprocess.run(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
"""A child's peak memory starts at its parent's, so a small process launches it."""


def show(title, ours, theirs, memory):
    times = "".join(f"{median(each) * 1e6:>12.1f} us" for each in (ours, theirs))
    print(f"  {title:<40}{times}{ratio(ours, theirs):>7.2f} x  {memory}")


@inject
def with_a_component(top=Provide["top"]):
    return top


@inject
def with_a_factory(top=Provide["plain_top"]):
    return top


def wiring(count):
    """A request whose handler is given the last of a chain of objects, beside DI's own factories."""
    stores, factory = {"s0": Component(providers.Factory(dict), lifetime="run")}, providers.Factory(dict)
    for number in range(1, count):
        stores[f"s{number}"] = Component(providers.Factory(dict, on=Ref(f"store:s{number - 1}")), lifetime="run")
        factory = providers.Factory(dict, on=factory)
    stores = Components(stores)
    members = {"stores": stores, "top": stores[f"s{count - 1}"], "tenants": providers.Object({"acme": Tenant()})}
    app, plain = type(RegistryContainer)("App", (RegistryContainer,), members)(), containers.DynamicContainer()
    plain.plain_top = factory
    for container in (app, plain):
        container.wire(modules=[__name__])
    registry = app.registry()

    def ours(times):
        for _ in range(times):
            with registry.run(tenant="acme"):
                assert with_a_component()["on"] is not None

    def theirs(times):
        for _ in range(times):
            assert with_a_factory()["on"] is not None

    samples = interleaved({"ours": (ours, 100), "theirs": (theirs, 100)})
    show(f"`@inject`, {count} objects", *samples.values(), f"{growth(ours, 3000)} bytes left")


async def mcp_tool(size):
    """A tenant's call of a tool that echoes its text, beside the SDK's client."""
    registry, arguments = Registry({"acme": Tenant()}), {"text": "x" * size}
    registry.stores.register("echo", stdio(sys.executable, "-c", SERVER))

    async def ours():
        async with registry.run(tenant="acme", user="u1"):
            assert await registry.tools.invoke("echo/echo", arguments) == arguments["text"]

    async def theirs():
        assert (await client.call_tool("echo", arguments)).content[0].text == arguments["text"]

    async with registry, Client(StdioServerParameters(command=sys.executable, args=["-c", SERVER])) as client:
        await add_tools(registry, "echo")
        samples, peaks = {ours: [], theirs: []}, []
        for _ in range(301):
            for call, times in samples.items():
                start = time.perf_counter()
                await call()
                times.append(time.perf_counter() - start)
        for call in samples:
            tracemalloc.start()
            await call()
            peaks.append(tracemalloc.get_traced_memory()[1] // 1000)
            tracemalloc.stop()
    show(f"An MCP tool, {size // 1000} kB", *samples.values(), "peaks of {} and {} kB".format(*peaks))


def command(count):
    """`agentroster list`, beside a script that prints the providers of a plain container."""
    commands = {
        "ours": [Path(sys.executable).with_name("agentroster"), "list", "--app", "ours:App"],
        "theirs": [sys.executable, "-c", "import theirs; print(*theirs.Plain().providers)"],
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ours.py").write_text(REGISTRY_APP.format(count=count))
        Path(folder, "theirs.py").write_text(APP.format(count=count))
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}

        def run(name, *launcher):
            line = [*launcher, *commands[name]]
            return subprocess.run(line, cwd=folder, env=environment, capture_output=True, check=True).stdout

        samples = interleaved({name: (lambda _, name=name: run(name), 1) for name in commands}, rounds=7)
        peaks = [int(run(name, sys.executable, "-S", "-c", PEAK).split()[-1]) // 1000 for name in commands]
    show(f"`agentroster list`, {count:,} components", *samples.values(), "peaks of {} and {} MB".format(*peaks))


def main():
    describe_machine("dependency-injector", "mcp")
    for times in (1, 10):
        wiring(5 * times)
        asyncio.run(mcp_tool(1000 * times))
        command(100 * times)


if __name__ == "__main__":
    main()
