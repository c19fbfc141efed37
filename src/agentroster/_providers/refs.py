"""`Ref`: a provider for one named component, as the current scope sees it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, NoReturn, Self, TypeVar, cast
from weakref import WeakValueDictionary

from dependency_injector import providers

from agentroster._names.layers import Definition
from agentroster._providers.closing import ResourcesBehind, request_definition
from agentroster._providers.link import UNBOUND, FollowsScope, Link
from agentroster._scopes.lookup import aprovide, find, provide
from agentroster._scopes.position import locate
from agentroster._scopes.scope import AppScope
from agentroster._values.ids import VIEWS, ComponentId, HasId
from agentroster.errors import InvalidDefinition, ScopeError

T_co = TypeVar("T_co", covariant=True)


class Request(NamedTuple):
    """What a ref asks for: a component, and the form in which a call of the ref gives it."""

    name: str | HasId
    gives: Literal["instance", "awaitable", "provider"] = "instance"


class Anchor(providers.Provider[Any]):
    """The provider that all refs of one kind derive from. `Components` is one, and a bare `Ref` makes its own.

    DI's wiring knows only a container's own providers, and chains such as `provider.provided[item]` on them. So a `Ref`
    is such a chain, and DI gets a `Ref` again when it repeats the chain on the container instance's provider.

    Wiring finds that provider in a dict, by the class's. A bare `Ref` names no class, so until a container copies them,
    its anchor equals every anchor of its kind, and a subclass's equals its bases'. A copy equals only itself.
    """

    def __init__(self, kind: str = "") -> None:
        super().__init__()
        self.kind = kind
        self.link = UNBOUND

    @property
    def provided(self) -> providers.ProvidedInstance:
        return _Provided(self)

    def ref(self, request: Request) -> Ref:
        return Ref(request, self)

    def __deepcopy__(self, memo: Any) -> Anchor:
        copied = memo[id(self)] = type(self)()
        copied.kind, copied.link = self.kind, providers.deepcopy(self.link, memo)
        return copied

    def __hash__(self) -> int:
        return hash(self.kind) if self.link is UNBOUND else id(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Anchor) or not (self.link is other.link is UNBOUND):
            return self is other
        return self.kind == other.kind and (self.stands_for(other) or other.stands_for(self))

    def stands_for(self, other: Anchor) -> bool:
        """Whether a marker that was written with `other` may be wired to this one."""
        return True


class _Provided(providers.ProvidedInstance):
    def __getitem__(self, item: Any) -> Any:
        anchor: Any = self.provides
        return anchor.ref(item) if isinstance(item, Request) else providers.ItemGetter(self, item)


class Ref(providers.ItemGetter, FollowsScope, HasId):
    """A DI provider of one named component, as the current scope sees it.

    `Ref("tool:x")` is `tools["x"]` for places where `tools` cannot be named: inside its own declaration, in a `Tenant`,
    or without a container.

        registry.agents.register("support", providers.Factory(Agent, model=Ref("model:fast")))

    The id starts with its kind, or it raises `InvalidName`. A call raises what `View.get` does, and `ScopeError` where
    neither a container nor a run tells which registry is meant. `Key` is the same with a type.
    """

    _written_as = "Ref"

    def __init__(self, ref: str | HasId | Request, anchor: Anchor | None = None) -> None:
        self.request = ref if isinstance(ref, Request) else Request(ref)
        self.anchor = anchor or Anchor(ComponentId(self.request.name).kind)
        self.link = self.anchor.link
        if self.anchor.kind or not isinstance(self.request.name, HasId):
            ComponentId(self.request.name, self.anchor.kind or "component")  # a bad name fails where it is written
        self._called = False
        super().__init__(providers.ProvidedInstance(self.anchor), self.request)  # type: ignore[arg-type]

    @cached_property
    def id(self) -> ComponentId:
        """The component's id. It is read on first use, since in a class body `tools` does not know its kind yet."""
        if not self.anchor.kind:
            raise InvalidDefinition(f"{self.request.name!r} is taken from a Components that no container declares")
        return ComponentId(self.request.name, self.anchor.kind)

    @cached_property
    def label(self) -> str:  # type: ignore[override]
        return str(self.id)

    @cached_property
    def _ref(self) -> str:
        return self.id.ref

    def __deepcopy__(self, memo: Any) -> Ref:
        anchor = providers.deepcopy(self.anchor, memo)
        copied: Ref = memo.get(id(self)) or anchor.ref(self.request)  # copying the anchor may copy it
        copied.link = providers.deepcopy(self.link, memo)
        return copied

    def __repr__(self) -> str:
        return f'{self._written_as}("{self.label if self.anchor.kind else self.request.name}")'

    __str__ = __repr__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return providers.AttributeGetter(self, name)

    # It replaces DI's whole `__call__`, which would fix the async mode by the first result.
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The instance. With arguments, a new one, as from the view's `create`."""
        if self.request.gives == "awaitable":
            if not (args or kwargs):
                app = self._app()
                locate(app, None, self.label)
                self._start_context_locals(app, set())
            return self.async_(*args, **kwargs)
        app = self._app()
        if self.request.gives == "provider":
            ref = self.anchor.ref(Request(self.request.name))
            ref.link, ref._called = Link(lambda: app), True
            return ref
        if args or kwargs:
            position = locate(app, None, self.label)
            return provide(position, find(position, self.label), (args, kwargs))
        return getattr(app.registry, VIEWS[self.anchor.kind]).get(self._ref)

    async def async_(self, *args: Any, **kwargs: Any) -> Any:
        """Like a call, but it awaits async factories."""
        app = self._app()
        if args or kwargs:
            position = locate(app, None, self.label)
            return await aprovide(position, find(position, self.label), (args, kwargs))
        return await getattr(app.registry, VIEWS[self.anchor.kind]).aget(self._ref)

    @property
    def provider(self) -> Any:
        """Injects this ref itself, to be called later. A singleton may hold that."""
        return self.anchor.ref(Request(self.request.name, "provider"))

    @property
    def related(self) -> Iterator[providers.Provider[Any]]:
        """For DI's traversals: a stand-in through which `Closing[...]` finds the resources behind the component."""
        if self.anchor.kind:
            yield ResourcesBehind(self.link, self.id)

    def override(self, provider: Any) -> NoReturn:
        """Raises `ScopeError`, as a bare ref belongs to no container. Use `registry.override`."""
        view = VIEWS[self.id.kind]
        raise ScopeError(f'a bare {self} cannot be overridden. Use app.{view}["{self.id.ref}"]')

    def register_overrides(self, provider: Any) -> None:
        if self.link.connect:  # the captive check must find the container that `provider` is in
            self.link.overrides += (provider,)

    def unregister_overrides(self, provider: Any) -> None:
        self.link.overrides = tuple(other for other in self.link.overrides if other is not provider)

    def _start_context_locals(self, app: AppScope, seen: set[Definition]) -> None:
        """Call, in the caller's context, the context-local providers that the component will use.

        DI awaits each injection in a task of its own. What was first called there would be neither shared with the
        other injections nor found by `Closing[...]`.
        """
        definition = request_definition(app, self.id)
        if definition is None or definition in seen:
            return
        seen.add(definition)
        recipe: Any = definition.recipe()
        for provider in recipe.certain:
            if not isinstance(provider, Ref):
                provider()
            elif provider.link.leads_to(app):
                provider._start_context_locals(app, seen)

    def _app(self) -> AppScope:
        app = self.link.connect() if self.link.connect else self.link.app(repr(self))
        if not self._called:  # a singleton that the container has not seen yet may be calling
            app.notice_changes()
            self._called = self.link is not UNBOUND  # one that no container has copied may serve many singletons
        return app


