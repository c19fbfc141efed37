"""The components, as the caller's tenant sees them."""

from __future__ import annotations

from contextlib import suppress
from itertools import takewhile
from typing import Literal

import anyio
from fastapi import APIRouter, HTTPException
from pydantic import BaseModel

from agentroster._values.ids import KINDS, ComponentId
from agentroster.adapters import ComponentRecord, has_tenants, known_tenants, quiet_run
from agentroster.adapters.listing import Listing
from agentroster.errors import InvalidName, LogUnavailable
from agentroster.web.access import Access
from agentroster.web.callers import Caller, Served, Service, fingerprint
from agentroster.web.discretion import tenants_record
from agentroster.web.paging import Limit, Paged, first, following

routes = APIRouter()


class Explained(ComponentRecord):
    shadows: tuple[str, ...]
    shared_by: str
    why: str
    ttl: float | Literal["function"] | None
    """After how many seconds an instance is built anew, or that a function of the instance says so."""


class Standing(BaseModel):
    operator: bool
    tenant: str | None
    user: str | None
    all_users: bool
    can_invoke: bool
    can_stream: bool
    can_approve: bool
    has_tenants: bool
    has_ledger: bool
    tenants: list[str]
    fingerprint: str


@routes.get("/access")
async def standing(service: Served, caller: Caller) -> Standing:
    """Who the caller is, and which tenants it may pick."""
    own = [caller.tenant] if caller.tenant else []
    tenants = await _all_tenants(service) if caller.is_operator else own
    return Standing(
        operator=caller.is_operator,
        tenant=caller.tenant,
        user=caller.user,
        all_users=caller.all_users,
        can_invoke=caller.can_invoke,
        can_stream=caller.can_stream,
        can_approve=caller.can_approve,
        has_tenants=has_tenants(service.registry),
        has_ledger=service.registry.usage.has_ledger,
        tenants=tenants,
        fingerprint=fingerprint(caller),
    )


async def _all_tenants(service: Service) -> list[str]:
    """A function cannot list its tenants, so those in the history are added. A slow log must not hold this up."""
    if has_tenants(service.registry):
        with anyio.move_on_after(1), suppress(LogUnavailable):
            await service.mirror.runs()
    return sorted({*known_tenants(service.registry), *service.mirror.tenants()})


@routes.get("/registry/components")
async def components(
    service: Served, caller: Caller, kind: str | None = None, after: str = "", limit: Limit = 200
) -> Paged[ComponentRecord]:
    """By id, without the hidden ones. `kind` narrows them to one kind, such as `agent`."""
    prefix = f"{KINDS.get(kind, kind)}:" if kind else ""
    async with quiet_run(service.registry, caller.tenant, caller.user) as view:
        listing = Listing(view)
        ids = takewhile(lambda id: id.startswith(prefix), following(max(after, prefix), listing.ids))
        records = (record_for(caller, listing, id) for id in ids)
        return first(filter(None, records), limit, lambda record: record.id)


@routes.get("/registry/components/{kind}/{name:path}")
async def component(service: Served, caller: Caller, kind: str, name: str) -> Explained:
    """With the layers that it shadows, and who shares its instance."""
    async with quiet_run(service.registry, caller.tenant, caller.user) as view:
        try:
            id = ComponentId(name, KINDS.get(kind, kind))
            record = record_for(caller, Listing(view), id) if id.kind in KINDS.values() else None
        except InvalidName:
            record = None
        if record is None:
            raise HTTPException(404, "no such component")
        found, ttl = view.explain(id), Listing(view).ttl(id)
    return Explained(**dict(record), shadows=found.shadows, shared_by=found.shared_by, why=found.why, ttl=ttl)


def record_for(caller: Access, listing: Listing, id: str) -> ComponentRecord | None:
    """What the caller may know of a component, if its scope has it."""
    record = listing.record(id)
    if record is None or caller.is_operator:
        return record
    return tenants_record(record, listing)
