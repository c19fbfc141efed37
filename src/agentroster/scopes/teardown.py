"""Closing instances: dependents first, each once, and all of them even when one fails."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING

import anyio

from agentroster.events.failures import log_failure
from agentroster.loops import Latch, Loop
from agentroster.scopes.generators import Closer

if TYPE_CHECKING:
    from agentroster.scopes.app import AppScope
    from agentroster.scopes.build import Build
    from agentroster.scopes.scope import Scope


class Closing(Latch):
    """Set when a batch that is closing on `loop` is done."""

    __slots__ = ("loop",)

    def __init__(self, loop: Loop) -> None:
        super().__init__()
        self.loop = loop


def unfinished(batches: Iterable[Closing]) -> tuple[Closing, ...]:
    return tuple(batch for batch in batches if not batch.is_set)


class Teardown:
    """One batch of instances and scopes to close. Fill it under the lock, and run it without."""

    def __init__(self, app: AppScope) -> None:
        self._app = app
        self._steps: list[tuple[int, Closer, BaseException | None]] = []
        self._scopes: list[Scope] = []
        self._homes: set[Scope] = set()
        self.after: tuple[Closing, ...] = ()
        """Batches that may hold dependents of this one's instances."""

    def add(self, build: Build, error: BaseException | None = None) -> None:
        build.home.to_close.pop(build, None)
        closers, build.closers = build.closers, ()
        if closers:
            self._homes.add(build.home)
        self._steps += [(build.order, closer, error) for closer in closers]

    def add_scope(self, scope: Scope, error: BaseException | None = None) -> None:
        """The scope stays readable until the batch is done, for the code after each `yield`."""
        scope.closing = True
        self._scopes.append(scope)
        self.after += scope.closing_elsewhere
        for build in list(scope.to_close):
            self.add(build, error)

    @property
    def needs_loop(self) -> bool:
        return any(closer.loop for _, closer, _ in self._steps)

    def run(self, *, may_queue: bool = False) -> list[Closer]:
        """Close everything now, and return the closers that failed.

        If an event loop is needed, the whole batch is left to a task there, which logs its failures.
        With `may_queue`, so is a batch that has others to wait for.
        """
        loops = [closer.loop for _, closer, _ in self._steps if closer.loop]
        if may_queue and self._steps:
            loops += [batch.loop for batch in unfinished(self.after)]
        if loops:
            loops[0].spawn(partial(self._in_background, self.begin(loops[0])), Context())
            return []
        for closer, error in self._in_order():
            closer.close(error)
        return self._finish()

    def begin(self, loop: Loop) -> Closing:
        """Have what its instances may depend on wait for this batch. Set the result when it is done."""
        done, reaper = Closing(loop), self._app.reaper
        with self._app.lock:
            reaper.closing = (*unfinished(reaper.closing), done)
            for scope in {scope for home in self._homes for scope in home.chain()[1:]}:
                scope.closing_elsewhere = (*unfinished(scope.closing_elsewhere), done)
        return done

    async def arun(self) -> list[Closer]:
        """Like `run`, but waits. A cancellation takes effect only when everything is closed."""
        cancelled = None
        for latch in self.after:
            cancelled = await latch.outwait() or cancelled
        for closer, error in self._in_order():
            if closing := closer.close(error):
                cancelled = await closing.outwait() or cancelled
        failed = self._finish()
        if cancelled:
            log(failed)
            raise cancelled
        return failed

    async def _in_background(self, done: Latch) -> None:
        try:
            with suppress(anyio.get_cancelled_exc_class()):
                log(await self.arun())
        finally:
            done.set()

    def _in_order(self) -> Iterator[tuple[Closer, BaseException | None]]:
        # A dependency finishes building before its dependent does.
        for _, closer, error in reversed(sorted(self._steps, key=lambda step: step[0])):  # noqa: C413
            origin = error.__traceback__ if error else None
            yield closer, error
            if error:
                error.__traceback__ = origin  # without the frames of the generator it was thrown into

    def _finish(self) -> list[Closer]:
        with self._app.lock:
            for scope in self._scopes:
                scope.seal()
        return [closer for _, closer, _ in reversed(self._steps) if closer.failure]


def log(failed: Iterable[Closer]) -> None:
    """For teardowns that no caller is responsible for: they must not fail some other tenant's request."""
    for closer in failed:
        if failure := closer.failure:
            closer.failure = None
            log_failure(f"closing {closer.id}", failure)


def report(failed: list[Closer], error: BaseException | None = None) -> None:
    """Raise the failures as one group. If the block is raising `error` already, that goes on, with a note."""
    if not failed:
        return
    summary = f"teardown failed for {', '.join(closer.id for closer in failed)}"
    if error is None:
        raise BaseExceptionGroup(summary, [closer.failure for closer in failed if closer.failure])
    error.add_note(f'{summary} too; see the log "agentroster"')
    log(failed)
