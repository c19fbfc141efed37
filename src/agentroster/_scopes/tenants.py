"""Tenants: loading each once, reloading, and evicting."""

from __future__ import annotations

import inspect
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from time import monotonic
from types import MappingProxyType
from typing import Any

import anyio.from_thread

from agentroster._names.layers import TENANT, Layer
from agentroster._names.model_rules import refuse_label_clash
from agentroster._scopes import members, reaper
from agentroster._scopes.context import within
from agentroster._scopes.plans import admitted_sources
from agentroster._scopes.runs import Run
from agentroster._scopes.scope import AppScope, Scope, TenantScope
from agentroster._system.forks import repair_after_fork
from agentroster._system.loops import Latch, Loop, Steps, Wait, is_on_a_loop
from agentroster._system.threads import in_own_thread
from agentroster._values.frozen import EMPTY
from agentroster._values.plans import PLAN_POLICIES
from agentroster._values.signatures import is_async
from agentroster._values.tenant import Tenant
from agentroster.errors import InvalidDefinition, ScopeClosed, ScopeError, TenantUnavailable, UnknownTenant
from agentroster.events.failures import log_failure
from agentroster.models.entries import index

FIRST_BACK_OFF = 0.25
LONGEST_BACK_OFF = 5.0

TenantSource = Mapping[str, Tenant] | Callable[[str], Tenant | Awaitable[Tenant | None] | None]


class _Load:
    """One call of the `tenants` source. Every run that needs the tenant meanwhile waits for it, and shares its end."""

    def __init__(self, id: str, deadline: float) -> None:
        self.id = id
        self.deadline = deadline
        self.done = Latch()
        self.waiters: set[Run] = set()
        self.is_async = False
        self.listed_in: Mapping[str, Tenant] | None = None
        self.scope: TenantScope | None = None
        """The tenant, whose open runs the waiters now are, so that it cannot close before they wake."""
        self.failure: _Failure | None = None


class _Failure:
    """Why the last load failed, and when the next may start."""

    def __init__(self, error: BaseException, before: _Failure | None, now: float) -> None:
        self._error, self._traceback = error, error.__traceback__
        self.delay: float = min(before.delay * 2, LONGEST_BACK_OFF) if before else FIRST_BACK_OFF
        self.retry_at = now + self.delay

    def error(self) -> BaseException:
        """The loader's own, without the frames that it gathered when it was raised in other runs."""
        return self._error.with_traceback(self._traceback)


