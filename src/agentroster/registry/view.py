"""The view: one kind of component, as one scope sees it."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import UnionType
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, get_args, get_origin, overload

from dependency_injector import providers
from typing_extensions import get_protocol_members, is_protocol

from agentroster.components.descriptors import ComponentDescriptor, ComponentOptions
from agentroster.components.ids import VIEWS, ComponentId
from agentroster.errors import InvalidName, ScopeError, TypeMismatch
from agentroster.events.kinds import LEVELS
from agentroster.providers.sources import Component
from agentroster.registry.describe import describe
from agentroster.registry.invoke import Invocation
from agentroster.registry.origins import note_model
from agentroster.registry.spans import bracket
from agentroster.registry.streams import Stream
from agentroster.scopes import changes
from agentroster.scopes.build import Build
from agentroster.scopes.definition import NOTHING, Definition
from agentroster.scopes.lookup import aprovide, ask, find, provide
from agentroster.scopes.plans import afetch, fetch, recall
from agentroster.scopes.position import is_for_all, locate_use, whereabouts
from agentroster.scopes.scope import Scope
from agentroster.scopes.table import LIST, listed

if TYPE_CHECKING:
    from agentroster.registry.registry import Registry

T = TypeVar("T")

_CLASSES = (type, UnionType)


class View:
    """`registry.tools`, `registry.agents` and so on. A `ref` is `name`, `namespace/name` or `name@version`."""

    __slots__ = ("_registry", "kind")
    __iter__ = None  # or Python would iterate by calling `view[0]`

    def __init__(self, registry: Registry, kind: str) -> None:
        self._registry = registry
        self.kind = kind

    def __repr__(self) -> str:
        return f"<view of {VIEWS[self.kind]}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @overload
    def get(self, ref: str) -> Any: ...
    @overload
    def get(self, ref: str, expected: Callable[..., T], /) -> T: ...
    def get(self, ref: str, expected: Any = None) -> Any:
        """The instance for the current scope. With a class, it is checked to be one, unless it is a fake."""
        registry = self._registry
        instance = recall(registry._app, registry._bound, self.kind, ref, False)
        if instance is NOTHING:
            question, scope, build = self._use(ref)
            with traced(scope, "lookup", question):
                instance = fetch(question, scope, build)
        if self.kind == "model":
            self._note_model(ref, instance)
        return instance if expected is None else self._checked(instance, expected, ref)

    @overload
    async def aget(self, ref: str) -> Any: ...
    @overload
    async def aget(self, ref: str, expected: Callable[..., T], /) -> T: ...
    async def aget(self, ref: str, expected: Any = None) -> Any:
        """Like `get`, for a component that is async or depends on one that is."""
        registry = self._registry
        instance = recall(registry._app, registry._bound, self.kind, ref, True)
        if instance is NOTHING:
            question, scope, build = self._use(ref)
            with traced(scope, "lookup", question):
                instance = await afetch(question, scope, build)
        if self.kind == "model":
            self._note_model(ref, instance)
        return instance if expected is None else self._checked(instance, expected, ref)

    def __getitem__(self, ref: str) -> Any:
        return self.get(ref)

    def create(self, ref: str, /, **kwargs: Any) -> Any:
        """A new instance, with `kwargs` added to its factory's arguments. It is never cached."""
        question, scope, build = self._use(ref)
        return provide(_buildable(find(question, scope, build)), scope, build, ((), kwargs))

    async def acreate(self, ref: str, /, **kwargs: Any) -> Any:
        question, scope, build = self._use(ref)
        return await aprovide(_buildable(find(question, scope, build)), scope, build, ((), kwargs))

    async def invoke(self, ref: str, input: Any = None) -> Any:
        """Call the component inside a span, through the middleware."""
        return await Invocation(self._question(ref), input).run(self._registry)

    def stream(self, ref: str, input: Any = None, **options: Any) -> Stream:
        """Like `invoke`, but `async with` gives the output as it arrives. Leaving the block early cancels the call.

        `options` go to the adapter, as LangGraph's `stream_mode` does. What cannot stream gives its result as one item.
        """
        question, registry = self._question(ref), self._registry
        return Stream(
            lambda send: Invocation(question, input, send=send, options=options).run(registry),
            lambda: whereabouts(registry._app, registry._bound),
        )

    def __contains__(self, ref: str) -> bool:
        try:
            id = ComponentId(ref, self.kind)
        except InvalidName:
            return False
        return ask(id, *locate_use(self._registry._app, self._registry._bound, id)).definition is not None

    def describe(self, ref: str) -> ComponentDescriptor:
        return self._registry.resolve(ComponentId(ref, self.kind))

    def list(self, *, include_hidden: bool = False) -> builtins.list[ComponentDescriptor]:
        """The visible components, sorted by id. Builds nothing."""
        position = locate_use(self._registry._app, self._registry._bound, f"the list of {VIEWS[self.kind]}")
        found = [describe(x.declared, x.definition) for x in listed(ask(LIST + self.kind, *position)) if x.declared]
        return [descriptor for descriptor in found if include_hidden or not descriptor.metadata.hidden]

    @overload
    def register(self, name: str, source: T, *, replace: bool = False, **options: Unpack[ComponentOptions]) -> T: ...
    @overload
    def register(
        self, name: str = ..., *, replace: bool = False, **options: Unpack[ComponentOptions]
    ) -> Callable[[T], T]: ...
    @overload
    def register(self, name: T, *, replace: bool = False, **options: Unpack[ComponentOptions]) -> T: ...
    def register(self, name: Any = NOTHING, source: Any = NOTHING, *, replace: bool = False, **options: Any) -> Any:
        """Add a component, and return its source.

        Without a name, it takes the object's. Without a source, it is a decorator.
        """
        if source is NOTHING:
            if name is NOTHING or isinstance(name, str):
                return lambda source: self.register(name, source, replace=replace, **options)
            name, source = NOTHING, name
        id, scope = (
            ComponentId(_name_of(source) if name is NOTHING else name, self.kind),
            self._own("register"),
        )
        definition = scope.owner.define(id, Component(source, **options) if options else source, scope)
        replaced = changes.add(definition, replace=replace)
        self._announce(scope, id, "replaced" if replaced else "registered")
        return source

    def register_factory(
        self, name: str, fn: Callable[..., Any], *, replace: bool = False, **options: Unpack[ComponentOptions]
    ) -> None:
        """Add a component that `fn` builds."""
        self.register(name, providers.Factory(fn), replace=replace, **options)

    def remove(self, ref: str) -> None:
        """Remove a component or an alias. Its instances close when the runs that are open now have ended."""
        scope = self._own("remove")
        id = changes.remove(scope, ComponentId(ref, self.kind))
        self._announce(scope, id, "removed")

    def alias(self, old: str, new: str, *, reason: str) -> None:
        """Make `old` mean `new`, in lookups, overrides, tenants' components and `allow` and `deny` lists."""
        scope, ids = self._own("alias"), (ComponentId(old, self.kind), ComponentId(new, self.kind))
        changes.alias(scope, *ids, reason)
        if self.kind == "model":
            payload = {"layer": scope.role, "alias": ids[0], "reason": reason}
            scope.owner.report(scope, "model.alias_registered", ids[1], payload)

    def _question(self, ref: str) -> str:
        return f"{self.kind}:{ref}" if type(ref) is str and ":" not in ref else ComponentId(ref, self.kind)

    def _use(self, ref: str) -> tuple[str, Scope, Build | None]:
        question = self._question(ref)
        return question, *locate_use(self._registry._app, self._registry._bound, question)

    def _note_model(self, ref: str, model: Any) -> None:
        question, scope, _ = self._use(ref)
        if definition := scope.last_table().answer(question).definition:
            note_model(definition, model)

    def _checked(self, instance: Any, expected: Any, ref: str) -> Any:
        cls = expected if expected is None or isinstance(expected, _CLASSES) else get_origin(expected) or expected
        if cls is None or _is_a(instance, cls):
            return instance
        question, scope, _ = self._use(ref)
        if scope.last_table().answer(question).fakes:
            return instance
        name = getattr(cls, "__name__", expected)
        raise TypeMismatch(f"{ComponentId(question).label} is a {type(instance).__name__}, not a {name}")

    def _own(self, action: str) -> Scope:
        """The scope whose layer a change goes to."""
        app = self._registry._app
        if bound := self._registry._bound:
            return bound
        if not is_for_all(app, None):
            view = VIEWS[self.kind]
            raise ScopeError(
                f"registry.{view}.{action}() inside a run is ambiguous. Use run.{view}.{action}() "
                f"for this run, or registry.root.{view}.{action}() for everyone"
            )
        return app

    def _announce(self, scope: Scope, id: ComponentId, change: str) -> None:
        for kind in (
            f"registry.component_{change}",
            f"{self.kind}.{'removed' if change == 'removed' else 'registered'}",
        ):
            if kind in LEVELS:
                scope.owner.report(scope, kind, id, {"layer": scope.role})


def traced(scope: Scope, step: str, ref: str) -> AbstractContextManager[None]:
    return bracket(scope, f"registry.{step}", ComponentId(ref)) if scope.owner.tracing else nullcontext()


def _is_a(instance: Any, cls: Any) -> bool:
    """A protocol is met by having its members, whether or not it is `runtime_checkable`."""
    if isinstance(cls, UnionType):
        return any(_is_a(instance, get_origin(member) or member) for member in get_args(cls))
    if is_protocol(cls):
        return all(hasattr(instance, member) for member in get_protocol_members(cls))
    return isinstance(instance, cls)


def _buildable(definition: Definition) -> Definition:
    if definition.value is not NOTHING and definition.scope.role != "override":
        raise TypeMismatch(f"{definition.id.label} is a plain object, so there is no new one to create. Use get")
    return definition


def _name_of(source: Any) -> str:
    source = source.source if isinstance(source, Component) else source
    source = source.provides if isinstance(source, providers.Factory) else source
    names = (getattr(source, attribute, None) for attribute in ("name", "__name__"))
    if (name := next((name for name in names if isinstance(name, str)), None)) is None:
        raise InvalidName(f"a {type(source).__name__} has no name of its own. Use register(name, source)")
    return name
