"""Past and present runs, from the event log."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from itertools import chain

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel

from agentroster.events.envelope import RegistryEvent, RunInfo
from agentroster.events.filters import EventFilter
from agentroster.events.kinds import is_bookkeeping
from agentroster.events.tree import RunTree
from agentroster.events.views import Usage
from agentroster.web.access import Access, Caller, Served
from agentroster.web.mirror import Mirror
from agentroster.web.paging import Limit, Paged, first

routes = APIRouter()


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
    return _page(await _by_root(service.mirror, caller, lambda run: True), before, limit)


@routes.get("/threads/{id:path}/runs")
async def thread(service: Served, caller: Caller, id: str, before: str | None = None, limit: Limit = 50) -> Paged[Run]:
    """The newest first."""
    return _page(await _by_root(service.mirror, caller, lambda run: run.thread_id == id), before, limit)


@routes.get("/runs/{id}/events")
async def events(
    service: Served, caller: Caller, id: str, after: str | None = None, limit: Limit = 500
) -> Paged[RegistryEvent]:
    """Those of a run and of the runs inside it, the oldest first."""
    roots = await _by_root(service.mirror, caller, lambda run: id in (run.run_id, run.root_run_id))
    found = list(EventFilter(run_id=id, min_level="trace").select(chain(*roots.values())))
    if not found:
        raise HTTPException(404, "no such run")
    # If `after` has left the log, all that remains is newer.
    start = next((number for number, event in enumerate(found, 1) if event.id == after), 0)
    return first(found[start:], limit, lambda event: event.id)


async def _by_root(mirror: Mirror, caller: Access, wanted: Callable[[RunInfo], bool]) -> dict[str, list[RegistryEvent]]:
    """The caller's events, for each root run that has a wanted one."""
    roots: dict[str, list[RegistryEvent]] = {}
    for event in await mirror.events():
        if event.run and caller.sees(event):
            roots.setdefault(event.run.root_run_id, []).append(event)
    return {id: events for id, events in roots.items() if any(e.run and wanted(e.run) for e in events)}


def _page(roots: dict[str, list[RegistryEvent]], before: str | None, limit: int) -> Paged[Run]:
    ids = [id for id, events in reversed(roots.items()) if not all(is_bookkeeping(e.kind) for e in events)]
    if before is not None:
        ids = ids[ids.index(before) + 1 :] if before in ids else []
    return first([_summary(id, roots[id]) for id in ids[: limit + 1]], limit, lambda run: run.run_id)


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