class TenantCache:
    """The tenants that are loaded. Times are in seconds.

    A load counts only while it is in `_loading`. An invalidation or its deadline takes it out and frees its
    waiters, and whatever the source answers after that is dropped.
    """

    def __init__(
        self,
        app: AppScope,
        unchanged: Callable[[Tenant, Tenant], bool],
        *,
        max_age: float,
        max_stale: float,
        max_tenants: int,
        load_timeout: float,
    ) -> None:
        if max_tenants < 1 or min(max_age, max_stale, app.max_idle) < 0:
            raise InvalidDefinition("max_tenants must be at least 1, and max_age, max_stale and max_idle at least 0")
        self.max_age = max_age
        self.max_stale = max_stale
        self.max_tenants = max_tenants
        self.load_timeout = load_timeout
        self.on_invalidate: list[Callable[[str | None, str | None, str | None], None]] = []
        """Told of each `registry.tenants.invalidate`, for other workers. They must neither wait nor raise."""
        self.on_load: Callable[[TenantScope], None] = lambda scope: None
        """Told of each tenant that is new or has changed, before any run joins it."""
        self._app = app
        self._unchanged = unchanged
        self._source: Callable[[], TenantSource | None] = lambda: None
        self._loaded: OrderedDict[str, TenantScope] = OrderedDict()  # the least recently used first
        self._loading: dict[str, _Load] = {}
        self._failed: dict[str, _Failure] = {}  # the oldest first, and at most `max_tenants`
        self._next_idle_check = 0.0
        repair_after_fork(self, lambda cache: cache._loading.clear())

    def invalidate(self, id: str | None = None, user: str | None = None, thread_id: str | None = None) -> None:
        app = self._app
        with app.lock:
            ids = [*self._loaded, *self._loading, *self._failed] if id is None else [id]
            if user is None and thread_id is None:
                for name in ids:
                    self._evict(name)
                    self._failed.pop(name, None)
                    if load := self._loading.pop(name, None):
                        load.done.set()
            tenants: list[Scope] = [self._loaded[name] for name in ids if name in self._loaded]
            members.invalidate(app, [app, *tenants] if id is None else tenants, user, thread_id)
        reaper.reap(app)

    def loaded(self) -> list[str]:
        with self._app.lock:
            return sorted(self._loaded)

    def known(self) -> list[str]:
        """Every id, if `tenants` is a mapping. A function cannot be listed, so then those that are loaded."""
        source = self._source()
        return sorted(source) if isinstance(source, Mapping) else self.loaded()

    def use(self, source: Callable[[], TenantSource | None] | None) -> None:
        """Take tenants from what `source` returns, from now on."""
        with self._app.lock:
            self._source, self._app.has_tenants = source or (lambda: None), source is not None
            self._app.outdate()
        self.invalidate()

    def forget(self) -> None:
        """The registry is closing, and closes the tenants itself."""
        with self._app.lock:
            for scope in self._loaded.values():
                scope.fresh_until = -math.inf
            self._loaded.clear()

    def join(self, run: Run, id: str) -> bool:
        """Attach a root run to its tenant, if that is loaded and was checked lately. It takes no lock."""
        scope, now = self._loaded.get(id), monotonic()
        if scope is None or (scope.listed_in is not None and scope.listed_in.get(id) is not scope.declared):
            return False
        run.tenant = scope
        self._app.open_runs.add(run)
        if now >= scope.fresh_until or (scope.loaded_async and _would_block_a_loop(run)):  # read second, see `reaper`
            run.tenant = None
            return False
        scope.used_at = now
        try:  # noqa: SIM105
            self._loaded.move_to_end(id)
        except KeyError:  # it was evicted just now, and will wait for this run
            pass
        run.attach(scope)
        return True

    def load(self, run: Run, id: str) -> Steps[None]:
        """Attach a root run to its tenant, loading that if need be. An invalidation meanwhile leads to another load."""
        self._app.open_runs.discard(run)  # while it waits it uses nothing, so nothing must wait for it
        reaper.reap(self._app)
        while run.parent is None:
            load, is_new = self._join_or_enlist(run, id)
            if load is None:
                break
            try:
                if is_new:
                    (self._load_elsewhere if run.is_async else self._load_here)(load)
                if run.parent is None:
                    if load.is_async and _would_block_a_loop(run):  # its task may be on this thread's loop
                        raise _needs_async(id)
                    yield Wait(load.done, max(load.deadline - monotonic(), 0))
                    self._take_outcome(run, load)
            finally:
                with self._app.lock:
                    load.waiters.discard(run)
        reaper.reap(self._app)

    def peek(self, id: str) -> TenantScope:
        """The tenant's layer, to read without a run. One that is not loaded is not kept."""
        if loaded := self._current(id, monotonic(), self.max_age):
            return loaded
        found = _not_awaitable(id, _ask(self._source(), _Load(id, math.inf)))
        return self.make(id, _checked(id, found))

    async def pin(self, id: str) -> None:
        """Serve only this tenant from now on, as it is now. It lets `peek` see one that an async function loads."""
        found = _ask(self._source(), _Load(id, math.inf))
        pinned = {id: _checked(id, await found if inspect.isawaitable(found) else found)}
        self.use(lambda: pinned)

    def fetch(self, id: str) -> TenantScope:
        """The tenant as the source has it now, which is not kept. Call it in a worker thread, whose loop may await."""

        async def in_time(pending: Awaitable[Any]) -> Any:
            with within(None), anyio.move_on_after(self.load_timeout):
                return await pending
            raise self._too_slow(id)

        if inspect.isawaitable(found := _ask(self._source(), _Load(id, math.inf))):
            found = anyio.from_thread.run(in_time, found)
        return self.make(id, _checked(id, found))

    def as_loaded(self, id: str) -> TenantScope:
        """Like `peek`, but a loaded tenant that only an async function could reload counts however old it is."""
        scope = self._loaded.get(id)
        return scope if scope and scope.loaded_async else self.peek(id)

    def _current(self, id: str, now: float, max_age: float) -> TenantScope | None:
        scope = self._loaded.get(id)
        if scope is None or now - scope.loaded_at >= max_age:
            return None
        return scope if scope.listed_in is None or scope.listed_in.get(id) is scope.declared else None

    def make(self, id: str, declared: Tenant) -> TenantScope:
        """A scope for what is declared, which no run has joined and which is not kept."""
        app, scope, settings = self._app, TenantScope(self._app, id, declared), declared.settings
        filters = settings.get("allow", EMPTY), settings.get("deny", EMPTY)
        policies = [*settings.get(PLAN_POLICIES, ()), settings.get("model_policy")]
        scope.layer = layer = Layer("tenant", TENANT, app.lock, *filters, settings.get("resolver"), policies)
        for component, source in admitted_sources(app, declared).items():
            layer.put(app.define(component, source, scope))
        if "catalog" in settings:
            layer.catalog = index(settings["catalog"])
        with app.lock:
            refuse_label_clash(scope.layers())
        return scope

    def _join_or_enlist(self, run: Run, id: str) -> tuple[_Load | None, bool]:
        """Attach the run if it need not wait. Returns the load to wait for or to start, and whether that is new."""
        now = monotonic()
        with self._app.lock:
            if self._app.closing:
                self._app.check_open()
                raise ScopeClosed("a run cannot start while the app around it is closing")
            if scope := self._current(id, now, self.max_age):
                self._attach(run, scope, now)
                return None, False
            if (load := self._loading.get(id)) and now >= load.deadline:
                self._time_out(load)
            failure, load = self._failed.get(id), self._loading.get(id)
            is_backing_off = failure is not None and load is None and now < failure.retry_at
            # In an outage nobody waits who can be served stale, except the sync caller that tries again.
            if failure and (load or is_backing_off or run.is_async) and self._join_stale(run, id, now):
                if load or is_backing_off:
                    return None, False
            elif failure and is_backing_off:
                raise failure.error()
            is_new = load is None
            load = self._loading[id] = load or _Load(id, now + self.load_timeout)
            if run.parent is None:
                load.waiters.add(run)
        return load, is_new

    def _take_outcome(self, run: Run, load: _Load) -> None:
        """Attach the run, or raise. If the load was invalidated, do neither."""
        now = monotonic()
        with self._app.lock:
            self._time_out(load)
            if load.scope:
                self._attach(run, load.scope, now)
            elif load.failure and not self._join_stale(run, load.id, now):
                raise load.failure.error()

    def _join_stale(self, run: Run, id: str, now: float) -> bool:
        if scope := self._current(id, now, self.max_age + self.max_stale):
            self._attach(run, scope, now)
        return scope is not None

    def _load_here(self, load: _Load) -> None:
        found = None
        with self._failing(load):
            if not inspect.isawaitable(found := _ask(self._source(), load)):
                self._store(load, found)
            elif not is_on_a_loop():
                self._await_on(self._app.loop_for_sync_code(), load, found)
                return
        with self._app.lock:
            self._end(load)  # if it is async, that is this caller's mistake, and other waiters start their own load
        _not_awaitable(load.id, found)

    def _load_elsewhere(self, load: _Load) -> None:
        """Keep the app's code off the loop, and out of the caller's task, whose cancellation is its own affair."""
        loop = Loop()

        def ask() -> None:
            with self._failing(load):
                if inspect.isawaitable(found := _ask(source, load)):
                    self._await_on(loop, load, found)
                else:
                    self._store(load, found)

        with self._failing(load):
            source = self._source()
            if source is None or isinstance(source, dict | MappingProxyType) or is_async(source):
                ask()
            else:
                in_own_thread("tenants", partial(copy_context().run, ask))

    def _await_on(self, loop: Loop, load: _Load, pending: Awaitable[Any]) -> None:
        async def finish() -> None:
            with suppress(anyio.get_cancelled_exc_class()), self._failing(load), within(None):
                with anyio.move_on_after(self.load_timeout):
                    self._store(load, await pending)
                self._time_out(load)

        load.is_async = True
        loop.spawn(finish, copy_context())

    @contextmanager
    def _failing(self, load: _Load) -> Iterator[None]:
        """Hand an error in the block to the load's waiters. If the block is interrupted, they start another load."""
        try:
            yield
        except Exception as error:
            self._fail(load, error)
        except BaseException:
            with self._app.lock:
                self._end(load)
            raise

    def _time_out(self, load: _Load) -> None:
        if not load.done.is_set:
            self._fail(load, self._too_slow(load.id))

    def _too_slow(self, id: str) -> TenantUnavailable:
        message = f"`tenants` did not answer for {id[:128]!r} within {self.load_timeout:g} s"
        return TenantUnavailable(message, tenant=id)

    def _fail(self, load: _Load, error: Exception) -> None:
        now = monotonic()
        with self._app.lock:
            if not self._end(load):
                return
            load.failure = _Failure(error, self._failed.pop(load.id, None), now)
            if isinstance(error, UnknownTenant):
                self._evict(load.id)
            elif load.listed_in is None:  # the source itself is in trouble
                self._failed[load.id] = load.failure
                if len(self._failed) > self.max_tenants:
                    del self._failed[next(iter(self._failed))]
            is_hidden = self._current(load.id, now, self.max_age + self.max_stale) is not None
        if is_hidden:  # no run will raise it
            log_failure("reloading a tenant, which is served stale meanwhile,", error)

    def _end(self, load: _Load) -> bool:
        """Free the waiters, and say whether the load still counted. They read its outcome under the lock."""
        if self._loading.get(load.id) is not load:
            return False
        del self._loading[load.id]
        load.done.set()
        return True

    def _store(self, load: _Load, found: object) -> None:
        declared, old = _checked(load.id, found), self._loaded.get(load.id)
        unchanged = old if old and self._unchanged(old.declared, declared) else None
        scope = unchanged or self.make(load.id, declared)
        if scope is not old:
            self.on_load(scope)
        with self._app.lock:
            if not self._end(load) or scope.evicted or self._app.closing:
                return
            if scope is not old:
                self._evict(load.id)
            self._failed.pop(load.id, None)
            scope.loaded_at = scope.used_at = monotonic()
            scope.declared, scope.listed_in, scope.loaded_async = declared, load.listed_in, load.is_async
            for run in load.waiters:
                run.tenant = scope
                self._app.open_runs.add(run)
            load.scope = self._loaded[load.id] = scope
            self._app.shared_scopes.add(scope)
            scope.note_new_secrets()
            while len(self._loaded) > self.max_tenants:
                reaper.retire_scopes(self._app, [self._loaded.popitem(last=False)[1]])
        reaper.reap(self._app)

    def _attach(self, run: Run, scope: TenantScope, now: float) -> None:
        if scope.loaded_async and _would_block_a_loop(run):  # refused always, and not just every `max_age`
            raise _needs_async(scope.id)
        run.tenant = scope
        run.register()
        run.attach(scope)
        scope.used_at = now
        if now >= self._next_idle_check:
            self._next_idle_check = now + self._app.max_idle / 10
            self._evict_idle(now)
        if not scope.evicted:
            self._loaded.move_to_end(scope.id)
            scope.fresh_until = min(scope.loaded_at + self.max_age, self._next_idle_check)

    def _evict_idle(self, now: float) -> None:
        members.evict_idle(self._app)
        for run in self._app.open_runs.copy():
            if run.tenant:
                run.tenant.used_at = now
        for scope in list(self._loaded.values()):
            if now - scope.used_at >= self._app.max_idle and scope.used_at != now:
                self._evict(scope.id)

    def _evict(self, id: str) -> None:
        if scope := self._loaded.pop(id, None):
            reaper.retire_scopes(self._app, [scope])


