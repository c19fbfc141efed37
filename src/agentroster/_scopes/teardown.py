"""Closing instances: dependents first, each once, and all of them even when one fails."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set
from functools import partial
from typing import TypeGuard

from agentroster._graph.nodes import Node
from agentroster._scopes.closers import Closer, Closing
from agentroster._scopes.context import get_current, outward
from agentroster._scopes.scope import AppScope, RunScope, Scope, SharedScope
from agentroster._system.loops import Loop, Steps, Wait, block_on, is_on_a_loop
from agentroster._system.pools import Pool
from agentroster._system.threads import in_own_thread
from agentroster.errors import ScopeClosed

MAX_LATE_TEARDOWNS = 1000  # of what a run's teardowns get; two that get each other would never end

_RETIRING = Pool("teardown", each=8, total=64, daemon=False)  # an exit must not cut a teardown short
"""Closes what has been replaced or evicted, by tenant. No request waits for it."""


def unfinished(batches: Iterable[Closing]) -> tuple[Closing, ...]:
    return tuple(batch for batch in batches if not batch.is_set)


class Part:
    """One scope's share of a batch. `closers` are in the order of their opening, and will see `error`."""

    __slots__ = ("closers", "error", "home", "spared")

    def __init__(
        self, home: Scope, closers: list[Closer], error: BaseException | None, spared: Set[Node] = frozenset()
    ) -> None:
        self.home, self.closers, self.error, self.spared = home, closers, error, spared

    def take_next(self) -> Closer | None:
        """The newest whose node is not `spared`."""
        with self.home.owner.lock:
            place = len(self.closers) - 1
            while place >= 0 and self.closers[place].node in self.spared:
                place -= 1
            return self.closers.pop(place) if place >= 0 else None

    def loops(self) -> list[Loop]:
        closers = [closer for closer in self.closers if closer.node not in self.spared]
        return [loop for closer in closers for each in (closer, *closer.guests) if (loop := each.loop)]


