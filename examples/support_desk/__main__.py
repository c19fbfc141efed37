"""Answer a file of tickets, concurrently, and print each reply with its run tree. With --serve, then serve the desk."""

import argparse
import socket
import sys
from collections import defaultdict
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from textwrap import indent

import anyio
import uvicorn
from pydantic_ai import UserError
from pydantic_ai.models import Model, infer_model

from agentroster import AgentModelPolicy, CatalogEntry, EventFilter, Prices, Registry, RegistryEvent
from agentroster.events import RunTree, printable
from agentroster.integrations.pydantic_ai import adapt
from containers.support_desk import SupportDesk
from examples.support_desk.agent import SUPPORT
from examples.support_desk.chat import Chat
from examples.support_desk.models import PROVIDER
from examples.support_desk.tickets import BUNDLED, Ticket, read_tickets
from examples.support_desk.web import create_app

AT_ONCE = 10
PORT = 8750

Results = dict[int, tuple[str, RunTree] | str]
"""For each line number, the reply and its events, or else why there is none."""


async def answer(desk: SupportDesk, tickets: dict[int, Ticket]) -> Results:
    registry = desk.registry()
    chat = Chat(registry, desk.engine())
    trees: dict[str, RunTree] = defaultdict(RunTree)
    results: Results = {}
    waiting = iter(tickets.items())

    def keep(event: RegistryEvent) -> None:
        if event.run:
            trees[event.run.root_run_id](event)

    async def work() -> None:
        for line, ticket in waiting:
            try:
                async with registry.run(tenant=ticket.tenant, user=ticket.customer, thread_id=f"line-{line}") as run:
                    reply, tree = "".join([text async for text in chat.ask(ticket.text)]), trees[run.config.run_id]
                results[line] = reply, tree
            except Exception as error:
                results[line] = f"{type(error).__name__}: {error}"

    registry.listeners.register("trees", keep, filter=EventFilter(min_level="info"))
    registry.root.catalog.entry(PROVIDER, "small")  # loads the price data now, and not during the first ticket
    async with registry:
        async with anyio.create_task_group() as group:
            for _ in range(AT_ONCE):
                group.start_soon(work)
        registry.listeners.remove("trees")
    await desk.engine().dispose()
    return results


def report(results: Results, tickets: dict[int, Ticket], problems: dict[int, str], path: Path) -> None:
    served = 0
    for line, result in sorted(results.items()):
        if isinstance(result, str):
            problems[line] = result
            continue
        ticket, (reply, tree), served = tickets[line], result, served + 1
        print(printable(f"[{ticket.tenant}] {ticket.customer}: {ticket.text}"))
        print(indent(f"-> {reply}\n{tree}\n", "    "))
    for line, problem in sorted(problems.items()):
        print(printable(f"{path.name}, line {line}: {problem}"), file=sys.stderr)
    print(f"Tickets served: {served}. Bad lines: {len(problems)}.")


def use_model(registry: Registry, model: Model) -> None:
    registry.models.register("real", model, provider=model.system, model_id=model.model_name)
    policy = AgentModelPolicy(default_model="real")
    registry.agents.register("support", adapt(SUPPORT, prompt="tone", tools=["*"], model_policy=policy), replace=True)
    if registry.root.catalog.cost(model.system, model.model_name, input_tokens=1, output_tokens=1) is None:
        print(f"{model.model_name} has no published price, so the budgets count it as free.\n")
        free = Prices(input=Decimal(0), output=Decimal(0))
        registry.catalog.override(CatalogEntry(provider=model.system, model_id=model.model_name, prices=free))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.support_desk", description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=BUNDLED, help="JSON Lines of tenant, customer and text")
    parser.add_argument("--model", help="a real model, as Pydantic AI names it: openai:gpt-5-mini")
    parser.add_argument("--serve", action="store_true", help="go on to serve the desk and the inspector, on loopback")
    parser.add_argument("--port", type=int, default=PORT, help=f"for --serve: {PORT} by default, and 0 for a free one")
    options = parser.parse_args(arguments)
    try:
        tickets, problems = read_tickets(options.file)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.file}: {getattr(error, 'strerror', error)}")

    desk = SupportDesk()
    if options.model:
        try:
            use_model(desk.registry(), infer_model(options.model))
        except (UserError, ValueError, ImportError) as error:
            parser.error(f"cannot use {options.model}: {error}")
    else:
        print("The models are scripted offline stand-ins, with made-up prices. Pass --model for a real one.\n")
    if options.serve:
        try:
            listener = socket.create_server(("127.0.0.1", options.port))
        except (OSError, OverflowError) as error:
            parser.error(f"cannot listen on port {options.port}, so choose another with --port: {error}")
        app = create_app(desk)  # before the tickets, so that the inspector has their runs

    report(anyio.run(answer, desk, tickets), tickets, problems, options.file)

    if options.serve:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        print(f"\nThe inspector: {url}/inspector/#token={desk.admin_token()}")
        print(f"The routes: {url}/docs. Try the tokens acme-site and acme-staff, or the admin's above.", flush=True)
        with listener, suppress(KeyboardInterrupt):
            uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)).run([listener])
    return 1 if problems else 0


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # a pipe on Windows has no "└"
    with suppress(BrokenPipeError):  # as into `head`
        sys.exit(main())
