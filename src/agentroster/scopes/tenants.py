"""Tenants: loading each once, reloading, and evicting."""

from __future__ import annotations

import inspect
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from threading import get_ident
from typing import TYPE_CHECKING, Any

from agentroster.components.config import RunConfig, derive
from agentroster.components.frozen import EMPTY
from agentroster.components.tenant import Tenant
from agentroster.errors import InvalidDefinition, ScopeError, UnknownTenant
from agentroster.loops import Latch
from agentroster.models.entries import index
from agentroster.scopes.context import within
from agentroster.scopes.layer import Layer
from agentroster.scopes.model_rules import refuse_label_clash
from agentroster.scopes.scope import Scope
from agentroster.threads import Slots

if TYPE_CHECKING:
    from agentroster.scopes.app import AppScope
    from agentroster.scopes.runs import RunScope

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


class _Load:
    """One call to the `tenants` source, made for `run`. Other runs wait for it."""

    def __init__(self, id: str, run: RunScope | None) -> None:
        self.id = id
        self.run = run
        self.done = Latch()
        self.thread = get_ident()
        self.invalidated = self.is_async = False
        self.listed_in: Mapping[str, Tenant] | None = None


class TenantCache:
    """The tenants that are loaded. Times are in seconds."""

    def __init__(
        self,
        app: AppScope,
        unchanged: Callable[[Tenant, Tenant], bool],
        *,
        max_age: float,
        max_idle: float,
        max_tenants: int,
    ) -> None:
        if max_tenants < 1 or max_age < 0 or max_idle < 0:
            raise InvalidDefinition("max_tenants must be at least 1, and max_age and max_idle at least 0")
        self.max_age = max_age
        self.max_idle = max_idle
        self.max_tenants = max_tenants
        self.declared = False
        """Whether the registry has tenants at all."""
        self.on_invalidate: list[Callable[[str | None], None]] = []
        """Told of each `registry.tenants.invalidate`, for other workers. They must neither wait nor raise."""
        self._app = app
        self._unchanged = unchanged
        self._source: Callable[[], TenantSource | None] = lambda: None
        self._loaded: OrderedDict[str, TenantScope] = OrderedDict()  # the least recently used first
        self._loading: dict[str, _Load] = {}
        self._next_idle_check = 0.0

    def invalidate(self, id: str | None = None) -> None:
        with self._app.lock:
            for name in [*self._loaded, *self._loading] if id is None else [id]:
                self._evict(name)
                if load := self._loading.pop(name, None):
                    load.invalidated = True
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
            if (scope := self._current(id, now)) is None:
                return False
            if scope.loaded_async and not run.is_async:  # refused always, and not just every `max_age`
                raise _needs_async(id)
            self._attach(run, scope, now)
        return True

    def load(self, run: RunScope, id: str) -> None:
        """Attach a root run to its tenant, loading that if need be."""
        while load := self._join_or_load(run, id):
            if load.run is run:
                with self._leading(load):
                    self._store(load, self._fetch_now(load))
            elif load.thread == get_ident():  # a task of this thread's loop is loading it
                raise _needs_async(id)
            else:
                load.done.block()

    async def aload(self, run: RunScope, id: str) -> None:
        while load := self._join_or_load(run, id):
            if load.run is run:
                with self._leading(load):
                    found = self._fetch(load)
                    self._store(load, await found if load.is_async else found)
            else:
                await load.done.wait()

    def peek(self, id: str) -> TenantScope:
        """The tenant's layer, to read without a run. One that is not loaded is not kept."""
        if loaded := self._current(id, time.monotonic()):
            return loaded
        with within(None):
            return TenantScope(self._app, id, self._checked(id, self._fetch_now(_Load(id, None))))

    async def pin(self, id: str) -> None:
        """Serve only this tenant from now on, as it is now. It lets `peek` see one that an async function loads."""
        found = self._fetch(load := _Load(id, None))
        pinned = {id: self._checked(id, await found if load.is_async else found)}
        self.use(lambda: pinned)

    def _current(self, id: str, now: float) -> TenantScope | None:
        scope = self._loaded.get(id)
        if scope is None or now - scope.loaded_at >= self.max_age:
            return None
        return scope if scope.listed_in is None or scope.listed_in.get(id) is scope.declared else None

    def _join_or_load(self, run: RunScope, id: str) -> _Load | None:
        """Attach the run and return nothing, or else the load that it must do or wait for."""
        with self._app.lock:
            if run.parent is not None or self.join(run, id):
                return None
            return self._loading.setdefault(id, _Load(id, run))

    @contextmanager
    def _leading(self, load: _Load) -> Iterator[None]:
        try:
            with within(None):  # the caller may be inside another tenant's run
                yield
        finally:
            with self._app.lock:
                if self._loading.get(load.id) is load:
                    del self._loading[load.id]
            load.done.set()
            self._app.reaper.reap()

    def _fetch(self, load: _Load) -> Any:
        source = self._source()
        if source is None:
            raise UnknownTenant(f"tenant {load.id[:128]!r} is unknown: this registry was given no `tenants`")
        if isinstance(source, Mapping):
            load.listed_in = source if type(source) is dict else None
            return source.get(load.id)
        if not callable(source):
            raise InvalidDefinition(f"`tenants` is a mapping or a function, not a {type(source).__name__}")
        found = source(load.id)
        load.is_async = inspect.isawaitable(found)
        return found

    def _fetch_now(self, load: _Load) -> Any:
        found = self._fetch(load)
        if load.is_async:
            getattr(found, "close", bool)()  # or Python warns that it was never awaited
            raise _needs_async(load.id)
        return found

    def _checked(self, id: str, found: object) -> Tenant:
        if found is None:
            with self._app.lock:
                self._evict(id)
            raise UnknownTenant(f"tenant {id[:128]!r} is unknown: `tenants` has nothing under that id")
        if not isinstance(found, Tenant):
            raise InvalidDefinition(f"`tenants` gave a {type(found).__name__} for {id!r}, not a Tenant")
        return found

    def _store(self, load: _Load, found: object) -> None:
        assert load.run is not None
        declared, old = self._checked(load.id, found), self._loaded.get(load.id)
        if not old or not self._unchanged(old.declared, declared):
            scope = TenantScope(self._app, load.id, declared)
        else:
            scope = old
        with self._app.lock:
            if load.invalidated or scope.evicted:
                return
            if scope is not old:
                self._evict(load.id)
            now = scope.loaded_at = time.monotonic()
            scope.declared, scope.listed_in, scope.loaded_async = declared, load.listed_in, load.is_async
            self._loaded[load.id] = scope
            self._app.tenant_scopes.add(scope)
            self._attach(load.run, scope, now)
            while len(self._loaded) > self.max_tenants:
                self._evict(next(iter(self._loaded)))

    def _attach(self, run: RunScope, scope: TenantScope, now: float) -> None:
        run.attach(scope)
        scope.runs += 1
        scope.used_at = now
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
