"""Lists come in pages. A page ends at an item's id, so it stays in place while the list changes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Generic, TypeVar

from fastapi import Query
from pydantic import BaseModel

T = TypeVar("T")
Limit = Annotated[int, Query(ge=1, le=1000)]


class Paged(BaseModel, Generic[T]):
    items: list[T]
    next: str | None
    """What to pass for the next page, if there is one."""


def first(items: list[T], limit: int, id_of: Callable[[T], str]) -> Paged[T]:
    return Paged(items=items[:limit], next=id_of(items[limit - 1]) if len(items) > limit else None)
