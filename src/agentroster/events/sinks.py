"""Ready-made listeners, for `logging`, the console and a JSON Lines file, and the reader of that file."""

from __future__ import annotations

import codecs
import json
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from pydantic import ValidationError

from agentroster._system.forks import repair_after_fork
from agentroster._values.faults import word_faults
from agentroster.errors import InvalidDefinition
from agentroster.events.envelope import RegistryEvent
from agentroster.events.tree import printable

MAX_LINE = 16 * 2**20
MAX_LINE_VALUES = 250_000
"""An empty list takes 3 bytes in a line and 200 while it is read. A payload that the registry makes has 5,000."""

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)

_LEVELS = {"trace": 5, "debug": logging.DEBUG, "info": logging.INFO, "warn": logging.WARNING, "error": logging.ERROR}


def one_line(event: RegistryEvent) -> str:
    who = {"tenant": event.tenant, "user": event.user, "run": event.run.run_id if event.run else None}
    words = [event.kind, event.component, *(f"{key}={value}" for key, value in who.items() if value)]
    words.append(json.dumps(event.payload, ensure_ascii=False) if event.payload else None)
    return printable(" ".join(filter(None, words)))


class LogListener:
    """Logs each event at its level. The record has the whole envelope as `record.event`."""

    def __init__(self, logger: logging.Logger | str = "agentroster.events") -> None:
        self._logger = logging.getLogger(logger) if isinstance(logger, str) else logger

    def __call__(self, event: RegistryEvent) -> None:
        if self._logger.isEnabledFor(level := _LEVELS[event.level]):
            self._logger.log(level, "%s", one_line(event), extra={"event": event})


class ConsoleListener:
    """Prints a line for each event, by default to standard error."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream

    def __call__(self, event: RegistryEvent) -> None:
        time = event.time.astimezone().time().isoformat("milliseconds")
        (self._stream or sys.stderr).write(f"{time} {event.level:<5} {one_line(event)}\n")


class JsonlListener:
    """Appends each event to a file. If it creates the file, only the owner may read it.

    The file is opened for each event. So there is nothing to close, and it can be rotated at any time.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()
        self._renew_lock()
        repair_after_fork(self, JsonlListener._renew_lock)

    def __call__(self, event: RegistryEvent) -> None:
        line = event.model_dump_json().encode() + b"\n"
        with self._lock, open(self._path, "a+b", opener=partial(os.open, mode=0o600)) as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                line = line if file.read(1) == b"\n" else b"\n" + line  # a crash left half a line
            file.write(line)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()


def read_events(path: str | os.PathLike[str]) -> Iterator[RegistryEvent]:
    """The events in a JSON Lines file. A line that a crash cut short is logged and skipped; other faults raise.

    Any other bad line, or one over 16 MB or 250,000 values, raises `InvalidDefinition` with the line's number.
    """
    with Path(path).expanduser().open("rb") as file:
        for number, raw in enumerate(iter(partial(file.readline, MAX_LINE + 1), b""), 1):
            if len(raw) > MAX_LINE:
                raise InvalidDefinition(f"{path}, line {number}: longer than {MAX_LINE} bytes")
            if not (line := raw.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            if _has_too_many_values(line):
                raise InvalidDefinition(f"{path}, line {number}: more than {MAX_LINE_VALUES:,} values")
            try:
                yield RegistryEvent.model_validate_json(line)
            except ValidationError as error:
                fault = error.errors()[0]
                if "EOF while parsing" in fault["msg"] and b'{"version":'.startswith(line[:11]):
                    logging.getLogger("agentroster").warning("%s, line %d is cut short, and was skipped", path, number)
                    continue
                cause = word_faults([fault])
                raise InvalidDefinition(
                    f"{path}, line {number}: not an event of version 1, as one line of JSON in UTF-8 ({cause})"
                ) from None


def _has_too_many_values(line: bytes) -> bool:
    """Tells without parsing. Each value but the outermost follows a comma or an opening bracket that is no text."""
    if len(line) <= MAX_LINE_VALUES:
        return False
    bare, strings = _STRING.subn(b"", line, count=2 * MAX_LINE_VALUES)  # a value may have a key
    return strings == 2 * MAX_LINE_VALUES or sum(map(bare.count, b",[{")) > MAX_LINE_VALUES
