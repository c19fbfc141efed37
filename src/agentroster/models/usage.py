"""A request to a model as middleware sees it, and what it used."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from operator import add, sub
from typing import Any, NamedTuple

from pydantic import BaseModel, PydanticUserError

from agentroster.events.secrets import fields_of

BYTES_PER_TOKEN = 4
MAX_COUNT = 10**10
"""More of any unit than a request can use, and little enough for a database to add up."""
_TOKENS_PER_FILE = 1000
_PUNCTUATION = 6
"""The quotes, colon, comma and spaces around a value in JSON."""
_LONGEST_NUMBER = 24
_LINKS = ("url", "image_url", "file_id", "file_uri", "file_data", "base64")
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
    def _size(self) -> Size:
        return measure(self._prompt)

    @property
    def prompt_tokens(self) -> int:
        """An estimate of the size of the prompt, with its instructions and tools."""
        return self._size.tokens

    @property
    def usage(self) -> ModelUsage:
        """What the request used, once `next` has returned or raised. One that was never sent used nothing."""
        return self._usage()


class Size(NamedTuple):
    text: int = 0
    """In bytes."""
    structure: int = 0
    """The bytes that JSON can add to the text: keys, numbers and punctuation."""
    files: int = 0
    links: int = 0
    """Fields that stand for a file, such as a document's URL, whose tokens its size here says nothing of."""

    @property
    def tokens(self) -> int:
        """An estimate: a token for every four bytes of text, and a flat count for each file."""
        return math.ceil(self.text / BYTES_PER_TOKEN) + self.files * _TOKENS_PER_FILE


def estimate_tokens(value: Any) -> int:
    return measure(value).tokens


def measure(value: Any) -> Size:
    """The size of a value of any shape. A container that occurs twice counts twice, but is walked once."""
    text = structure = files = links = 0
    sizes: dict[int, tuple[Any, tuple[int, ...]]] = {}  # each with its container, so that no other gets that id
    waiting: list[Any] = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, bytes) or (isinstance(item, str) and _is_encoded_file(item)):
            files += 1
        elif isinstance(item, str):
            text += size_of(item)
        elif isinstance(item, int | float):
            structure += _LONGEST_NUMBER
        elif type(item) is _End:
            sizes[id(item.of)] = item.of, tuple(map(sub, (text, structure, files, links), item.before))
        elif id(item) in sizes:
            text, structure, files, links = map(add, (text, structure, files, links), sizes[id(item)][1])
        elif item is not None:
            sizes[id(item)] = item, Size()  # which is what it adds where it contains itself
            waiting.append(_End(item, (text, structure, files, links)))
            if isinstance(item, list | tuple):
                waiting += item
                structure += len(item) * _PUNCTUATION
            elif fields := fields_of(item) or _schema_of(item):
                waiting += fields.values()
                links += any(map(fields.get, _LINKS))
                structure += sum(size_of(str(key)) + _PUNCTUATION for key in fields)
    return Size(text, structure, files, links)


def _schema_of(item: object) -> Mapping[str, Any] | None:
    """A request may name a pydantic model for its output, and what is sent is that model's schema."""
    if isinstance(item, type) and issubclass(item, BaseModel):
        with suppress(PydanticUserError):
            return item.model_json_schema()
    return None


class _End(NamedTuple):
    """Marks where the contents of a container end."""

    of: Any
    before: tuple[int, ...]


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
