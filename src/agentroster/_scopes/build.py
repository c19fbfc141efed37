"""A build: where the context points while factories run, and all that is rare about making an instance."""

from __future__ import annotations

from collections.abc import Awaitable
from contextvars import Token
from dataclasses import replace
from functools import partial
from threading import get_ident
from types import CoroutineType, GeneratorType
from typing import Any

from agentroster._graph.nodes import LEVELS, Node
from agentroster._names.layers import APP, RUN, Definition
from agentroster._names.recipes import NOTHING
from agentroster._names.tables import EVERYTHING, Lookup, at_root
from agentroster._scopes import expiry, members, reaper
from agentroster._scopes.claims import Claimant, Notes
from agentroster._scopes.closers import AsyncCloser, Closer, SyncCloser, wrong_yields
from agentroster._scopes.context import Frame, outward
from agentroster._scopes.forecasts import Forecast
from agentroster._scopes.guests import as_guest
from agentroster._scopes.instances import NO_RECORD, Instance, Record
from agentroster._scopes.origins import note_model
from agentroster._scopes.paths import builds_from, ended_meanwhile, needed_by, needs_aget
from agentroster._scopes.scope import Scope
from agentroster._scopes.spans import refuse_left_over_call
from agentroster._scopes.teardown import Part, Teardown, close_earlier, log
from agentroster._scopes.visits import Visit, close_with_visited_run, visits_in, without_expiry
from agentroster._system.loops import Steps, block_on, wait_on
from agentroster._system.portal import PORTAL
from agentroster._system.sync_callers import get_sync_caller
from agentroster._system.threads import in_worker
from agentroster._values.config import RunConfig
from agentroster.errors import RegistryError, ScopeError


