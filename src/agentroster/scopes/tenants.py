"""Tenants: loading each once, reloading, and evicting."""

from __future__ import annotations

import inspect
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import anyio

from agentroster.components.config import RunConfig, derive
from agentroster.components.frozen import EMPTY
from agentroster.components.signatures import is_async
from agentroster.components.tenant import Tenant
from agentroster.errors import InvalidDefinition, ScopeClosed, ScopeError, TenantUnavailable, UnknownTenant
from agentroster.events.failures import log_failure
from agentroster.forks import repair_after_fork
from agentroster.loops import Latch, Loop
from agentroster.models.entries import index
from agentroster.scopes.context import within
from agentroster.scopes.layer import Layer
from agentroster.scopes.model_rules import refuse_label_clash
from agentroster.scopes.scope import Scope
from agentroster.threads import Slots, in_own_thread

if TYPE_CHECKING:
    from agentroster.scopes.app import AppScope
    from agentroster.scopes.runs import RunScope

FIRST_BACK_OFF = 0.25
LONGEST_BACK_OFF = 5.0

TenantSource = Mapping[str, Tenant] | Callable[[str], Tenant | Awaitable[Tenant | None] | None]


class TenantScope(Scope):
    __slots__ = (
        "_config",
        "declared",
        "evicted",
        "id",
        "listed_in",
        "loaded_async",
        "loaded_at",
        "runs",
        "settings",
        "thread_slots",
        "used_at",
    )

    role = "tenant"

    def __init__(self, app: AppScope, id: str, declared: Tenant) -> None:
        super().__init__(app)
        self.place_under(app)
        self.tenant = self
        self.id = id
        self.declared = declared
        self.settings = settings = declared.settings
        definitions = [app.define(id, source, self) for id, source in declared.sources.items()]
        filters = settings.get("allow", EMPTY), settings.get("deny", EMPTY)
        self.layer = Layer(definitions, *filters, settings.get("resolver"), [settings.get("model_policy")])
        if "catalog" in settings:
            self.layer.catalog = index(settings["catalog"])
        with app.lock:
            refuse_label_clash([app, self])
        self.runs = 0  # the open root runs
        self.evicted = False
        self.thread_slots: Slots | None = None
        self.loaded_at = self.used_at = 0.0
        self.loaded_async = False
        self.listed_in: Mapping[str, Tenant] | None = None
        """The dict that it came from. A dict is quick enough to check at each run."""
        self._config: RunConfig | None = None

    @property
    def config(self) -> RunConfig:
        with self.owner.lock:
            if self._config is None:
                self._config = derive(None, EMPTY, self.settings, run_id=self.owner.new_id(), tenant=self.id)
            return self._config

    def seal(self) -> None:
        super().seal()
        self.owner.tenant_scopes.discard(self)
        self.note_new_secrets()

    def note_new_secrets(self) -> None:
        self.owner.tenants_with_new_secrets.add(self)


