"""Drawing a root run's versions, where the user, the thread or a provider's percentage decides them."""

from __future__ import annotations

from typing import Any

from agentroster._names.recipes import NOTHING
from agentroster._names.versions import Draw
from agentroster._scopes.context import get_current, outward
from agentroster._scopes.scope import AppScope, RunScope
from agentroster._system.di_changes import DI_CHANGES, is_setting, read_setting
from agentroster._values.frozen import EMPTY
from agentroster._values.releases import as_percent
from agentroster.events.failures import log_failure

_FAILED = object()


def draw(run: RunScope) -> None:
    """Settle the releases that a root run's table leaves open. The run must be current, and the lock not held.

    Until then the run stands for its parent, so a percentage's provider looks things up as the tenant. Runs with the
    same outcome share a variant of the table, and their lookups are as warm as without a release.
    """
    outcome = 0  # the bits of the draws that give the canary
    for each in run.picks.draws:
        known, percent = each.last
        if (ask := each.ask) is not None:
            run.nodes = EMPTY
            try:
                reading = DI_CHANGES.count if each.is_setting else ask()  # the count is quicker to read
                if reading != known:
                    percent = _take(each, reading, read_setting(ask) if each.is_setting else reading)
            except Exception as error:
                _note_failure(each, error)
        place = each.rank
        if place is None:
            member = run.user if each.is_by_user else run.thread_id
            try:
                place = each.ranks[member]
            except KeyError:
                place = each.rank_of(member)
        if place < percent:
            outcome += each.bit

    try:
        variant = run.table.variants[outcome]
    except KeyError:
        _draw_anew(run, outcome)
    else:
        run.table = variant
        run.nodes = variant.nodes
        run.picks = variant.picks


def _draw_anew(run: RunScope, outcome: int) -> None:
    with run.owner.lock:
        if (table := run.table).stale:  # the run will make its own
            run.picks = run.picks.drawn(outcome)
        else:
            run.use(table.variants.get(outcome) or table.add_drawn(outcome, run.picks.drawn(outcome)))
            run.picks = run.table.picks


def is_asking_for_percentage(app: AppScope) -> bool:
    """Whether this code was called by `draw`."""
    runs = (frame for frame in outward(get_current()) if isinstance(frame, RunScope) and frame.owner is app)
    return any(run.picks.draws for run in runs)


def warn_of_late_thread(run: RunScope) -> None:
    """A child run names a thread that its root run did not, too late for a canary by thread. Call without the lock."""
    for each in run.picks.settled():
        if each.by == "thread" and 0 < each.last[1] < 100:
            run.owner.bus.log.warning(
                f'the release of {each.key} is by="thread", but only a child run names the thread, so it gets no '
                'canary. Give thread_id to the root run or to RegistryMiddleware, or release by="user"'
            )


def _take(draw: Draw, reading: object, answer: Any) -> float:
    percent = 0.0 if answer is None else as_percent(answer)
    can_change_in_place = not isinstance(answer, int | float | str | None)
    is_overridden = draw.is_setting and not is_setting(draw.ask)
    draw.last = NOTHING if can_change_in_place or is_overridden else reading, percent
    return percent


def _note_failure(draw: Draw, error: Exception) -> None:
    """Once for each outage, and not for each run."""
    known, percent = draw.last
    if known is not _FAILED:
        draw.last = _FAILED, percent
        log_failure(f"the percent of the release of {draw.key}, which stays at {percent:g},", error)
