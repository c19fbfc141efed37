"""The view: one kind of component, as one scope sees it."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import UnionType
from typing import Any, Self, TypeVar, Union, Unpack, get_args, get_origin, overload

from dependency_injector import providers
from typing_extensions import get_protocol_members, is_protocol

from agentroster._app.app import App
from agentroster._app.describe import describe
from agentroster._gate.approvals import Approvals
from agentroster._gate.invoke import Invocation
from agentroster._gate.limiting import Passage
from agentroster._gate.streams import Stream
from agentroster._gate.sync_calls import run_and_wait
from agentroster._names.layers import Definition
from agentroster._names.recipes import NOTHING
from agentroster._names.tables import LIST, Lookup, listed
from agentroster._providers.refs import Key
from agentroster._providers.sources import Component
from agentroster._reporting.span_blocks import bracket
from agentroster._scopes import changes
from agentroster._scopes.context import NOWHERE, get_current
from agentroster._scopes.expiry import is_due
from agentroster._scopes.lookup import aprovide, find, not_found, provide, remember
from agentroster._scopes.position import Position, locate
from agentroster._scopes.scope import Scope
from agentroster._system.di_changes import DI_CHANGES
from agentroster._values.descriptors import ComponentDescriptor, ComponentOptions
from agentroster._values.ids import VIEWS, ComponentId, HasId
from agentroster.errors import InvalidName, ScopeError, TypeMismatch
from agentroster.events.kinds import LEVELS

T = TypeVar("T")

Name = str | Key[Any]
"""What a view takes for a component."""


class View:
    """The components of one kind, as the current scope sees them: `registry.tools`, `registry.agents` and so on.

    A `ref` is `name`, `namespace/name`, `name@version` or a `Key`. One that is malformed, or of another kind, raises
    `InvalidName`. In a registry with tenants, a lookup outside any run raises `ScopeError`: for the app's own
    components, use `registry.root`.

        registry.stores.register("crm", providers.Factory(Crm), lifetime="app")
        crm = registry.stores.get("crm", Crm)
    """

    __slots__ = ("_app", "_bound", "kind")
    __iter__ = None  # or Python would iterate by calling `view[0]`

    def __init__(self, app: App, bound: Scope | None, kind: str) -> None:
        self._app = app
        self._bound = bound
        self.kind = kind

    def __repr__(self) -> str:
        return f"<view of {VIEWS[self.kind]}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @overload
    def get(self, ref: Key[T]) -> T: ...
    @overload
    def get(self, ref: str) -> Any: ...
    @overload
    def get(self, ref: Name, expected: Callable[..., T], /) -> T: ...
    def get(self, ref: Name, expected: Any = None) -> Any:
        """The instance for the current scope. It is built if the scope has none that it may share.

        `expected` is a class, a protocol or a union of them. The result has that type, and is checked to be one unless
        it is a fake. A protocol is met by having its members.

        Raises `ComponentNotFound` if nothing visible has the name, `MissingDependency` if a `Required()` is unfilled,
        and `ScopeError` if its lifetime needs a run or a tenant that is not there. Raises `TypeMismatch` if it is not
        what was `expected`, or needs `aget`. A factory's own exception passes through.
        """
        # The table remembers the node of each reference that needs nothing noted or checked. See `lookup.remember`.
        app = self._app
        scope: Any = get_current(app)
        try:
            node = scope.nodes[self.kind][ref]
            if (node.checked_at != DI_CHANGES.count and not node.holds()) or (node.expires and is_due(scope)):
                raise LookupError
            instance = scope.caches[node.level].get(node, node.constant)
        except (LookupError, TypeError):
            scope = NOWHERE
        if (
            scope.owner is app
            and (self._bound is None or self._bound is scope)
            and not node.is_async
            and not app.bus.tracing
        ):
            if instance is NOTHING:
                instance = node.enter(scope, None, scope)
        else:
            with self._looking_up(ref) as (position, definition):
                instance = provide(position, definition)
        return instance if expected is None else self._checked(instance, expected, ref)

    @overload
    async def aget(self, ref: Key[T]) -> T: ...
    @overload
    async def aget(self, ref: str) -> Any: ...
    @overload
    async def aget(self, ref: Name, expected: Callable[..., T], /) -> T: ...
    async def aget(self, ref: Name, expected: Any = None) -> Any:
        """Like `get`, but it awaits async factories. It serves for sync components too."""
        app = self._app
        scope: Any = get_current(app)
        try:
            node = scope.nodes[self.kind][ref]
            if (node.checked_at != DI_CHANGES.count and not node.holds()) or (node.expires and is_due(scope)):
                raise LookupError
            instance = scope.caches[node.level].get(node, node.constant)
        except (LookupError, TypeError):
            scope = NOWHERE
        if scope.owner is app and (self._bound is None or self._bound is scope) and not app.bus.tracing:
            if instance is NOTHING:
                instance = await node.enter_async(scope, None, scope)
        else:
            with self._looking_up(ref) as (position, definition):
                instance = await aprovide(position, definition)
        return instance if expected is None else self._checked(instance, expected, ref)

    @overload
    def __getitem__(self, ref: Key[T]) -> T: ...
    @overload
    def __getitem__(self, ref: str) -> Any: ...
    def __getitem__(self, ref: Name) -> Any:
        """The same as `get(ref)`."""
        return self.get(ref)

    @overload
    def create(self, ref: Key[T], /, **kwargs: Any) -> T: ...
    @overload
    def create(self, ref: str, /, **kwargs: Any) -> Any: ...
    def create(self, ref: Name, /, **kwargs: Any) -> Any:
        """A new instance, with `kwargs` added to its factory's arguments. It is never cached.

        Raises what `get` does, and `TypeMismatch` for a plain object, which has no factory.
        """
        position = self._position(question := self._question(ref))
        return provide(position, _buildable(find(position, question)), ((), kwargs))

    @overload
    async def acreate(self, ref: Key[T], /, **kwargs: Any) -> T: ...
    @overload
    async def acreate(self, ref: str, /, **kwargs: Any) -> Any: ...
    async def acreate(self, ref: Name, /, **kwargs: Any) -> Any:
        """Like `create`, but it awaits async factories."""
        position = self._position(question := self._question(ref))
        return await aprovide(position, _buildable(find(position, question)), ((), kwargs))

    async def invoke(self, ref: Name, input: Any = None, *, approval: Approvals = None) -> Any:
        """Call the component inside a span, through the middleware, and return its result.

        A tool is called as `fn(**input)`, and bad arguments raise pydantic's `ValidationError`. Anything else is called
        by `ainvoke(input)`, else `invoke(input)`, else `obj(input)`. Raises what `aget` does, `TypeMismatch` if the
        component cannot be called, and `LimitExceeded` beyond the run's `recursion_limit`.

            await registry.tools.invoke("refund", {"order": 7})

        A generator that it returns runs in the run and the span that invoked it, whoever reads it, and the span ends
        when it does. In a registry without tenants, `invoke` opens a run if there is none.

        A limit refuses the call with a `LimitExceeded`. A call that a person must approve raises `ApprovalNeeded`,
        until it is repeated with an `approval`, or a list of them. These also serve the calls that it makes in turn.
        Limits and approvals guard only calls that are made here, and not a component that is got and called directly.
        """
        return await Invocation(self._question(ref), input, approval=approval).run(self._app, self._bound)

    def invoke_sync(self, ref: Name, input: Any = None, *, approval: Approvals = None) -> Any:
        """`invoke` for sync code, such as a Flask view or a Celery task. It blocks until the call has ended.

        Sync components and factories run in the calling thread, so they share its connections, and a timeout in
        middleware takes effect only when they return. Those that an agent calls side by side get further threads.
        What is async runs on the loop of `async with registry` or, without one, on an asyncio loop that the process
        shares. So a factory that needs a running loop must be async, and async code must not block.

        An async generator is returned as a sync one. Raises what `invoke` does, and `ScopeError` in a thread that is
        running an event loop.

            with registry.run(tenant="acme"):
                answer = registry.agents.invoke_sync("support", "Hello")
        """
        return run_and_wait(Invocation(self._question(ref), input, approval=approval), self._app, self._bound)

    def stream(self, ref: Name, input: Any = None, *, approval: Approvals = None, **options: Any) -> Stream:
        """Like `invoke`, but `async with` gives the output as it arrives. Leaving the block early cancels the call.

        `options` go to the adapter, as LangGraph's `stream_mode` does. What cannot stream gives its result as one item.

            async with registry.agents.stream("support", "Hello") as stream:
                async for piece in stream:
                    print(piece)
        """
        question, app, bound = self._question(ref), self._app, self._bound
        passage = Passage(app)
        invocation = partial(Invocation, question, input, options=options, passage=passage, approval=approval)
        return Stream(lambda send: invocation(send=send).run(app, bound), lambda: locate(app, bound).untied, passage)

    def __contains__(self, ref: Name) -> bool:
        """Whether the current scope sees the component, even as an unfilled `Required()`. It builds nothing.

        Text that is no valid name is absent. A `Key` of another kind raises `InvalidName`.
        """
        try:
            id = ComponentId(ref, self.kind)
        except InvalidName:
            if isinstance(ref, HasId):  # a mistake in the program, where text may come from anywhere
                raise
            return False
        return self._position(id).ask(id).definition is not None

    def describe(self, ref: Name) -> ComponentDescriptor:
        """What is known of the component without building it. Raises `ComponentNotFound`."""
        id = ComponentId(ref, self.kind)
        return resolve(self._position(id), id)

    def list(self, *, include_hidden: bool = False) -> builtins.list[ComponentDescriptor]:
        """The visible components, sorted by id, with the `hidden` ones only if asked. It builds nothing."""
        position = self._position(f"the list of {VIEWS[self.kind]}")
        lookups = listed(position.ask(LIST + self.kind))
        found = [describe(each.declared, each.definition, each.lifetime) for each in lookups if each.declared]
        return [descriptor for descriptor in found if include_hidden or not descriptor.metadata.hidden]

    @overload
    def register(self, name: Name, source: T, *, replace: bool = False, **options: Unpack[ComponentOptions]) -> T: ...
    @overload
    def register(
        self, name: Name = ..., *, replace: bool = False, **options: Unpack[ComponentOptions]
    ) -> Callable[[T], T]: ...
    @overload
    def register(self, name: T, *, replace: bool = False, **options: Unpack[ComponentOptions]) -> T: ...
    def register(self, name: Any = NOTHING, source: Any = NOTHING, *, replace: bool = False, **options: Any) -> Any:
        """Add a component, and return its source.

        `source` is a plain object or a DI provider, and `options` are those of `Component` that this kind takes.
        Without a name, it takes the object's. Without a source, it is a decorator. With `replace`, it takes the place
        of the same name in this layer, and keeps that one's lifetime unless it states its own.

            registry.stores.register("crm", providers.Factory(Crm), lifetime="tenant")

            @registry.tools.register(tags=["billing"])
            def refund(order: int) -> str: ...

        Raises `DuplicateComponent` if the id is taken, `InvalidDefinition` for an option that cannot apply, and
        `RegistryLocked` after `lock()`. Inside a run it raises `ScopeError`, unless the view is the run's or the
        root's.
        """
        if source is NOTHING:
            if name is NOTHING or isinstance(name, str | Key):
                return lambda source: self.register(name, source, replace=replace, **options)
            name, source = NOTHING, name
        id = ComponentId(_name_of(source) if name is NOTHING else name, self.kind)
        scope = self._own("register")
        definition = scope.owner.define(id, Component(source, **options) if options else source, scope)
        replaced = changes.add(scope, definition, replace=replace)
        announce(scope, id, "replaced" if replaced else "registered")
        return source

    def register_factory(
        self, name: Name, fn: Callable[..., Any], *, replace: bool = False, **options: Unpack[ComponentOptions]
    ) -> None:
        """Add a component that `fn` builds: the same as `register(name, providers.Factory(fn))`."""
        self.register(name, providers.Factory(fn), replace=replace, **options)

    def remove(self, ref: Name) -> None:
        """Remove a component or an alias from this layer. Its instances close when the runs that are open now have
        ended.

        Raises `ComponentNotFound`, `RegistryLocked` after `lock()`, and `ScopeError` if it belongs to an outer layer.
        """
        scope = self._own("remove")
        id = changes.remove(scope, ComponentId(ref, self.kind))
        announce(scope, id, "removed")

    def alias(self, old: Name, new: Name, *, reason: str) -> None:
        """Make `old` mean `new`, in lookups, overrides, tenants' components and `allow` and `deny` lists.

        `reason` is kept for snapshots and events. Raises `DuplicateComponent` if `old` is a component or an alias
        already, and `DependencyCycle` if aliases would lead back to it.
        """
        scope, ids = self._own("alias"), (ComponentId(old, self.kind), ComponentId(new, self.kind))
        changes.alias(scope, *ids, reason)
        if self.kind == "model":
            payload = {"layer": scope.role, "alias": ids[0], "reason": reason}
            scope.owner.report(scope, "model.alias_registered", ids[1], payload)

    def _question(self, ref: Name) -> str:
        """The reference with its kind, as a table takes it."""
        return f"{self.kind}:{ref}" if type(ref) is str and ":" not in ref else ComponentId(ref, self.kind)

    def _position(self, asked: str) -> Position:
        return locate(self._app, self._bound, asked)

    @contextmanager
    def _looking_up(self, ref: Name) -> Iterator[tuple[Position, Definition]]:
        """The lookup of a reference that the table has not remembered. The block gets the instance."""
        position = self._position(question := self._question(ref))
        with traced(position.untied, "lookup", question):
            lookup = position.ask(question)
            if lookup.definition is None:
                raise not_found(ComponentId(question), position.untied)
            yield position, lookup.definition
        if position.build is None:
            if isinstance(ref, str):
                remember(position, lookup, ref)
            elif isinstance(ref, Key):
                _remember_key(position, lookup, ref)

    def _checked(self, instance: Any, expected: Any, ref: Name) -> Any:
        if _is_a(instance, expected):
            return instance
        question = self._question(ref)
        if self._position(question).untied.last_table().answer(question).fakes:
            return instance
        id, name = ComponentId(question), getattr(expected, "__name__", expected)
        raise TypeMismatch(f"{id.label} is a {type(instance).__name__}, not a {name}", id=id)

    def _own(self, action: str) -> Scope:
        """The scope whose layer a change goes to."""
        app = self._app
        if bound := self._bound:
            return bound
        if locate(app, None).untied.keeper is not app:
            view = VIEWS[self.kind]
            raise ScopeError(
                f"registry.{view}.{action}() inside a run is ambiguous. Use run.{view}.{action}() "
                f"for this run, or registry.root.{view}.{action}() for everyone"
            )
        return app


def announce(scope: Scope, id: ComponentId, change: str) -> None:
    """Report that a component was "registered", "replaced" or "removed" in the scope's layer."""
    of_its_kind = f"{id.kind}.removed" if change == "removed" else f"{id.kind}.registered"
    for kind in (f"registry.component_{change}", of_its_kind):
        if kind in LEVELS:
            scope.owner.report(scope, kind, id, {"layer": scope.role})


