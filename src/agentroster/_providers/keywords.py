"""DI's `inner__a=1`, which passes `a=1` to the provider that is injected as `inner`."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any


def split_keywords(
    keywords: Mapping[str, Any], injected: Container[str]
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The keywords for the function itself, and those for each of its `injected` arguments.

    DI drops a keyword whose prefix names no argument. Here it stays with the function, so that a typo is an error.
    """
    plain: dict[str, Any] = {}
    passed_on: dict[str, dict[str, Any]] = {}
    for keyword, value in keywords.items():
        prefix, separator, name = keyword.partition("__")
        if separator and prefix in injected:
            passed_on.setdefault(prefix, {})[name] = value
        else:
            plain[keyword] = value
    return plain, passed_on
