"""Serve a file of tickets through the desk, concurrently, and print each reply with its run tree."""

import argparse
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from textwrap import indent

import anyio
import httpx2
from pydantic_ai import UserError
from pydantic_ai.models import Model, infer_model

from agentroster import AgentModelPolicy, EventFilter, Registry, RegistryEvent
from agentroster.events import MemoryLog, RunTree, printable
from agentroster.integrations.pydantic_ai import adapt
from agentroster.web import local
from containers.support_desk import SupportDesk
from examples.support_desk.agent import SUPPORT
from examples.support_desk.models import PROVIDER
from examples.support_desk.tickets import BUNDLED, Ticket, read_tickets
from examples.support_desk.web import TOKENS, Reply, create_app

AT_ONCE = 50


async def serve(registry: Registry, tickets: dict[int, Ticket]) -> dict[int, tuple[str, RunTree] | str]:
    """For each line number, the reply and its events, or else why there is none."""
    trees: dict[str, RunTree] = defaultdict(RunTree)
    results: dict[int, tuple[str, RunTree] | str] = {}
    waiting = iter(tickets.items())

    def keep(event: RegistryEvent) -> None:
        if event.run:
            trees[event.run.root_run_id](event)

    async def work(client: httpx2.AsyncClient) -> None:
        for line, ticket in waiting:
            headers = {"authorization": f"Bearer {TOKENS[ticket.tenant]}"} if ticket.tenant in TOKENS else {}
            request = {"params": {"customer": ticket.customer}, "json": {"text": ticket.text}, "headers": headers}
            response = await client.post("/tickets", **request)  # type: ignore[arg-type]
            if response.is_success:
                reply = Reply(**response.json())
                results[line] = reply.text, trees.pop(reply.run_id)
            elif response.status_code == 403:
                results[line] = f"unknown tenant {ticket.tenant!r}. The desk serves {' and '.join(TOKENS)}"
            else:
                results[line] = f"the desk answered {response.status_code}"

    registry.listeners.register("trees", keep, filter=EventFilter(min_level="info"))
    registry.root.catalog.entry(PROVIDER, "small")  # loads the price data now, and not during the first ticket
    transport = httpx2.ASGITransport(create_app(registry), raise_app_exceptions=False)  # in process, with no socket
    async with registry, httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
        async with anyio.create_task_group() as group:
            for _ in range(AT_ONCE):
                group.start_soon(work, client)
        registry.listeners.remove("trees")
    return results


def use_model(registry: Registry, model: Model) -> None:
    registry.models.register("real", model, provider=model.system, model_id=model.model_name)
    policy = AgentModelPolicy(default_model="real")
    registry.agents.register("support", adapt(SUPPORT, tools=["*"], model_policy=policy), replace=True)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.support_desk", description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=BUNDLED, help="JSON Lines of tenant, customer and text")
    parser.add_argument("--model", help="a real model, as Pydantic AI names it: openai:gpt-5-mini")
    parser.add_argument("--serve", action="store_true", help="answer the tickets, and show them in the inspector")
    options = parser.parse_args(arguments)
    path = options.file
    try:
        tickets, problems = read_tickets(path)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {path}: {getattr(error, 'strerror', error)}")

    desk = SupportDesk()
    if options.model:
        try:
            use_model(desk.registry(), infer_model(options.model))
        except (UserError, ValueError, ImportError) as error:
            parser.error(f"cannot use {options.model}: {error}")
    else:
        print("The models are scripted offline stand-ins, with made-up prices. Pass --model for a real one.\n")
    registry, log = desk.registry(), MemoryLog()
    if options.serve:
        registry.events.record(log, content=True)
    desk.init_resources()
    try:
        report(anyio.run(serve, registry, tickets), tickets, problems, path)
        if options.serve:
            local.serve(registry, log=log)
    finally:
        desk.shutdown_resources()
    return 1 if problems else 0


def report(
    results: dict[int, tuple[str, RunTree] | str], tickets: dict[int, Ticket], problems: dict[int, str], path: Path
) -> None:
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


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # a pipe on Windows has no "└"
    with suppress(BrokenPipeError):  # as into `head`
        sys.exit(main())