class Build(Claimant):
    """The making of `top`, and of those of its arguments that need no build of their own. See `_graph.builder`.

    `node` is the one whose factory is running. Meanwhile a lookup that finds this frame in its context is answered in
    the requester's `scope`, and adds a record to `noted`. What was noted while a node was being built is that
    instance's record. Most builds note nothing, and then none of the methods here is called.

    At other times `node` is `None`, and such a lookup is answered in `home`, where the instances are kept. So the tasks
    that a factory started, which have this frame in their context, lose sight of the request that came first.
    """

    __slots__ = ("callers_config_scope", "token")

    callers_config_scope: Scope
    parent: Build | None
    """It takes on this build's record."""
    token: Token[Frame] | None
    """From making it current. It has the frame outside."""
    ready: dict[tuple[Node | None, Definition], list[Any]] | None = None
    """Async dependencies that were awaited in advance, by the node whose sync code will ask for them."""
    afterwards: Scope | None = None
    """Where those tasks look things up instead, if `top` was kept in another scope than `home`, or built on fakes."""
    is_traced = False

    # As a frame.

    @property
    def owner(self) -> Any:
        return self.scope.owner if self.node else None

    @property
    def outer(self) -> Frame | None:  # type: ignore[override]
        outer = self.token.old_value if self.token else None
        return outer if isinstance(outer, Frame) else None

    def next_outward(self) -> Frame | None:
        if self.node is not None:
            return self.requester
        if self.top.is_cached:
            return self.afterwards or self.home
        return self.parent or self.scope

    # Taking notes.

    def note(self, record: Record) -> None:
        with self.scope.owner.lock:
            if self.is_over:
                return
            self.noted = (record, self.noted)
            build: Build | None = self
            while build is not None and not build.is_over:
                if build.top.is_shared and build.home.level < record.level:
                    build._move(self._all_up_to(build))
                elif build.top.is_shared and record.lookups:
                    build._foresee(record)
                build = build.parent

    def saw(self, lookup: Lookup, scope: Scope) -> None:
        """Note a lookup made in `scope`, which is this build's own or the root."""
        self.used(Record(level=lookup.level, lookups=frozenset([lookup])), scope)

    def used(self, record: Record, scope: Scope) -> None:
        """Take on the record of something that was got in `scope`, which is this build's own or the root."""
        if scope is not self.scope:
            lookups = frozenset(at_root(scope.owner.names, lookup) for lookup in record.lookups)
            record = replace(record, lookups=lookups, config_scope=None)
        self.note(record)

    @property
    def config_scope(self) -> Scope:
        """Whose config the running factory sees."""
        if self.node and LEVELS[self.node.lifetime] > APP:
            return members.home_at(self.scope, LEVELS[self.node.lifetime])
        return getattr(self, "callers_config_scope", self.scope.keeper)

    @property
    def config(self) -> RunConfig:
        # All other lifetimes have a config of their own, which is the same whoever asks.
        if self.node and self.node.lifetime in ("call", "app"):
            self.note(Record(level=self.config_scope.level, config_scope=self.config_scope))
        return self.config_scope.config

    def confine(self, keeper: Scope | None = None) -> None:
        """Share the instance with nobody outside `keeper`, because its factory did something that leaves no record.

        By default that is the requester's scope. If the requester is an agent, it is the run that called the agent.
        Otherwise a request's session, when an agent is the first to ask for it, would commit at that agent's end.
        """
        keeper = keeper or self.scope.keeper.beyond_agents()
        everything = frozenset([self.scope.current_table().answer(EVERYTHING)])
        self.note(Record(level=keeper.level, lookups=everything, config_scope=self.config_scope))

    def take_on(self, visit: Visit) -> Visit:
        """Note a lookup in another registry, whether the factory has made it or is given something built on it."""
        if not visit.is_through_root:
            self.confine()
        if visit.is_through_root or visit.app is not self.scope.owner:
            self.note(Record(conditions=frozenset([visit])))
        return visit

    def awaited(self) -> None:
        self.note(Record(is_async=True))

    def asked_for(self, other: Build) -> None:
        """`other` has started: for an argument, or because the running factory, or a task of its, has asked."""
        node = self.node
        if node is None and other.thread == self.thread:
            return
        self.note(Record(builds=(other,)))
        # The generated code clears `node` and then reads `noted`, so one of the two threads sees the other.
        if node is None or self.node is not node:
            other.parent = None

    def spoil(self, nodes: set[Node], stay_open: bool) -> None:
        """If what is being built uses one of `nodes`, cache it nowhere or, while they `stay_open`, in its run alone."""
        if self._since(None).uses(self.top, nodes):
            self.note(Record(level=RUN) if stay_open and self.scope.run else Record(is_spoiled=True))

    def note_changed_providers(self) -> None:
        """DI was overridden during the build. When that override ends, the node must not serve this instance."""
        if any(build.top.is_shared for build in builds_from(self)):
            self.note(Record(level=RUN) if self.scope.run else Record(is_spoiled=True))

    def start_ttl(self, node: Node, value: Any) -> None:
        self.note(Record(expiries=(expiry.end_of_ttl(node, value),)))

    def _all_up_to(self, above: Build) -> Record:
        """All that was noted so far, here and in the builds that need this one, as far as `above`."""
        record = self._since(None)
        return record if self is above or self.parent is None else self.parent._all_up_to(above).joined(record)

    def _since(self, mark: Notes) -> Record:
        """All that was noted after `mark`, as one record."""
        if (notes := self.noted) is mark or notes is None:
            return NO_RECORD
        record, notes = notes
        while notes is not mark and notes is not None:
            earlier, notes = notes
            record = earlier.joined(record)
        return record

    # Generators and coroutines.

    def open(self, generator: Any, mark: Notes) -> Any:
        """Run what a factory has returned up to its `yield`, and return the instance."""
        node: Any = self.node
        if type(generator) is not GeneratorType:
            getattr(generator, "close", bool)()  # or Python warns that it was never awaited
            raise needs_aget(node.definition, self.scope)
        keeper = self.home if self.top.is_cached else self._keeper()
        if keeper.earlier is not None:
            refuse_left_over_call(self.scope)
            log(keeper.owner, block_on(close_earlier(keeper, True)))
        if (value := next(generator, NOTHING)) is NOTHING:
            raise wrong_yields(node, "nothing")
        self._hold(SyncCloser(node, generator), mark)
        return value

    async def aopen(self, result: Any, mark: Notes) -> Any:
        node: Any = self.node
        if type(result) is GeneratorType:
            if get_sync_caller() is None:
                return self.open(result, mark)
            return await self.call_for_sync_caller(self.open, result, mark)
        if not node.is_async:
            self.awaited()
        if type(result) is CoroutineType:
            return await result
        keeper, id = self._keeper(), node.definition.id
        if (run := keeper.run) and not run.is_async and get_sync_caller() is None:
            raise ScopeError(
                f"{id.label} is an async generator, which a plain `with` cannot close. "
                f"Open the run with `async with registry.run(...)`{needed_by()}"
            )
        if not run and not keeper.owner.entered_async and PORTAL.thread != get_ident():
            raise ScopeError(
                f"{id.label} is an async generator that outlives the run, so something must close it. "
                f"Run the app inside `async with registry` or, in a sync app, use invoke_sync{needed_by()}"
            )
        if keeper.earlier is not None:
            refuse_left_over_call(self.scope)
            log(keeper.owner, await wait_on(close_earlier(keeper, False)))
        closer = AsyncCloser()
        value = await closer.open(node, result, shared=not run, crashed=partial(_crashed, keeper))
        self._hold(closer, mark)
        return value

    def call_for_sync_caller(self, fn: Any, /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        """Under `invoke_sync` a sync factory may block, so it is kept off the loop that all callers share."""
        return in_worker(partial(fn, *args, **kwargs), self.scope.threads)

    def _keeper(self) -> Scope:
        """The scope that will close what this build opens, as far as is known yet."""
        build = self
        while not build.top.is_cached and build.parent and not build.parent.is_over:
            build = build.parent
        if keeper := build.home if build.top.is_cached else build.scope.run:
            return keeper
        self.confine()  # a factory above may catch this and fall back, which others must not inherit
        assert self.node is not None
        raise ScopeError(
            f"{self.node.definition.id.label} has a teardown, but outside a run nothing would close it. Look it "
            f'up inside `with registry.run()`, or give it the lifetime "app"{needed_by()}'
        )

    def _hold(self, closer: Closer, mark: Notes) -> None:
        """Give the teardown to the run, or note it for `keep` if its instance will have a record."""
        node, home = closer.node, self.home
        if node.is_cached and self.noted is mark and not node.needs_record:
            closer.frame = home
            home.closers.append(closer)
            if not home.closing:
                return
            with home.owner.lock:  # the run is ending, and may not have seen it
                if closer not in home.closers:
                    return
                home.closers.remove(closer)
        closer.frame = self
        self.note(Record(closers=(closer,)))

    # The end of a node.

    def keep(self, node: Node, value: Any, mark: Notes) -> None:
        """Give the instance its record, and to the scope that it belongs in. Raises if that has ended meanwhile."""
        scope, home = self.scope, None
        with scope.owner.lock:
            if node.definition.id.kind == "credential":
                self.noted = (Record(secrets=(value,)), self.noted)
                (scope.root or scope.keeper).keep_secret(value)
            elif node.definition.id.kind == "model" and not node.is_cached:
                note_model(node.definition, value)
            noted = self._since(mark)
            if noted.builds and not all(build.is_over for build in noted.builds):
                self.confine()  # a task that the factory started is still building on the requester's layers
                noted = self._since(mark)
            if node.is_cached or (node is self.top and not self._is_part_of_parent()):
                if noted.conditions and node.lifetime == "run":
                    noted = without_expiry(noted)
                instance = Instance(node, value, noted)
                home = self._hand_over(instance, noted)
                self.noted = (instance.record, mark) if instance.record.narrows(node) else mark
        if self.is_traced:
            self._report_end(node, True, home.role if home and node.is_cached else None)

    def _is_part_of_parent(self) -> bool:
        return self.parent is not None and not self.parent.is_over and not self._is_for_a_visitor()

    def _is_for_a_visitor(self) -> bool:
        """Whether another registry's factory has asked, in a run. What that builds lasts as long as the run does."""
        asker = self.outer
        return isinstance(asker, Build) and asker.owner not in (None, self.scope.owner) and self.scope.run is not None

    def _hand_over(self, instance: Instance, noted: Record) -> Scope:
        """Give it, and the teardowns and secrets that were `noted` for it, to its scope."""
        scope, node = self.scope, instance.node
        home, is_cached = self._home_of(instance)
        if home.closed or (home.closing and noted.closers):
            raise ended_meanwhile(home, node)

        seen_afterwards = home
        if in_force := scope.overrides_in_force():
            fakes = instance.fakes
            overrides = [each for each in in_force if each.layer in fakes]
            seen_afterwards = home.with_overrides(overrides)
            for override in overrides:
                override.tied[instance] = home
        for closer in noted.closers:
            closer.instance, closer.frame = instance, seen_afterwards
        if noted.closers:
            home.closers += as_guest(instance, home, noted.closers)
        for secret in noted.secrets:
            home.keep_secret(secret)
        if is_cached:
            home.add(instance)
        if noted.conditions and not all(visit.is_through_root for visit in visits_in(noted)):
            node.visits_runs = True
            close_with_visited_run(self, instance, home, noted.closers)
        if node is self.top and self.claimed_in:  # it has not come to what was forecast
            node.forecast = Forecast.from_record(noted)
        if node.is_cached:
            self._release(node)
            if node is self.top and (node.is_shared or scope.table is not self.home.table):
                self.afterwards = seen_afterwards
        return home

    def _home_of(self, instance: Instance) -> tuple[Scope, bool]:
        """The scope that will close it, and whether that may serve it. If it is narrower, the record then says so."""
        scope, node, record = self.scope, instance.node, instance.record
        if node.is_cached:
            home = members.home_at(scope, max(node.level, record.level))
        else:
            home = scope.keeper.beyond_agents() if self._is_for_a_visitor() else scope.keeper
        is_cached = node.is_cached and not record.is_spoiled
        if is_cached and home.level < RUN and reaper.is_outdated(instance, home):
            # Its definitions changed under it, so only this run can use it.
            home, is_cached = scope.root or home, scope.root is not None
            instance.record = replace(record, level=home.level)
        if (record.uses_thread or "thread" in node.lifetimes) and home.run and (run := scope.run):
            home = scope.at(max(home.level, members.thread_starter(run).level))
            instance.record = replace(record, level=home.level, thread_id=run.thread_id)
        return home, is_cached

    def fail(self, node: Node, mark: Notes, error: BaseException, blocking: bool) -> Steps[None]:
        """Close what was opened for the node. Those who waited for it try for themselves."""
        self.node = node
        is_noted = any(note.startswith("while building ") for note in getattr(error, "__notes__", ()))
        if isinstance(error, Exception) and not isinstance(error, RegistryError) and not is_noted:
            above = needed_by().rpartition(" -> ")[0]
            error.add_note(f"while building {node.definition.id.label} {self.scope.label}{above}")
        app = self.scope.owner
        batch = Teardown(app)
        with app.lock:
            noted = self._since(mark)
            batch.parts.append(Part(self.home, list(noted.closers), error))
            self.noted = (replace(noted, closers=(), expiries=()), mark)  # a factory above may catch the error
            self._release(node)
        log(app, (yield from batch.steps(blocking)))
        if self.is_traced:
            self._report_end(node, False, None)

    def finish(self) -> None:
        """Pass the record on, and let go of the requester."""
        parent, record = self.parent, NO_RECORD
        with self.scope.owner.lock:
            self.is_over = True
            if self.noted is not None:
                record = self._since(None)
                if parent is not None and not parent.is_over:
                    parent.used(record, self.scope)
                else:  # another thread may have left teardowns here, after `keep`
                    for closer in record.closers:
                        closer.frame = self.scope.keeper
                        self.scope.keeper.closers.append(closer)
                if record.lookups and self.top.forecast:
                    self.top.forecast = self.top.forecast.trimmed_to(record)
        if record.lookups or record.conditions:
            self._tell_visitors(record)
        self.noted = self.ready = self.token = None
        if self.top.is_cached or parent is not None:
            self.scope = self.callers_config_scope = self.home if self.top.is_cached else self.scope.owner
        if self.top.is_cached:
            self.parent = None

    def _tell_visitors(self, record: Record) -> None:
        """Pass the record on to the factories of other registries that wait for this build. Call without the lock."""
        app, visits = self.scope.owner, visits_in(record)
        for frame in outward(self.requester):
            if isinstance(frame, Build) and frame.owner not in (None, app):
                frame.take_on(Visit.by(frame, app, app)).got(record)
                for visit in visits:
                    frame.take_on(visit)
            elif isinstance(frame, Scope):  # the factories beyond it have not asked from inside it
                visits = [visit for visit in visits if visit.app is not frame.owner]

    def report_start(self, node: Node) -> None:
        self.is_traced = True
        self.scope.owner.report(self.scope, "registry.instantiate_started", node.definition.id, None)

    def _report_end(self, node: Node, built: bool, shared_by: str | None) -> None:
        payload = {"built": built, "shared_by": shared_by}
        self.scope.owner.report(self.scope, "registry.instantiate_completed", node.definition.id, payload)


def _crashed(keeper: Scope, closer: Closer) -> None:
    frame = closer.frame
    reaper.retire_crashed(closer, frame.keeper if isinstance(frame, Scope) else keeper)
