"""The end of a run: closing what it has built, and what is still open inside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from functools import partial

from agentroster._graph.nodes import Node
from agentroster._scopes.closers import Closer
from agentroster._scopes.runs import Run
from agentroster._scopes.scope import RunScope
from agentroster._scopes.teardown import MAX_LATE_TEARDOWNS, Part, Teardown, error_after, fail_open_runs
from agentroster._system.loops import Steps

_NO_NODES = frozenset[Node]()
_PARENT_ENDED = "the parent run ended first"


def close_at_once(run: Run) -> bool:
    """Run the teardowns for as long as none has to be waited for. Returns whether all is closed, and well.

    What is left is for `wind_down`, which also reports a failure, and bounds how often teardowns get components.
    """
    closers = run.closers
    while closers:
        closer = closers.pop()
        place = len(closers)
        is_closed = closer.close_here()
        if is_closed and (closers or closer.failure):
            run.note_spent(closer)
        if not is_closed or closer.failure:
            closers.insert(place, closer)
        if len(closers) > place:
            return False
    return True


def wind_down(run: Run, error: BaseException | None, blocking: bool) -> Steps[list[Closer]]:
    """Close all but what its listeners need, so that they can still hear how the run ended. It stays open meanwhile."""
    failed: list[Closer] = []
    if run.children and error is None:
        failed = yield from close_under(partial(_runs_inside, run), [run], _PARENT_ENDED, blocking)
    batch = _teardown_of(run, error_after(error, failed), needed_by_listeners(run) if run.records else _NO_NODES)
    batch.after += run.closing_elsewhere
    return failed + (yield from batch.steps(blocking))


def close_under(
    open_runs: Callable[[], list[RunScope]], homes: list[RunScope], why: str, blocking: bool
) -> Steps[list[Closer]]:
    """Close the instances of `homes` one by one, and leave the runs inside open for as long as that can be done.

    A teardown may be waiting for those runs, as that of a task group does. One that is still open after a teardown may
    have used that instance, and fails. It stops at an instance that one of them has built on, or at a failure.
    """
    app = homes[0].owner
    for _ in range(sum(len(home.closers) for home in homes) + MAX_LATE_TEARDOWNS):
        batch = Teardown(app, is_one_request=True)
        with app.lock:
            theirs = [closer for run in open_runs() if not batch.waits_for(run) for closer in run.closers.copy()]
            home, closer = next(_next_to_close(homes), (None, None))
            if not (open_runs() and home and closer) or any(each.is_built_on(closer.ends) for each in theirs):
                break
            home.closers.remove(closer)
            batch.parts.append(Part(home, [closer], None))
            batch.after += home.closing_elsewhere
        failed = yield from batch.steps(blocking)
        fail_open_runs((run for run in open_runs() if not run.is_held_by_factory), why)
        if failed:
            return failed
    return []


def _next_to_close(homes: list[RunScope]) -> Iterator[tuple[RunScope, Closer]]:
    for home in homes:
        spared = needed_by_listeners(home)
        yield from ((home, closer) for closer in home.closers[::-1] if closer.node not in spared)


def close_the_rest(run: Run, error: BaseException | None, blocking: bool) -> Steps[list[Closer]]:
    batch = _teardown_of(run, error, _NO_NODES)
    batch.seal_afterwards(run)
    return batch.steps(blocking)


def _teardown_of(run: Run, error: BaseException | None, spared: Set[Node]) -> Teardown:
    """It has the run's own list of closers. So what a teardown gets closes next, and thus before what that uses."""
    batch = Teardown(run.owner, is_one_request=True)
    if run.children:
        with run.owner.lock:
            batch.cut_short(_runs_inside(run), _PARENT_ENDED, error)
    batch.parts.append(Part(run, run.closers, error, spared))
    return batch


def _runs_inside(run: RunScope) -> list[RunScope]:
    return list(run.family())[:0:-1]


def leave_opener(run: Run) -> None:
    if outer := run.opened_in:
        with run.owner.lock:
            outer.opened_inside = tuple(each for each in outer.opened_inside if each is not run)


def needed_by_listeners(run: RunScope) -> set[Node]:
    """The nodes of the run's own listeners, and all that those are built on."""
    needed: set[Node] = set()
    with run.owner.lock:
        for node, instances in run.records.items():
            if node.definition.id.kind == "listener":
                needed.update(node.reach.nodes, *(each.record.nodes for each in instances))
    return needed
