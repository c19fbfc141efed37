"""`registry.tenants`: what an app may do with the tenants that are loaded."""

from __future__ import annotations

from agentroster._scopes.tenants import TenantCache
from agentroster.errors import TypeMismatch


class Tenants:
    """`registry.tenants`. An id that is not a string raises `TypeMismatch`.

    A tenant is reloaded at its first run after `max_age`, or after its entry in a plain `dict` changes. If its
    declarations are equal, it keeps its instances. Beyond `max_tenants` the least recently used is evicted, and
    `max_idle` is checked when other tenants' runs start.

    If the `tenants` function raises, all who wait for it get its exception. So do that tenant's further runs for a
    quarter of a second, doubling with each failure up to five. `invalidate` ends that back-off.

    With `max_stale`, a loaded tenant whose reload fails is served as it was, and the failure is logged. It never is
    after `invalidate`, or once the function has returned `None`.
    """

    def __init__(self, cache: TenantCache) -> None:
        self._cache = cache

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