class Teardown:
    """One batch of teardowns, and of scopes to seal after them. Fill it under the lock, and run it without.

    A dependent is never in a wider scope than its dependency, and within a scope it was built later. So the batch
    closes the narrowest scope first, and each from its end. Before that it waits for whoever is closing dependents
    already: another batch, or a run whose block has been left. No wait is without an end.
    """

    after: tuple[Closing, ...] = ()
    """Set when those others are done."""

    def __init__(self, app: AppScope, *, is_one_request: bool = False) -> None:
        """A request fails with its first teardown that fails, so the others must see that and not commit."""
        self._app, self._is_one_request = app, is_one_request
        self._to_seal: list[Scope] = []
        self.parts: list[Part] = []

    def take(
        self, home: Scope, error: BaseException | None = None, which: Callable[[Closer], bool] | None = None
    ) -> list[Closer]:
        """Move the scope's closers, or some of them, into the batch. A build may be adding one without the lock."""
        if self.waits_for(home):
            return []
        taken = home.closers.copy() if which is None else list(filter(which, home.closers.copy()))
        if which is None:
            del home.closers[: len(taken)]
        else:
            for closer in taken:
                home.closers.remove(closer)
        if taken:
            self.parts.append(Part(home, taken, error))
        return taken

    def waits_for(self, scope: Scope) -> bool:
        """If it is a run that is closing its own instances, go after it, and return `True`."""
        if not _closes_itself(scope):
            return False
        seconds = self._app.teardown_timeout * (len(scope.closers) + 1)  # a sync one has no limit in its own thread
        ended = Closing(may_end_on_this_loop(scope), seconds)
        scope.ending = (*(scope.ending or ()), ended)
        if not scope.closed:  # read second, as `seal` reads `ending` second
            self.after += (ended,)
        return True

    def take_scope(self, scope: Scope, error: BaseException | None = None) -> None:
        """The scope stays readable until the batch is done, for the code after each `yield`."""
        if not _closes_itself(scope):
            scope.closing = True
        if isinstance(scope, SharedScope):
            scope.evict()
        self.seal_afterwards(scope)
        self.take(scope, error)

    def seal_afterwards(self, scope: Scope) -> None:
        self._to_seal.append(scope)
        self.after += scope.closing_elsewhere

    def cut_short(self, runs: Sequence[RunScope], why: str, error: BaseException | None = None) -> None:
        """Take runs that are still open. They must not commit half their work."""
        fail_open_runs(filter(has_open_instances, runs), why)
        for run in runs:
            self.take_scope(run, error or ScopeClosed(why))

    @property
    def needs_loop(self) -> bool:
        return any(part.loops() for part in self.parts) or any(batch.needs_loop for batch in unfinished(self.after))

    def _can_be_waited_for(self) -> bool:
        """Whether each loop that it needs goes on while this thread blocks."""
        if not all(loop.runs_elsewhere for part in self.parts for loop in part.loops()):
            return False
        return not any(batch.needs_loop for batch in unfinished(self.after))

    def steps(self, blocking: bool) -> Steps[list[Closer]]:
        """Close everything, and return the closers that failed. A cancellation takes effect only at the end.

        A `blocking` caller may be on the very loop that an async teardown needs. That batch goes to the background.
        """
        if blocking and not self._can_be_waited_for():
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
            for scope in {scope for part in self.parts for scope in part.home.homes()[:-1]}:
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
        cancelled, timeout = None, self._app.teardown_timeout
        failed: list[Closer] = []
        for batch in self.after:
            cancelled = (yield Wait(batch, batch.seconds, shielded=True)) or cancelled
        if len(self.parts) > 1:
            self.parts.sort(key=lambda part: -part.home.level)
        for part in self.parts:
            home, error, room = part.home, part.error, len(part.closers) + MAX_LATE_TEARDOWNS
            while room and (closer := part.take_next()):
                room -= 1
                for guest in closer.guests:
                    if closing := guest.close():
                        cancelled = (yield Wait(closing, timeout, shielded=True)) or cancelled
                if self._is_one_request:
                    error = error_after(error, failed)
                if error is not None:
                    closer.error, origin = error, error.__traceback__
                if closing := closer.close():
                    cancelled = (yield Wait(closing, timeout, shielded=True)) or cancelled
                    if not closing.is_set:
                        closer.give_up(timeout)
                if error is not None:
                    error.__traceback__ = origin  # without the frames of the generator it was thrown into
                if isinstance(home, RunScope) and not closer.is_forgotten:
                    if self._is_one_request or home.closing or home.ending is not None:
                        home.note_spent(closer)
                if closer.failure:
                    failed.append(closer)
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


def error_after(error: BaseException | None, failed: list[Closer]) -> BaseException | None:
    """What the teardowns that come after these are shown."""
    return error or (failed[0].failure if failed else None)


def has_open_instances(run: RunScope) -> bool:
    """Whether it, or a run around it, keeps one that has a teardown."""
    return any(home.closers for home in run.homes() if home.run)


def fail_open_runs(runs: Iterable[RunScope], why: str) -> None:
    """What they may have written through is closing, so their blocks must not end as if all were saved."""
    for run in runs:
        if run.ending is None:
            run.failure = run.failure or ScopeClosed(
                f"{why}, so instances that this run may have used were closed, and its work may be lost. "
                "Wait for it to end. Work that outlives a run opens its own, with parent=None"
            )


def _closes_itself(scope: Scope) -> TypeGuard[RunScope]:
    """Whether it is a run that is ending, which knows best how. One of its own teardowns cannot wait for that."""
    if not isinstance(scope, RunScope) or scope.ending is None:
        return False
    return not any(isinstance(frame, Scope) and scope in frame.homes() for frame in outward(get_current()))


def may_end_on_this_loop(scope: Scope) -> bool:
    """Whether it is an ending run that might never end while this thread blocks."""
    return _closes_itself(scope) and scope.is_async and is_on_a_loop()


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
