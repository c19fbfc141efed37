"""What every route starts from: the service, and who is calling."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Query, Request

from agentroster import Registry
from agentroster.adapters import has_tenants
from agentroster.errors import InvalidDefinition
from agentroster.events.log import EventLog
from agentroster.integrations.request_functions import RequestFunction
from agentroster.web.access import Access
from agentroster.web.mirror import Mirror
from agentroster.web.pauses import Pauses

Authorize = Callable[[Request], Access | Awaitable[Access | None] | None]


@dataclass(frozen=True)
class Service:
    registry: Registry
    authorize: RequestFunction
    log: EventLog
    mirror: Mirror
    pauses: Pauses
    max_body: int


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]


async def identify(request: Request, service: Served, tenant: str | None = None, user: str | None = None) -> Access:
    """An operator may name a tenant and a user. Anyone else may name only their own."""
    if _is_foreign(request):
        raise HTTPException(403, "a page on another origin may not use this API")
    access = await service.authorize.ask(request)
    if access is None:
        raise HTTPException(403, "not authorised")
    if not isinstance(access, Access):
        raise InvalidDefinition(f"authorize must return an Access or None, not a {type(access).__name__}")
    if request.headers.get("agentroster-caller") not in (None, fingerprint(access)):
        raise HTTPException(409, "this request was meant for another caller")
    if access.is_operator:
        return replace(access, tenant=tenant, user=user)
    if tenant not in (None, access.tenant) or user not in (None, access.user):
        raise HTTPException(403, "not authorised")
    if access.tenant is None and has_tenants(service.registry):  # most likely a lookup that found none
        raise HTTPException(403, "not authorised")
    return access


Caller = Annotated[Access, Depends(identify)]


async def _tenants(caller: Caller, of: Annotated[list[str] | None, Query(max_length=20)] = None) -> list[str | None]:
    tenants: list[str | None] = [*of] if of else [caller.tenant]
    if not caller.is_operator and tenants != [caller.tenant]:
        raise HTTPException(403, "not authorised")
    return tenants


Tenants = Annotated[list[str | None], Depends(_tenants)]
"""Those that a request names with `of`, to see them side by side, or else the caller's."""


def fingerprint(access: Access) -> str:
    """A page sends it back, since a cookie can become someone else's while the page is open. It grants nothing."""
    who = None if access.is_operator else (access.tenant, access.user)
    rights = access.can_invoke, access.can_stream, access.can_approve, access.all_users
    return hashlib.sha256(json.dumps([who, access.name, rights]).encode()).hexdigest()


def _is_foreign(request: Request) -> bool:
    """It holds even where the app around this one has cookies and a generous CORS policy."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != urlsplit(str(request.url)).netloc