class Key(Ref, Generic[T_co]):
    """A component's id with the type of its instance, to be written once and used wherever a name or a `Ref` is.

        CRM = Key[Crm]("store:crm")

        registry.stores.register(CRM, providers.Factory(Crm))
        registry.get(CRM)                       # a Crm, to a type checker too
        providers.Factory(Desk, crm=CRM)        # as a factory's argument
        def handle(crm: Crm = Provide[CRM]): ...
        registry.override(stores={CRM: fake})

    `id` starts with its kind, or it raises `InvalidName`. So does using the key with another kind's view. The type is
    for type checkers only: to check an instance at run time, use `get(CRM, Crm)`.
    """

    # Keys that are spelt alike are one object. So a dict finds one by identity, without calling any Python code, and
    # a key that is made anew for each request adds nothing to a table.
    _in_use: ClassVar[WeakValueDictionary[tuple[str, str], Any]] = WeakValueDictionary()
    _written_as = "Key"

    def __new__(cls, id: str) -> Self:
        parsed = ComponentId(id)
        if (key := cls._in_use.get((parsed, parsed.spelling))) is None:
            key = super().__new__(cls)
            Ref.__init__(key, parsed)
            key = cls._in_use.setdefault((parsed, parsed.spelling), key)
        return cast(Self, key)

    def __init__(self, id: str) -> None:
        pass  # `__new__` has done it, and others may be using the key already

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> T_co: ...  # type: ignore[override]
        async def async_(self, *args: Any, **kwargs: Any) -> T_co: ...
