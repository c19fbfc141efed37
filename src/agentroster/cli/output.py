"""What the commands print. Text from files and apps is never read as markup or as escape codes."""

from __future__ import annotations

import csv
import io
import json
import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Annotated, Any

import typer
from pydantic_core import to_jsonable_python
from rich.console import Console
from rich.table import Table
from rich.text import Text

from agentroster._values.diffs import Diff
from agentroster.events.tree import printable

FOUND = 1
"""The exit code when the command worked, and found problems, differences or nothing."""
FAILED = 2
"""The exit code when it could not do its work."""

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(value: Any) -> None:
    print(json.dumps(to_jsonable_python(value, fallback=lambda other: f"<{type(other).__name__}>"), indent=2))


def say(text: object, *, style: str = "", error: bool = False) -> None:
    Console(stderr=error, soft_wrap=True).print(_plain(text, style))


def _plain(text: object, style: str = "") -> Text:
    return Text("\n".join(map(printable, str(text).split("\n"))), style)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, header: bool = True) -> None:
    table = Table(box=None, pad_edge=False, show_header=header)
    for number, heading in enumerate(headings):
        table.add_column(heading, style="bold" if number == 0 else "", overflow="fold")
    for row in rows:
        table.add_row(*(_plain("" if cell is None else cell) for cell in row))
    Console(width=None if sys.stdout.isatty() else 400).print(table)


def print_csv(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In UTF-8, with all text in quotes, and an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace", newline="")
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([_cell(value) for value in row] for row in (headings, *rows))


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r", "'")):
        value = f"'{value}"
    return printable(value) if sys.stdout.isatty() else value


class Amount(Decimal):
    """A number that prints as 0.0000002, and not as 2E-7."""

    def __str__(self) -> str:
        return format(Decimal(self), "f")


def print_diff(diff: Diff, as_json: bool) -> None:
    """Print it, and exit with `FOUND` if it is not empty."""
    if as_json:
        print_json(diff)
    else:
        for sign, style, ids in (("+", "green", diff.added), ("-", "red", diff.removed)):
            for id in ids:
                say(f"{sign} {id}", style=style)
        for id, fields in diff.changed.items():
            for name, values in fields.items():
                old, new = (json.dumps(to_jsonable_python(value), ensure_ascii=False) for value in values)
                say(f"~ {id} {name}: {old} -> {new}", style="yellow")
        say(diff)
    raise typer.Exit(FOUND if diff else 0)
