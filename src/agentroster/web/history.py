"""Past and present runs, from the event log."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import datetime
from decimal import Decimal
from itertools import chain, dropwhile, islice

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel

from agentroster.events.envelope import RegistryEvent, RunInfo
from agentroster.events.filters import EventFilter
from agentroster.events.kinds import is_bookkeeping
from agentroster.events.tree import RunTree
from agentroster.events.views import Usage
from agentroster.web.access import Access, Caller, Served
from agentroster.web.mirror import Runs
from agentroster.web.paging import Limit, Paged, first

routes = APIRouter()

_Root = tuple[str, list[RegistryEvent]]


class Run(BaseModel):
    """A root run."""

    run_id: str
    tenant: str | None
    user: str | None
    thread_id: str | None
    name: str
    """The first agent or graph in it, or `run`."""
    status: str
    started: datetime
    seconds: float | None
    cost: Decimal
    cost_complete: bool


@routes.get("/runs")
async def runs(service: Served, caller: Caller, before: str | None = None, limit: Limit = 50) -> Paged[Run]:
    """The newest first."""
    return _page(_by_root(await service.mirror.runs(), caller, lambda run: True), before, limit)


@routes.get("/threads/{id:path}/runs")
async def thread(service: Served, caller: Caller, id: str, before: str | None = None, limit: Limit = 50) -> Paged[Run]:
    """The newest first."""
    return _page(_by_root(await service.mirror.runs(), caller, lambda run: run.thread_id == id), before, limit)


@routes.get("/runs/{id}/events")
async def events(
    service: Served, caller: Caller, id: str, after: str | None = None, limit: Limit = 500
) -> Paged[RegistryEvent]:
    """Those of a run and of the runs inside it, the oldest first."""
    held = await service.mirror.runs()
    roots = dict(_by_root(held, caller, lambda run: id in (run.run_id, run.root_run_id)))
    found = list(EventFilter(run_id=id, min_level="trace").select(chain(*roots.values())))
    if not found:
        raise HTTPException(404, "no such run")
    # If `after` has left the log, all that remains is newer.
    start = next((number for number, event in enumerate(found, 1) if event.id == after), 0)
    return first(found[start:], limit, lambda event: event.id)


def _by_root(held: Runs, caller: Access, wanted: Callable[[RunInfo], bool]) -> Iterator[_Root]:
    """The caller's events, for each root run that has a wanted one, the newest first."""
    for id, events in reversed(held.items()):
        seen = [event for event in events.values() if caller.sees(event)]
        if any(event.run and wanted(event.run) for event in seen):
            yield id, seen


def _page(roots: Iterator[_Root], before: str | None, limit: int) -> Paged[Run]:
    listed: Iterator[_Root] = (root for root in roots if not all(is_bookkeeping(event.kind) for event in root[1]))
    if before is not None:
        listed = islice(dropwhile(lambda root: root[0] != before, listed), 1, None)
    return first([_summary(*root) for root in islice(listed, limit + 1)], limit, lambda run: run.run_id)


def _summary(id: str, events: list[RegistryEvent]) -> Run:
    roots, total = RunTree(events).roots, Usage(events).total
    root = next((node for node in roots if node.id == id), None)
    return Run(
        run_id=id,
        tenant=events[0].tenant,
        user=events[0].user,
        thread_id=next((event.run.thread_id for event in events if event.run and event.run.thread_id), None),
        name=next((e.component for e in events if e.component and e.component.kind in ("agent", "graph")), "run"),
        status=root.status if root else "unknown",
        started=events[0].time,
        seconds=root.seconds if root else None,
        cost=total.cost,
        cost_complete=total.complete and bool(root and root.started),
    )
