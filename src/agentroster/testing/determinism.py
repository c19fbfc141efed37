"""Ids and times that are the same in every run of a test."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from agentroster import Registry
from agentroster.adapters import use_ids_and_clock


@contextmanager
def deterministic(
    registry: Registry, start: datetime = datetime(2000, 1, 1, tzinfo=UTC), step: timedelta = timedelta(milliseconds=1)
) -> Iterator[None]:
    """Inside the block, ids count up from `id-1`, and each event is one `step` later than the one before."""
    ids, ticks = itertools.count(1), itertools.count()
    first = start if start.tzinfo else start.replace(tzinfo=UTC)
    with use_ids_and_clock(registry, lambda: f"id-{next(ids)}", lambda: first + step * next(ticks)):
        yield
