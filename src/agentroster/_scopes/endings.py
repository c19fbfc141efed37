"""The end of a run: closing what it has built, and what is still open inside it."""

from __future__ import annotations

from collections.abc import Iterator, Set

from agentroster._graph.nodes import Node
from agentroster._scopes.closers import Closer
from agentroster._scopes.runs import Run
from agentroster._scopes.scope import RunScope
from agentroster._scopes.teardown import Part, Teardown, fail_open_runs
from agentroster._system.loops import Steps
from agentroster.errors import ScopeClosed

_NO_NODES = frozenset[Node]()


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
    batch = _teardown_of(run, error, needed_by_listeners(run) if run.records else _NO_NODES)
    batch.after += run.closing_elsewhere
    return batch.steps(blocking)


def close_the_rest(run: Run, error: BaseException | None, blocking: bool) -> Steps[list[Closer]]:
    batch = _teardown_of(run, error, _NO_NODES)
    batch.seal_afterwards(run)
    return batch.steps(blocking)


def _teardown_of(run: Run, error: BaseException | None, spared: Set[Node]) -> Teardown:
    """It has the run's own list of closers. So what a teardown gets closes next, and thus before what that uses."""
    batch = Teardown(run.owner, is_one_request=True)
    if run.children:
        with run.owner.lock:
            batch.cut_short(list(run.family())[:0:-1], "the parent run ended first", error)
    batch.parts.append(Part(run, run.closers, error, spared))
    return batch


def set_aside(run: Run, error: BaseException | None) -> None:
    """Start afresh, in this run and all that are open inside it. What they held will close with `error`."""
    with run.owner.lock:
        if not (run.records or run.closers or run.children or run.opened_inside):
            run.forget_all_but(set())
            return
        batch = Teardown(run.owner, is_one_request=True)
        earlier: list[Teardown] = []
        runs, why = list(_with_all_inside(run)), "the request ended first"
        agents = [each for each in runs if each.calls > run.calls]  # which must not commit half their work
        fail_open_runs(agents, why)
        for each in runs:
            _set_aside(each, batch, ScopeClosed(why) if error is None and each in agents else error)
            each.earlier = earlier
        if batch.parts:
            earlier.append(batch)
            for each in runs:
                each.is_rolled_back = error is not None


def _set_aside(run: RunScope, batch: Teardown, error: BaseException | None) -> None:
    needed = needed_by_listeners(run)
    for closer in batch.take(run, error, (lambda closer: closer.node not in needed) if needed else None):
        closer.is_forgotten = True
    run.forget_all_but(needed)


def leave_opener(run: Run) -> None:
    if outer := run.opened_in:
        with run.owner.lock:
            outer.opened_inside = tuple(each for each in outer.opened_inside if each is not run)


def _with_all_inside(run: Run) -> Iterator[RunScope]:
    yield from run.family()
    for root in run.opened_inside:
        yield from _with_all_inside(root)


def needed_by_listeners(run: RunScope) -> set[Node]:
    """The nodes of the run's own listeners, and all that those are built on."""
    needed: set[Node] = set()
    with run.owner.lock:
        for node, instances in run.records.items():
            if node.definition.id.kind == "listener":
                needed.update(node.reach.nodes, *(each.record.nodes for each in instances))
    return needed
