"""`Registry`: the way in to everything."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, overload

from agentroster._app import lifecycle
from agentroster._app.app import App, Host
from agentroster._app.blocks import OverrideBlock, RunBlock
from agentroster._app.catalog_view import Catalog
from agentroster._names.recipes import NOTHING
from agentroster._providers.refs import Key
from agentroster._registry import kinds, model_view
from agentroster._registry.events import Events
from agentroster._registry.explain import Explanation, explain
from agentroster._registry.snapshot import Snapshot, take_snapshot
from agentroster._registry.tenant_checks import report_unknown_names
from agentroster._registry.tenants import Tenants
from agentroster._registry.usage import UsageView
from agentroster._registry.validation import avalidate, validate
from agentroster._registry.view import Name, View, resolve
from agentroster._reporting.span_blocks import SpanBlock
from agentroster._scopes.position import Position, locate
from agentroster._scopes.runs import as_seen_with, checked_parent
from agentroster._scopes.scope import Scope
from agentroster._scopes.tenants import TenantSource
from agentroster._values.config import RunConfig
from agentroster._values.descriptors import ComponentDescriptor
from agentroster._values.ids import KINDS, VIEWS, ComponentId
from agentroster._values.limits import Limit
from agentroster._values.policies import ModelResolverPolicy
from agentroster._values.settings import (
    ByName,
    FurtherRunOptions,
    OverrideOptions,
    RunOptions,
    check_policy,
    settings_of_app,
    split_options,
)
from agentroster.errors import InvalidDefinition, RegistryError, ScopeClosed, ScopeError, UnknownTenant
from agentroster.events.bus import Blocked, Hook, wait_for_room
from agentroster.events.kinds import Level
from agentroster.models.entries import CatalogEntry, index
from agentroster.models.spending import LedgerStore

T = TypeVar("T")


class ConfigOutsideRun(ScopeError, AttributeError):
    """`registry.config` was read outside any run, in a registry with tenants.

    It is also an `AttributeError`, which lets introspection pass: LangGraph reads every attribute that a function
    names.
    """


class Registry:
    """Named components, as the current scope sees them. Each kind has a `View`: `agents`, `graphs`, `models`, `tools`,
    `prompts`, `stores`, `middleware`, `listeners` and `credentials`.

        registry = Registry({"acme": Tenant(credentials={"key": "acme-key"})})
        registry.stores.register("crm", providers.Factory(Crm, Ref("credential:key")), lifetime="app")

        with registry, registry.run(tenant="acme"):
            crm = registry.stores.get("crm")

    `registry.root`, and what a run's block yields, are registries too. They are bound to one scope and do not follow
    the context. Leaving the outermost `with` or `async with` closes the registry, and entering it again reopens it.
    """

    __slots__ = ("__dict__", "__weakref__", "_app", "_bound")

    if TYPE_CHECKING:
        agents = kinds.view_taking(kinds.of_agents)
        graphs = kinds.view_taking(kinds.of_graphs)
        models = model_view.model_view_taking(kinds.of_models)
        tools = kinds.view_taking(kinds.common)
        prompts = kinds.view_taking(kinds.common)
        stores = kinds.view_taking(kinds.common)
        middleware = kinds.view_taking(kinds.common)
        listeners = kinds.view_taking(kinds.of_listeners)
        credentials = kinds.view_taking(kinds.common)

    _bound: Scope | None
    _host: Host | None = None

    def __init__(
        self,
        tenants: TenantSource | None = None,
        *,
        max_age: float = 300,
        max_stale: float = 0,
        max_idle: float = 1800,
        max_tenants: int = 1000,
        max_users: int = 10_000,
        max_conversations: int = 10_000,
        max_threads: int = 40,
        load_timeout: float = 30,
        teardown_timeout: float = 30,
        model_policy: ModelResolverPolicy | None = None,
        catalog: Iterable[CatalogEntry] = (),
        limits: Iterable[Limit] = (),
        approve: Mapping[str, Iterable[Name]] | None = None,
        limit_storage: str | None = None,
        ledger: LedgerStore | None = None,
        redact: Hook | None = None,
        drain_timeout: float = 5,
    ) -> None:
        """`tenants` is a mapping, or a sync or async function, from an id to a `Tenant`. Times are in seconds.

        A loaded tenant is reloaded after `max_age`, and if that fails is served for `max_stale` longer. It is evicted
        after `max_idle` without a run, or when more than `max_tenants` are loaded. A run waits `load_timeout` for its
        tenant, whose sync calls get `max_threads` worker threads. Each teardown may take `teardown_timeout`.

        The instances of a user or a thread are evicted after `max_idle` too, and when more than `max_users` users or
        `max_conversations` threads have any. Then the tenant with the most gives up its least recently used.

        `model_policy` and `catalog` are the app's rules and facts about models. `redact` is a hook that every event
        passes. An async listener that finishes no event for `drain_timeout` counts as stalled.

        `limits` and `approve`, the lists of what a person must approve, apply to every tenant and run, beside their
        own. With `limit_storage`, a URL of Redis, all workers count rates together and know which approvals have been
        used. While it is down, calls that need it raise `LimitUnavailable`.
        `ledger` is an `agentroster.integrations.sql.Ledger`, which records each request to a model. Budgets need one.

        Raises `InvalidDefinition` for a value that cannot work.
        """
        if not isinstance(ledger, LedgerStore | None):
            raise InvalidDefinition(
                f"ledger is a Ledger of agentroster.integrations.sql, not a {type(ledger).__name__}"
            )
        for name, seconds in (("load_timeout", load_timeout), ("teardown_timeout", teardown_timeout)):
            if not isinstance(seconds, int | float) or not 0 < seconds <= 1e9:
                raise InvalidDefinition(f"{name} is a number of seconds, above 0 and up to 1e9, not {seconds!r}")
        counts = {"max_threads": max_threads, "max_users": max_users, "max_conversations": max_conversations}
        for name, count in counts.items():
            if type(count) is not int or count < 1:
                raise InvalidDefinition(f"{name} is a whole number of at least 1, not {count!r}")
        self._app = app = App(
            self,
            _bound_to,
            self._host,
            check_policy("model_policy", model_policy),
            settings=settings_of_app(limits, approve),
            limit_storage=limit_storage,
            teardown_timeout=teardown_timeout,
            max_threads=max_threads,
            drain_timeout=drain_timeout,
            max_age=max_age,
            max_stale=max_stale,
            max_idle=max_idle,
            max_tenants=max_tenants,
            max_users=max_users,
            max_conversations=max_conversations,
            load_timeout=load_timeout,
        )
        self._bound = None
        self._root = _bound_to(app)
        for name, kind in KINDS.items():
            setattr(self, name, _view_class(kind)(app, None, kind))
        app.own().catalog = index(catalog)
        app.ledger = ledger
        app.tenants.on_load = report_unknown_names
        if tenants is not None:
            app.tenants.use(lambda: tenants)
        if redact:
            self._root.events.redact(redact)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # DI copies literal arguments, and a registry keeps its identity

    @property
    def root(self) -> Registry:
        """The registry that is bound to the app's own layer, whatever run is open. Overrides still apply."""
        root: Registry = self._app.registry._root
        return root

    @property
    def config(self) -> RunConfig:
        """The current `RunConfig`. Outside a run it is a fresh one or, in a registry with tenants, a `ScopeError`."""
        try:
            position = locate(self._app, self._bound, "the run's config")
        except ScopeClosed:
            raise
        except ScopeError as error:
            raise ConfigOutsideRun(*error.args) from None
        if self._bound is not None:
            return position.scope.keeper.config
        position.untied.check_open()
        return position.config

    @property
    def tenants(self) -> Tenants:
        """Lists and invalidates the tenants that are loaded, and checks drafts."""
        return Tenants(self._app)

    @property
    def events(self) -> Events:
        """Signals, subscriptions and redaction hooks for this registry's events."""
        return Events(self._app, self._app.reporter, self._bound)

    @property
    def catalog(self) -> Catalog:
        """The facts and prices of models, as the current scope sees them."""
        return Catalog(self._app, self._app.reporter, self._bound)

    @property
    def usage(self) -> UsageView:
        """Reports from the ledger, the state of the budgets, and a way for a tool to report a cost."""
        return UsageView(self._app, self._bound)

    @overload
    def get(self, ref: Key[T]) -> T: ...
    @overload
    def get(self, ref: str) -> Any: ...
    @overload
    def get(self, ref: Name, expected: Callable[..., T], /) -> T: ...
    def get(self, ref: Name, expected: Any = None) -> Any:
        """`View.get` for a component of any kind, by its `Key` or as `"kind:name"`."""
        id = ref.id if type(ref) is Key else ComponentId(ref)
        return getattr(self, VIEWS[id.kind]).get(ref, expected)

    @overload
    async def aget(self, ref: Key[T]) -> T: ...
    @overload
    async def aget(self, ref: str) -> Any: ...
    @overload
    async def aget(self, ref: Name, expected: Callable[..., T], /) -> T: ...
    async def aget(self, ref: Name, expected: Any = None) -> Any:
        """`View.aget` for a component of any kind, by its `Key` or as `"kind:name"`."""
        return await getattr(self, VIEWS[ComponentId(ref).kind]).aget(ref, expected)

    def run(
        self,
        *,
        tenant: str = NOTHING,
        user: str | None = None,
        thread_id: str | None = None,
        parent: RunConfig | None = NOTHING,
        credentials: ByName | None = None,
        **options: Unpack[FurtherRunOptions],
    ) -> RunBlock[Registry]:
        """A run, for `with` or `async with`. The block yields a registry that is bound to it, and its end closes its
        instances.

        Inside another run it is a child. `parent=None` makes it a new root, and a `RunConfig` continues that run, as
        from another process. `credentials` are the run's own, by name. `options` are its components of the other kinds,
        its `allow` and `deny` lists, and the other fields of `RunConfig`.

            async with registry.run(tenant="acme", user="ada", credentials={"token": token}) as run:
                await run.agents.invoke("support", "Hello")

        Raises `TypeError` for an unknown keyword and `InvalidDefinition` for a bad value. Entering it raises
        `UnknownTenant` or `TenantUnavailable` if the tenant cannot be loaded, and `ScopeClosed` if the registry is
        closed.
        """
        if (user is not None and type(user) is not str) or (thread_id is not None and type(thread_id) is not str):
            split_options("run()", {"user": user, "thread_id": thread_id}, RunOptions)
        if parent is NOTHING:
            under: Scope | RunConfig | None = self._bound
        else:
            under = self._app if parent is None else checked_parent(parent)
        if tenant is NOTHING:
            run: RunBlock[Registry] = RunBlock(self._app, under, None, user, thread_id)
        elif isinstance(tenant, str):
            run = RunBlock(self._app, under, tenant, user, thread_id)
        else:
            raise UnknownTenant(
                f"a tenant's id is a string, not {'None' if tenant is None else type(tenant).__name__}. "
                "For a run without a tenant, leave the argument out"
            )
        if credentials is not None and not run.bring("credentials", credentials):
            run.take({**options, "credentials": credentials})
        elif options:
            run.take(options)  # type: ignore[arg-type]
        return run

    def override(
        self, *, everywhere: bool = False, create: bool = False, **options: Unpack[OverrideOptions]
    ) -> OverrideBlock:
        """Fakes that beat every layer, for `with` or `async with`: in this task, or with `everywhere` in all.

        `options` are sources by kind, and a `model_policy`. What depends on a fake is built anew, and closed when the
        block ends. A fake that states no lifetime keeps that of the real component. Entering it raises
        `ComponentNotFound` for a name that is not registered, unless `create` is true.

            with registry.override(stores={"crm": FakeCrm()}):
                ...

        It covers every version and alias of the name, for every tenant. It never lifts `allow`, `deny` or a model
        policy, and its own `model_policy` can only set defaults and narrow. A name that only a tenant declares needs
        `create` too.

        A fake keeps the real tool's descriptor, and `invoke` validates against the real signature if that is known
        without building the tool. After a plain `with`, async teardown finishes in the background.
        """
        settings, sources = split_options("override()", options, OverrideOptions)
        return OverrideBlock(
            self._app, self._bound, sources, settings.get("model_policy"), everywhere=everywhere, create=create
        )

    def resolve(self, ref: Name, config: RunConfig | None = None) -> ComponentDescriptor:
        """Describe a `Key` or `"kind:name"` as the current scope sees it, or as a run with `config` would.

        It builds nothing. Raises `ComponentNotFound`.
        """
        id = ComponentId(ref)
        position = locate(self._app, self._bound, id, needs_run=config is None)
        run = position.untied.run
        if config is not None and not (run and config is run.config):
            parent = self._app if config.tenant is None else self._app.tenants.peek(config.tenant)
            position = Position(as_seen_with(config, parent))
        return resolve(position, id)

    def explain(self, ref: Name, *, denied: bool = False) -> Explanation:
        """Which layer supplies a `Key` or `"kind:name"`, in which version, who shares its instance, and why.

        With `denied`, it also explains a component that a filter or a model policy hides, and gives the `refusal`. That
        is for operators, and not for a tenant's own callers.

        It reads only declarations, so a lookup inside a factory may narrow the sharing. Raises `ComponentNotFound`.
        """
        id = ComponentId(ref)
        return explain(id, locate(self._app, self._bound, id, needs_run=False).tie(), denied=denied)

    def validate(self, tenants: Iterable[str] | None = None) -> list[RegistryError]:
        """Every problem that can be found without building anything, as errors that are returned and not raised.

        It checks the app and each tenant of a mapping. Where a function supplies tenants, it checks the loaded ones, or
        those that `tenants` names. If that function is async, use `avalidate` to name any that are not loaded.

            assert registry.validate() == []

        It finds missing dependencies, cycles, malformed schemas, singletons that a DI override has brought in, and
        aliases, filters and model policies that name nothing.
        """
        return self._reported(validate(self._app, tenants))

    async def avalidate(self, tenants: Iterable[str] | None = None) -> list[RegistryError]:
        """`validate`, which also awaits an async `tenants` function, and leaves the event loop free.

            problems = await registry.avalidate(ids_in_the_table)

        Each tenant is read afresh, and is not kept. One that is unknown, invalid or not awaited within `load_timeout`
        is among the problems. Any other exception of the function is raised.
        """
        return self._reported(await avalidate(self._app, tenants))

    def _reported(self, problems: list[RegistryError]) -> list[RegistryError]:
        if problems:
            payload = {"problems": [str(problem) for problem in problems]}
            self._app.reporter.emit(self._app, "registry.validation_failed", None, payload)
        return problems

    def snapshot(self) -> Snapshot:
        """What the current scope sees, sorted and without secrets. It builds nothing."""
        return take_snapshot(locate(self._app, self._bound, "a snapshot", needs_run=False))

    def lock(self) -> None:
        """Make further changes to the app's layer raise `RegistryLocked`. Tenants, runs and overrides go on working."""
        self._whole("lock").locked = True

    def emit(
        self, kind: str, component: Name | None = None, payload: Any = None, *, level: Level | None = None
    ) -> None:
        """Report an event in the current span. Only a thread without an event loop may wait, for a listener that is far
        behind.

        `component` is the `Key` or `"kind:name"` that it is about. `level` takes the place of the level that `kind`
        has.

            registry.emit("order.refunded", "tool:refund", {"order": 7})
        """
        if level is not None or self._app.reporter.bus.heard[kind]:
            self._emit(kind, component, payload, level, None)

    async def aemit(
        self, kind: str, component: Name | None = None, payload: Any = None, *, level: Level | None = None
    ) -> None:
        """Like `emit`, but waits for a listener or a blocking subscription that is behind."""
        if level is not None or self._app.reporter.bus.heard[kind]:
            blocked: Blocked = []
            try:
                self._emit(kind, component, payload, level, blocked)
            finally:
                await wait_for_room(blocked)

    def span(self, component: Name, payload: Any = None, *, kind: str | None = None) -> SpanBlock:
        """A block between `tool.started` and `tool.completed` or `tool.failed`, by the component's kind.

        `kind` gives other names: `"graph.node"` makes `graph.node_started`, and `"sync"` makes `sync.started`.

        The block takes `with` or `async with`, and what it puts in `span.payload` goes into the `completed` event.

        A span that is open in a generator stays current for the generator's consumer. So report with `span.emit` there,
        and close a generator that you leave early, as with `contextlib.aclosing`.
        """
        id = ComponentId(component)
        prefix = f"{kind}_" if kind and "." in kind else f"{kind or id.kind}."
        scope = locate(self._app, self._bound).untied
        scope.check_open()
        return SpanBlock(self._app.reporter, scope, id, payload, prefix)

    def close(self) -> None:
        """Close every instance. Lookups then raise `ScopeClosed`.

        It waits for runs that are in their teardowns. The instances of other open runs see `ScopeClosed` at their
        `yield`, and those runs' blocks raise it when they end. So let jobs finish before you close.

        Raises `ScopeError` if an instance has an async teardown, which takes `aclose`, or if this is a run's registry.
        """
        lifecycle.close(self._whole("close"))

    async def aclose(self) -> None:
        """Wait for listeners while they make progress, then close every instance, sync or async."""
        await lifecycle.aclose(self._whole("aclose"))

    def __enter__(self) -> Self:
        lifecycle.enter(self._whole("__enter__"), is_async=False)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if lifecycle.leave(self._app, is_async=False):
            lifecycle.close(self._app, error)

    async def __aenter__(self) -> Self:
        lifecycle.enter(self._whole("__aenter__"), is_async=True)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if lifecycle.leave(self._app, is_async=True):
            await lifecycle.aclose(self._app, error)
        elif not self._app.entered_async:
            await lifecycle.leave_loop(self._app, error)

    def _emit(
        self, kind: str, component: Name | None, payload: Any, level: Level | None, blocked: Blocked | None
    ) -> None:
        id = None if component is None else ComponentId(component)
        self._app.reporter.emit(locate(self._app, self._bound).untied, kind, id, payload, level=level, blocked=blocked)

    @classmethod
    def _hosted_by(cls, host: Host, options: dict[str, Any]) -> Self:
        registry = cls.__new__(cls)
        registry._host = host
        cls.__init__(registry, **options)
        return registry

    def _whole(self, method: str) -> App:
        if self._bound not in (None, self._app):
            raise ScopeError(f"{method}() is for the whole registry, not for a run's. A run ends with its block")
        return self._app


def _view_class(kind: str) -> type[View]:
    return model_view.ModelView if kind == "model" else kinds.KindView


def _bound_view(kind: str) -> property:
    view_class = _view_class(kind)

    def view(registry: Registry) -> View:
        made = _new(view_class)  # without the call of `__init__`, as each request makes one
        made._app, made._bound, made.kind = registry._app, registry._bound, kind
        return made

    return property(view)


BoundRegistry: type[Registry] = type(
    "BoundRegistry", (Registry,), {"__slots__": (), **{name: _bound_view(kind) for name, kind in KINDS.items()}}
)
"""`registry.root`, or a run's registry. It makes a view when asked, since a run uses few of the kinds."""


def _bound_to(scope: Scope) -> Registry:
    bound = _new(BoundRegistry)
    bound._app, bound._bound = scope.owner, scope  # type: ignore[assignment]
    return bound


_new = object.__new__
