"""The bound on how many child processes a registry has, in use or not."""

from __future__ import annotations

import threading
from typing import Protocol

from agentroster import Registry
from agentroster._system.forks import repair_after_fork
from agentroster._system.loops import Latch
from agentroster.adapters import LayerHandle, check_type, has_tenants
from agentroster.errors import InvalidDefinition, RateLimited


class Child(Protocol):
    """Other event loops than its own use all of this."""

    ended: Latch
    is_retired: bool
    last_used: float

    @property
    def is_spare(self) -> bool: ...

    def make_way(self) -> None: ...


class Processes:
    """Each child has a place, which counts for the tenant that started it. The registry's event loops share them."""

    def __init__(self, *, has_tenants: bool) -> None:
        self.total = 100
        self.per_tenant: int | None = 25 if has_tenants else None
        self._start_afresh()
        repair_after_fork(self, Processes._start_afresh)

    def admit(self, child: Child, tenant: str | None, label: str) -> Latch | None:
        """Give it a place, or raise. If that was a spare child's, it must wait for the latch before it starts."""
        with self._lock:
            own = [other for other, whose in self._places.items() if whose == tenant]
            if self.per_tenant is not None and len(own) >= self.per_tenant:
                rivals, limit = own, f"a tenant may have {self.per_tenant}"
            elif len(self._places) >= self.total:
                rivals, limit = list(self._places), f"the app may have {self.total}"
            else:
                self._places[child] = tenant
                return None
            spare = min(filter(lambda other: other.is_spare, rivals), key=_worth, default=None)
            if spare is None:
                raise RateLimited(
                    f"{label} cannot be started: {limit} child processes, and all are in use. Share the server with "
                    'shared_by="tenant" if it keeps nothing of a person\'s, or raise the limit with limit_processes()',
                    set_by="app",
                    retry_after=1,
                )
            del self._places[spare]
            self._places[child] = tenant
        spare.make_way()
        return spare.ended

    def release(self, child: Child) -> None:
        with self._lock:
            self._places.pop(child, None)

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._places: dict[Child, str | None] = {}


def _worth(child: Child) -> tuple[bool, float]:
    return not child.is_retired, child.last_used


def processes(registry: Registry) -> Processes:
    state = LayerHandle(registry.root).state
    found: Processes = state.get(Processes) or state.setdefault(Processes, Processes(has_tenants=has_tenants(registry)))
    return found


def limit_processes(registry: Registry, *, total: int | None = None, per_tenant: int | None = None) -> None:
    """Set how many child processes the registry's `stdio` servers may have together: at first 100, and 25 a tenant.

    At a limit, the least recently used idle process ends to make room. If each is in use by a call or an open run, or
    has `max_idle=math.inf`, a call that needs another raises `RateLimited` at once. Runs without a tenant count as one
    tenant, but a registry without tenants has only the total.
    """
    check_type("registry", registry, Registry)
    for name, limit in (("total", total), ("per_tenant", per_tenant)):
        if limit is not None and (type(limit) is not int or limit < 1):
            raise InvalidDefinition(f"{name} is a positive number of processes, not {limit!r}")
    limits = processes(registry)
    limits.total, limits.per_tenant = total or limits.total, per_tenant or limits.per_tenant
