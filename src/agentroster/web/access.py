"""`Access`: what a caller may see and do."""

from __future__ import annotations

from dataclasses import dataclass
from types import EllipsisType

from agentroster.errors import InvalidDefinition
from agentroster.events.envelope import RegistryEvent
from agentroster.web.discretion import is_for_operators, tells_of_all_users, tenants_event

Audience = tuple[str | EllipsisType | None, str | EllipsisType | None]
"""A tenant and a user whose runs are asked for. `...` stands for any, and `None` for runs that have none."""


@dataclass(frozen=True, kw_only=True)
class Access:
    """What `authorize` grants. A caller sees its tenant's components, and the runs and the usage of exactly its tenant
    and user.

    Other runs are a 404, and `user=None` matches only runs without a user. Listeners, middleware, the events about them
    and whatever tells of a denied component or of why a version was chosen are for operators only. In a registry with
    tenants, `tenant=None` is refused. A hidden component is not listed, but can be fetched and invoked by name.

    `all_users` is for a tenant's admin, who sees the runs of all its users, its whole bill and its budgets. It still
    invokes and approves only as `user`. A caller with neither `user` nor `all_users` is refused the usage.

    `can_invoke` lets it run agents and graphs. `can_stream` lets it read an answer as it is made, before middleware can
    edit or refuse it. `can_approve` lets it answer whatever its runs pause for, so it is not for a user whose requests
    are the ones that need approval. It is also needed to send a thread a null input, which takes a graph past a
    breakpoint. Events give the approver as `name`, or else as `user`.
    """

    tenant: str | None = None
    user: str | None = None
    can_invoke: bool = False
    is_operator: bool = False
    can_stream: bool = False
    can_approve: bool = False
    name: str | None = None
    all_users: bool = False

    def __post_init__(self) -> None:
        if not all(isinstance(name, str | None) for name in (self.tenant, self.user, self.name)):
            raise InvalidDefinition("tenant, user and name are strings or None")
        flags = self.can_invoke, self.is_operator, self.can_stream, self.can_approve, self.all_users
        if not all(isinstance(flag, bool) for flag in flags):
            raise InvalidDefinition("can_invoke, can_stream, can_approve and all_users are True or False")

    @classmethod
    def operator(cls, *, can_invoke: bool = True, name: str | None = None) -> Access:
        """Sees everything. With `can_invoke`, it may also run, stream and approve as any tenant and user."""
        return cls(can_invoke=can_invoke, is_operator=True, can_stream=can_invoke, can_approve=can_invoke, name=name)

    def sees(self, event: RegistryEvent) -> bool:
        """Whether the API shows this event to the caller."""
        if not self.is_operator and (event.run is None or is_for_operators(event)):
            return False
        if tells_of_all_users(event) and not (self.is_operator or self.all_users):
            return False
        return audience_of(self) in audiences_of(event.tenant, event.user)


def as_shown(event: RegistryEvent, caller: Access) -> RegistryEvent:
    """An event that the caller `sees`, in the form in which it is sent."""
    return event if caller.is_operator else tenants_event(event)


def audience_of(caller: Access) -> Audience:
    """An operator who names no tenant or no user asks for all of them."""
    if not caller.is_operator:
        return caller.tenant, ... if caller.all_users else caller.user
    return ... if caller.tenant is None else caller.tenant, ... if caller.user is None else caller.user


def audiences_of(tenant: str | None, user: str | None) -> tuple[Audience, ...]:
    """All that a run of this tenant and user belongs to."""
    return (tenant, user), (tenant, ...), (..., user), (..., ...)
