r"""Respelling a schema's patterns for `jsonschema_rs`, which takes only ECMA-262's strict grammar.

JavaScript without the `u` flag takes more, as does Python, so schemas in the wild have `[\w-.]` and bare braces.
Where the two differ, in `\Z` and `{,n}`, Python's meaning wins: nobody writes those for the literal text.
"""

from __future__ import annotations

import re
from typing import Any

_ESCAPE = r"\\[pPux]\{[^}]*\} | \\u[0-9a-fA-F]{4} | \\x[0-9a-fA-F]{2} | \\c[a-zA-Z] | \\."
_PIECE = re.compile(
    rf"(?P<escape>{_ESCAPE}) | \[(?P<set>(?:\\.|[^\]\\])*+)\] | (?P<unclosed>\[.*) | \{{(?:\d+,?\d*|,\d+)\}} | \{{",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_MEMBER = re.compile(rf"(?P<low>{_ESCAPE} | .) (?: - (?P<high>{_ESCAPE} | .) )?", re.VERBOSE | re.DOTALL)
_CLASS = re.compile(r"\\[dDsSwWpP]")

_DATA = frozenset({"const", "default", "enum", "examples"})
_BY_NAME = frozenset({"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"})


def respell_patterns(schema: Any, originals: dict[str, str]) -> None:
    """Change a schema's JSON in place. `originals` gets each `pattern` as it was written, by its new spelling."""
    if isinstance(schema, list):
        for item in schema:
            respell_patterns(item, originals)
    if not isinstance(schema, dict):
        return
    for keyword, value in schema.items():
        if keyword == "pattern" and isinstance(value, str):
            schema[keyword] = _respell(value)
            originals[schema[keyword]] = value
        elif keyword in _BY_NAME and isinstance(value, dict):
            respell_patterns(list(value.values()), originals)
            if keyword == "patternProperties":
                schema[keyword] = _respell_keys(value)
        elif keyword not in _DATA:
            respell_patterns(value, originals)


def _respell_keys(schemas: dict[str, Any]) -> dict[str, Any]:
    respelled: dict[str, Any] = {}
    for written, schema in schemas.items():
        pattern = _respell(written)
        respelled[pattern] = {"allOf": [respelled[pattern], schema]} if pattern in respelled else schema
    return respelled


def _respell(pattern: str) -> str:
    return _PIECE.sub(_respell_piece, pattern)


def _respell_piece(piece: re.Match[str]) -> str:
    text = piece[0]
    if text == r"\Z":
        return "$"
    if piece["escape"]:
        return _unescape(text)
    if (members := piece["set"]) is not None:
        opening = "[^" if members.startswith("^") else "["
        return opening + _MEMBER.sub(_respell_member, members.removeprefix("^")) + "]"
    if text == "{":
        return r"\{"
    if text.startswith("{,"):
        return "{0" + text[1:]
    return text


def _respell_member(member: re.Match[str]) -> str:
    """A hyphen beside a class such as `\\w` makes no range, and stands for itself."""
    low, high = member["low"], member["high"]
    if high is None:
        return _unescape(low)
    hyphen = r"\-" if _CLASS.match(low) or _CLASS.match(high) else "-"
    return _unescape(low) + hyphen + _unescape(high)


def _unescape(text: str) -> str:
    r"""The library reads `\<` and `\>` as the ends of a word, and refuses a backslash before what is not ASCII."""
    if text in (r"\<", r"\>") or (text.startswith("\\") and not text[1].isascii()):
        return text[1:]
    return text
