"""The command that reports from a ledger."""

from __future__ import annotations

from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from agentroster import Registry, Spend
from agentroster.cli.loading import App, import_registry
from agentroster.cli.output import FOUND, Amount, AsJson, print_csv, print_json, print_table, say
from agentroster.errors import InvalidDefinition, LedgerUnavailable
from agentroster.models.spending import GROUPS

commands = typer.Typer()

_COUNTS = "requests", "input_tokens", "output_tokens", "cost", "known_cost", "unpriced", "estimated"


@commands.command()
def usage(
    ledger: Annotated[
        str | None, typer.Argument(envvar="AGENTROSTER_LEDGER", help="The ledger's URL, or its SQLite file.")
    ] = None,
    app: App = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="GROUP,...", help=f"Any of {', '.join(GROUPS)}. By default, tenant and model."),
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="DATE", help="From this ISO date or time, in UTC.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="Up to this one, which is left out.")] = None,
    tenant: Annotated[str | None, typer.Option(metavar="ID", help="Only this tenant.")] = None,
    user: Annotated[str | None, typer.Option(metavar="ID", help="Only this user.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the requests, tokens and dollars in a ledger. It changes nothing there."""
    if as_csv and as_json:
        raise InvalidDefinition("choose --csv or --json")
    groups: list[Any] = list(dict.fromkeys(name.strip() for name in ",".join(by or ["tenant,model"]).split(",")))
    start, end = _moment("--since", since), _moment("--until", until)
    registry = import_registry(app) if app else _registry_on(ledger)
    try:
        with registry:
            lines = registry.root.usage.report_sync(since=start, until=end, by=groups, tenant=tenant, user=user)
    except LedgerUnavailable as error:
        raise LedgerUnavailable(f"{error}: {error.__cause__}" if error.__cause__ else str(error)) from None

    headings = [*groups, *_COUNTS]
    rows = [[_shown(line, name) for name in headings] for line in lines]
    if as_json:
        print_json([{name: getattr(line, name) for name in headings} for line in lines])
    elif as_csv:
        print_csv(headings, rows)
    elif rows:
        print_table(headings, rows)
    else:
        say("No usage.")
    raise typer.Exit(0 if rows else FOUND)


def _registry_on(ledger: str | None) -> Registry:
    if ledger is None:
        raise InvalidDefinition("say which ledger to read: with its URL or file, or with --app")
    try:
        import_module("agentroster.integrations.sql")  # which names the extra if it is missing
        from sqlalchemy import URL, make_url

        from agentroster.integrations.sql import Ledger

        url = ledger if "://" in ledger else URL.create("sqlite", database=ledger)
        registry = Registry(ledger=Ledger(url))
    except ImportError as error:
        raise InvalidDefinition(str(error)) from None
    parsed = make_url(url)
    if parsed.get_backend_name() == "sqlite" and "uri" not in parsed.query:
        Path(parsed.database or "").stat()  # SQLite would make an empty file of a mistyped name
    return registry


def _moment(option: str, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidDefinition(f"{option} is a date or a time, such as 2027-01-31 or 2027-01-31T12:00") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def _shown(line: Spend, name: str) -> object:
    value = getattr(line, name)
    if name in ("cost", "known_cost"):
        return "unknown" if value is None else Amount(value)
    return value
