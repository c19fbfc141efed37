"""What is wrong with a file, and where."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from agentroster.errors import InvalidDefinition

Lines = dict[tuple[str | int, ...], int]
"""The line of each key and item in a file, by its path."""


class Problem(NamedTuple):
    """What is wrong in a file, and where. As text it reads `file:line: message`."""

    file: Path | None
    line: int | None
    message: str

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part)
        return f"{place}: {self.message}" if place else self.message


class BadFile(InvalidDefinition):
    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__("\n".join(map(str, self.problems)))

    @classmethod
    def at(cls, file: Path | None, line: int | None, message: str) -> BadFile:
        return cls([Problem(file, line, message)])


def read_bytes(file: Path, limit: int) -> bytes:
    try:
        if not file.is_file():  # a pipe would block for ever
            raise BadFile.at(file, None, "it is a directory" if file.is_dir() else "there is no such file")
        with file.open("rb") as stream:
            data = stream.read(limit + 1)
    except OSError as error:
        raise BadFile.at(file, None, f"it cannot be read: {error.strerror}") from None
    if len(data) > limit:
        raise BadFile.at(file, None, f"it is larger than {limit // 2**20} MB")
    return data
