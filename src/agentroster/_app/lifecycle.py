"""Entering and closing the registry as a whole."""

from __future__ import annotations

from functools import partial

from agentroster._app.app import App
from agentroster._scopes import reaper
from agentroster._scopes.teardown import Teardown, report
from agentroster._system.loops import block_on, wait_on
from agentroster._system.portal import PORTAL
from agentroster._system.sync_callers import SyncCaller
from agentroster.errors import ScopeError


def enter(app: App, *, is_async: bool) -> None:
    """Entries nest, and entering a closed registry opens it again, as a test client does with its lifespan."""
    with app.lock:
        if app.closed:
            app.closed = app.closing = False
        app.entered += 1
        app.entered_async += is_async
        starts = is_async and app.entered_async == 1
    if starts:
        if app.has_used_portal:
            app.has_used_portal = False
            reaper.retire_all(app)
        app.reporter.start()


def leave(app: App, *, is_async: bool) -> bool:
    """Returns whether that was the last entry."""
    with app.lock:
        app.entered -= 1
        app.entered_async = max(app.entered_async - is_async, 0)  # a fork has reset the count
        return not app.entered


def close(app: App, error: BaseException | None = None) -> None:
    if app.reporter.loop is PORTAL and PORTAL.has_started and PORTAL.runs_elsewhere:
        SyncCaller(PORTAL).call(partial(aclose, app, error))
        return
    if reaper.needs_loop(app):
        raise ScopeError("some instances have an async teardown, so close with `await registry.aclose()`")
    failed = block_on(_everything(app, for_good=True).steps(blocking=True))
    app.reporter.stop()
    if app.ledger:
        block_on(app.ledger.closing())
    report(app, failed, error)


async def aclose(app: App, error: BaseException | None = None) -> None:
    await _finish(app, error, for_good=True)


async def leave_loop(app: App, error: BaseException | None) -> None:
    """The last `async with` ends inside a plain `with`. Nothing could close async instances later."""
    await _finish(app, error, for_good=False)


async def _finish(app: App, error: BaseException | None, *, for_good: bool) -> None:
    try:
        await app.reporter.drain()
    finally:
        try:
            failed = await wait_on(_everything(app, for_good=for_good).steps(blocking=False))
            await app.reporter.drain()  # what the teardowns have emitted
        finally:
            app.reporter.stop()
            if app.ledger:
                await wait_on(app.ledger.closing())
    report(app, failed, error)


def _everything(app: App, *, for_good: bool) -> Teardown:
    app.limit_storage.close()
    with app.lock:
        if for_good:
            app.tenants.forget()
        return reaper.everything(app, for_good=for_good)
