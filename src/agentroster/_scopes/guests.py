"""A shared instance that is built on those of another registry, and must close before them."""

from __future__ import annotations

from collections.abc import Sequence, Set

from agentroster._scopes.closers import Closer
from agentroster._scopes.instances import Instance
from agentroster._scopes.scope import Scope
from agentroster._system.loops import Latch


class Guest(Closer):
    """It stands before the instance's `closers` in their scope, so whoever closes those closes this next.

    Until then it is among the `guests` of each host. The two registries share no lock, so those are read as a copy.
    """

    instance: Instance

    def __init__(self, instance: Instance, home: Scope, closers: Sequence[Closer], hosts: Set[Instance]) -> None:
        self.node, self.instance, self.over = instance.node, instance, False
        self.failure = self.error = None
        self.home, self.closers, self._hosts = home, closers, hosts
        self.has_closed = Latch()
        for host in hosts:
            host.guests[self] = None

    def close(self) -> None:
        self.close_here()

    def close_here(self) -> bool:
        self.over = True
        for host in self._hosts:
            host.guests.pop(self, None)
        self.has_closed.set()
        return True


def guests_of(closer: Closer) -> Sequence[Guest]:
    """Those that must close before it, in that order."""
    return list(closer.instance.guests)[::-1] if closer.instance and closer.instance.guests else ()
