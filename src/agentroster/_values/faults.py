"""Pydantic's validation errors, on one line and without the values that they quote."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any


def word_faults(faults: Iterable[Mapping[str, Any]], whole: str = "") -> str:
    """`faults` are an error's `errors()`. `whole` names the place of one that is about no single field."""
    places = ((".".join(map(str, fault["loc"])) or whole, fault["msg"]) for fault in faults)
    return "; ".join(f"{place}: {message}" if place else message for place, message in places)
