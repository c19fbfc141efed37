"""The end of a run: closing what it has built, and what is still open inside it."""

from __future__ import annotations

from collections.abc import Iterator

from agentroster._graph.nodes import Node
from agentroster._scopes.closers import Closer
from agentroster._scopes.runs import Run
from agentroster._scopes.scope import RunScope
from agentroster._scopes.teardown import Teardown
from agentroster._system.loops import Steps
from agentroster.errors import ScopeClosed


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
    """Close all but what its listeners need, so that they can still hear how the run ended.

    The run stays open meanwhile. What one of these teardowns gets closes next.
    """
    batch = Teardown(run.owner)
    batch.after = run.closing_elsewhere
    if run.children:
        _take_children(run, batch, error)
    _take_instances(run, batch, error)
    batch.follow(run, error)
    return batch.steps(blocking)


def close_the_rest(run: Run, error: BaseException | None, blocking: bool) -> Steps[list[Closer]]:
    batch = Teardown(run.owner)
    _take_children(run, batch, error)
    with run.owner.lock:
        batch.take_scope(run, error)
    return batch.steps(blocking)


def set_aside(run: Run, error: BaseException | None) -> None:
    """Start afresh, in this run and all that are open inside it. What they held will close with `error`."""
    with run.owner.lock:
        if not (run.records or run.closers or run.children or run.opened_inside):
            run.forget_all_but(set())
            return
        batch = Teardown(run.owner)
        earlier: list[Teardown] = []
        for each in _with_all_inside(run):
            is_cut_short = error is None and each.calls > run.calls  # an agent must not commit half its work
            _take_instances(each, batch, ScopeClosed("the request ended first") if is_cut_short else error)
            each.forget_all_but(needed_by_listeners(each))
            each.earlier = earlier
        for closer in (closer for _, closers in batch.parts for closer in closers):
            closer.is_forgotten = True
        earlier += [batch] if batch.parts else []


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
    with run.owner.lock:
        listeners = [each for each in run.instances() if each.node.definition.id.kind == "listener"]
    return {node for each in listeners for node in each.node.reach.nodes | each.record.nodes}


def _take_instances(run: RunScope, batch: Teardown, error: BaseException | None) -> None:
    with run.owner.lock:
        needed = needed_by_listeners(run) if run.records else None
        batch.take(run, error, (lambda closer: closer.node not in needed) if needed else None)


def _take_children(run: Run, batch: Teardown, error: BaseException | None) -> None:
    with run.owner.lock:
        for child in list(run.family())[:0:-1]:  # one that is still open must not commit half its work
            batch.take_scope(child, error or ScopeClosed("the parent run ended first"))
