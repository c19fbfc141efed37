"""Components by tenant: what each has of its own, what it inherits, and what it is denied."""

from __future__ import annotations

from itertools import islice
from typing import Literal

import anyio.lowlevel
from fastapi import APIRouter
from pydantic import BaseModel

from agentroster import Registry
from agentroster._values.ids import ADDITIVE
from agentroster.adapters import ComponentRecord, quiet_run
from agentroster.adapters.listing import Listing
from agentroster.errors import ComponentNotFound
from agentroster.web.access import Access
from agentroster.web.callers import Caller, Served, Tenants
from agentroster.web.components import record_for
from agentroster.web.paging import Limit, Paged, first, following

routes = APIRouter()


class Cell(BaseModel):
    standing: Literal["own", "inherited", "denied", "missing", "absent", "unavailable"]
    """It is `missing` if it is `Required()` and nobody supplies it, and `unavailable` if the tenant does not load."""
    layer: str | None = None
    """The one that supplies it, or that denies it."""
    version: str | None = None
    why: str | None = None
    """Why it is denied, or why it has this version. Only operators are told."""
    rule: str | None = None
    """The same in a word, such as `deny`, `denied_models`, `canary` or `pinned`."""


class Row(BaseModel):
    """What it depends on is what it does for any of the tenants."""

    id: str
    """Without a version."""
    description: str | None = None
    built_from: list[str] = []
    may_call: list[str] = []
    """Ids, and patterns such as `tool:crm/*`."""
    cells: list[Cell] = []
    """One for each tenant, in the order in which they were asked for."""


@routes.get("/registry/table")
async def table(
    service: Served,
    caller: Caller,
    tenants: Tenants,
    after: str = "",
    limit: Limit = 200,
) -> Paged[Row]:
    """By id, for the tenants in `of`, or else for the caller's. Only an operator sees denied ones and other tenants."""
    names: set[str] = set()
    unavailable: dict[str | None, Cell] = {}
    for tenant in tenants:
        try:
            async with quiet_run(service.registry, tenant, caller.user) as view:
                names.update(_names(Listing(view), caller, after, limit + 1))
        except Exception as error:  # whatever the app's loader raises. One tenant must not hide the others
            if len(tenants) == 1:
                raise
            unavailable[tenant] = Cell(standing="unavailable", why=f"loading it failed with {type(error).__name__}")
    page = first((Row(id=name) for name in sorted(names)), limit, lambda row: row.id)
    for tenant in tenants:
        if tenant in unavailable:
            for row in page.items:
                row.cells.append(unavailable[tenant])
            continue
        async with quiet_run(service.registry, tenant, caller.user) as view:
            _add_column(page.items, view, caller)
        await anyio.lowlevel.checkpoint()  # a loaded tenant's run never waits, and others need the event loop
    return page


def _names(listing: Listing, caller: Access, after: str, count: int) -> list[str]:
    if caller.is_operator:
        return list(islice(following(after, listing.declared_names), count))
    own = (name for name in following(after, listing.names) if name.partition(":")[0] not in ADDITIVE)
    return list(islice(own, count))


def _add_column(rows: list[Row], view: Registry, caller: Access) -> None:
    listing = Listing(view)
    for row in rows:
        record = record_for(caller, listing, row.id)
        row.cells.append(_cell(view, row.id, record, caller))
        if record:
            row.description = row.description or record.metadata.get("description")
            row.built_from = sorted({*row.built_from, *(id.key for id in record.dependencies)})
            row.may_call = sorted({*row.may_call, *_called_by(record)})


def _cell(view: Registry, id: str, record: ComponentRecord | None, caller: Access) -> Cell:
    try:
        found = view.explain(id, denied=caller.is_operator)
    except ComponentNotFound:
        return Cell(standing="absent")
    if refusal := found.refusal:
        return Cell(standing="denied", layer=refusal.layer, why=refusal.why, rule=refusal.rule)
    if record is None:
        return Cell(standing="absent")
    if record.required:
        return Cell(standing="missing", why=found.why)
    is_own = record.layer != "app" or view.config.tenant is None
    choice = found.version if caller.is_operator else None
    return Cell(
        standing="own" if is_own else "inherited",
        layer=record.layer,
        version=record.id.version,
        why=choice.why if choice else None,
        rule=choice.reason if choice else None,
    )


def _called_by(record: ComponentRecord) -> list[str]:
    """The tools that an agent asks for, and the models that it or its policy names."""
    metadata, policy = record.metadata, record.metadata.get("model_policy", {})
    models = [*metadata.get("models", ()), policy.get("default_model"), *policy.get("fallback_models", ())]
    named = [("tool", name) for name in metadata.get("tools", ())] + [("model", name) for name in models if name]
    return [f"{kind}:{name.partition('@')[0]}" for kind, name in named]
