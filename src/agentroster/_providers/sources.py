"""`Component` and `Required`: the sources that are not plain objects or DI's own providers."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Coroutine, Generator, Iterator
from typing import Any, Generic, NoReturn, Protocol, TypeVar, Unpack, overload

from dependency_injector import providers

from agentroster._names.layers import Definition
from agentroster._names.recipes import Arguments
from agentroster._providers.closing import SHARED_LIFETIMES
from agentroster._providers.link import UNBOUND, FollowsScope, HoldsSources
from agentroster._providers.private import CustomProvider
from agentroster._providers.refs import Key
from agentroster._providers.versions import with_provider_copied
from agentroster._scopes.build import Build
from agentroster._scopes.lookup import aprovide, provide
from agentroster._scopes.position import Position, locate
from agentroster._scopes.scope import AppScope, Scope
from agentroster._values.descriptors import ComponentOptions, check_options
from agentroster._values.ids import ComponentId
from agentroster.errors import MissingDependency

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class _Gives(Protocol[T_co]):
    """For type checkers: a provider of `T_co` or of a subtype. DI's own `Provider` is invariant."""

    def async_(self) -> Awaitable[T_co]: ...
    def is_async_mode_enabled(self) -> bool: ...


class _GivesExactly(Protocol[T]):
    """For type checkers: tells a function that is annotated `Iterator[T]` from a class that is an iterator."""

    @property
    def provider(self) -> providers.Provider[T]: ...


class Required(CustomProvider[Any]):
    """Declares a component that an inner layer, such as each tenant, must supply.

        credentials = Components(key=Required())

    Until one does, getting it raises `MissingDependency`, and `validate()` lists each tenant that lacks it. If runs
    supply it, write `Component(Required(), lifetime="run")`.
    """

    def provide(self, args: Any, kwargs: Any) -> NoReturn:
        raise MissingDependency("Required() is the source of a named component, not an argument")


class Component(CustomProvider[T], FollowsScope, HoldsSources, Generic[T]):
    """A source with options. As a container's attribute, it is an unnamed component under the sharing rule.

        stores = Components(crm=Component(providers.Factory(open_crm), lifetime="tenant", tags=["sales"]))
        desk = Component(providers.Factory(Desk, stores["crm"]), lifetime="app")

    `lifetime` is the widest scope that may share an instance: `"call"`, `"run"`, `"thread"`, `"user"`, `"tenant"` or
    `"app"`. Without one, it keeps that of the component which it replaces, or else is `"call"`. A thread is one user's
    conversation, or an anonymous one in a run without a user.

    `ttl` is how long an instance is served: seconds, a `timedelta`, or a function that is given the instance and
    returns either, or `None` for no end. After that the next lookup builds it and its dependents anew, and the old ones
    close when their runs have ended. An open run keeps its `"run"` instances that were built on a shared one, so it
    never gets a second transaction. `ttl` needs a stated lifetime, and a replacement does not inherit it.

    `dependencies` names what its factory looks up besides its arguments, and `hidden` leaves it out of `list()`. Most
    other options go to its `ComponentMetadata`.

    `T` is the type of the instance: what the factory returns, or what it yields or gives when awaited.

    An unknown option or a bad value raises `InvalidDefinition`. So does, once it is registered, an option of another
    kind, or a lifetime on a source that DI caches.

    These options are no part of the metadata:

    - `redact` is a hook that the component's own events pass first.
    - `offers`, for an agent or a graph, names the registry's tools that its adapter offers, which `validate()` checks.
    - `is_resume`, for an agent or a graph, says whether an input goes on with paused work. See `adapters.Resumes`.
    - `origin`, for an agent, becomes `metadata.source`.
    - `content`, `required`, `buffer` and `overflow` say how a listener gets its events.

    `aget` awaits the async `dependencies` first, so that the factory can `get` them.
    """

    @overload
    def __init__(self, source: Key[T], **options: Unpack[ComponentOptions]) -> None: ...
    @overload
    def __init__(
        self,
        source: _Gives[Generator[T, Any, Any] | AsyncGenerator[T, Any] | Coroutine[Any, Any, T]],
        **options: Unpack[ComponentOptions],
    ) -> None: ...
    @overload
    def __init__(self, source: _GivesExactly[Iterator[T]], **options: Unpack[ComponentOptions]) -> None: ...
    @overload
    def __init__(self, source: _GivesExactly[AsyncIterator[T]], **options: Unpack[ComponentOptions]) -> None: ...
    @overload
    def __init__(self, source: providers.Provider[T], **options: Unpack[ComponentOptions]) -> None: ...
    @overload
    def __init__(self, source: T, **options: Unpack[ComponentOptions]) -> None: ...
    def __init__(self, source: Any, **options: Any) -> None:
        super().__init__()
        self.disable_async_mode()
        if isinstance(source, Component):
            source, options = source.source, {**source.options, **options}
        self.source: Any = source
        self.options: dict[str, Any] = check_options(options)
        self.link = UNBOUND
        self.label = "component:unnamed"
        self._definitions: dict[Scope, Definition] = {}

    def __set_name__(self, owner: type, name: str) -> None:
        self.label = f"component:{name}"

    def __deepcopy__(self, memo: Any) -> Component[T]:
        copied: Component[T] = Component(self.source, **self.options)
        memo[id(self)] = copied
        copied.source = copy_source(self.source, memo)
        copied.link, copied.label = providers.deepcopy(self.link, memo), self.label
        self.copy_overrides_to(copied, memo)
        return copied

    @property
    def related(self) -> Iterator[providers.Provider[Any]]:
        """For DI's traversals. A shared component hides its source, or `Closing[...]` would close what others use."""
        if not (self.is_shared and self.link.connect):
            yield from self.held()
        yield from self.overridden

    def held(self) -> Iterator[providers.Provider[Any]]:
        return filter(providers.is_provider, [self.source])

    @property
    def is_shared(self) -> bool:
        """Whether its instances outlive a request."""
        return self.options.get("lifetime") in SHARED_LIFETIMES

    def provide(self, args: Any, kwargs: Any) -> Any:
        return provide(*self._asked_with(args, kwargs))

    async def async_(self, *args: Any, **kwargs: Any) -> T:
        """The instance, where it or one of its dependencies is async. With arguments, a new one."""
        if self.last_overriding:
            result = self.last_overriding(*args, **kwargs)
            return await result if hasattr(result, "__await__") else result  # type: ignore[no-any-return]
        instance: T = await aprovide(*self._asked_with(args, kwargs))
        return instance

    def _asked_with(self, args: Any, kwargs: Any) -> tuple[Position, Definition, Arguments | None]:
        app = self.link.app(self.label)
        position = locate(app, None, self.label)
        return position, self.definition(app, position.build), (args, kwargs) if args or kwargs else None

    def definition(self, app: AppScope, build: Build | None = None) -> Definition:
        """Its definition as an unnamed component, made on first use.

        That is the app's, unless `build` is making a tenant's or a run's component whose source holds this one. Then it
        is that scope's, and goes when the scope goes.
        """
        scope: Scope = app
        if build and build.node and not self.link.connect:
            scope = build.scope.holder_of(build.node.definition.layer)
        with app.lock:
            if scope not in self._definitions:
                self._definitions = {s: d for s, d in self._definitions.items() if not s.closed}
                self._definitions[scope] = app.define(ComponentId.unnamed(self.label), self, scope)
            return self._definitions[scope]


def copy_source(source: Any, memo: dict[int, Any]) -> Any:
    """Providers are copied into each container instance. Plain objects are held by reference."""
    return with_provider_copied(source, memo)
