"""A request to a model as middleware sees it, and what it used."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any

from agentroster.events.secrets import fields_of

BYTES_PER_TOKEN = 4
_TOKENS_PER_FILE = 1000
_NO_CONNECTION = {"ConnectError", "ConnectTimeout", "ConnectionRefusedError"}


@dataclass(frozen=True, kw_only=True)
class ModelUsage:
    """What one request used."""

    provider: str | None
    model_id: str | None
    """The model that answered, which may be another than the one that was asked."""
    tokens: Mapping[str, int | float]
    """Counts by unit, such as `input_tokens`, `output_tokens` and `web_searches`."""
    cost: Decimal | None
    """In US dollars, or `None` if a price is unknown."""
    estimated: bool
    """Whether the counts are a guess, because the request was cut off or the provider gave none."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelRequest:
    """The `input` of a `Call` to a model. Middleware may read it and refuse it, but not change it."""

    provider: str | None
    model_id: str | None
    max_output_tokens: int | None
    """The cap that the request itself sets, if any."""
    request: Any = field(repr=False)
    """The framework's own request."""
    _prompt: Any = field(repr=False)
    _usage: Callable[[], ModelUsage] = field(repr=False)

    @cached_property
    def prompt_tokens(self) -> int:
        """An estimate of the size of the prompt, with its instructions and tools."""
        return estimate_tokens(self._prompt)

    @property
    def usage(self) -> ModelUsage:
        """What the request used, once `next` has returned or raised. One that was never sent used nothing."""
        return self._usage()


def estimate_tokens(value: Any) -> int:
    """A token for every four bytes of the text in a value of any shape, and a flat count for each file."""
    size, waiting, seen = 0, [value], {}
    while waiting:
        item = waiting.pop()
        if isinstance(item, bytes) or (isinstance(item, str) and _is_encoded_file(item)):
            size += _TOKENS_PER_FILE * BYTES_PER_TOKEN
        elif isinstance(item, str):
            size += size_of(item)
        elif id(item) not in seen:
            seen[id(item)] = item
            if isinstance(item, list | tuple):
                waiting += item
            elif fields := fields_of(item):
                waiting += fields.values()
    return math.ceil(size / BYTES_PER_TOKEN)


def size_of(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _is_encoded_file(text: str) -> bool:
    """A data URL, or the base64 of a PNG, JPEG, GIF, WebP or WAV, or PDF file."""
    starts = ("data:", "iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR", "JVBERi0")
    return len(text) > _TOKENS_PER_FILE * BYTES_PER_TOKEN and text.startswith(starts) and " " not in text


def was_turned_away(error: BaseException) -> bool:
    """Whether the provider answered with an HTTP error or was never reached, so that there is nothing to pay."""
    cause: BaseException | None = error
    for _ in range(10):
        if cause is None:
            break
        status = getattr(cause, "status_code", None)
        if (isinstance(status, int) and status >= 400) or type(cause).__name__ in _NO_CONNECTION:
            return True
        cause = cause.__cause__
    return False
