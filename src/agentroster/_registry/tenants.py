"""`registry.tenants`: what an app may do with the tenants that are loaded."""

from __future__ import annotations

from agentroster._scopes.tenants import TenantCache
from agentroster.errors import TypeMismatch


class Tenants:
    """`registry.tenants`. An id that is not a string raises `TypeMismatch`."""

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
