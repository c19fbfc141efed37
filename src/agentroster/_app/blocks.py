"""The `with` blocks that open and end a run or an override."""

from __future__ import annotations

from sys import _getframe
from types import FrameType
from typing import Any, Generic, TypeVar

from dependency_injector.providers import Provider

from agentroster._app.app import App
from agentroster._providers.sources import Required
from agentroster._reporting.span_blocks import Pair
from agentroster._scopes import endings, reaper, responses
from agentroster._scopes.closers import Closer
from agentroster._scopes.context import NOWHERE, get_current, set_current
from agentroster._scopes.entering import leave
from agentroster._scopes.lookup import not_found
from agentroster._scopes.overrides import end_override, open_override
from agentroster._scopes.paths import builds_from
from agentroster._scopes.placement import ENTERING, GENERATOR, check_placement, tell_framework
from agentroster._scopes.position import locate
from agentroster._scopes.releases import draw, warn_of_late_thread
from agentroster._scopes.runs import Run
from agentroster._scopes.scope import OverrideScope, Scope
from agentroster._scopes.teardown import close_earlier, error_after, report
from agentroster._system.loops import Steps, block_on, wait_on
from agentroster._values.releases import Release
from agentroster._values.settings import RunOptions, Sources, split_options
from agentroster.errors import ComponentNotFound, ScopeError
from agentroster.events.bus import Blocked, wait_for_room

R = TypeVar("R")


