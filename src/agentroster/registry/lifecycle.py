"""Entering and closing the registry as a whole."""

from __future__ import annotations

from agentroster.errors import ScopeError
from agentroster.registry.reporter import Reporter
from agentroster.scopes.app import AppScope
from agentroster.scopes.teardown import report


def enter(app: AppScope, reporter: Reporter, *, is_async: bool) -> None:
    """Entries nest, and entering a closed registry opens it again, as a test client does with its lifespan."""
    with app.lock:
        if app.closed:
            app.closed = app.closing = False
        app.entered += 1
        app.entered_async += is_async
        starts = is_async and app.entered_async == 1
    if starts:
        reporter.start()


def leave(app: AppScope, *, is_async: bool) -> bool:
    """Returns whether that was the last entry."""
    with app.lock:
        app.entered -= 1
        app.entered_async = max(app.entered_async - is_async, 0)  # a fork has reset the count
        return not app.entered


def close(app: AppScope, reporter: Reporter, error: BaseException | None = None) -> None:
    if app.reaper.needs_loop():
        raise ScopeError("some instances have an async teardown, so close with `await registry.aclose()`")
    failed = app.reaper.everything(for_good=True).run()
    reporter.stop()
    report(failed, error)


async def aclose(app: AppScope, reporter: Reporter, error: BaseException | None = None) -> None:
    await _finish(app, reporter, error, for_good=True)


async def leave_loop(app: AppScope, reporter: Reporter, error: BaseException | None) -> None:
    """The last `async with` ends inside a plain `with`. Nothing could close async instances later."""
    await _finish(app, reporter, error, for_good=False)


async def _finish(app: AppScope, reporter: Reporter, error: BaseException | None, *, for_good: bool) -> None:
    try:
        await reporter.drain()
    finally:
        try:
            failed = await app.reaper.everything(for_good=for_good).arun()
            await reporter.drain()  # what the teardowns have emitted
        finally:
            reporter.stop()
    report(failed, error)
