"""The library's tools. `rag` and `file_search` read one directory, and nothing outside it."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

_METRES = {"km": 1000, "m": 1, "miles": 1609.344, "feet": 0.3048}


def _files(root: Path) -> Iterator[Path]:
    """A link may lead anywhere, so each file is judged by where it really is."""
    for path in sorted(root.rglob("*")):
        if path.is_file() and path.resolve().is_relative_to(root):
            yield path


class FileSearch:
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

    def __call__(self, pattern: str) -> list[str]:
        """Find notes by name, with a pattern such as *.md."""
        paths = (path.relative_to(self._root) for path in _files(self._root))
        return [path.as_posix() for path in paths if fnmatch(path.name.lower(), pattern.lower())]


class Rag:
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

    def __call__(self, question: str) -> list[str]:
        """Find the paragraphs of the notes that best match a question."""
        # Each word is quoted, so that none of them is an operator of the query language.
        query = " OR ".join(f'"{word}"' for word in re.findall(r"\w{4,}", question)[:100])
        with closing(sqlite3.connect(":memory:")) as db:  # the notes are few, and this way never out of date
            db.execute("CREATE VIRTUAL TABLE paragraphs USING fts5(text, file UNINDEXED, tokenize = porter)")
            db.executemany("INSERT INTO paragraphs VALUES (?, ?)", self._paragraphs())
            best = "SELECT text, file FROM paragraphs WHERE text MATCH ? ORDER BY rank LIMIT 3"
            return [f"{text} ({file})" for text, file in db.execute(best, [query])] if query else []

    def _paragraphs(self) -> Iterator[tuple[str, str]]:
        for path in _files(self._root):
            text = path.read_text("utf-8-sig", "replace") if path.suffix in (".md", ".txt") else ""
            for paragraph in map(str.strip, text.split("\n\n")):
                if paragraph and not paragraph.startswith("#"):
                    yield paragraph, path.relative_to(self._root).as_posix()


def convert_length(parameters: dict[str, Any]) -> str:
    amount = parameters["amount"] * _METRES[parameters["from"]] / _METRES[parameters["to"]]
    return f"{amount:g} {parameters['to']}"
