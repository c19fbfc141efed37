"""Ids and times that are the same in every run of a test."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from agentroster.registry.registry import Registry


@contextmanager
def deterministic(
    registry: Registry, start: datetime = datetime(2000, 1, 1, tzinfo=UTC), step: timedelta = timedelta(milliseconds=1)
) -> Iterator[None]:
    """Inside the block, ids count up from `id-1`, and each event is one `step` later than the one before."""
    app, bus = registry._app, registry._reporter.bus
    before, ids, ticks = (app.new_id, bus.now), itertools.count(1), itertools.count()
    first = start if start.tzinfo else start.replace(tzinfo=UTC)
    app.new_id, bus.now = lambda: f"id-{next(ids)}", lambda: first + step * next(ticks)
    try:
        yield
    finally:
        app.new_id, bus.now = before
