"""The entry point: it gathers the commands, and turns errors into exit codes."""

from __future__ import annotations

import io
import sys

import typer

from agentroster.cli import catalog, inspecting, runs, scaffolding, usage
from agentroster.cli.output import FAILED, FOUND, say
from agentroster.errors import ComponentNotFound, RegistryError

commands = typer.Typer(
    help="Look into a registry, its agent folders, plugins, catalog, logs and ledger.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, and so credentials
)
commands.add_typer(inspecting.commands)
commands.add_typer(runs.commands)
commands.add_typer(usage.commands)
commands.add_typer(scaffolding.commands, name="new")
commands.add_typer(catalog.commands, name="catalog")


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a pipe on Windows cannot take every character
    try:
        commands(arguments, prog_name="agentroster")
    except (RegistryError, OSError) as error:
        say(error, style="red", error=True)
        sys.exit(FOUND if isinstance(error, ComponentNotFound) else FAILED)
