"""`Components`: the provider for one kind."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from dependency_injector import errors, providers

from agentroster._app.blocks import OverrideBlock
from agentroster._providers.link import HoldsSources
from agentroster._providers.refs import Anchor, Ref, Request
from agentroster._providers.sources import copy_source
from agentroster._providers.versions import provider_in
from agentroster._registry.registry import Registry
from agentroster._registry.view import View
from agentroster._scopes.position import locate
from agentroster._values.ids import KINDS, VIEWS, HasId
from agentroster._values.settings import ByName, Sources, parse_sources
from agentroster.errors import DuplicateComponent, InvalidDefinition, ScopeError


@dataclass(eq=False)
class _Override:
    """One call of DI's `override`. It is also the context manager that DI users expect back.

    On a container instance, its `block` is open for exactly as long as it is in its owner's list. On a class it has no
    block: each instance gets a copy, and opens that when its registry is made.
    """

    owner: Components
    sources: Sources
    given: Any
    create: bool
    block: OverrideBlock | None = None

    def __enter__(self) -> Any:
        return self.given if providers.is_provider(self.given) else providers.Object(self.given)

    def __exit__(self, *details: object) -> None:
        self.owner._undo([self])


class Components(Anchor, HoldsSources):
    """The components of one kind in a `RegistryContainer`. The attribute's name gives the kind.

        class App(RegistryContainer):
            credentials = Components(key=Required())
            tools = Components({"crm/search@2": providers.Factory(Search, credentials["key"])})

    Give sources as keywords, or in a mapping for a `Key` or a name with `/` or `@`. A name that is given twice raises
    `DuplicateComponent`. A subclass's are merged with its bases' by name. Called on a container instance, it gives the
    kind's `View`.

    `tools["x"]` is an ordinary provider, with `.provided` and `.provider`. A source may use any of the container's
    providers, including `Configuration` options and a `Selector`. A subclass of `Factory` that overrides how it is
    called is used as it is, so its `RunConfig` parameters are not filled. An `Aggregate` is injected whole.

    `Closing[...]` shuts down the DI resources behind a component. It stops at a component that outlives the request, at
    the registry and at a view. Under `aget`, a `ContextLocalResource` that only a `Selector` on a function leads to is
    not closed, because DI awaits that choice in a task of its own. Inject that resource directly too.
    """

    __iter__ = None  # or DI would try to iterate it through `__getitem__`

    def __init__(self, named: ByName | None = None, /, **sources: Any) -> None:
        super().__init__()
        if twice := sources.keys() & (named or {}).keys():
            raise DuplicateComponent(f"{min(twice)!r} is given twice")
        self._named = {**(named or {}), **sources}
        self._bases: list[Components] = []
        self._overridings: list[_Override] = []

    def __set_name__(self, owner: type, name: str) -> None:
        self.kind = KINDS.get(name, self.kind)

    def __deepcopy__(self, memo: Any) -> Components:
        copied: Any = super().__deepcopy__(memo)
        copied._named = {name: copy_source(source, memo) for name, source in self._named.items()}
        for override in self._overridings:
            sources = {id: copy_source(source, memo) for id, source in override.sources.items()}
            copied._overridings.append(_Override(copied, sources, override.given, override.create))
        return copied  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"Components({', '.join(self.names)})"

    __str__ = __repr__

    def __call__(self) -> View:  # type: ignore[override]
        view: View = getattr(self._registry(), VIEWS[self.kind])
        return view

    def __getitem__(self, ref: str | HasId) -> ComponentRef:
        """A provider of one component, which follows the current scope. It serves as an argument and in `Provide`."""
        return self.ref(Request(ref))

    def aget(self, ref: str | HasId) -> ComponentRef:
        """Like `tools[ref]`, for an async component that is injected into an `async def` on asyncio."""
        return self.ref(Request(ref, "awaitable"))

    def ref(self, request: Request) -> ComponentRef:
        return ComponentRef(request, self)

    @property
    def related(self) -> Iterator[providers.Provider[Any]]:
        return iter(()) if self.link.connect else self.held()

    def held(self) -> Iterator[providers.Provider[Any]]:
        return filter(providers.is_provider, map(provider_in, self._named.values()))

    @property
    def names(self) -> list[str]:
        return [str(name) for name in self._named]

    def sources(self) -> Sources:
        """Its sources by id, with those of its bases."""
        return parse_sources(self.kind, self._named)

    def inherit(self, bases: list[Components]) -> None:
        """Merge by name with what base classes declare, nearest first."""
        self._bases = bases
        merged: Sources = {}
        for declared in (*reversed(bases), self):
            merged.update(declared.sources())
        self._named = {f"{id.spelling}@{id.version}" if id.version else id.spelling: s for id, s in merged.items()}

    def stands_for(self, other: Anchor) -> bool:
        return any(base is other for base in self._bases)

    # DI's overriding protocol, carried out as registry-wide overrides.

    def override(self, provider: Any) -> Any:
        """Override components for every task, for a `with` block or until `reset_override()`.

        `provider` is a mapping of names that exist, or another `Components`, which may add new ones. Anything else
        raises `InvalidDefinition`. Inside a run it raises `ScopeError`, since it would change other requests too.
        """
        if not isinstance(provider, Components | Mapping):
            raise InvalidDefinition(f"{VIEWS[self.kind]} is overridden by name, with Components(...) or a mapping")
        named = provider._named if isinstance(provider, Components) else provider
        return self._push(parse_sources(self.kind, named), provider, create=isinstance(provider, Components))

    @property
    def overridden(self) -> Any:
        """The overrides that are in force, oldest first, as DI's providers list theirs."""
        return tuple(override.__enter__() for override in self._overridings)

    def reset_last_overriding(self) -> None:
        """Undo the last override of this kind. Raises DI's `Error` if there is none."""
        self._undo_last(self._overridings)

    def reset_override(self) -> None:
        """Undo every override of this kind that was made through the container."""
        self._undo(self._overridings)

    def open_overrides(self) -> None:
        """Open those that were made on the class."""
        for override in self._overridings:
            self._open(override)

    def _registry(self) -> Registry:
        registry: Registry = self.link.app(VIEWS.get(self.kind, "Components")).registry
        return registry

    def _push(self, sources: Sources, given: Any, *, create: bool) -> _Override:
        override = _Override(self, sources, given, create)
        if self.link.connect:
            app = self._registry()._app
            if locate(app, None).untied.run:
                view = VIEWS[self.kind]
                raise ScopeError(
                    f"{view}[...].override() changes it for every request, so it is refused inside a run. "
                    f"Use registry.run({view}={{...}}), or registry.override({view}={{...}}) in a test"
                )
            self._open(override)
        self._overridings.append(override)
        return override

    def _open(self, override: _Override) -> None:
        app = self._registry()._app
        block = OverrideBlock(app, app, override.sources, everywhere=True, create=override.create)
        block.__enter__()
        override.block = block

    def _undo_last(self, overrides: list[_Override]) -> None:
        if not overrides:
            raise errors.Error(f"Provider {self} is not overridden")
        self._undo(overrides[-1:])

    def _undo(self, overrides: list[_Override]) -> None:
        with ExitStack() as stack:
            for override in [override for override in overrides if override in self._overridings]:
                self._overridings.remove(override)
                if override.block:
                    stack.callback(override.block.__exit__, None, None, None)


class ComponentRef(Ref):
    """What `tools["x"]` returns."""

    anchor: Components

    def override(self, provider: Any) -> Any:
        """A registry-wide override. It lasts for a `with` block, or until `reset_override()`."""
        return self.anchor._push({self.id: provider}, provider, create=False)

    @property
    def overridden(self) -> Any:
        return tuple(override.__enter__() for override in self._overridings())

    def reset_last_overriding(self) -> None:
        self.anchor._undo_last(self._overridings())

    def reset_override(self) -> None:
        self.anchor._undo(self._overridings())

    def _overridings(self) -> list[_Override]:
        return [override for override in self.anchor._overridings if list(override.sources) == [self.id]]
