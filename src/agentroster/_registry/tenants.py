"""`registry.tenants`: what an app may do with the tenants that are loaded."""

from __future__ import annotations

import anyio.to_thread

from agentroster._app.app import App
from agentroster._registry.tenant_checks import check_draft
from agentroster._values.tenant import Tenant
from agentroster.errors import RegistryError, TypeMismatch


class Tenants:
    """`registry.tenants`. An id that is not a string raises `TypeMismatch`.

    A tenant is reloaded at its first run after `max_age`, or after its entry in a plain `dict` changes. If its
    declarations are equal, it keeps its instances. Beyond `max_tenants` the least recently used is evicted, and
    `max_idle` is checked when other tenants' runs start.

    If the `tenants` function raises, all who wait for it get its exception. So do that tenant's further runs for a
    quarter of a second, doubling with each failure up to five. `invalidate` ends that back-off.

    With `max_stale`, a loaded tenant whose reload fails is served as it was, and the failure is logged. It never is
    after `invalidate`, or once the function has returned `None`.

    A name in a tenant's lists, rates or model policy that means nothing is logged when the tenant loads, and reported
    as `registry.validation_failed`. The tenant is served all the same.
    """

    def __init__(self, app: App) -> None:
        self._app, self._cache = app, app.tenants

    async def check(self, tenant: Tenant, id: str = "draft") -> list[RegistryError]:
        """The problems of a tenant that is not saved yet, such as a filter that names nothing or a missing credential.

            problems = await registry.tenants.check(Tenant.from_data(row))

        It finds what `validate` would, and also a `namespace/*` that covers nothing, a budget without a ledger, and an
        unused credential or prompt whose name is nearly that of one of the app's. It builds nothing, and never calls
        the `tenants` function. `id` names the tenant in the messages, which are for operators: they may name components
        that the tenant cannot see.
        """
        _check_ids(id, None, None)
        if not isinstance(tenant, Tenant):
            raise TypeMismatch(f"check takes a Tenant, not a {type(tenant).__name__}. Read data with Tenant.from_data")
        return await anyio.to_thread.run_sync(check_draft, self._app, id, tenant)

    def loaded(self) -> list[str]:
        """The ids of the tenants that this process has loaded."""
        return self._cache.loaded()

    def invalidate(self, id: str | None = None, *, user: str | None = None, thread_id: str | None = None) -> None:
        """Make the next run load this tenant afresh, or every tenant. Runs in flight keep what they have.

        A tenant takes its users with it, and a user their threads. With `user` or `thread_id`, only those instances
        go: in that tenant or, without one, wherever they are.

            registry.tenants.invalidate("acme", user="ada")
        """
        _check_ids(id, user, thread_id)
        for tell in tuple(self._cache.on_invalidate):
            tell(id, user, thread_id)
        self._cache.invalidate(id, user, thread_id)

    def invalidate_here(self, id: str | None = None, *, user: str | None = None, thread_id: str | None = None) -> None:
        """Like `invalidate`, but no other worker is told."""
        _check_ids(id, user, thread_id)
        self._cache.invalidate(id, user, thread_id)


def _check_ids(*ids: object) -> None:
    for whose, id in zip(("tenant", "user", "thread"), ids, strict=True):
        if not isinstance(id, str | None):
            raise TypeMismatch(f"a {whose}'s id is a string, not {type(id).__name__}. Pass str(id)")