class RunBlock(Run, Generic[R]):
    """What `registry.run(...)` returns. Entering it opens the run, and gives the run's own registry."""

    __slots__ = ()

    owner: App
    result: Any = None
    """The payload of the `completed` event."""
    is_quiet = False
    """Whether it reports neither its start nor its end."""
    _pair: Pair | None = None
    _outcome: BaseException | None = None
    _is_concluded = False

    def bring(self, view: str, named: Any) -> bool:
        """Put the run's own components of a kind in slots, and return `True`, if all of them are plain objects.

        It is for `credentials` and `stores`, whose objects the registry never looks into.
        """
        if type(named) is not dict:
            return False
        values = tuple(named.values())
        for value in values:
            if type(value) is not str and (isinstance(value, (Provider, Release)) or value is Required):
                return False
        self.shape += ((view, tuple(named)),)
        self.values += values
        return True

    def take(self, options: dict[str, Any]) -> None:
        """Apply the other keywords of `registry.run`."""
        if self.bring("stores", options.get("stores")):
            del options["stores"]
        if options:
            self.settings, self.sources = split_options("run()", options, RunOptions)
            self.has_options = True

    def __enter__(self) -> R:
        if not self._open(_getframe(1)):
            block_on(self._load())
        self.token = set_current(self)
        try:
            if self.picks.draws:
                draw(self)
            if self.owner.bus.hears_runs or (self.has_options and self.invocation):
                self._report_start(None)
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        registry: R = self.owner.bind(self)
        return registry

    async def __aenter__(self) -> R:
        self.is_async = True
        if not self._open(_getframe(1)):
            await wait_on(self._load())
        self.token = set_current(self)
        try:
            if self.picks.draws:
                draw(self)
            if self.owner.bus.hears_runs or (self.has_options and self.invocation):
                blocked: Blocked = []
                try:
                    self._report_start(blocked)
                finally:
                    await wait_for_room(blocked)
        except BaseException as error:
            await self.__aexit__(None, error, None)
            raise
        registry: R = self.owner.bind(self)
        return registry

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._end_at_once(error):
            return
        try:
            failed = block_on(self._end(error, None))
        finally:
            for close in self.at_end:
                close()
        if failed or self.failure:
            self._raise(error, failed)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._end_at_once(error):
            return
        blocked: Blocked = []
        try:
            failed = await wait_on(self._end(error, blocked))
            if blocked:
                await wait_for_room(blocked)
        finally:
            for close in self.at_end:
                close()
        if failed or self.failure:
            self._raise(error, failed)

    def fail(self, error: BaseException) -> None:
        """Say that the run's own work has failed, although it may not have stopped.

        It keeps its instances, so that its last steps roll back with the others, when it ends or is settled. What it
        does after that can be settled once more.
        """
        self._is_concluded = False
        responses.note_failure(self, self.pending_failure or error)

    def conclude(self, error: BaseException | None) -> None:
        """Say how the run's own work has ended, although the block goes on, as for a request's background tasks.

        The instances so far will close with that outcome, and later lookups build new ones. Only the first call counts.
        """
        if self._begin_to_conclude(error):
            responses.set_aside(self, self._first_error(error, []))

    async def settle(self, error: BaseException | None) -> None:
        """Conclude, and close those instances now. Unless the work had failed already, their failures are raised."""
        if self._has_more_to_settle(error):
            await wait_on(self._settle(error, blocking=False))

    def settle_sync(self, error: BaseException | None) -> None:
        """`settle`, for a run that a plain `with` has opened."""
        if self._has_more_to_settle(error):
            block_on(self._settle(error, blocking=True))

    def _begin_to_conclude(self, error: BaseException | None) -> bool:
        """Returns whether this call counts. After `fail`, the next one does too."""
        if self._is_concluded:
            return False
        self._is_concluded = not self.pending_failure
        self._note_outcome(error)
        return True

    def _note_outcome(self, error: BaseException | None) -> None:
        """The instances of root runs that are open inside it close with its own, so those runs end as it does."""
        self._outcome = self._outcome or self.pending_failure or error
        for root in self.opened_inside:
            if isinstance(root, RunBlock):
                root._note_outcome(error)

    def _has_more_to_settle(self, error: BaseException | None) -> bool:
        if self.closers or self.children or self.opened_inside:
            return True
        self.conclude(error)
        return bool(self.earlier or self.failure)

    def _settle(self, error: BaseException | None, *, blocking: bool) -> Steps[None]:
        failed: list[Closer] = []
        if self._begin_to_conclude(error):
            try:
                failed = yield from responses.close_now(self, self._first_error(error, []), blocking)
            finally:
                responses.set_aside(self, self._first_error(error, failed))
        if self.earlier:
            failed += yield from close_earlier(self, blocking)
        if failed or self.failure:
            error = self._outcome
            self._outcome = self._first_error(error, failed)
            self._raise(error, failed)

    def _open(self, caller: FrameType) -> bool:
        """Open the run, unless its tenant must be loaded first. Returns whether it did."""
        if self.is_entered:
            raise ScopeError("what run() returns is entered once. Call run() again for another run")
        self.is_entered = True
        app, frame = self.owner, get_current()
        if frame is not NOWHERE or not (self.asked_under is None or self.asked_under is app):
            self.find_parent(frame)
        code = caller.f_code
        if code.co_flags & GENERATOR or code.co_name in ENTERING:
            if self.up and not self.invocation and any(builds_from(frame)):
                self.is_held_by_factory = True
            adds_something = self.settings or self.sources or self.shape
            is_plain_child = self.up and self.up.thread_id == self.thread_id and not adds_something
            if not is_plain_child:  # which shows its consumer nothing new
                tell_framework(self, check_placement("a run", caller))
        try:
            if self.up is not None:
                with app.lock:  # or a change to the parent's layer could pass it by
                    self.register()
                    self.attach(self.up)
                if self.thread_id is not None and self.up.thread_id is None:
                    warn_of_late_thread(self)
                return True
            if app.host is not None:
                app.host.notice_changes()
            if self.tenant_id is not None:
                return app.tenants.join(self, self.tenant_id)
            self.register()
            self.attach(app)
            return True
        except BaseException:
            self._abandon()
            raise

    def _load(self) -> Steps[None]:
        try:
            yield from self.owner.tenants.load(self, self.tenant_id or "")
        except BaseException:
            self._abandon()
            raise

    def _abandon(self) -> None:
        """It could not be opened, but may have been counted as open."""
        self.owner.open_runs.discard(self)
        if self.up and self.up.children:
            self.up.children.discard(self)
        self.closed = True
        endings.leave_opener(self)
        reaper.reap_after_run(self.owner)

    def _end_at_once(self, error: BaseException | None) -> bool:
        """End the run, as far as that takes no waiting and no event. Returns whether it has ended."""
        self.ending, unusual = (), self.__dict__
        if self.children or self.owner.bus.hears_runs or (unusual and self._has_loose_ends()):
            return False
        if self.closers and (error is not None or not endings.close_at_once(self)):
            return False
        self.closing = True
        if self.closers or self.children:  # read second, as another thread adds to them first
            return False
        self.seal()
        leave(self)
        if unusual:  # it may have been marked as awaited meanwhile, see `reaper`
            self._let_go()
        return True

    def _has_loose_ends(self) -> bool:
        if self._pair or self.earlier or self.at_end or self.closing_elsewhere or self._first_error(None, []):
            return True
        return bool(self.records and endings.needed_by_listeners(self))

    def _end(self, error: BaseException | None, blocked: Blocked | None) -> Steps[list[Closer]]:
        """`blocked` is given if the caller can wait."""
        blocking, failed = blocked is None, []
        try:
            try:
                if self.earlier:
                    failed += yield from close_earlier(self, blocking)
                if self.closers or self.children or self.closing_elsewhere:
                    failed += yield from endings.wind_down(self, self._first_error(error, failed), blocking)
            except BaseException as cancelled:
                self._report_end(cancelled, failed, None)
                raise
            if self._pair or self.owner.bus.hears_runs:
                self._report_end(error, failed, blocked)
        finally:
            try:
                self.closing = True
                if self.closers or self.children or self.closing_elsewhere:
                    failed += yield from endings.close_the_rest(self, self._first_error(error, failed), blocking)
                else:
                    self.seal()
            finally:
                leave(self)
                self._let_go()
        return failed

    def _let_go(self) -> None:
        unusual = self.__dict__
        for leads_back_here in ("records", "withheld", "_pair"):  # or only the garbage collector would free the run
            if leads_back_here in unusual:
                del unusual[leads_back_here]
        if self.opened_in is not None:
            endings.leave_opener(self)
        if self.is_awaited:
            reaper.reap_after_run(self.owner)

    def _report_start(self, blocked: Blocked | None) -> None:
        if self.invocation:
            self.calls += 1
            if self.invocation[0].kind == "agent":
                self.agent = self.invocation[0]
        if not self.is_quiet:
            self._events().start(self.invocation and self.invocation[1], blocked)

    def _report_end(self, error: BaseException | None, failed: list[Closer], blocked: Blocked | None) -> None:
        if not self.is_quiet:
            self._events().end(self._first_error(self._outcome or error, failed), self.result, blocked)

    def _first_error(self, error: BaseException | None, failed: list[Closer]) -> BaseException | None:
        """What the run has failed with so far. A teardown that fails, as when a commit does, fails its run."""
        if self.has_crashed_instance:
            failed = [*failed, *(closer for closer in self.closers if closer.failure)]
        return error_after(self.pending_failure or error or self.failure, failed)

    def _events(self) -> Pair:
        id = self.invocation[0] if self.invocation else None
        self._pair = self._pair or Pair(self.owner.reporter, self, f"{id.kind if id else 'run'}.", id, None)
        return self._pair

    def _raise(self, error: BaseException | None, failed: list[Closer]) -> None:
        report(self.owner, failed, error or self.failure)
        if error is None and self.failure:
            raise self.failure