def resolve(position: Position, id: ComponentId) -> ComponentDescriptor:
    with traced(position.untied, "resolve", id):
        lookup = position.ask(id)
        if lookup.declared is None:
            raise not_found(id, position.untied)
        return describe(lookup.declared, lookup.definition, lookup.lifetime)


def traced(scope: Scope, step: str, ref: str) -> AbstractContextManager[None]:
    return bracket(scope, f"registry.{step}", ComponentId(ref)) if scope.owner.bus.tracing else nullcontext()


def _remember_key(position: Position, lookup: Lookup, key: Key[Any]) -> None:
    """File the key beside its id in the table's `nodes`, so that `get` finds either with the same one step."""
    assert lookup.definition is not None
    if key.id.spelling not in (key.id.path, lookup.definition.id.spelling):  # other spellings have no bound
        return
    remember(position, lookup, lookup.question)
    scope = position.untied
    with scope.owner.lock:
        nodes: dict[Any, Any] = scope.table.nodes.get(key.id.kind, {})
        if lookup.question in nodes:
            nodes[key] = nodes[lookup.question]


def _is_a(instance: Any, expected: Any) -> bool:
    """A protocol is met by having its members, whether or not it is `runtime_checkable`."""
    if type(expected) is type:
        return isinstance(instance, expected)
    cls = get_origin(expected) or expected
    if cls in (Union, UnionType):
        return any(_is_a(instance, member) for member in get_args(expected))
    if is_protocol(cls):
        return all(hasattr(instance, member) for member in get_protocol_members(cls))
    return isinstance(instance, cls)


def _buildable(definition: Definition) -> Definition:
    if not (definition.compile or definition.required) and definition.layer.role != "override":
        id = definition.id
        raise TypeMismatch(f"{id.label} is a plain object, so there is no new one to create. Use get", id=id)
    return definition


def _name_of(source: Any) -> str:
    source = source.source if isinstance(source, Component) else source
    source = source.provides if isinstance(source, providers.Factory) else source
    names = (getattr(source, attribute, None) for attribute in ("name", "__name__"))
    if (name := next((name for name in names if isinstance(name, str)), None)) is None:
        raise InvalidName(f"a {type(source).__name__} has no name of its own. Use register(name, source)")
    return name
