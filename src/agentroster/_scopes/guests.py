"""A shared instance that is built on those of another registry, and must close before them."""

from __future__ import annotations

from collections.abc import Sequence

from agentroster._scopes import reaper
from agentroster._scopes.closers import Closer
from agentroster._scopes.instances import Instance
from agentroster._scopes.scope import Scope
from agentroster._scopes.teardown import Part, Teardown, log
from agentroster._scopes.visits import visits_in
from agentroster._system.loops import Latch, Loop, block_on
from agentroster._system.threads import in_own_thread


class Guest(Closer):
    """Stands for all of the instance's teardowns, both in its own scope and among the `guests` of each host.

    Whoever comes to it first starts them, and everyone waits for them. So no registry waits for a whole batch of the
    other's, which may be waiting for one of its own. The two share no lock, so `guests` is read as a copy.
    """

    instance: Instance

    def __init__(self, instance: Instance, home: Scope, closers: Sequence[Closer], hosts: set[Instance]) -> None:
        self.node, self.instance, self.over = instance.node, instance, False
        self.failure = self.error = None
        self._home, self._closers, self._hosts = home, closers, hosts
        self._has_closed = Latch()
        for host in hosts:
            host.guests[self] = None

    @property
    def loop(self) -> Loop | None:  # type: ignore[override]
        return next((loop for closer in self._closers if (loop := closer.loop)), None)

    def close(self) -> Latch:
        with self._home.owner.lock:
            has_started, self.over = self.over, True
            reaper.retire(self._home.owner, {self.instance: self._home})
        if not has_started:
            in_own_thread("teardown", self._close_all, daemon=False)
        return self._has_closed

    def _close_all(self) -> None:
        batch = Teardown(app := self._home.owner)
        batch.parts.append(Part(self._home, list(self._closers), self.error))
        try:
            failed = block_on(batch.steps(True))
            self.failure = failed[0].failure if failed else None
            log(app, failed[1:])
        finally:
            self._has_closed.set()
            for host in self._hosts:
                del host.guests[self]


def as_guest(instance: Instance, home: Scope, closers: Sequence[Closer]) -> Sequence[Closer]:
    """A `Guest` in place of the closers, if they are those of such an instance. Otherwise the closers themselves."""
    visits = visits_in(instance.record)
    if home.run or any(scope.run for visit in visits for scope in visit.scopes):  # that run closes it in time
        return closers
    hosts = {each for visit in visits if visit.app is not home.owner for each in visit.instances}
    return [Guest(instance, home, closers, hosts)] if hosts else closers
