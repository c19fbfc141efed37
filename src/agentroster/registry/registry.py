"""`Registry`: the way in to everything."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Generic, Self, TypeVar, Unpack, overload

from agentroster.components.config import RunConfig
from agentroster.components.descriptors import ComponentDescriptor
from agentroster.components.frozen import EMPTY
from agentroster.components.ids import KINDS, ComponentId
from agentroster.components.policies import ModelResolverPolicy
from agentroster.components.settings import OverrideOptions, RunOptions, check_policy, split_options
from agentroster.errors import InvalidDefinition, RegistryError, ScopeClosed, ScopeError
from agentroster.events.bus import Blocked, Hook, wait_for_room
from agentroster.events.kinds import Level
from agentroster.models.entries import CatalogEntry, index
from agentroster.providers.define import define, unchanged
from agentroster.providers.recipe import Fillers
from agentroster.registry import lifecycle
from agentroster.registry.blocks import OverrideBlock, RunBlock
from agentroster.registry.catalog import Catalog
from agentroster.registry.describe import describe
from agentroster.registry.events import Events
from agentroster.registry.explain import Explanation, explain
from agentroster.registry.models import ModelView
from agentroster.registry.reporter import Reporter
from agentroster.registry.snapshot import Snapshot, take_snapshot
from agentroster.registry.spans import SpanBlock
from agentroster.registry.tenants import Tenants
from agentroster.registry.validation import validate
from agentroster.registry.view import View, traced
from agentroster.scopes.app import AppScope
from agentroster.scopes.definition import NOTHING, Definition
from agentroster.scopes.layer import Layer
from agentroster.scopes.lookup import ask, not_found
from agentroster.scopes.position import locate, locate_use, whereabouts
from agentroster.scopes.runs import as_seen_by
from agentroster.scopes.scope import Scope
from agentroster.scopes.tenants import TenantCache, TenantSource

V = TypeVar("V", bound=View)


class _Kind(Generic[V]):
    """Makes a view on first use, since a run's registry uses few of its eight."""

    def __init__(self, view: type[V]) -> None:
        self._view = view

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, self._kind = name, KINDS[name]

    @overload
    def __get__(self, registry: None, owner: type) -> Self: ...
    @overload
    def __get__(self, registry: Registry, owner: type) -> V: ...
    def __get__(self, registry: Any, owner: type) -> Any:
        if registry is None:
            return self
        view = self._view(registry, self._kind)
        # A run's registry does not keep it, since the cycle would leave both to the garbage collector.
        return view if registry._bound else vars(registry).setdefault(self._name, view)


class ConfigOutsideRun(ScopeError, AttributeError):
    """Introspection must get past `registry.config`: LangGraph reads what a node's code names, to find subgraphs."""


