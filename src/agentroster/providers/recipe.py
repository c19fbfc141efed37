"""A DI provider as a recipe.

A `Factory` is taken apart and not called. That is what lets it await its arguments on any event
loop, be given its `RunConfig`, and stay clear of DI's async mode, which the first result fixes for good.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import Any

from dependency_injector import errors, providers

from agentroster.components.config import RunConfig
from agentroster.components.signatures import annotated_as, function_of, is_async, positional_names, signature_of
from agentroster.providers.graph import AnyProvider, called, is_handed_on, reached, root_of, walk
from agentroster.providers.link import UNBOUND, FollowsScope
from agentroster.providers.refs import Ref
from agentroster.providers.sources import Component
from agentroster.scopes.app import AppScope
from agentroster.scopes.build import Build
from agentroster.scopes.definition import NOTHING, Arguments, Given
from agentroster.scopes.lookup import aprovide, await_early, find, needs_aget, provide

Fillers = Mapping[type, Callable[[Build], Any]]
"""How to fill a factory's parameter, by its annotation."""

_FACTORIES = (
    providers.Factory,
    providers.DelegatedFactory,
    providers.Callable,
    providers.DelegatedCallable,
    providers.Coroutine,
    providers.DelegatedCoroutine,
)


class _Filled:
    """An argument that needs no waiting."""

    def __init__(self, get: Callable[[Build], Any]) -> None:
        self.get = get

    async def aget(self, build: Build) -> Any:
        return self.get(build)


class _Referenced:
    """An argument that is a component."""

    def __init__(self, ref: Ref) -> None:
        self.question = ref.label

    def get(self, build: Build) -> Any:
        return provide(find(self.question, build.scope, build), build.scope, build)

    async def aget(self, build: Build) -> Any:
        return await aprovide(find(self.question, build.scope, build), build.scope, build)


class _Provided:
    """Any other provider. DI calls it, and calls the refs inside it synchronously."""

    def __init__(self, provider: AnyProvider) -> None:
        self.provider = provider

    def get(self, build: Build, call: Arguments = ((), {})) -> Any:
        value = self.provider(*call[0], **call[1])
        if inspect.iscoroutine(value) or asyncio.isfuture(value):
            getattr(value, "close", bool)()
            raise needs_aget(build.definition)
        return value

    async def aget(self, build: Build, call: Arguments = ((), {})) -> Any:
        app = build.scope.owner
        for inner in _about_to_be_called(self.provider):
            if isinstance(inner, Ref) and _is_local(inner, app) and inner.request.gives == "instance":
                await await_early(find(inner.label, build.scope, build), build)
            elif isinstance(inner, Component) and not inner.last_overriding and _is_local(inner, app):
                await await_early(inner.definition(app, build), build)
        value = self.provider(*call[0], **call[1])
        if inspect.iscoroutine(value) or asyncio.isfuture(value):
            build.awaited()
            # A future may be an async `Singleton`'s, which other requests are waiting for too.
            return await (asyncio.shield(value) if asyncio.isfuture(value) else value)
        return value


def _about_to_be_called(provider: AnyProvider) -> Iterator[AnyProvider]:
    yield provider
    inner = called(provider)
    if isinstance(provider, providers.BaseSingleton | providers.BaseResource):
        inner = ()
    elif isinstance(provider, providers.Selector) and provider.last_overriding is None:
        selector = provider.selector
        if isinstance(selector, providers.Provider):
            yield from _about_to_be_called(selector)
        inner = filter(None, [provider.providers.get(selector())])  # type: ignore[misc]
    for other in inner:
        yield from _about_to_be_called(other)


def _takes_components(provider: AnyProvider) -> bool:
    return any(isinstance(p, Ref | Component) and not is_handed_on(p) for p in walk([provider], called))


def _is_local(provider: Ref | Component[Any], app: AppScope) -> bool:
    return provider.link is UNBOUND or (provider.link.connect is not None and provider.link.app("") is app)


