"""Recognising secrets: by the key that they are under, by their value, and by their place in a URL."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

REDACTED = "[redacted]"
SECRET_TYPES = (SecretStr, SecretBytes, Secret)

SHORT = 6
"""A secret shorter than this is removed only as a whole word, or "eu" would garble "queue"."""
KEY_LIKE = 12
"""A value in `configurable` of this length counts as a secret whatever its key."""

_LAST_WORDS = frozenset({
    "apikey", "auth", "authorization", "bearer", "cookie", "cookies", "credential", "credentials", "dsn",
    "jwt", "key", "pwd", "sig", "signature", "token",
})  # fmt: skip
_ANYWHERE = re.compile("secret|passw|passphrase|apikey|privatekey|accesskey|(?:access|auth|refresh)token")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
is_plain = re.compile(r"[\w.~-]+", re.ASCII).fullmatch
_SPECIAL = re.compile(r"([^\w.~-]+)", re.ASCII)
_PARAMETER = re.compile(r"(?<![\w.-])([\w.-]{1,64})=([^\s&;#\"']+)")
_AFTER_MARK = re.compile(
    r"(://[^\s/:@]{0,128}:)[^\s/]{1,512}(?=@)|(\bBearer |(?i:authorization)\W{1,4}Basic )[\w.~+/=-]{8,}"
)


@dataclasses.dataclass(frozen=True)
class Configurable:
    """A `configurable` mapping, which holds secrets among harmless settings."""

    values: Mapping[str, Any]


@lru_cache(maxsize=1024)
def looks_secret(key: str) -> bool:
    """`api_key`, `X-Auth-Token` and `clientSecret` do. `input_tokens` and `token_count` do not."""
    words = [word.lower() for word in _WORDS.findall(key)]
    return bool(words) and (words[-1] in _LAST_WORDS or _ANYWHERE.search("".join(words)) is not None)


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """The public contents of a mapping, a pydantic model or a dataclass."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, BaseModel):
        hidden = {name for name, f in type(value).model_fields.items() if not f.repr or f.exclude}
        return {name: item for name, item in value if name not in hidden}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value) if f.repr}
    return None


def strings_in(credential: Any) -> Iterator[str]:
    """The text in a credential of any shape."""
    stack = [(credential.values, KEY_LIKE) if isinstance(credential, Configurable) else (credential, 1)]
    seen = set()
    for _ in range(1000):
        if not stack:
            return
        value, shortest = stack.pop()
        if isinstance(value, SECRET_TYPES):
            stack.append((value.get_secret_value(), 1))
        elif isinstance(value, bytes):
            stack.append((value.decode(errors="replace"), shortest))
        elif isinstance(value, str):
            if len(value.strip()) >= shortest:
                yield value.strip()
                stack += [(part, 1) for part in _parts(value.strip())]
        elif type(value) is int:
            if 10 ** (max(SHORT, shortest) - 1) <= value < 10**100:
                yield str(value)
        elif id(value) not in seen:
            seen.add(id(value))
            stack += [(item, 1 if looks_secret(key[:128]) else shortest) for key, item in _items(value, shortest)]


def _parts(text: str) -> list[Any]:
    """What is secret by itself inside a credential: a URL's password, a bearer's token, or the keys in JSON."""
    if text.startswith("{"):
        with suppress(ValueError, RecursionError):
            return [value for key, value in json.loads(text).items() if looks_secret(key[:128])]
    parts = [match[2] for match in _PARAMETER.finditer(text) if looks_secret(match[1])]
    parts += [match[0].removeprefix(match[1] or match[2]) for match in _AFTER_MARK.finditer(text)]
    return [spelling for part in parts for spelling in {part, unquote(part)} if spelling != text]


def is_secret_pair(value: Any) -> bool:
    """As in a list of headers: `("Authorization", "...")`."""
    if len(value) != 2 or not isinstance(value, list | tuple) or not isinstance(name := value[0], str | bytes):
        return False
    return looks_secret((name.decode("latin-1") if isinstance(name, bytes) else name)[-128:])


def _items(value: Any, shortest: int) -> Iterable[tuple[str, Any]]:
    if isinstance(value, list | tuple | set | frozenset):
        return [("", item) for item in islice(value, 1000)]
    if not isinstance(value, Mapping):
        if shortest > 1 or callable(value):  # an object in `configurable` is a client, not a secret
            return ()
        slots = (name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ()))
        named = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
        value = {**named, **getattr(value, "__dict__", {})}
    return [(key if isinstance(key, str) else "", item) for key, item in islice(value.items(), 1000)]


class Scrubber:
    """Removes known secrets from text, however their special characters have been escaped or URL-encoded."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = set(secrets)
        self._escapable = [secret for secret in self._secrets if not is_plain(secret)]
        for secret in self._escapable:
            raw = secret.encode(errors="replace")
            self._secrets |= {quote(raw), quote(raw, safe=""), quote_plus(raw)}
            self._secrets |= {json.dumps(secret)[1:-1], repr(secret)[1:-1], repr(raw)[2:-1]}
        self.longest = max(map(len, self._secrets), default=0) * (4 if self._escapable else 1)
        """The most text that one secret may take up."""

    def __call__(self, text: str) -> str:
        # Spans are collected first, so that secrets that overlap go whole.
        spans = [span for secret in self._secrets if secret in text for span in _exactly(secret, text)]
        if self._escapable:
            spans += [span for secret in self._escapable for span in _however_escaped(secret, text)]
        if spans:
            text = _without(text, spans)
        if "=" in text:
            text = _PARAMETER.sub(lambda m: f"{m[1]}={REDACTED}" if looks_secret(m[1]) else m[0], text)
        if "://" in text or "Bearer " in text or "Basic " in text:
            text = _AFTER_MARK.sub(lambda m: (m[1] or m[2]) + REDACTED, text)
        return text


def _exactly(secret: str, text: str) -> Iterator[tuple[int, int]]:
    start = text.find(secret)
    while start >= 0:
        end = start + len(secret)
        if len(secret) >= SHORT or not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()):
            yield start, end
        start = text.find(secret, end)


def _however_escaped(secret: str, text: str) -> list[tuple[int, int]]:
    """Where its plain parts follow each other, with room between them for an escape of an escape."""
    first, *rest = _SPECIAL.split(secret)
    plain = [first, *rest[1::2]]
    if (longest := max(plain, key=len)) not in text or len(longest) < SHORT:
        return []
    pattern = re.escape(first)
    for special, part in zip(rest[::2], plain[1:], strict=True):
        if part:  # atomic, so that it cannot backtrack
            pattern += f"(?>.{{1,{64 * len(special)}}}?{re.escape(part)})" if pattern else re.escape(part)
    return [match.span() for match in re.finditer(pattern, text, re.DOTALL)]


def _without(text: str, spans: list[tuple[int, int]]) -> str:
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], REDACTED]
        done = max(done, end)
    return "".join([*pieces, text[done:]])