class OverrideBlock:
    """What `registry.override(...)` returns."""

    def __init__(
        self, app: App, bound: Scope | None, sources: Sources, policy: Any = None, *, everywhere: bool, create: bool
    ) -> None:
        self._app, self._bound, self._sources, self._policy = app, bound, sources, policy
        self._everywhere, self._create = everywhere, create
        self._scope: OverrideScope | None = None

    def __enter__(self) -> None:
        if self._scope is not None:
            raise ScopeError("what override() returns is entered once. Call override() again")
        if not self._everywhere:
            check_placement("an override", _getframe())
        app = self._app
        scope = locate(app, self._bound, "registry.override()", needs_run=False).tie()
        if scope.run:  # a closed registry may be entered again, with the fakes in place
            scope.check_open()
        for id in () if self._create else self._sources:
            table, name = scope.last_table(), id.at(None)
            if table.answer(name).definition is None and table.refusal(name) is None:
                raise ComponentNotFound(f"{not_found(id, scope)} To override a new name, pass create=True", id=id)
        parent = app if self._everywhere else locate(app, None).untied
        self._scope = open_override(parent, self._sources, self._policy, everywhere=self._everywhere)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        block_on(self._end(error, blocking=True))

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await wait_on(self._end(error, blocking=False))

    def _end(self, error: BaseException | None, *, blocking: bool) -> Steps[None]:
        assert self._scope is not None
        report(self._app, (yield from end_override(self._scope, error).steps(blocking)), error)
