"""The caller's events as they happen, as server-sent events."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Annotated, Literal

import anyio
from fastapi import APIRouter, Header, HTTPException, Query, Request
from pydantic import StringConstraints
from sse_starlette import EventSourceResponse

from agentroster.errors import LogUnavailable
from agentroster.events.filters import EventFilter
from agentroster.events.log import EventLog, FairLog, Page
from agentroster.web.access import Access, as_shown
from agentroster.web.callers import Caller, Served, identify
from agentroster.web.stream_ids import StreamIds

routes = APIRouter()

_Kind = Annotated[str, StringConstraints(pattern=r"^[\w.*-]{1,100}$")]

RECHECK = 10.0
"""Seconds after which a stream asks `authorize` again, so that a caller who has lost access loses the stream."""


@routes.get("/events/stream", response_class=EventSourceResponse)
async def stream(
    request: Request,
    service: Served,
    caller: Caller,
    since: Literal["now", "start"] = "now",
    kind: Annotated[list[_Kind] | None, Query(max_length=50)] = None,
    run_id: str | None = None,
    thread_id: str | None = None,
    last_event_id: Annotated[str | None, Header(max_length=1000)] = None,
) -> EventSourceResponse:
    """Each message is an event. `position` only moves the id, and `gap` says that events were lost."""
    wanted = EventFilter(kinds=kind, run_id=run_id, thread_id=thread_id).follower()
    head = await service.log.head() if since == "now" and not last_event_id else None

    async def still_allowed() -> bool:
        try:
            return await identify(request, service, caller.tenant, caller.user) == caller
        except HTTPException:
            return False

    async def messages() -> AsyncIterator[dict[str, str]]:
        cursor, is_first, checked = head, True, anyio.current_time()
        while True:
            try:
                is_id_unknown = False
                if is_first:
                    ids = await StreamIds.of(service.log)
                    if last_event_id:
                        cursor = ids.cursor_in(last_event_id)
                        is_id_unknown = cursor is None
                page = await service.log.read(cursor, wait=0 if is_first else RECHECK)
                if page.gap:  # a log that has lost its data has a new key
                    ids = await StreamIds.of(service.log)
                has_gap = is_id_unknown or await _has_gap(service.log, caller, cursor, page)
            except LogUnavailable:
                await anyio.sleep(1)
                continue
            if is_due := anyio.current_time() - checked >= RECHECK:
                if not await still_allowed():
                    return
                checked = anyio.current_time()
            if has_gap:
                yield {"event": "gap", "data": "{}"}
            for place, event in page.entries:
                if caller.sees(event) and wanted(event):
                    yield {"id": ids.id_for(place), "data": as_shown(event, caller).model_dump_json()}
                    await anyio.sleep(0)  # so that it learns when the client has gone
            if is_due or has_gap or is_first:  # not at each page, which would tell of other tenants' traffic
                yield {"event": "position", "id": ids.id_for(page.cursor), "data": "{}"}
            cursor, is_first = page.cursor, False
            await anyio.sleep(0)

    return EventSourceResponse(messages(), send_timeout=30)


async def _has_gap(log: EventLog, caller: Access, after: str | None, page: Page) -> bool:
    """What another tenant has lost is no gap for the caller."""
    sees_every_tenant = caller.is_operator and caller.tenant is None
    if not page.gap or after is None or sees_every_tenant or not isinstance(log, FairLog):
        return page.gap
    return (await log.trimmed()).concerns(caller.tenant, after, page)
