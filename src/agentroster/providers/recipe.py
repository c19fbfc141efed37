"""A DI provider as a recipe.

A `Factory` is taken apart and not called. That is what lets it await its arguments on any event
loop, be given its `RunConfig`, and stay clear of DI's async mode, which the first result fixes for good.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any

from dependency_injector import errors, providers

from agentroster.components.config import RunConfig
from agentroster.components.signatures import annotated_as, function_of, is_async, positional_names, signature_of
from agentroster.providers.ahead import call_prepared, takes_components
from agentroster.providers.graph import (
    CACHING,
    CONTEXT_LOCAL,
    AnyProvider,
    called,
    fixed_option,
    reached,
    root_of,
    walk,
)
from agentroster.providers.keywords import split_keywords
from agentroster.providers.link import FollowsScope
from agentroster.providers.refs import Ref
from agentroster.providers.sources import Component
from agentroster.scopes.app import AppScope
from agentroster.scopes.build import Build
from agentroster.scopes.definition import NOTHING, Arguments, Given
from agentroster.scopes.lookup import aprovide, find, needs_aget, provide

Fillers = Mapping[type, Callable[[Build], Any]]
"""How to fill a factory's parameter, by its annotation."""

_NO_ARGUMENTS: Arguments = ((), {})


class _Filled:
    """An argument that needs no waiting, and takes no arguments itself."""

    def __init__(self, fill: Callable[[Build], Any]) -> None:
        self.fill = fill

    def get(self, build: Build, call: Arguments | None = None) -> Any:
        return self.fill(build)

    async def aget(self, build: Build, call: Arguments | None = None) -> Any:
        return self.fill(build)


class _Referenced:
    """An argument that is a component."""

    def __init__(self, ref: Ref) -> None:
        self.question = ref.label

    def get(self, build: Build, call: Arguments | None = None) -> Any:
        return provide(find(self.question, build.scope, build), build.scope, build, call)

    async def aget(self, build: Build, call: Arguments | None = None) -> Any:
        return await aprovide(find(self.question, build.scope, build), build.scope, build, call)


class _Provided:
    """Any other provider. DI calls it, and calls the refs inside it synchronously."""

    def __init__(self, provider: AnyProvider) -> None:
        self.provider = provider

    def get(self, build: Build, call: Arguments | None = None) -> Any:
        args, kwargs = call or _NO_ARGUMENTS
        value = self.provider(*args, **kwargs)
        if inspect.iscoroutine(value) or asyncio.isfuture(value):
            getattr(value, "close", bool)()
            raise needs_aget(build.definition)
        return value

    async def aget(self, build: Build, call: Arguments | None = None) -> Any:
        value = await call_prepared(self.provider, call or _NO_ARGUMENTS, build)
        if inspect.iscoroutine(value) or asyncio.isfuture(value):
            build.awaited()
            # A future may be an async `Singleton`'s, which other requests are waiting for too.
            return await (asyncio.shield(value) if asyncio.isfuture(value) else value)
        return value


_Argument = _Filled | _Referenced | _Provided


def _given(argument: _Filled | _Provided) -> Given:
    if isinstance(argument, _Filled):
        return Given(argument.fill, is_new=False)
    kept = (*CACHING, providers.Object, providers.ConfigurationOption)
    return Given(argument.get, is_new=not isinstance(_handed_to(argument.provider)[-1], kept))


def _defies_planning(provider: AnyProvider) -> bool:
    """A plan knows only the components among the arguments. And it may start again, which would select twice."""
    selectors = (p for p in walk([provider], called) if isinstance(p, providers.Selector))
    return takes_components(provider) or not all(map(fixed_option, selectors))