class _Load:
    """One call of the `tenants` source. Every run that needs the tenant meanwhile waits for it, and shares its end."""

    def __init__(self, id: str, deadline: float) -> None:
        self.id = id
        self.deadline = deadline
        self.done = Latch()
        self.waiters = 0
        self.is_async = False
        self.listed_in: Mapping[str, Tenant] | None = None
        self.scope: TenantScope | None = None
        """The tenant, which counts each waiter as an open run, so that it cannot close before they wake."""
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
        max_idle: float,
        max_tenants: int,
        load_timeout: float,
    ) -> None:
        if max_tenants < 1 or min(max_age, max_stale, max_idle) < 0:
            raise InvalidDefinition("max_tenants must be at least 1, and max_age, max_stale and max_idle at least 0")
        self.max_age = max_age
        self.max_stale = max_stale
        self.max_idle = max_idle
        self.max_tenants = max_tenants
        self.load_timeout = load_timeout
        self.declared = False
        """Whether the registry has tenants at all."""
        self.on_invalidate: list[Callable[[str | None], None]] = []
        """Told of each `registry.tenants.invalidate`, for other workers. They must neither wait nor raise."""
        self._app = app
        self._unchanged = unchanged
        self._source: Callable[[], TenantSource | None] = lambda: None
        self._loaded: OrderedDict[str, TenantScope] = OrderedDict()  # the least recently used first
        self._loading: dict[str, _Load] = {}
        self._failed: dict[str, _Failure] = {}  # the oldest first, and at most `max_tenants`
        self._next_idle_check = 0.0
        repair_after_fork(self, lambda cache: cache._loading.clear())

    def invalidate(self, id: str | None = None) -> None:
        with self._app.lock:
            for name in [*self._loaded, *self._loading, *self._failed] if id is None else [id]:
                self._evict(name)
                self._failed.pop(name, None)
                if load := self._loading.pop(name, None):
                    load.done.set()
        self._app.reaper.reap()

    def loaded(self) -> list[str]:
        with self._app.lock:
            return sorted(self._loaded)

    def known(self) -> list[str]:
        """Every id, if `tenants` is a mapping. A function cannot be listed, so then those that are loaded."""
        source = self._source()
        return sorted(source) if isinstance(source, Mapping) else self.loaded()

    def use(self, source: Callable[[], TenantSource | None] | None) -> None:
        """Take tenants from what `source` returns, from now on."""
        self._source, self.declared = source or (lambda: None), source is not None
        self.invalidate()

    def forget(self) -> None:
        self._loaded.clear()

    def join(self, run: RunScope, id: str) -> bool:
        """Attach a root run to its tenant, if that is loaded and up to date. Returns whether it was."""
        now = time.monotonic()
        with self._app.lock:
            if (scope := self._current(id, now, self.max_age)) is None:
                return False
            self._attach(run, scope, now)
        return True

    def load(self, run: RunScope, id: str) -> None:
        """Attach a root run to its tenant, loading that if need be."""
        for load in self._loads_to_wait_for(run, id, self._load_here):
            with self._waiting(run, load) as seconds:
                if load.is_async:  # its task may be on this thread's loop
                    raise _needs_async(id)
                load.done.block(seconds)

    async def aload(self, run: RunScope, id: str) -> None:
        for load in self._loads_to_wait_for(run, id, self._load_elsewhere):
            with self._waiting(run, load) as seconds, anyio.move_on_after(seconds):
                await load.done.wait()

    def peek(self, id: str) -> TenantScope:
        """The tenant's layer, to read without a run. One that is not loaded is not kept."""
        if loaded := self._current(id, time.monotonic(), self.max_age):
            return loaded
        found = _not_awaitable(id, _ask(self._source(), _Load(id, math.inf)))
        return TenantScope(self._app, id, _checked(id, found))

    async def pin(self, id: str) -> None:
        """Serve only this tenant from now on, as it is now. It lets `peek` see one that an async function loads."""
        found = _ask(self._source(), _Load(id, math.inf))
        pinned = {id: _checked(id, await found if inspect.isawaitable(found) else found)}
        self.use(lambda: pinned)

    def _current(self, id: str, now: float, max_age: float) -> TenantScope | None:
        scope = self._loaded.get(id)
        if scope is None or now - scope.loaded_at >= max_age:
            return None
        return scope if scope.listed_in is None or scope.listed_in.get(id) is scope.declared else None

    def _loads_to_wait_for(self, run: RunScope, id: str, start: Callable[[_Load], None]) -> Iterator[_Load]:
        """Until the run is attached, the load that counts it among its waiters. An invalidation leads to another."""
        while run.parent is None:
            now = time.monotonic()
            with self._app.lock:
                self._app.check_open()
                if self._app.closing:
                    raise ScopeClosed("a run cannot start while the app around it is closing")
                if self.join(run, id):
                    return
                if (load := self._loading.get(id)) and now >= load.deadline:
                    self._time_out(load)
                failure, load = self._failed.get(id), self._loading.get(id)
                is_backing_off = failure is not None and load is None and now < failure.retry_at
                # In an outage nobody waits who can be served stale, except the sync caller that tries again.
                if failure and (load or is_backing_off or run.is_async) and self._join_stale(run, id, now):
                    if load or is_backing_off:
                        return
                elif failure and is_backing_off:
                    raise failure.error()
                is_new = load is None
                load = self._loading[id] = load or _Load(id, now + self.load_timeout)
                load.waiters += run.parent is None
            if is_new:
                start(load)
            if run.parent is None:
                yield load

    @contextmanager
    def _waiting(self, run: RunScope, load: _Load) -> Iterator[float]:
        """Around a wait of the given seconds. Afterwards the run is attached, unless the load was invalidated."""
        try:
            yield max(load.deadline - time.monotonic(), 0)
            now = time.monotonic()
            with self._app.lock:
                self._time_out(load)
                if load.scope:
                    self._attach(run, load.scope, now)
                elif load.failure and not self._join_stale(run, load.id, now):
                    raise load.failure.error()
        finally:
            with self._app.lock:
                load.waiters -= 1
                if load.scope:
                    self._app.reaper.release(load.scope)
            self._app.reaper.reap()

    def _join_stale(self, run: RunScope, id: str, now: float) -> bool:
        if scope := self._current(id, now, self.max_age + self.max_stale):
            self._attach(run, scope, now)
        return scope is not None

    def _load_here(self, load: _Load) -> None:
        found = None
        with self._failing(load):
            if not inspect.isawaitable(found := _ask(self._source(), load)):
                self._store(load, found)
        with self._app.lock:
            self._end(load)  # if it is async, that is this caller's mistake, and other waiters start their own load
        _not_awaitable(load.id, found)

    def _load_elsewhere(self, load: _Load) -> None:
        """Keep the app's code off the loop, and out of the caller's task, whose cancellation is its own affair."""
        loop = Loop()

        async def finish(pending: Awaitable[Any]) -> None:
            with suppress(anyio.get_cancelled_exc_class()), self._failing(load), within(None):
                with anyio.move_on_after(self.load_timeout):
                    self._store(load, await pending)
                self._time_out(load)

        def ask() -> None:
            with self._failing(load):
                if inspect.isawaitable(found := _ask(source, load)):
                    load.is_async = True
                    loop.spawn(partial(finish, found), copy_context())
                else:
                    self._store(load, found)

        with self._failing(load):
            source = self._source()
            if source is None or isinstance(source, dict | MappingProxyType) or is_async(source):
                ask()
            else:
                in_own_thread("tenants", partial(copy_context().run, ask))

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
            message = f"`tenants` did not answer for {load.id[:128]!r} within {self.load_timeout:g} s"
            self._fail(load, TenantUnavailable(message))

    def _fail(self, load: _Load, error: Exception) -> None:
        now = time.monotonic()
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
        if not old or not self._unchanged(old.declared, declared):
            scope = TenantScope(self._app, load.id, declared)
        else:
            scope = old
        with self._app.lock:
            if not self._end(load) or scope.evicted or self._app.closing:
                return
            if scope is not old:
                self._evict(load.id)
            self._failed.pop(load.id, None)
            scope.loaded_at = scope.used_at = time.monotonic()
            scope.declared, scope.listed_in, scope.loaded_async = declared, load.listed_in, load.is_async
            scope.runs += load.waiters
            load.scope = self._loaded[load.id] = scope
            self._app.tenant_scopes.add(scope)
            scope.note_new_secrets()
            while len(self._loaded) > self.max_tenants:
                self._evict(next(iter(self._loaded)))
        self._app.reaper.reap()

    def _attach(self, run: RunScope, scope: TenantScope, now: float) -> None:
        if scope.loaded_async and not run.is_async:  # refused always, and not just every `max_age`
            raise _needs_async(scope.id)
        run.attach(scope)
        scope.runs += 1
        scope.used_at = now
        if not scope.evicted:
            self._loaded.move_to_end(scope.id)
        if now >= self._next_idle_check:
            self._next_idle_check = now + self.max_idle / 10
            for other in list(self._loaded.values()):
                if other.runs:
                    other.used_at = now
                elif now - other.used_at >= self.max_idle:
                    self._evict(other.id)

    def _evict(self, id: str) -> None:
        if scope := self._loaded.pop(id, None):
            scope.evicted = True
            if not scope.runs:
                self._app.reaper.evicted.append(scope)


def _needs_async(id: str) -> ScopeError:
    return ScopeError(f"tenant {id[:128]!r} is loaded by an async function, so use `async with registry.run(...)`")


def _ask(source: TenantSource | None, load: _Load) -> Any:
    if source is None:
        raise UnknownTenant(f"tenant {load.id[:128]!r} is unknown: this registry was given no `tenants`")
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
        raise UnknownTenant(f"tenant {id[:128]!r} is unknown: `tenants` has nothing under that id")
    if not isinstance(found, Tenant):
        raise InvalidDefinition(f"`tenants` gave a {type(found).__name__} for {id!r}, not a Tenant")
    return found