_Argument = _Filled | _Referenced | _Provided


def _given(argument: _Filled | _Provided) -> Given:
    kept = (providers.BaseSingleton, providers.BaseResource, providers.Object, providers.ConfigurationOption)
    return Given(argument.get, isinstance(argument, _Provided) and not isinstance(_in_effect(argument.provider), kept))


class ProviderRecipe:
    def __init__(self, source: AnyProvider, app: AppScope, fillers: Fillers) -> None:
        self._app = app
        watched = [provider for provider in walk([source], reached) if not isinstance(provider, Ref)]
        options = [p for p in watched if isinstance(p, providers.ConfigurationOption)]
        self._overridings = [(provider, provider.last_overriding) for provider in watched]
        # An option is overridden through its root, so its value tells whether it has changed.
        self._settings = [(option, _value_of(option)) for option in options if not list(reached(option))]
        self._roots = [(root, root.last_overriding) for root in map(root_of, options)]
        self.references = [
            provider.id
            for provider in walk([source], _through_unnamed)
            if isinstance(provider, Ref) and _is_local(provider, app)
        ]

        source = _in_effect(source)
        self._source: Any = source
        self.target: Any = getattr(source, "provides", None) if type(source) in _FACTORIES else None
        self.is_async = self.target is not None and (
            is_async(self.target) or inspect.isasyncgenfunction(function_of(self.target))
        )
        self._args: list[_Argument] = []
        self._kwargs: dict[str, _Argument] = {}
        self._attributes: dict[str, _Argument] = {}
        self._positions: list[str] = []
        if self.target is not None:
            self._take_apart(self._source, fillers)

    @property
    def reads_config(self) -> bool:
        return takes_config(self._source) or any(
            isinstance(provider, FollowsScope) and provider.label == "run_config" for provider, _ in self._overridings
        )

    @property
    def overridings(self) -> list[tuple[AnyProvider, Any]] | None:
        return None if self._settings else self._overridings

    def holds(self) -> bool:
        for provider, overriding in self._overridings:
            if provider.last_overriding is not overriding:
                return False
        return not self._settings or all(_same(_value_of(option), value) for option, value in self._settings)

    def lapsed(self) -> bool:
        used = (*self._overridings, *self._roots)
        return not self.holds() and any(fake and fake not in real.overridden for real, fake in used)

    def constant(self) -> Any:
        source = self._source
        if isinstance(source, providers.ConfigurationOption):
            return _value_of(source) if self._settings else NOTHING
        return source() if type(source) is providers.Object else NOTHING

    def make(self, build: Build, call: Arguments | None) -> Any:
        if self.target is None:
            return _Provided(self._source).get(build, call or ((), {}))
        args = [argument.get(build) for argument in self._args] if self._args else []
        kwargs = {}
        for name, argument in (self._still_needed(call) if call else self._kwargs).items():
            kwargs[name] = argument.get(build)
        if call is None and not self._attributes:
            return self.target(*args, **kwargs)
        return self._call(args, kwargs, {n: a.get(build) for n, a in self._attributes.items()}, call)

    def as_call(self) -> tuple[Callable[..., Any], dict[int | str, str | Given]] | None:
        if self.is_async:
            return None
        if self.target is None or self._attributes:
            if _takes_components(self._source):
                return None
            return lambda made: made, {0: Given(partial(self.make, call=None), is_new=True)}
        args, kwargs = list(self._args), dict(self._kwargs)
        for name in positional_names(self.target)[len(args) :]:  # a call by position is the quicker one
            if name not in kwargs:
                break
            args.append(kwargs.pop(name))
        named: list[tuple[int | str, _Argument]] = [*enumerate(args), *kwargs.items()]
        if any(isinstance(a, _Provided) and _takes_components(a.provider) for _, a in named):
            return None
        return self.target, {name: a.question if isinstance(a, _Referenced) else _given(a) for name, a in named}

    async def amake(self, build: Build, call: Arguments | None) -> Any:
        if self.target is None:
            return await _Provided(self._source).aget(build, call or ((), {}))
        args = [await argument.aget(build) for argument in self._args]
        needed = self._still_needed(call) if call else self._kwargs
        kwargs = {name: await argument.aget(build) for name, argument in needed.items()}
        return self._call(args, kwargs, {n: await a.aget(build) for n, a in self._attributes.items()}, call)

    def _call(self, args: list[Any], kwargs: dict[str, Any], attributes: Any, call: Arguments | None) -> Any:
        more_args, more_kwargs = call or ((), {})
        value = self.target(*args, *more_args, **kwargs, **more_kwargs)
        if inspect.iscoroutine(value) and attributes:
            return _with_attributes(value, attributes)
        for name, attribute in attributes.items():
            setattr(value, name, attribute)
        return value

    def _still_needed(self, call: Arguments) -> dict[str, _Argument]:
        given = {*self._positions[len(self._args) :][: len(call[0])], *call[1]}
        return {name: argument for name, argument in self._kwargs.items() if name not in given}

    def _take_apart(self, factory: Any, fillers: Fillers) -> None:
        self._args = [self._argument(value) for value in factory.args]
        self._kwargs = {name: self._argument(value) for name, value in factory.kwargs.items()}
        if isinstance(factory, providers.Factory):
            self._attributes = {name: self._argument(value) for name, value in factory.attributes.items()}
        parameters = _parameters(factory)
        self._positions = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        for parameter in _not_given(factory, parameters):
            if cls := annotated_as(parameter.annotation, fillers):
                if parameter.kind is parameter.POSITIONAL_ONLY:
                    self._args.append(_Filled(fillers[cls]))
                else:
                    self._kwargs[parameter.name] = _Filled(fillers[cls])

    def _argument(self, value: Any) -> _Argument:
        if not providers.is_provider(value) or providers.is_delegated(value):
            return _Filled(lambda _: value)
        if isinstance(value, Ref) and value.request.gives != "provider" and _is_local(value, self._app):
            return _Referenced(value)
        return _Provided(value)


