"""Closing instances: dependents first, each once, and all of them even when one fails."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from agentroster.events.failures import log_failure
from agentroster.loops import Latch
from agentroster.scopes.generators import Closer
from agentroster.threads import in_own_thread

if TYPE_CHECKING:
    from agentroster.scopes.app import AppScope
    from agentroster.scopes.build import Build
    from agentroster.scopes.scope import Scope


class Closing(Latch):
    """Set when a batch that is closing in the background is done."""

    __slots__ = ("needs_loop",)

    def __init__(self, needs_loop: bool) -> None:
        super().__init__()
        self.needs_loop = needs_loop


def unfinished(batches: Iterable[Closing]) -> tuple[Closing, ...]:
    return tuple(batch for batch in batches if not batch.is_set)


class Teardown:
    """One batch of instances and scopes to close. Fill it under the lock, and run it without.

    Each wait for a teardown ends after `teardown_timeout`, so a wait for another batch ends too.
    """

    def __init__(self, app: AppScope) -> None:
        self._app = app
        self._steps: list[tuple[int, Closer, BaseException | None]] = []
        self._scopes: list[Scope] = []
        self._homes: set[Scope] = set()
        self.after: tuple[Closing, ...] = ()
        """Batches that may hold dependents of this one's instances."""

    @property
    def has_steps(self) -> bool:
        return bool(self._steps)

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
        waits_for_one = any(batch.needs_loop for batch in unfinished(self.after))
        return waits_for_one or any(closer.loop for _, closer, _ in self._steps)

    def run(self) -> list[Closer]:
        """Close everything, and return the closers that failed.

        The caller may be on the very loop that an async teardown needs, so such a batch goes to the background.
        """
        if self.needs_loop:
            self.start_in_background()
            return []
        return self._run_blocking()

    async def arun(self) -> list[Closer]:
        """Like `run`, but always waits. A cancellation takes effect only when everything is closed."""
        cancelled = None
        for latch in self.after:
            cancelled = await latch.outwait() or cancelled
        for closing in self._close_each():
            cancelled = await closing.outwait(self._app.teardown_timeout) or cancelled
        failed = self._finish()
        if cancelled:
            log(failed)
            raise cancelled
        return failed

    def start_in_background(self) -> None:
        """Close everything from a thread, and log the failures. What the instances may depend on waits for that."""
        if not self._steps and not unfinished(self.after):
            self._finish()
            return
        done, reaper = Closing(self.needs_loop), self._app.reaper
        with self._app.lock:
            reaper.closing = (*unfinished(reaper.closing), done)
            for scope in {scope for home in self._homes for scope in home.chain()[1:]}:
                scope.closing_elsewhere = (*unfinished(scope.closing_elsewhere), done)
        in_own_thread("teardown", partial(self._run_and_log, done), daemon=False)  # an exit must not cut it short

    def _run_and_log(self, done: Closing) -> None:
        try:
            log(self._run_blocking())
        finally:
            done.set()

    def _run_blocking(self) -> list[Closer]:
        for latch in self.after:
            latch.block()
        for closing in self._close_each():
            closing.block(self._app.teardown_timeout)
        return self._finish()

    def _close_each(self) -> Iterator[Latch]:
        """Start each teardown in turn. Where one goes on elsewhere, yield its latch for the caller to wait on."""
        # A dependency finishes building before its dependent does.
        for _, closer, error in reversed(sorted(self._steps, key=lambda step: step[0])):  # noqa: C413
            origin = error.__traceback__ if error else None
            if closing := closer.close(error):
                yield closing
                if not closing.is_set:
                    closer.give_up(self._app.teardown_timeout)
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
