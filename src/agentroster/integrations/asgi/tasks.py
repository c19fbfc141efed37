"""Seeing a background task start. After a stream is cut off, no message tells its last steps from the first task."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import wraps

from starlette.background import BackgroundTask

BEFORE_TASK: ContextVar[tuple[Callable[[], Awaitable[None]], ...]] = ContextVar("before_task", default=())
"""A function for each run that stands for the current request. Two registries may each have one."""

_run_task = BackgroundTask.__call__


@wraps(_run_task)
async def _announce_and_run(self: BackgroundTask) -> None:
    for announce in reversed(BEFORE_TASK.get()):
        await announce()
    await _run_task(self)


BackgroundTask.__call__ = _announce_and_run  # type: ignore[method-assign]
