"""Past and present runs, from the event log."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import Annotated, Protocol, runtime_checkable

from fastapi import APIRouter, Depends, HTTPException
from pydantic import BaseModel

from agentroster.events.envelope import RegistryEvent
from agentroster.events.filters import EventFilter
from agentroster.events.log import EventLog
from agentroster.events.messages import Message, input_messages, instructions, output_messages
from agentroster.web.access import Access, as_shown, audience_of
from agentroster.web.callers import Caller, Served, Service
from agentroster.web.paging import Limit, Paged, first
from agentroster.web.run_index import HeldRun
from agentroster.web.search import Search, Status, Words

routes = APIRouter()

_Wanted = Annotated[Search, Depends()]
_PREVIEW = 200


@runtime_checkable
class SharedLog(Protocol):
    """A log that outlives the processes which write to it, and knows which of them are alive."""

    async def abandoned(self, last_heard: Mapping[str, datetime]) -> set[str]: ...


class Run(BaseModel):
    """A root run."""

    run_id: str
    tenant: str | None
    user: str | None
    thread_id: str | None
    name: str
    """The first agent or graph in it, or `run`."""
    status: Status
    """It is `lost` if its process died before it ended."""
    paused: bool
    """Whether it completed with a question for a person. What follows the answer may be another root run."""
    abandoned: bool
    """Whether it, or a job that continues it, was left open by a process that died."""
    started: datetime
    seconds: float | None
    cost: Decimal
    cost_complete: bool
    question: str | None
    """The first agent's or graph's input, if the log keeps content. A list has only its beginning."""
    answer: str | None
    versions: dict[str, str]
    """What releases chose for it, each with the reason. Only operators are told."""


@routes.get("/runs")
async def runs(
    service: Served, caller: Caller, wanted: _Wanted, thread_id: Words = None, before: Words = None, limit: Limit = 50
) -> Paged[Run]:
    """The newest first. A search may give a short or empty page that still has a `next`."""
    index, audience = await service.mirror.runs(), audience_of(caller)
    named = index.find(audience, (wanted.search or "").strip())
    if named and before is None and thread_id in (None, *named.digest.threads):
        found, next = replace(wanted, search=None).among(iter([named]), limit)
    else:
        found, next = wanted.among(index.newest_first(audience, thread_id, before), limit)
    listed = await _described(found, caller, service.log, _PREVIEW)
    return Paged(items=[run for run in listed if wanted.status in (None, run.status)], next=next)


@routes.get("/threads/{id:path}/runs")
async def thread(
    service: Served, caller: Caller, wanted: _Wanted, id: str, before: Words = None, limit: Limit = 50
) -> Paged[Run]:
    """The newest first."""
    return await runs(service, caller, wanted, id, before, limit)


@routes.get("/runs/{id}")
async def run(service: Served, caller: Caller, id: str) -> Run:
    """The root run that has this id or holds the run with it, with its whole question and answer."""
    (described,) = await _described([await _find(service, caller, id)], caller, service.log, None)
    return described


@routes.get("/runs/{id}/events")
async def events(
    service: Served, caller: Caller, id: str, after: str | None = None, limit: Limit = 500
) -> Paged[RegistryEvent]:
    """Those of a run and of the runs inside it, the oldest first."""
    held, inside = await _find(service, caller, id), EventFilter(run_id=id, min_level="trace")

    def is_wanted(event: RegistryEvent) -> bool:
        assert event.run is not None
        return caller.sees(event) and inside.matches(event, partial(held.ancestors, event.run.run_id))

    shown = (as_shown(event, caller) for event in held.events(after) if is_wanted(event))
    return first(shown, limit, lambda event: event.id)


@routes.get("/runs/{id}/events/{event_id}/messages")
async def messages(service: Served, caller: Caller, id: str, event_id: str) -> list[Message]:
    """The input or the answer in an event, in the form of OpenTelemetry's GenAI conventions, whatever the framework."""
    event = (await _find(service, caller, id)).event(event_id)
    if event is None or not caller.sees(event):
        raise HTTPException(404, "no such event")
    payload = event.payload
    if "input" not in payload:
        return output_messages(payload.get("response"), None) or output_messages(payload.get("output"), None)
    told = instructions(payload["input"])
    return [*([{"role": "system", "parts": told}] if told else []), *input_messages(payload["input"])]


async def _find(service: Service, caller: Access, id: str) -> HeldRun:
    held = (await service.mirror.runs()).find(audience_of(caller), id)
    if held is None or not any(map(caller.sees, held.events())):
        raise HTTPException(404, "no such run")
    return held


async def _described(found: list[HeldRun], caller: Access, log: EventLog, characters: int | None) -> list[Run]:
    described = [_describe(held, caller, characters) for held in found]
    unfinished = {held.id: held.digest.last_heard for held in found if held.digest.open_runs}
    if unfinished and isinstance(log, SharedLog):
        abandoned = await log.abandoned(unfinished)
        for run in described:
            run.abandoned = run.run_id in abandoned
            if run.abandoned and run.status == "running":
                run.status = "lost"
    return described


def _describe(held: HeldRun, caller: Access, characters: int | None) -> Run:
    digest = held.digest
    question, answer = digest.question, digest.answer
    return Run(
        run_id=held.id,
        tenant=held.tenant,
        user=held.user,
        thread_id=next(iter(digest.threads), None),
        name=digest.name,
        status=digest.root.status,
        paused=digest.is_paused and digest.root.status == "completed",
        abandoned=False,
        started=digest.started,
        seconds=digest.root.seconds,
        cost=digest.usage.total.cost,
        cost_complete=digest.is_cost_complete,
        question=question and question[:characters],
        answer=answer and answer[:characters],
        versions={str(id): reason for id, reason in digest.versions.items() if caller.is_operator},
    )
