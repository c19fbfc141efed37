"""Closing instances: dependents first, each once, and all of them even when one fails."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from agentroster._scopes.closers import Closer, Closing
from agentroster._scopes.scope import AppScope, RunScope, Scope, SharedScope
from agentroster._system.loops import Steps, Wait, block_on
from agentroster._system.pools import Pool
from agentroster._system.threads import in_own_thread

_RETIRING = Pool("teardown", each=8, total=64, daemon=False)  # an exit must not cut a teardown short
"""Closes what has been replaced or evicted, by tenant. No request waits for it."""


def unfinished(batches: Iterable[Closing]) -> tuple[Closing, ...]:
    return tuple(batch for batch in batches if not batch.is_set)


class Teardown:
    """One batch of teardowns, and of scopes to seal after them. Fill it under the lock, and run it without.

    A dependent is never in a wider scope than its dependency, and within a scope it was built later. So the batch
    closes the narrowest scope first, and each from its end. A wait for a teardown ends after `teardown_timeout`, so
    a wait for another batch ends too.
    """

    after: tuple[Closing, ...] = ()
    """Batches that may hold dependents of this one's instances."""
    _followed: Scope | None = None
    _room = 1000  # for what teardowns get; two that get each other would never end

    def __init__(self, app: AppScope) -> None:
        self._app = app
        self._to_seal: list[Scope] = []
        self.parts: list[tuple[Scope, Sequence[Closer]]] = []

    def add(self, home: Scope, closers: Sequence[Closer], error: BaseException | None = None) -> None:
        """`closers` are in the order of their opening, and will see `error`."""
        if closers:
            self.parts.append((home, closers))
        if error is not None:
            for closer in closers:
                closer.error = error

    def take(
        self, home: Scope, error: BaseException | None = None, which: Callable[[Closer], bool] | None = None
    ) -> None:
        """Move the scope's closers, or some of them, into the batch. A build may be adding one without the lock."""
        taken = home.closers.copy() if which is None else list(filter(which, home.closers.copy()))
        if which is None:
            del home.closers[: len(taken)]
        else:
            for closer in taken:
                home.closers.remove(closer)
        self.add(home, taken, error)

    def follow(self, run: Scope, error: BaseException | None) -> None:
        """Also close what the run's teardowns get, each right after the one that got it, and so before what it uses."""
        self._followed, self._left_to_it, self._error = run, len(run.closers), error

    def _take_new(self, run: Scope) -> list[Closer]:
        with self._app.lock:
            new = run.closers[self._left_to_it :][: self._room]
            del run.closers[self._left_to_it : self._left_to_it + len(new)]
        self._room -= len(new)
        for closer in new:
            closer.error = self._error
        return new

    def take_scope(self, scope: Scope, error: BaseException | None = None) -> None:
        """The scope stays readable until the batch is done, for the code after each `yield`."""
        scope.closing = True
        if isinstance(scope, SharedScope):
            scope.evict()
        self._to_seal.append(scope)
        self.after += scope.closing_elsewhere
        self.take(scope, error)

    @property
    def needs_loop(self) -> bool:
        for _, closers in self.parts:
            for closer in closers:
                if closer.loop:
                    return True
        return bool(self.after) and any(batch.needs_loop for batch in unfinished(self.after))

    def _can_be_waited_for(self) -> bool:
        """Whether each loop that it needs goes on while this thread blocks."""
        loops = [closer.loop for _, closers in self.parts for closer in closers]
        if not all(loop.runs_elsewhere for loop in loops if loop):
            return False
        return not any(batch.needs_loop for batch in unfinished(self.after))

    def steps(self, blocking: bool) -> Steps[list[Closer]]:
        """Close everything, and return the closers that failed. A cancellation takes effect only at the end.

        A `blocking` caller may be on the very loop that an async teardown needs. That batch goes to the background.
        """
        if blocking and self.needs_loop and not self._can_be_waited_for():
            self.start_in_background(is_awaited=True)
            return []
        return (yield from self._close())

    def start_in_background(self, tenant: str | None = None, *, is_awaited: bool = False) -> None:
        """Close everything from a thread, and log the failures. What the instances may depend on waits for that.

        It takes its turn among the tenant's batches, unless it `is_awaited` by a run's end.
        """
        if not self.parts and not unfinished(self.after):
            self._seal()
            return
        done, app = Closing(self.needs_loop), self._app
        with app.lock:
            app.in_background = (*unfinished(app.in_background), done)
            for scope in {scope for home, _ in self.parts for scope in home.homes()[:-1]}:
                scope.closing_elsewhere = (*unfinished(scope.closing_elsewhere), done)
        if is_awaited:
            in_own_thread("teardown", partial(self._close_and_log, done), daemon=False)
        else:
            _RETIRING.submit((app, tenant), partial(self._close_and_log, done))

    def _close_and_log(self, done: Closing) -> None:
        try:
            log(self._app, block_on(self._close()))
        finally:
            done.set()

    def _close(self) -> Steps[list[Closer]]:
        cancelled, failed, timeout = None, [], self._app.teardown_timeout
        for batch in self.after:
            cancelled = (yield Wait(batch, shielded=True)) or cancelled
        if len(self.parts) > 1:
            self.parts.sort(key=lambda part: -part[0].level)
        for home, closers in self.parts:
            pending = list(closers)
            while pending:
                closer = pending.pop()
                error = closer.error
                origin = error.__traceback__ if error else None
                if closing := closer.close():
                    cancelled = (yield Wait(closing, timeout, shielded=True)) or cancelled
                    if not closing.is_set:
                        closer.give_up(timeout)
                if error:
                    error.__traceback__ = origin  # without the frames of the generator it was thrown into
                if isinstance(home, RunScope) and (home is self._followed or home.closing) and not closer.is_forgotten:
                    home.note_spent(closer)
                if closer.failure:
                    failed.append(closer)
                if home is self._followed and len(home.closers) > self._left_to_it:
                    pending += self._take_new(home)
        if self._to_seal:
            self._seal()
        if cancelled:
            log(self._app, failed)
            raise cancelled
        return failed

    def _seal(self) -> None:
        with self._app.lock:
            for scope in self._to_seal:
                scope.seal()


def log(app: AppScope, failed: Iterable[Closer]) -> None:
    """For teardowns that no caller is responsible for: they must not fail some other tenant's request."""
    for closer in failed:
        if failure := closer.failure:
            closer.failure = None
            app.bus.log.failure(f"closing {closer.node.definition.id}", failure)


def report(app: AppScope, failed: list[Closer], error: BaseException | None = None) -> None:
    """Raise the failures as one group. If the block is raising `error` already, that goes on, with a note."""
    if not failed:
        return
    summary = f"teardown failed for {', '.join(closer.node.definition.id for closer in failed)}"
    if error is None:
        raise BaseExceptionGroup(summary, [closer.failure for closer in failed if closer.failure])
    error.add_note(f'{summary} too; see the log "agentroster"')
    log(app, failed)


def close_earlier(run: Scope, blocking: bool) -> Steps[list[Closer]]:
    """Close the instances that a request has set aside. They may hold a lock that a new one would wait for."""
    with run.owner.lock:
        batch = run.earlier.pop() if run.earlier else None
    return (yield from batch.steps(blocking)) if batch else []
