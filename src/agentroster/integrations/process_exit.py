"""Closing the registry of a server that has no lifespan, as WSGI servers and workers do not."""

from __future__ import annotations

import atexit
from weakref import WeakSet

from agentroster import Registry
from agentroster.adapters import unbound
from agentroster.events.failures import log_failure

_registries: WeakSet[Registry] = WeakSet()


def close_at_exit(registry: Registry) -> None:
    """A forked child closes its own copy."""
    _registries.add(unbound(registry))


@atexit.register
def close_all() -> None:
    for registry in list(_registries):
        try:
            registry.close()
        except Exception as error:
            log_failure("closing the registry as the process ends", error)
