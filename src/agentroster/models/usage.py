"""A request to a model as middleware sees it, and what it used."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

from agentroster.events.secrets import fields_of

BYTES_PER_TOKEN = 4
MAX_COUNT = 10**10
"""More of any unit than a request can use, and little enough for a database to add up."""
_TOKENS_PER_FILE = 1000
_PUNCTUATION = 6
"""The quotes, colon, comma and spaces around a value in JSON."""
_LONGEST_NUMBER = 24
_LINKS = ("url", "image_url", "file_id", "file_uri")
_NO_CONNECTION = {"ConnectError", "ConnectTimeout", "ConnectionRefusedError"}


@dataclass(frozen=True, kw_only=True)
class ModelUsage:
    """What one request used.

    An answered request has the provider's counts. They are priced by the app's or tenant's own catalog entry, else by
    the provider's bill, else for the model that answered, at its service tier. A request that was cancelled, broke off
    or came without counts has an estimate, from the prompt and what had arrived: a token for four bytes of text, and
    1,000 for a file. One that got an HTTP error or no connection used nothing.
    """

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
    """The `input` of a `Call` to a model. Middleware may read it and refuse it, but not change it.

    To refuse, raise before `next`. Nothing is sent, and every later request of that invocation raises the same error,
    so no fallback or retry gets past it.

    `next` returns the framework's response when the request has ended, streamed or not, and a second `next` gives the
    same outcome. Middleware runs in a task of its own, so it can await in its `finally` even when the caller was
    cancelled. Its own timeout around `next` cancels the request.

    Under Pydantic AI, `request` is a `ModelRequestContext`. Under LangChain it has the `model`, `messages` and
    `options`, and `next` returns an `LLMResult`.
    """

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


@dataclass
class Size:
    bytes: int = 0
    files: int = 0
    links: int = 0
    """References to what the provider fetches or keeps itself, such as a document's URL."""


def estimate_tokens(value: Any) -> int:
    """A token for every four bytes of the text in a value of any shape, and a flat count for each file."""
    size = measure(value)
    return math.ceil(size.bytes / BYTES_PER_TOKEN) + size.files * _TOKENS_PER_FILE


def measure(value: Any, *, as_sent: bool = False) -> Size:
    """The text and files in a value of any shape. `as_sent` adds what JSON would: keys, numbers and repeats."""
    size, enclosing = Size(), set[int]()
    seen: dict[int, Any] = {}
    waiting: list[Any] = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, bytes) or (isinstance(item, str) and _is_encoded_file(item)):
            size.files += 1
        elif isinstance(item, str):
            size.bytes += size_of(item)
        elif type(item) is _End:
            enclosing.remove(item.of)
        elif item is None:
            continue
        elif id(item) not in (enclosing if as_sent else seen):
            seen[id(item)] = item
            enclosing.add(id(item))
            waiting.append(_End(id(item)))
            if isinstance(item, list | tuple):
                waiting += item
                size.bytes += len(item) * _PUNCTUATION * as_sent
            elif fields := fields_of(item):
                waiting += fields.values()
                size.links += any(fields.get(name) for name in _LINKS)
                if as_sent and isinstance(item, Mapping):
                    size.bytes += sum(size_of(str(key)) + _PUNCTUATION for key in item)
            elif as_sent:
                size.bytes += _LONGEST_NUMBER
    return size


class _End(NamedTuple):
    """Marks where the contents of a container end, so that a repeat can be told from a cycle."""

    of: int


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