class ProviderRecipe:
    def __init__(self, source: AnyProvider, app: AppScope, fillers: Fillers) -> None:
        self._app = app
        self.declared = source
        self.certain = [p for p in walk([source], _called_for_certain) if _is_ref_or_context_local(p)]
        """The refs and context-local providers that every build calls."""
        watched = [provider for provider in walk([source], reached) if not isinstance(provider, Ref)]
        options = [p for p in watched if isinstance(p, providers.ConfigurationOption)]
        self._overridings = [(provider, provider.last_overriding) for provider in watched]
        # An option is overridden through its root, so its value tells whether it has changed.
        self._settings = [(option, _value_of(option)) for option in options if not list(reached(option))]
        self._roots = [(root, root.last_overriding) for root in map(root_of, options)]
        self.references = [
            provider.id
            for provider in walk([source], _through_unnamed)
            if isinstance(provider, Ref) and provider.link.leads_to(app)
        ]

        *passed, source = _handed_to(source)
        self._source: Any = source
        self._types = [p.instance_of for p in passed if isinstance(p, providers.Dependency)]
        self._types = [cls for cls in self._types if cls is not object]
        self.target: Any = source.provides if _is_plain_factory(source) else None
        # Where one factory is built on another, as in `Factory(base_factory, size=1)`.
        self._inner = self._called(self.target) if isinstance(self.target, providers.Provider) else None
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
            return self._checked(self._whole(call).get(build, call))
        args = [argument.get(build) for argument in self._args]
        needed, kwargs = self._keywords(call)
        kwargs = {name: argument.get(build, its_call) for name, argument, its_call in needed} | kwargs
        attributes = {name: argument.get(build) for name, argument in self._attributes.items()}
        args += call[0] if call else ()
        value = self._inner.get(build, _call_of(args, kwargs)) if self._inner else self.target(*args, **kwargs)
        return self._finished(value, attributes)

    async def amake(self, build: Build, call: Arguments | None) -> Any:
        if self.target is None:
            return self._checked(await self._whole(call).aget(build, call))
        args = [await argument.aget(build) for argument in self._args]
        needed, kwargs = self._keywords(call)
        kwargs = {name: await argument.aget(build, its_call) for name, argument, its_call in needed} | kwargs
        attributes = {name: await argument.aget(build) for name, argument in self._attributes.items()}
        args += call[0] if call else ()
        value = await self._inner.aget(build, _call_of(args, kwargs)) if self._inner else self.target(*args, **kwargs)
        return self._finished(value, attributes)

    def as_call(self) -> tuple[Callable[..., Any], dict[int | str, str | Given]] | None:
        if self.is_async:
            return None
        if self.target is None or self._attributes or self._inner or self._types:
            if _defies_planning(self._source):
                return None
            return lambda made: made, {0: Given(partial(self.make, call=None), is_new=True)}
        args, kwargs = list(self._args), dict(self._kwargs)
        for name in positional_names(self.target)[len(args) :]:  # a call by position is the quicker one
            if name not in kwargs:
                break
            args.append(kwargs.pop(name))
        named: list[tuple[int | str, _Argument]] = [*enumerate(args), *kwargs.items()]
        if any(isinstance(a, _Provided) and _defies_planning(a.provider) for _, a in named):
            return None
        return self.target, {name: a.question if isinstance(a, _Referenced) else _given(a) for name, a in named}

    def _whole(self, call: Arguments | None) -> _Argument:
        """A source that cannot be taken apart. DI injects an aggregate as it is, since calling one takes a key."""
        if call is None and isinstance(self._source, providers.Aggregate):
            return _Filled(lambda _: self._source)
        return _Provided(self._source) if call is None else self._called(self._source)

    def _keywords(self, call: Arguments | None) -> tuple[list[tuple[str, _Argument, Arguments | None]], dict[str, Any]]:
        """The injections that `call` leaves to be made, each with its own call, and the keywords for the target."""
        if call is None:
            return [(name, argument, None) for name, argument in self._kwargs.items()], {}
        plain, passed_on = split_keywords(call[1], self._kwargs)
        given = {*self._positions[len(self._args) :][: len(call[0])], *plain}
        needed = (name for name in self._kwargs if name not in given)
        return [(name, self._kwargs[name], _call_of([], passed_on.get(name, {}))) for name in needed], plain

    def _finished(self, value: Any, attributes: dict[str, Any]) -> Any:
        if inspect.iscoroutine(value) and (attributes or self._types):
            return self._finished_later(value, attributes)
        for name, attribute in attributes.items():
            setattr(value, name, attribute)
        return self._checked(value)

    async def _finished_later(self, coroutine: Any, attributes: dict[str, Any]) -> Any:
        return self._finished(await coroutine, attributes)

    def _checked(self, value: Any) -> Any:
        """Apply `instance_of`, for each `Dependency` that the recipe has bypassed. A generator has no instance yet."""
        for cls in self._types:
            if not (isinstance(value, cls) or inspect.isgenerator(value) or inspect.isasyncgen(value)):
                raise errors.Error(f"{type(value).__name__} is not an instance of {cls}")
        return value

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
        return self._called(value)

    def _called(self, provider: AnyProvider) -> _Argument:
        if isinstance(provider, Ref) and provider.request.gives != "provider" and provider.link.leads_to(self._app):
            return _Referenced(provider)
        return _Provided(provider)