def _would_block_a_loop(run: Run) -> bool:
    return not run.is_async and is_on_a_loop()


def _needs_async(id: str) -> ScopeError:
    return ScopeError(
        f"tenant {id[:128]!r} is loaded by an async function, so use `async with registry.run(...)` "
        "or, to check it, `await registry.avalidate(...)`"
    )


def _ask(source: TenantSource | None, load: _Load) -> Any:
    if source is None:
        raise UnknownTenant(
            f"tenant {load.id[:128]!r} is unknown: this registry was given no `tenants`", tenant=load.id
        )
    if not isinstance(source, Mapping) and not callable(source):
        raise InvalidDefinition(f"`tenants` is a mapping or a function, not a {type(source).__name__}")
    load.listed_in = source if type(source) is dict else None
    with within(None):  # the caller may be inside another tenant's run
        return source.get(load.id) if isinstance(source, Mapping) else source(load.id)


def _not_awaitable(id: str, found: Any) -> Any:
    if inspect.isawaitable(found):
        getattr(found, "close", bool)()  # or Python warns that it was never awaited
        raise _needs_async(id)
    return found


def _checked(id: str, found: object) -> Tenant:
    if found is None:
        raise UnknownTenant(f"tenant {id[:128]!r} is unknown: `tenants` has nothing under that id", tenant=id)
    if not isinstance(found, Tenant):
        raise InvalidDefinition(f"`tenants` gave a {type(found).__name__} for {id!r}, not a Tenant")
    return found
