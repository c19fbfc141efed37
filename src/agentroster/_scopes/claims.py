"""Building once: finding an instance that serves the requester, or waiting for whoever is making it."""

from __future__ import annotations

from threading import get_ident
from typing import Any

from agentroster._graph.nodes import Node
from agentroster._names.layers import RUN
from agentroster._names.recipes import NOTHING
from agentroster._scopes import expiry, members, reaper
from agentroster._scopes.forecasts import Forecast
from agentroster._scopes.instances import NO_RECORD, Record
from agentroster._scopes.keepers import TAKEN
from agentroster._scopes.paths import PathFrame, builds_from, cycle, needs_aget, path_here
from agentroster._scopes.scope import Scope
from agentroster._scopes.visits import scopes_elsewhere
from agentroster._system.loops import Latch, Steps, Wait

Notes = tuple[Record, "Notes"] | None
"""The newest record first. Adding one makes a new tuple, so "anything since this mark?" is one comparison."""


class Claimant(PathFrame):
    """The part of a `Build` that holds each cached node which it is making in `home.claims`.

    Others who want that node wait on its `latch`, and then search again. The home of a shared node narrows as soon as a
    lookup does, and the claim moves with it, so that other tenants stop waiting.
    """

    __slots__ = ("__dict__", "home", "latch", "node", "noted", "parent", "scope", "thread", "top")

    home: Scope
    """Where its instances will be kept, as far as is known yet."""
    claimed_in: Scope | None = None
    """Where the claim on a shared `top` is, if a forecast has put that in a narrower scope than `home`."""
    thread: int
    """The id of the system's thread that it began in."""
    noted: Notes
    latch: Latch | None

    def claim(self, node: Node, config_scope: Scope, blocking: bool) -> Steps[Any]:
        """An instance that serves this requester, once others have built it. Or `NOTHING`, for this build to do it."""
        scope, app = self.scope, self.scope.owner
        self.node = None
        while True:
            with app.lock:
                found, holder = self._search(node, config_scope, blocking)
                if found is not NOTHING:
                    return found
                if holder is not None:
                    latch = holder.latch = holder.latch or Latch()
                    if node in scope.caches[node.level]:  # it was cached just now, without the lock
                        continue
                if holder is None or self._is_for_others(holder, node) or self._would_stop(holder, node, blocking):
                    if holder is None:
                        self._claims[node] = self
                    self.noted = (NO_RECORD, self.noted)
                    return NOTHING
                app.waits[key := object()] = (list(builds_from(self)), holder, latch)
            try:
                yield Wait(latch)
            finally:
                with app.lock:
                    del app.waits[key]

    def _search(self, node: Node, config_scope: Scope, blocking: bool) -> tuple[Any, Claimant | None]:
        """From the narrowest scope that may have it: its instance, or else the build that holds it."""
        table = self.scope.current_table()
        members.catch_up(self.scope)
        expiry.retire_expired(homes := self.scope.homes())
        for home in homes:
            if home.level < node.level:
                break
            home.restore()
            for instance in home.records.get(node, ()):
                if instance.serves(table, config_scope, homes[0].thread_id):
                    if instance.record.narrows(node):
                        self.noted = (instance.record, self.noted)
                    if instance.record.is_async and blocking:
                        raise needs_aget(node.definition, self.scope)
                    return instance.value, None
                if lapsed := [each for each in instance.record.conditions if each.lapsed()]:
                    reaper.sweep(home.owner, lapsed)
                    home.drop(instance)  # a sweep leaves out the runs
            if (value := home.cache.get(node, NOTHING)) is not NOTHING:
                return value, None
        return NOTHING, self._holder_of(node)

    def _holder_of(self, node: Node) -> Claimant | None:
        """The build that is making what may serve this requester."""
        if node.forecast and (level := node.forecast.level_for(self.scope)) > self.home.level:
            self.claimed_in = members.home_at(self.scope, level)
        widest = self.claimed_in.level if self.claimed_in else node.level
        for home in self.scope.homes():
            holder: Claimant = home.claims.get(node, TAKEN) if home.level >= widest else TAKEN
            if holder is not TAKEN and holder is not self:
                return holder
        return None

    def _is_for_others(self, holder: Claimant, node: Node) -> bool:
        """Whether it works for another run of a registry that the node's factory is known to visit."""
        return node.visits_runs and scopes_elsewhere(holder) != scopes_elsewhere(self)

    def _would_stop(self, holder: Claimant, node: Node, blocking: bool) -> bool:
        """Whether blocking this thread would stop `holder` for good. Raises if `holder` is waiting for this build."""
        mine, would_stop = list(builds_from(self)), False
        paths = [[holder]]
        for path in paths:  # grows as it goes: every build that `holder` is waiting for
            if path[-1] in mine:
                raise cycle([*path_here(self, node), *(build.top for build in path[1:])])
            would_stop |= blocking and path[-1].thread == get_ident()
            waits = self.scope.owner.waits.values()
            awaited = (build for held, build, woken in waits if path[-1] in held and not woken.is_set)
            paths += [[*path, build] for build in awaited if build not in path]
        return would_stop

    def wake(self) -> None:
        with self.scope.owner.lock:
            latch, self.latch = self.latch, None
        if latch:
            latch.set()

    def _release(self, node: Node) -> None:
        """Call under the lock."""
        claims = self._claims
        if claims.get(node) is self and node.level >= RUN:
            claims[node] = TAKEN
        elif claims.get(node) is self:
            del claims[node]
        if self.latch is not None:
            self.wake()

    def _move(self, record: Record) -> None:
        """Take the claim of a shared instance to the record's level. Waiters look again, and those outside go on."""
        old, self.home = self._claims, members.home_at(self.scope, record.level)
        if self.claimed_in is None or self.claimed_in.level <= record.level:
            self.claimed_in, self.top.forecast = None, Forecast.from_record(record)
        if old.get(self.top) is self:
            del old[self.top]
            self._claims.setdefault(self.top, self)
        self.wake()

    def _foresee(self, record: Record) -> None:
        """Add the record's questions to the forecast. Waiters look again, and those with other answers go on."""
        known = self.top.forecast or Forecast()
        if new := {each.question for each in record.lookups} - known.questions:
            self.top.forecast = known._replace(questions=known.questions | new)
            self.wake()

    @property
    def _claims(self) -> dict[Node, Any]:
        return (self.claimed_in or self.home).claims