def _in_effect(source: Any) -> Any:
    """The provider that `source` hands its calls to, as far as the recipe will notice if that changes."""
    if source.last_overriding is not None:
        return _in_effect(source.last_overriding)
    if isinstance(source, providers.Selector) and isinstance(option := source.selector, providers.ConfigurationOption):
        choice = None if list(reached(option)) else _value_of(option)
        if isinstance(choice, Hashable) and choice in source.providers:
            return _in_effect(source.providers[choice])
    return source


def takes_config(source: Any) -> bool:
    parameters = _not_given(source, _parameters(source)) if type(source) in _FACTORIES else ()
    return any(annotated_as(parameter.annotation, [RunConfig]) for parameter in parameters)


def _parameters(factory: Any) -> list[inspect.Parameter]:
    signature = None if providers.is_provider(factory.provides) else signature_of(factory.provides)
    return list(signature.parameters.values()) if signature else []


def _not_given(factory: Any, parameters: list[inspect.Parameter]) -> list[inspect.Parameter]:
    by_position = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    given = {*by_position[: len(factory.args)], *factory.kwargs}
    return [p for p in parameters if p.name not in given and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


async def _with_attributes(coroutine: Any, attributes: dict[str, Any]) -> Any:
    value = await coroutine
    for name, attribute in attributes.items():
        setattr(value, name, attribute)
    return value


def _through_unnamed(provider: AnyProvider) -> Any:
    if isinstance(provider, Component) and provider.last_overriding is None:
        return provider.related
    return called(provider)


def _value_of(option: providers.ConfigurationOption) -> Any:
    try:
        return option()
    except errors.Error:  # required but undefined, which matters only if the build gets to it
        return NOTHING


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and (a == b) is True)
