"""Reading and writing `definition.json`, losing nothing."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from types import NoneType
from typing import Any

from agentroster._system.files import write_whole
from agentroster.sources.problems import BadFile, read_bytes

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 100
"""Levels of JSON. A level of properties takes two or three."""


def read(file: Path) -> tuple[Any, str]:
    """The JSON, which has yet to pass `plain`, and its text."""
    data = read_bytes(file, MAX_BYTES)

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for key, value in pairs:
            if key in seen:
                named = f'in "{seen["name"]}", ' if "name" in seen else ""
                raise BadFile.at(file, line_of(text, seen.get("name")), f'{named}the key "{key}" is given twice')
            seen[key] = value
        return seen

    try:
        text = data.decode(json.detect_encoding(data))
        return json.loads(text, object_pairs_hook=without_repeats), text
    except UnicodeDecodeError as error:
        raise BadFile.at(file, data.count(b"\n", 0, error.start) + 1, "it is not text in UTF-8 or UTF-16") from None
    except json.JSONDecodeError as error:
        raise BadFile.at(file, error.lineno, f"invalid JSON: {error.msg}") from None
    except RecursionError:
        raise BadFile.at(file, None, f"it nests deeper than {MAX_DEPTH} levels") from None
    except BadFile:
        raise
    except ValueError:
        raise BadFile.at(file, None, "it has a number with thousands of digits") from None


def line_of(text: str, name: Any, section: str = "") -> int | None:
    """The line that names a feature, after the key `section`."""
    start = re.search(rf'"{section}"\s*:', text)
    found = re.compile(rf'"name"\s*:\s*"{re.escape(str(name))}"').search(text, start.end() if start else 0)
    return text.count("\n", 0, found.start()) + 1 if found else None


def plain(value: Any, depth: int = 0) -> Any:
    """A copy as JSON, without the functions. Anything else that is not JSON, such as a secret, is refused."""
    if type(value) is str:
        return value
    if depth > MAX_DEPTH:
        raise BadFile.at(None, None, f"it nests deeper than {MAX_DEPTH} levels")
    if isinstance(value, (list, tuple)):
        return [plain(item, depth + 1) for item in value if not callable(item)]
    if isinstance(value, (str, int, NoneType)) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, (dict, Mapping)) and all(isinstance(key, str) for key in value):
        return {key: plain(item, depth + 1) for key, item in value.items() if not callable(item)}
    what = value if isinstance(value, float) else f"a {type(value).__name__}"
    raise BadFile.at(None, None, f"a definition is JSON, and cannot hold {what}")


def write(file: Path, definition: Any) -> None:
    text = json.dumps(definition, indent=2, ensure_ascii=False) + "\n"
    write_whole(file, text.encode(errors="backslashreplace"))  # which is JSON's escape for half a surrogate pair
