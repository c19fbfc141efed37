"""Who is calling, and what they may see."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Request

from agentroster import Registry
from agentroster._values.ids import ADDITIVE
from agentroster.adapters import has_tenants
from agentroster.errors import InvalidDefinition
from agentroster.events.envelope import RegistryEvent
from agentroster.events.log import EventLog
from agentroster.integrations.request_functions import RequestFunction
from agentroster.web.mirror import Mirror


@dataclass(frozen=True, kw_only=True)
class Access:
    """A caller sees its tenant's components, and the runs of exactly its tenant and user."""

    tenant: str | None = None
    user: str | None = None
    can_invoke: bool = False
    is_operator: bool = False
    can_stream: bool = False
    """Whether one who may invoke may also read an answer as it is made, before middleware can edit or refuse it."""

    def __post_init__(self) -> None:
        if not all(isinstance(name, str | None) for name in (self.tenant, self.user)):
            raise InvalidDefinition("tenant and user are strings or None")
        if not all(isinstance(flag, bool) for flag in (self.can_invoke, self.is_operator, self.can_stream)):
            raise InvalidDefinition("can_invoke and can_stream are True or False")

    @classmethod
    def operator(cls, *, can_invoke: bool = True) -> Access:
        """Sees everything, and may act as any tenant and user."""
        return cls(can_invoke=can_invoke, is_operator=True, can_stream=can_invoke)

    def sees(self, event: RegistryEvent) -> bool:
        if self.is_operator:
            return self.tenant in (None, event.tenant) and self.user in (None, event.user)
        if event.kind == "listener.failed" or (event.component and event.component.kind in ADDITIVE):
            return False  # the operator's business, since these serve every tenant
        return event.run is not None and (event.tenant, event.user) == (self.tenant, self.user)


Authorize = Callable[[Request], Access | Awaitable[Access | None] | None]


@dataclass(frozen=True)
class Service:
    registry: Registry
    authorize: RequestFunction
    log: EventLog
    mirror: Mirror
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


def fingerprint(access: Access) -> str:
    """A page sends it back, since a cookie can become someone else's while the page is open. It grants nothing."""
    who = None if access.is_operator else (access.tenant, access.user)
    return hashlib.sha256(json.dumps([who, access.can_invoke]).encode()).hexdigest()


def _is_foreign(request: Request) -> bool:
    """It holds even where the app around this one has cookies and a generous CORS policy."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != urlsplit(str(request.url)).netloc
