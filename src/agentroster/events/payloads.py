"""Turning whatever a runtime reports into frozen JSON, of bounded size and without secrets."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from agentroster._values.frozen import FrozenDict, FrozenList
from agentroster.events.secrets import REDACTED, SECRET_TYPES, Scrubber, fields_of, is_secret_pair, looks_secret

MAX_DEPTH = 32
MAX_VALUES = 5_000
MAX_CHARACTERS = 200_000
TRUNCATED = "[truncated]"

CONTENT_KEYS = frozenset({
    "args", "arguments", "content", "delta", "error_message", "input", "inputs", "instructions", "kwargs", "messages",
    "output", "outputs", "prompt", "response", "result", "state", "text", "update", "value",
})  # fmt: skip
"""In a payload, what is under one of these keys is content."""

_SEQUENCES = (list, tuple, set, frozenset, deque)
_SIZED = (str, bytes, bytearray, dict, *_SEQUENCES)
_PLAIN_NAMES = {"FrozenDict": "dict", "FrozenList": "list"}
_WRITTEN_OUT = (date, time, timedelta, Decimal, UUID, PurePath)


@dataclass(frozen=True)
class Content:
    """Marks a value in a payload as content, whatever its key.

    Without it, content is anything under the keys `input`, `inputs`, `output`, `outputs`, `args`, `kwargs`,
    `arguments`, `result`, `response`, `prompt`, `instructions`, `messages`, `content`, `text`, `delta`, `value`,
    `state`, `update` and `error_message`. So is a payload that is not a mapping, and all but whole numbers in a
    `*.delta` event.
    """

    value: Any


def summary(value: Any) -> FrozenDict:
    name = type(value).__name__
    return FrozenDict(type=_PLAIN_NAMES.get(name, name), size=len(value) if isinstance(value, _SIZED) else None)


class Converter:
    """Makes one mapping. It never calls `repr` on an unknown object, which could leak or take for ever."""

    def __init__(self, scrub: Scrubber, *, summarise: bool) -> None:
        self._scrub = scrub
        self._summarise = summarise
        self._values = MAX_VALUES
        self._characters = MAX_CHARACTERS
        self._path: list[int] = []

    def convert(self, value: Any) -> Any:
        self._values -= 1
        if isinstance(value, str):
            return self.text(value.value if isinstance(value, Enum) else value)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, Enum):
            return self.convert(value.value)
        if isinstance(value, int):
            if value.bit_length() > 256:
                return summary(value)
            return int(value) if self._scrub(digits := str(int(value))) == digits else REDACTED
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if isinstance(value, Content):
            return summary(value.value) if self._summarise else self.convert(value.value)
        if isinstance(value, SECRET_TYPES):
            return REDACTED
        if id(value) in self._path:
            return "[cycle]"
        if len(self._path) >= MAX_DEPTH:
            return TRUNCATED
        self._path.append(id(value))
        try:
            return self._compound(value)
        except Exception:  # a broken `__str__`, or a dict that another thread is changing
            return summary(value)
        finally:
            self._path.pop()

    def text(self, text: str) -> str:
        room = max(self._characters, 100)
        if len(text) > room + self._scrub.longest:
            # The cut may fall inside a secret, and what is left of that would not be recognised.
            scrubbed = self._scrub(text[: room + self._scrub.longest])
            text = scrubbed[: max(len(scrubbed) - self._scrub.longest, 0)] + TRUNCATED
        else:
            text = self._scrub(text)
        self._characters -= len(text)
        return str.__str__(text) if text.isascii() else text.encode(errors="replace").decode()

    def _compound(self, value: Any) -> Any:
        if (fields := fields_of(value)) is not None:
            return self._mapping(fields)
        if isinstance(value, _SEQUENCES):
            if is_secret_pair(value):
                return FrozenList([self.convert(value[0]), REDACTED])  # type: ignore[index]
            items: list[Any] = []
            for item in value:
                if self._values <= 0:
                    return FrozenList([*items, TRUNCATED])
                items.append(self.convert(item))
            return FrozenList(items)
        if isinstance(value, BaseException):
            return self._mapping({"error": type(value).__name__, "error_message": str(value)})
        if isinstance(value, Decimal) and value.is_finite() and abs(value.adjusted()) < 50:
            return self.text(f"{value:f}")  # 0.0000002, and not 2E-7
        if isinstance(value, _WRITTEN_OUT):
            return self.text(value.isoformat() if isinstance(value, date | time) else str(value))
        return summary(value)

    def _mapping(self, fields: Mapping[Any, Any], *, of_counts: bool = False) -> FrozenDict:
        items: dict[str, Any] = {}
        is_top = len(self._path) == 1 and not of_counts
        for key, item in fields.items():
            if is_top and len(items) < 50:  # a huge argument must not push out the usage
                self._values = max(self._values, 50)
            if self._values <= 0:
                items[TRUNCATED] = f"{len(fields) - len(items)} more"
                break
            name = self.text(key) if isinstance(key, str) else str(self.convert(key))
            if looks_secret(name[-128:]) or (name.endswith("tokens") and isinstance(item, str | list)):
                item = REDACTED
            elif (
                name.lower() in CONTENT_KEYS and not isinstance(item, Content) and not (of_counts and type(item) is int)
            ):
                item = Content(item)
            counts = fields_of(item) if is_top and name == "usage" else None
            items[name] = self.convert(item) if counts is None else self._mapping(counts, of_counts=True)
        return FrozenDict(items)


def convert_payload(kind: str, payload: Any, scrub: Scrubber, *, summarise: bool) -> FrozenDict:
    if payload is None:
        return FrozenDict()
    if summarise and type(payload) is dict and len(payload) == 1 and payload.keys() <= CONTENT_KEYS:
        ((key, value),) = payload.items()  # as most are: an input or an output
        if not isinstance(value, Content):
            return FrozenDict({key: summary(value)})
    converted: FrozenDict = Converter(scrub, summarise=summarise).convert(_as_mapping(kind, payload))
    return converted


def _as_mapping(kind: str, payload: Any) -> Mapping[str, Any]:
    """A payload that is no mapping is content, and so is all that a delta says."""
    if not isinstance(payload, Mapping):
        return {"delta" if kind.endswith(".delta") else "value": payload}
    if kind.endswith(".delta"):
        return {key: item if isinstance(item, int | Content) else Content(item) for key, item in payload.items()}
    return payload


def failure(error: BaseException) -> dict[str, Any]:
    """The payload of a `failed` event."""
    cancelled = isinstance(error, GeneratorExit) or type(error).__name__ in ("CancelledError", "Cancelled")
    try:
        message = str(error)
    except Exception:
        message = ""
    return {"error": type(error).__name__, "error_message": message, "cancelled": cancelled}
