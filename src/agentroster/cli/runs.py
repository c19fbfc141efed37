"""The commands that show runs: trace for a stored log, and serve for live ones."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from agentroster.cli.loading import App, TenantId, import_registry
from agentroster.cli.output import FOUND, AsJson, print_json, say
from agentroster.errors import InvalidDefinition
from agentroster.events import RunTree, read_events
from agentroster.events.filters import EventFilter

commands = typer.Typer()


@commands.command()
def trace(
    file: Annotated[Path, typer.Argument(help="What a JsonlListener has written.")],
    run: Annotated[str | None, typer.Option(metavar="ID", help="Only this run and those inside it.")] = None,
    tenant: TenantId = None,
    as_json: AsJson = False,
) -> None:
    """Print the run trees in a log."""
    tree = RunTree(EventFilter(run_id=run, tenant=tenant, min_level="trace").select(read_events(file)))
    roots = tree.roots
    if as_json:
        print_json([root.json() for root in roots])
    else:
        say("\n\n".join(f"{root.id}\n{root.text()}" for root in roots) or "No runs.")
    raise typer.Exit(0 if roots else FOUND)


@commands.command()
def serve(
    app: App = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="By default, a free one.")] = 0,
    content: Annotated[bool, typer.Option("--content", help="Keep prompts, arguments and results too.")] = False,
) -> None:
    """Open the inspector on loopback, behind a random token."""
    if app is None:
        raise InvalidDefinition("say what to serve, with --app")
    try:
        from agentroster.web import local  # an extra
    except ImportError as error:
        raise InvalidDefinition(str(error)) from None
    local.serve(import_registry(app), port, content=content)
