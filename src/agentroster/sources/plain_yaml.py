"""YAML as it was typed: every scalar a string, no key twice, and bounded in depth and size.

`yaml.safe_load` would read `no` as false and `007` as 7, keep the last of two equal keys, and expand alias bombs.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import yaml

from agentroster.sources.problems import BadFile, Lines

MAX_DEPTH = 32
MAX_VALUES = 10_000
"""Counting each alias as what it stands for."""

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "~", "null", "Null", "NULL")


def parse(data: bytes, file: Path) -> tuple[Any, Lines]:
    """The value, with `None` for what is left empty, and the line of each key and item by its path."""
    try:
        return _Reader(data, file).document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        began = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        cause = _cause(_text_lines(data), mark.line, error.problem or "") if mark else ""
        raise BadFile.at(
            file, mark.line + 1 if mark else None, f"invalid YAML: {error.problem}{began}{cause}"
        ) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise BadFile.at(file, line, f"it is not text in UTF-8 or UTF-16: {error.reason}") from None


def _text_lines(data: bytes) -> list[str]:
    return re.split("\r\n|[\r\n\x85\u2028\u2029]", data.decode(json.detect_encoding(data), "replace"))


def _cause(lines: list[str], number: int, problem: str) -> str:
    line = lines[number] if number < len(lines) else ""
    if re.match(r" *\t", line):
        return ". Indent with spaces, not with a tab"
    if line.startswith("```"):
        return ". Remove the Markdown fence around it"
    if any("\xa0" in each for each in lines[max(number - 1, 0) : number + 1]):
        return ". There is a non-breaking space where a plain one belongs"
    return ". If the text has a colon in it, put it in quotes" if "mapping values" in problem else ""


class _Reader:
    def __init__(self, data: bytes, file: Path) -> None:
        self._events = yaml.parse(data, _LOADER)
        self._file = file
        self._lines: Lines = {}
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0
        self._text = _text_lines(data) if b"#" in data else []
        self._unused: dict[str, Any] = {}

    def document(self) -> tuple[Any, Lines]:
        found = []
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), ())
                found += [] if value is None else [value]
                if len(found) > 1:
                    raise self._bad(event, "a second YAML document starts here. A file holds one")
        for name, event in self._unused.items():
            raise self._bad(event, f"YAML reads &{name} as an anchor. If it is text, put it in quotes")
        return (found[0] if found else None), self._lines

    def _value(self, event: Any, path: tuple[str | int, ...]) -> Any:
        before, self._values = self._values, self._values + 1
        value: Any
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._bad(event, f"*{event.anchor} stands for nothing. If it is text, put it in quotes")
            value, size = self._anchors[event.anchor]
            self._values += size
            self._unused.pop(event.anchor, None)
        elif len(path) > MAX_DEPTH:
            raise self._bad(event, f"it nests deeper than {MAX_DEPTH} levels")
        elif isinstance(event, yaml.ScalarEvent):
            if event.tag and not event.tag.startswith("tag:yaml.org"):
                raise self._bad(event, f"YAML reads {event.tag} as a tag. If it is text, put it in quotes")
            end: Any = event.end_mark
            if not event.style and self._text and re.match(r"\s*#[^\s#]", self._text[end.line][end.column :]):
                raise self._bad(
                    event, 'YAML drops what follows "#". Put text in quotes, or a space after a comment\'s #'
                )
            if event.anchor:
                self._unused[event.anchor] = event
            value = None if not event.style and event.value in _NULLS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                self._lines[*path, len(value)] = _line(item)
                value.append(self._value(item, (*path, len(value))))
        else:
            value = self._mapping(path)
        if self._values > MAX_VALUES:
            raise self._bad(event, f"it has more than {MAX_VALUES} values, counting what its aliases stand for")
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _mapping(self, path: tuple[str | int, ...]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while not isinstance(key := next(self._events), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                raise self._bad(key, "a key must be plain text. If this is a value, put it in quotes")
            if key.value in mapping:
                raise self._bad(key, f'"{key.value}" is given twice, first on line {self._lines[*path, key.value]}')
            self._lines[*path, key.value] = _line(key)
            mapping[key.value] = self._value(next(self._events), (*path, key.value))
        return {**mapping.pop("<<"), **mapping} if isinstance(mapping.get("<<"), dict) else mapping

    def _bad(self, event: Any, message: str) -> BadFile:
        return BadFile.at(self._file, _line(event), message)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
