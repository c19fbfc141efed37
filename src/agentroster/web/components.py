"""The components, as the caller's tenant sees them."""

from __future__ import annotations

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel

from agentroster import Registry
from agentroster._values.ids import ADDITIVE, KINDS, ComponentId
from agentroster.adapters import ComponentRecord, known_tenants, quiet_run
from agentroster.errors import ComponentNotFound, InvalidName
from agentroster.web.access import Access, Caller, Served, fingerprint
from agentroster.web.paging import Limit, Paged, first

routes = APIRouter()


class Explained(ComponentRecord):
    shadows: tuple[str, ...]
    shared_by: str
    why: str


class Standing(BaseModel):
    operator: bool
    tenant: str | None
    user: str | None
    can_invoke: bool
    tenants: list[str]
    fingerprint: str


@routes.get("/access")
async def standing(service: Served, caller: Caller) -> Standing:
    """Who the caller is, and which tenants it may pick."""
    tenants = known_tenants(service.registry) if caller.is_operator else [caller.tenant] if caller.tenant else []
    return Standing(
        operator=caller.is_operator,
        tenant=caller.tenant,
        user=caller.user,
        can_invoke=caller.can_invoke,
        tenants=tenants,
        fingerprint=fingerprint(caller),
    )


@routes.get("/registry/components")
async def components(service: Served, caller: Caller, after: str = "", limit: Limit = 200) -> Paged[ComponentRecord]:
    """By id, without the hidden ones."""
    async with quiet_run(service.registry, caller.tenant, caller.user) as view:
        records = [r for r in _records(view, caller) if r.id > after and not r.metadata.get("hidden")]
    return first(sorted(records, key=lambda record: str(record.id)), limit, lambda record: record.id)


@routes.get("/registry/components/{kind}/{name:path}")
async def component(service: Served, caller: Caller, kind: str, name: str) -> Explained:
    """With the layers that it shadows, and who shares its instance."""
    async with quiet_run(service.registry, caller.tenant, caller.user) as view:
        try:
            found = view.explain(ComponentId(name, KINDS.get(kind, kind)))
        except (ComponentNotFound, InvalidName):
            raise HTTPException(404, "no such component") from None
        for record in _records(view, caller):
            if record.id == found.id:
                return Explained(**dict(record), shadows=found.shadows, shared_by=found.shared_by, why=found.why)
    raise HTTPException(404, "no such component")


def _records(view: Registry, caller: Access) -> list[ComponentRecord]:
    """The app's listeners and middleware are the operator's business: a filter, for one, may name other tenants."""
    records = view.snapshot().components
    if caller.is_operator:
        return list(records)
    known = {record.id.key for record in records}
    return [
        record.model_copy(update={"dependencies": tuple(id for id in record.dependencies if id.key in known)})
        for record in records
        if record.id.kind not in ADDITIVE
    ]
