"""Lists come in pages. A page ends at an item's id, so it stays in place while the list changes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Annotated, Generic, TypeVar

from fastapi import Query
from pydantic import BaseModel

T = TypeVar("T")
Limit = Annotated[int, Query(ge=1, le=1000)]


class Paged(BaseModel, Generic[T]):
    items: list[T]
    next: str | None
    """What to pass for the next page, if there is one."""


def first(items: Iterable[T], limit: int, id_of: Callable[[T], str]) -> Paged[T]:
    """It reads one item beyond the page, and no more."""
    taken = list(islice(items, limit + 1))
    return Paged(items=taken[:limit], next=id_of(taken[limit - 1]) if len(taken) > limit else None)


def following(after: str, ids: Sequence[str]) -> Iterator[str]:
    """The sorted `ids` that come after one, without a walk over those before it."""
    return (ids[place] for place in range(bisect_right(ids, after), len(ids)))
