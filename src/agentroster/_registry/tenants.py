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

    def invalidate(self, id: str | None = None) -> None:
        """Make the next run load this tenant afresh, or every tenant. Runs in flight keep what they have."""
        _check_id(id)
        for tell in tuple(self._cache.on_invalidate):
            tell(id)
        self._cache.invalidate(id)

    def invalidate_here(self, id: str | None = None) -> None:
        """Like `invalidate`, but no other worker is told."""
        _check_id(id)
        self._cache.invalidate(id)


def _check_id(id: object) -> None:
    if not isinstance(id, str | None):
        raise TypeMismatch(f"a tenant's id is a string, not {type(id).__name__}. Pass str(id)")