class Registry:
    """Named components, as the current scope sees them.

    `registry.root`, and what a run's block yields, are registries too. They are bound to one scope
    and do not follow the context.
    """

    agents = _Kind(View)
    graphs = _Kind(View)
    models = _Kind(ModelView)
    tools = _Kind(View)
    stores = _Kind(View)
    middleware = _Kind(View)
    listeners = _Kind(View)
    credentials = _Kind(View)

    def __init__(
        self,
        tenants: TenantSource | None = None,
        *,
        max_age: float = 300,
        max_stale: float = 0,
        max_idle: float = 1800,
        max_tenants: int = 1000,
        max_threads: int = 40,
        load_timeout: float = 30,
        teardown_timeout: float = 30,
        model_policy: ModelResolverPolicy | None = None,
        catalog: Iterable[CatalogEntry] = (),
        redact: Hook | None = None,
        drain_timeout: float = 5,
    ) -> None:
        """`tenants` is a mapping, or a sync or async function, from an id to a `Tenant`. Times are in seconds."""
        for name, seconds in (("load_timeout", load_timeout), ("teardown_timeout", teardown_timeout)):
            if not isinstance(seconds, int | float) or not 0 < seconds <= 1e9:
                raise InvalidDefinition(f"{name} is a number of seconds, above 0 and up to 1e9, not {seconds!r}")
        if type(max_threads) is not int or max_threads < 1:
            raise InvalidDefinition(f"max_threads is a whole number of at least 1, not {max_threads!r}")
        self._app = app = AppScope(self._define, teardown_timeout=teardown_timeout, max_threads=max_threads)
        self._reporter = Reporter(app, drain_timeout)
        self._bound: Scope | None = None
        self._main = app.registry = self
        self._root = self._bound_to(app)
        self._fillers: Fillers = {
            RunConfig: lambda build: build.config,
            Registry: lambda build: self,
            ComponentDescriptor: lambda build: describe(build.definition),
        }
        app.layer = Layer(policies=[check_policy("model_policy", model_policy)])
        app.layer.catalog = index(catalog)
        app.tenants = TenantCache(
            app,
            unchanged,
            max_age=max_age,
            max_stale=max_stale,
            max_idle=max_idle,
            max_tenants=max_tenants,
            load_timeout=load_timeout,
        )
        if tenants is not None:
            app.tenants.use(lambda: tenants)
        if redact:
            self._root.events.redact(redact)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # DI copies literal arguments, and a registry keeps its identity

    @property
    def root(self) -> Registry:
        """The app's own layer, whatever run is open."""
        return self._main._root

    @property
    def config(self) -> RunConfig:
        """The current run's. Outside a run it is a fresh one or, in a registry with tenants, a `ScopeError`."""
        try:
            scope, build = locate_use(self._app, self._bound, "the run's config")
        except ScopeClosed:
            raise
        except ScopeError as error:
            raise ConfigOutsideRun(*error.args) from None
        if build and build.scope is scope:
            if self._bound is None:
                return build.config
            build.confine()
        if self._bound is None:
            scope.check_open()
        return scope.keeper.config

    @property
    def tenants(self) -> Tenants:
        return Tenants(self._app.tenants)

    @property
    def events(self) -> Events:
        return Events(self._app, self._reporter, self._bound)

    @property
    def catalog(self) -> Catalog:
        return Catalog(self._app, self._reporter, self._bound)

    def run(
        self, *, tenant: str = NOTHING, parent: RunConfig | None = NOTHING, **options: Unpack[RunOptions]
    ) -> RunBlock:
        """A run, for `with` or `async with`. Inside another run it is a child, unless `parent` says otherwise."""
        if not options:
            return RunBlock(self, tenant, parent, EMPTY, None)
        return RunBlock(self, tenant, parent, *split_options("run()", options, RunOptions))

    def override(
        self, *, everywhere: bool = False, create: bool = False, **options: Unpack[OverrideOptions]
    ) -> OverrideBlock:
        """Fakes that beat every layer, for `with` or `async with`: in this task, or with `everywhere` in all."""
        settings, sources = split_options("override()", options, OverrideOptions)
        return OverrideBlock(self, sources, settings.get("model_policy"), everywhere=everywhere, create=create)

    def resolve(self, ref: str, config: RunConfig | None = None) -> ComponentDescriptor:
        """Describe `"kind:name"` as the current scope sees it, or as a run with `config` would."""
        id = ComponentId(ref)
        scope, build = (locate if config else locate_use)(self._app, self._bound, id)
        with traced(scope, "resolve", id):
            if config is not None and not (scope.run and config is scope.run.config):
                scope, build = as_seen_by(self._app, config), None
            lookup = ask(id, scope, build)
            if lookup.declared is None:
                raise not_found(id, scope)
            return describe(lookup.declared, lookup.definition)

    def explain(self, ref: str) -> Explanation:
        """Which layer supplies `"kind:name"`, and who shares its instance. Lookups inside a factory may narrow that."""
        scope, build = locate(self._app, self._bound, ref)
        if build:
            build.confine()
        return explain(ComponentId(ref), scope)

    def validate(self, tenants: Iterable[str] | None = None) -> list[RegistryError]:
        """Every problem in the app and its tenants. Where a function supplies those, name the ones to check."""
        problems = validate(self._app, tenants)
        if problems:
            payload = {"problems": [str(problem) for problem in problems]}
            self._reporter.emit(self._app, "registry.validation_failed", None, payload)
        return problems

    def snapshot(self) -> Snapshot:
        """What the current scope sees, sorted and without secrets."""
        return take_snapshot(*locate(self._app, self._bound, "a snapshot"))

    def lock(self) -> None:
        """Refuse further changes to the app's layer. Tenants, runs and overrides go on working."""
        self._whole("lock").locked = True

    def emit(self, kind: str, component: str | None = None, payload: Any = None, *, level: Level | None = None) -> None:
        """Report an event in the current span. It never waits."""
        if level is not None or self._reporter.bus.heard[kind]:
            self._emit(kind, component, payload, level, None)

    async def aemit(
        self, kind: str, component: str | None = None, payload: Any = None, *, level: Level | None = None
    ) -> None:
        """Like `emit`, but waits for room in queues with `overflow="block"`."""
        if level is not None or self._reporter.bus.heard[kind]:
            blocked: Blocked = []
            try:
                self._emit(kind, component, payload, level, blocked)
            finally:
                await wait_for_room(blocked)

    def span(self, component: str, payload: Any = None, *, kind: str | None = None) -> SpanBlock:
        """A block between `tool.started` and `tool.completed` or `tool.failed`, by the component's kind.

        `kind` gives other names: `"graph.node"` makes `graph.node_started`, and `"sync"` makes `sync.started`.
        """
        id = ComponentId(component)
        prefix = f"{kind}_" if kind and "." in kind else f"{kind or id.kind}."
        scope = whereabouts(self._app, self._bound)
        scope.check_open()
        return SpanBlock(self._reporter, scope, id, payload, prefix)

    def close(self) -> None:
        """Close every instance. If one of them is async, it takes `aclose`."""
        lifecycle.close(self._whole("close"), self._reporter)

    async def aclose(self) -> None:
        """Drain the listeners' queues, then close every instance."""
        await lifecycle.aclose(self._whole("aclose"), self._reporter)

    def __enter__(self) -> Self:
        lifecycle.enter(self._whole("__enter__"), self._reporter, is_async=False)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if lifecycle.leave(self._app, is_async=False):
            lifecycle.close(self._app, self._reporter, error)

    async def __aenter__(self) -> Self:
        lifecycle.enter(self._whole("__aenter__"), self._reporter, is_async=True)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if lifecycle.leave(self._app, is_async=True):
            await lifecycle.aclose(self._app, self._reporter, error)
        elif not self._app.entered_async:
            await lifecycle.leave_loop(self._app, self._reporter, error)

    def _emit(
        self, kind: str, component: str | None, payload: Any, level: Level | None, blocked: Blocked | None
    ) -> None:
        id = None if component is None else ComponentId(component)
        self._reporter.emit(whereabouts(self._app, self._bound), kind, id, payload, level=level, blocked=blocked)

    def _bound_to(self, scope: Scope) -> Registry:
        bound = object.__new__(Registry)
        bound._app, bound._reporter, bound._main, bound._bound = self._app, self._reporter, self._main, scope
        return bound

    def _define(self, id: ComponentId, source: Any, scope: Scope) -> Definition:
        definition = define(id, source, scope, self._fillers)
        if id.kind == "listener":
            self._reporter.admit(definition)
        return definition

    def _whole(self, method: str) -> AppScope:
        if self._bound not in (None, self._app):
            raise ScopeError(f"{method}() is for the whole registry, not for a run's. A run ends with its block")
        return self._app
