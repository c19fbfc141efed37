"""The commands under `agentroster catalog`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from agentroster import Registry
from agentroster.cli.loading import App, TenantId, load
from agentroster.cli.output import FOUND, AsJson, print_diff, print_json, say
from agentroster.errors import InvalidDefinition
from agentroster.models.litellm import import_litellm
from agentroster.models.snapshots import CatalogSnapshot

commands = typer.Typer(help="Import, compare and use the offline catalog of models.", no_args_is_help=True)

_Tokens = Annotated[int, typer.Option(min=0, metavar="TOKENS")]


@commands.command("import")
def import_(
    file: Annotated[Path, typer.Argument(help="LiteLLM's model_prices_and_context_window.json.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The snapshot to write or to replace.")] = Path(
        "catalog.json"
    ),
    as_json: AsJson = False,
) -> None:
    """Make a snapshot from LiteLLM's file, and say what has changed."""
    # Reading the old one first also keeps any other kind of file from being overwritten.
    report = import_litellm(file, CatalogSnapshot.read(out) if out.exists() else None, None)
    report.snapshot.save(out)
    if as_json:
        skipped = [item._asdict() for item in report.skipped]
        return print_json({"models": len(report.snapshot.entries), "skipped": skipped, "diff": report.diff})
    for item in report.skipped:
        if item.reason == "malformed":
            say(f"skipped {item.key}: {item.detail}", style="yellow", error=True)
    return say(f"{out}: {report}")


@commands.command()
def diff(old: Path, new: Path, as_json: AsJson = False) -> None:
    """Compare two snapshots."""
    print_diff(CatalogSnapshot.read(new).diff(CatalogSnapshot.read(old)), as_json)


@commands.command()
def cost(
    provider: str,
    model_id: str,
    input: Annotated[int, typer.Option(min=0, metavar="TOKENS", help="With the cached ones.")] = 0,
    output: _Tokens = 0,
    cache_read: _Tokens = 0,
    cache_write: _Tokens = 0,
    snapshot: Annotated[Path | None, typer.Option(help="A snapshot to use too.")] = None,
    app: App = None,
    tenant: TenantId = None,
    as_json: AsJson = False,
) -> None:
    """Work out what a call costs, in US dollars."""
    if not (input or output):
        raise InvalidDefinition("give the usage, as in --input 1000 --output 200")
    registry = load(app, None, None, tenant).registry if app or tenant else Registry()
    if snapshot:
        registry.root.catalog.load(snapshot)
    usage = {"input": input, "output": output, "cache_read": cache_read, "cache_write": cache_write}
    amount = registry.catalog.cost(provider, model_id, at=None, **{f"{name}_tokens": n for name, n in usage.items()})
    info = registry.catalog.entry(provider, model_id)
    source = info.sources.get("prices") if info else None
    if as_json:
        print_json({"cost": None if amount is None else f"{amount:f}", "source": source})
    else:
        say(f"The price of {provider}/{model_id} is unknown." if amount is None else f"${amount:f}, by {source} prices")
    raise typer.Exit(FOUND if amount is None else 0)
