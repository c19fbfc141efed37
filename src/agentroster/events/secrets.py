"""Recognising secrets: by the key that they are under, by their value, and by their place in a URL."""

from __future__ import annotations

import base64
import dataclasses
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, Protocol
from urllib.parse import quote, quote_plus, unquote

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from agentroster._values.frozen import FrozenDict, FrozenList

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
_BASE64_EDGE = re.compile(r"[\w+/-]={0,2}", re.ASCII)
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
    return (found for found in _contents(credential) if isinstance(found, str))


def can_change(credential: Any) -> bool:
    """Whether its text may be different next time, as that of a token that is refreshed in place."""
    return not all(map(_is_frozen, _contents(credential)))


def _is_frozen(value: Any) -> bool:
    return isinstance(value, str | float | bool | tuple | frozenset | FrozenDict | FrozenList | None)


def _contents(credential: Any) -> Iterator[Any]:
    """Its strings, and each object that was looked into to find them."""
    stack = [(credential.values, KEY_LIKE) if isinstance(credential, Configurable) else (credential, 1)]
    seen = set()
    for _ in range(1000):
        if not stack:
            return
        value, shortest = stack.pop()
        if isinstance(value, SECRET_TYPES):
            stack.append((value.get_secret_value(), 1))
        elif isinstance(value, bytes):
            # As text would show it, and in a form that gives the bytes back for Base64.
            stack += [(text, shortest) for text in {value.decode(errors=way) for way in ("replace", "surrogateescape")}]
        elif isinstance(value, str):
            if len(value.strip()) >= shortest:
                yield value.strip()
                stack += [(part, 1) for part in _parts(value.strip())]
        elif type(value) is int:
            if 10 ** (max(SHORT, shortest) - 1) <= value < 10**100:
                yield str(value)
        elif id(value) not in seen and (items := _items(value, shortest)) is not None:
            seen.add(id(value))
            yield value
            stack += [(item, 1 if looks_secret(key[:128]) else shortest) for key, item in items]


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


def _items(value: Any, shortest: int) -> Iterable[tuple[str, Any]] | None:
    if isinstance(value, list | tuple | set | frozenset):
        return [("", item) for item in islice(value, 1000)]
    if not isinstance(value, Mapping):
        if shortest > 1 or callable(value):  # an object in `configurable` is a client, not a secret
            return None
        slots = (name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ()))
        named = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
        value = {**named, **getattr(value, "__dict__", {})}
    return [(key if isinstance(key, str) else "", item) for key, item in islice(value.items(), 1000)]


class Index(Protocol):
    """More secrets than each text could be searched for."""

    longest: int

    def candidates(self, text: str) -> Iterable[str]: ...


class Scrubber:
    """Removes known secrets from text, however they have been escaped, URL-encoded or put into Base64."""

    def __init__(self, secrets: Iterable[str], index: Index | None = None) -> None:
        self._index = index
        self._given = set(secrets)
        self._escapable = [secret for secret in self._given if not is_plain(secret)]
        self._secrets = self._given.union(*map(_spellings, self._escapable))
        self._shortest = min((len(secret) for secret in self._given if len(secret) >= SHORT), default=math.inf)
        self.longest = max(map(len, self._secrets), default=0) * (4 if self._escapable else 2)
        """The most text that one secret may take up."""
        if index:
            self.longest = max(self.longest, index.longest)

    @cached_property
    def _encoded(self) -> set[str]:
        return set().union(*map(_in_base64, self._given))

    def __call__(self, text: str) -> str:
        # Spans are collected first, so that secrets that overlap go whole.
        spans = self._spans(text)
        if self._index and (candidates := self._index.candidates(text)):
            spans += Scrubber(candidates)._spans(text)
        if spans:
            text = _without(text, spans)
        if "=" in text:
            text = _PARAMETER.sub(lambda m: f"{m[1]}={REDACTED}" if looks_secret(m[1]) else m[0], text)
        if "://" in text or "Bearer " in text or "Basic " in text:
            text = _AFTER_MARK.sub(lambda m: (m[1] or m[2]) + REDACTED, text)
        return text

    def signs(self) -> set[str]:
        """A text in which it finds one of its secrets contains one of these."""
        plain_parts = {max(_SPECIAL.split(secret)[::2], key=len) for secret in self._escapable}
        return self._secrets | self._encoded | {part for part in plain_parts if len(part) >= SHORT}

    def _spans(self, text: str) -> list[tuple[int, int]]:
        spans = [span for secret in self._secrets if secret in text for span in _exactly(secret, text)]
        if self._escapable:
            spans += [span for secret in self._escapable for span in _however_escaped(secret, text)]
        if len(text) > self._shortest:
            spans += [span for form in self._encoded if form in text for span in _with_its_edges(form, text)]
        return spans


def _spellings(secret: str) -> set[str]:
    raw = secret.encode(errors="replace")
    in_urls = {quote(raw), quote(raw, safe=""), quote_plus(raw)}
    return in_urls | {json.dumps(secret)[1:-1], repr(secret)[1:-1], repr(raw)[2:-1]}


def _in_base64(secret: str) -> set[str]:
    """The characters that depend on the secret alone, for each of the three places where it can start in a group."""
    if len(secret) < SHORT:
        return set()
    try:
        raw = secret.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raw = secret.encode(errors="replace")
    forms = set()
    for before in range(3):
        first, end = math.ceil(before * 8 / 6), (before + len(raw)) * 8 // 6
        form = base64.b64encode(bytes(before) + raw)[first:end].decode()
        url_safe = form.replace("+", "-").replace("/", "_")
        forms |= {form, url_safe, form.replace("+", "%2B").replace("/", "%2F"), form.replace("/", "\\/")}
    return forms


def _with_its_edges(form: str, text: str) -> Iterator[tuple[int, int]]:
    """The character on each side may hold a few of the secret's bits, and padding tells its length."""
    for start, end in _exactly(form, text):
        if _BASE64_EDGE.fullmatch(text[start - 1 : start]):
            start -= 1
        after = _BASE64_EDGE.match(text, end)
        yield start, after.end() if after else end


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
