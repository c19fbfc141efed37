"""Drawing a root run's versions, where the user, the thread or a provider's percentage decides them."""

from __future__ import annotations

from typing import Any

from dependency_injector.providers import ConfigurationOption

from agentroster._names.recipes import NOTHING
from agentroster._names.versions import Draw
from agentroster._scopes.context import NOWHERE, reset_current, set_current
from agentroster._scopes.scope import RunScope
from agentroster._values.releases import as_percent, rank
from agentroster.events.failures import log_failure

_FAILED = object()


def draw(run: RunScope) -> None:
    """Settle the releases that a root run's table leaves open. Call it without the lock, before any lookup.

    Runs with the same outcome share a variant of that table, so their lookups are as warm as without a release.
    """
    outcome = 0  # the bits of the draws that give the canary
    for each in run.picks.draws:
        known, percent = each.last
        if (ask := each.ask) is not None:
            try:
                if type(ask) is ConfigurationOption:
                    answer = ask()
                else:  # it may look components up, and the run's own names are not settled yet
                    token = set_current(run.parent or NOWHERE)
                    try:
                        answer = ask()
                    finally:
                        reset_current(token)
                if answer is not known:
                    percent = _take(each, answer)
            except Exception as error:
                _note_failure(each, error)
        place = each.rank
        if place is None:
            place = rank(each.salt, run.user if each.by == "user" else run.thread_id)
        if place < percent:
            outcome += each.bit

    table = run.table
    if table.stale:  # it will make its own
        run.picks = run.picks.drawn(outcome)
        return
    try:
        variant = table.variants[outcome]
    except KeyError:
        with run.owner.lock:
            variant = table.variants.get(outcome) or table.add_drawn(outcome, run.picks.drawn(outcome))
    run.table = variant
    run.nodes = variant.nodes
    run.picks = variant.picks


def warn_of_late_thread(run: RunScope) -> None:
    """A child run names a thread that its root run did not, too late for a canary by thread. Call without the lock."""
    for each in run.picks.settled():
        if each.by == "thread" and 0 < each.last[1] < 100:
            run.owner.bus.log.warning(
                f'the release of {each.key} is by="thread", but only a child run names the thread, so it gets no '
                'canary. Give thread_id to the root run or to RegistryMiddleware, or release by="user"'
            )


def _take(draw: Draw, answer: Any) -> float:
    percent = 0.0 if answer is None else as_percent(answer)
    can_change_in_place = not isinstance(answer, int | float | str | None)
    draw.last = NOTHING if can_change_in_place else answer, percent
    return percent


def _note_failure(draw: Draw, error: Exception) -> None:
    """Once for each outage, and not for each run."""
    known, percent = draw.last
    if known is not _FAILED:
        draw.last = _FAILED, percent
        log_failure(f"the percent of the release of {draw.key}, which stays at {percent:g},", error)
