"""The end of a request's own work, while its run goes on, as for background tasks.

A request is its run and all that are open inside it, such as those of its dependencies. Their instances close with the
request's outcome, and later lookups build new ones. An agent that is still at work must not commit half of that.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from agentroster._scopes.closers import Closer
from agentroster._scopes.endings import close_under, needed_by_listeners
from agentroster._scopes.runs import Run
from agentroster._scopes.scope import RunScope
from agentroster._scopes.teardown import Part, Teardown, error_after, fail_open_runs, has_open_instances
from agentroster._system.loops import Steps
from agentroster.errors import ScopeClosed

_REQUEST_ENDED = "the request ended first"


def note_failure(run: Run, error: BaseException | None) -> None:
    """Say what the request's instances will close with, also those that it has yet to open."""
    with run.owner.lock:
        for each in _own_runs(run):
            each.pending_failure = error


def close_now(run: Run, error: BaseException | None, blocking: bool) -> Steps[list[Closer]]:
    """Close the request's instances as at a run's end, where a teardown is served those that are still open."""
    app, failed = run.owner, []
    if error is None and _independent_runs(run):
        failed = yield from close_under(partial(_independent_runs, run), _own_runs(run), _REQUEST_ENDED, blocking)
        error = error_after(error, failed)
    batch = Teardown(app, is_one_request=True)
    with app.lock:
        _take_from_independent(run, batch, error)
        for each in _own_runs(run):
            if not batch.waits_for(each) and each.closers:
                batch.parts.append(Part(each, each.closers, error, needed_by_listeners(each)))
        if batch.parts or failed:
            _mark(run, [], error)
    failed += yield from batch.steps(blocking)
    if batch.parts:
        fail_open_runs(_independent_runs(run), _REQUEST_ENDED)  # those that have started meanwhile
        _mark(run, [], error_after(error, failed))
    return failed


def set_aside(run: Run, error: BaseException | None) -> None:
    """Start afresh. What the request still holds will close with `error`, in `close_earlier`."""
    with run.owner.lock:
        if run.pending_failure:
            note_failure(run, None)
        if not (run.records or run.closers or run.children or run.opened_inside):
            run.forget_all_but(set())
            return
        batch = Teardown(run.owner, is_one_request=True)
        _take_from_independent(run, batch, error)
        for each in _own_runs(run):
            _take(each, batch, error)
        if batch.parts:
            _mark(run, [batch], error)


def _take_from_independent(run: Run, batch: Teardown, error: BaseException | None) -> None:
    if independent := _independent_runs(run):
        fail_open_runs(filter(has_open_instances, independent), _REQUEST_ENDED)
        for each in independent:
            _take(each, batch, error or ScopeClosed(_REQUEST_ENDED))


def _take(run: RunScope, batch: Teardown, error: BaseException | None) -> None:
    needed = needed_by_listeners(run)
    for closer in batch.take(run, error, (lambda closer: closer.node not in needed) if needed else None):
        closer.is_forgotten = True
    run.forget_all_but(needed)


def _mark(run: Run, earlier: list[Teardown], error: BaseException | None) -> None:
    """Tell the calls that are under way, and those that open a new instance, how the old ones have closed."""
    for each in _with_all_inside(run):
        each.earlier, each.is_rolled_back = earlier, error is not None


def _independent_runs(run: Run) -> list[RunScope]:
    """The runs inside that end by themselves: those of agents, and those that a factory holds open."""
    return [each for each in _with_all_inside(run) if each.calls > run.calls or each.is_held_by_factory]


def _own_runs(run: Run) -> list[RunScope]:
    """All the others, the narrowest first."""
    independent = set(_independent_runs(run))
    return sorted((each for each in _with_all_inside(run) if each not in independent), key=lambda each: -each.level)


def _with_all_inside(run: Run) -> Iterator[RunScope]:
    yield from run.family()
    for root in run.opened_inside:
        yield from _with_all_inside(root)