def _call_of(args: list[Any], kwargs: dict[str, Any]) -> Arguments | None:
    return (tuple(args), kwargs) if args or kwargs else None


def _is_plain_factory(provider: Any) -> bool:
    """Whether it only calls its target with its arguments. A subclass that does more has to be called itself."""
    cls = type(provider)
    bases: tuple[Any, ...] = (providers.Factory, providers.Callable)
    provides_as_base = any(issubclass(cls, base) and cls._provide is base._provide for base in bases)
    return provides_as_base and cls.__call__ is providers.Provider.__call__


def _handed_to(source: Any) -> list[Any]:
    """`source`, and each provider that it hands its calls on to, as far as the recipe will notice if that changes."""
    following = None
    if source.last_overriding is not None:
        # DI's own classes hand every call to the override. A subclass may do more.
        definer = next(cls for cls in type(source).__mro__ if "__call__" in vars(cls))
        if definer.__module__ == providers.__name__:
            following = source.last_overriding
    elif type(source) is providers.Dependency:
        following = source.default
    elif type(source) is providers.Selector and (option := fixed_option(source)):
        if isinstance(choice := _value_of(option), Hashable):
            following = source.providers.get(choice)  # type: ignore[call-overload]
    return [source] if following is None else [source, *_handed_to(following)]


def _called_for_certain(provider: AnyProvider) -> Iterable[AnyProvider]:
    if handed_to := _handed_to(provider)[1:]:
        return handed_to[:1]
    if isinstance(provider, (*CACHING, providers.Selector, providers.Aggregate)):
        return ()
    if isinstance(provider, Component) and provider.is_shared:
        return ()
    return _through_unnamed(provider)


def _is_ref_or_context_local(provider: AnyProvider) -> bool:
    return isinstance(provider, (Ref, *CONTEXT_LOCAL)) and provider.last_overriding is None


def takes_config(source: Any) -> bool:
    parameters = _not_given(source, _parameters(source)) if _is_plain_factory(source) else ()
    return any(annotated_as(parameter.annotation, [RunConfig]) for parameter in parameters)


def _parameters(factory: Any) -> list[inspect.Parameter]:
    signature = None if providers.is_provider(factory.provides) else signature_of(factory.provides)
    return list(signature.parameters.values()) if signature else []


def _not_given(factory: Any, parameters: list[inspect.Parameter]) -> list[inspect.Parameter]:
    by_position = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    given = {*by_position[: len(factory.args)], *factory.kwargs}
    return [p for p in parameters if p.name not in given and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _through_unnamed(provider: AnyProvider) -> Iterable[AnyProvider]:
    if isinstance(provider, Component) and provider.last_overriding is None:
        return provider.held()
    return called(provider)


def _value_of(option: providers.ConfigurationOption) -> Any:
    try:
        return option()
    except errors.Error:  # required but undefined, which matters only if the build gets to it
        return NOTHING


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and (a == b) is True)
