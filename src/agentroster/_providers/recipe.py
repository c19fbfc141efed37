"""A DI provider as a recipe.

A `Factory` is taken apart and not called. That is what lets it await its arguments on any event
loop, be given its `RunConfig`, and stay clear of DI's async mode, which the first result fixes for good.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from types import CoroutineType
from typing import Any

from dependency_injector import errors, providers

from agentroster._names.recipes import NOTHING, Argument, Arguments, Call, Computed, Given, Need
from agentroster._providers.ahead import call_prepared, call_provider, takes_components
from agentroster._providers.caching import is_kept_by_di
from agentroster._providers.graph import CACHING, CONTEXT_LOCAL, AnyProvider, called, fixed_option, reached, walk
from agentroster._providers.keywords import split_keywords
from agentroster._providers.link import FollowsScope
from agentroster._providers.private import injections_of, provides_as
from agentroster._providers.refs import Ref
from agentroster._providers.sources import Component
from agentroster._scopes import reaper
from agentroster._scopes.build import Build
from agentroster._scopes.lookup import alook_up, look_up
from agentroster._scopes.paths import needs_aget
from agentroster._scopes.scope import AppScope
from agentroster._system.di_changes import DI_CHANGES, read_setting, root_of
from agentroster._system.sync_callers import get_sync_caller
from agentroster._values.config import RunConfig
from agentroster._values.signatures import annotated_as, function_of, is_async, positional_names, signature_of

Fillers = Mapping[type, Callable[[Any], Any]]
"""How to fill a factory's parameter, by its annotation."""

_NO_ARGUMENTS: Arguments = ((), {})
_Packed = tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]


def _provided(provider: AnyProvider, call: Arguments = _NO_ARGUMENTS) -> Computed:
    """An argument that DI works out itself. It calls the refs inside `provider` synchronously."""
    (args, kwargs), needs_preparing = call, takes_components(provider)

    def get(build: Build) -> Any:
        node: Any = build.node
        value = provider(*args, **kwargs)
        if _is_pending(value):
            getattr(value, "close", bool)()
            raise needs_aget(node.definition, build.scope)
        if not node.holds():
            build.note_changed_providers()
        return value

    async def aget(build: Build) -> Any:
        node: Any = build.node
        value = await (call_prepared if needs_preparing else call_provider)(provider, call, build)
        if not node.holds():
            build.note_changed_providers()
        if not _is_pending(value):
            return value
        build.awaited()
        # A future may be an async `Singleton`'s, which other requests are waiting for too.
        return await (asyncio.shield(value) if asyncio.isfuture(value) else value)

    return Computed(get, aget)


def _is_pending(value: Any) -> bool:
    return type(value) is CoroutineType or asyncio.isfuture(value)


class ProviderRecipe:
    """How to build a source under the overrides that DI has at one moment. A recipe never changes.

    DI tells nobody when a provider is overridden. So the recipe notes the override of each provider that the source
    reaches, and holds only while all are the same. It holds again when a later override ends, and has lapsed for good
    once an override that it was made under is gone.

    It stops at refs, since what a name means is for the table to say. A ref that is a direct argument becomes a `Need`,
    and so part of the node. Every other provider becomes a `Computed`, which DI calls during the build.
    """

    def __init__(self, source: AnyProvider, app: AppScope, fillers: Fillers) -> None:
        self._app = app
        self._is_discarded = False
        self._checked_at: float = -1
        self.declared = source
        self.is_kept_by_di = is_kept_by_di(source)
        self.certain = [p for p in walk([source], _called_for_certain) if _is_ref_or_context_local(p)]
        """The refs and context-local providers that every build calls."""
        self._reached = list(walk([source], reached))
        watched = [provider for provider in walk([source], _reached_or_wired) if not isinstance(provider, Ref)]
        self._wirings = [(wired, dict(wired)) for each in watched if (wired := _wiring_of(each)) is not None]
        options = [p for p in watched if isinstance(p, providers.ConfigurationOption)]
        self._overridings = [(provider, provider.last_overriding) for provider in watched]
        # DI changes an option through its `Configuration`, which leaves the option's own `last_overriding` as it is.
        self._settings = [(option, _value_of(option)) for option in options if _is_named_by_settings(option)]
        self._roots = [(root, root.last_overriding) for root in map(root_of, options)]
        self.references = [
            provider.id
            for provider in walk([source], _through_unnamed)
            if isinstance(provider, Ref) and provider.link.leads_to(app)
        ]

        *passed, source = _handed_to(source)
        self._source: Any = source
        dependencies = (provider for provider in passed if isinstance(provider, providers.Dependency))
        self._types = [each.instance_of for each in dependencies if each.instance_of is not object]
        self.target: Any = source.provides if _is_plain_factory(source) else None
        self.is_async = self.target is not None and (
            is_async(self.target) or inspect.isasyncgenfunction(function_of(self.target))
        )
        self._fillers = fillers
        self._call = self._make_call(_NO_ARGUMENTS)

    @property
    def reads_config(self) -> bool:
        return takes_config(self._source) or any(
            isinstance(provider, FollowsScope) and provider.label == "run_config" for provider in self._reached
        )

    def holds(self) -> bool:
        if self._is_discarded or (self._wirings and any(now != then for now, then in self._wirings)):
            return False
        if (count := DI_CHANGES.count) != self._checked_at:
            if any(provider.last_overriding is not overriding for provider, overriding in self._overridings):
                return False
            if not all(_same(_value_of(option), value) for option, value in self._settings):
                return False
            self._checked_at = count
        return True

    def lapsed(self) -> bool:
        if self._is_discarded:
            return True
        used = (*self._overridings, *self._roots)
        return not self.holds() and any(fake and fake not in real.overridden for real, fake in used)

    def discard(self) -> None:
        self._is_discarded = True
        reaper.sweep(self._app, [self])

    def constant(self) -> Any:
        source = self._source
        if isinstance(source, providers.ConfigurationOption):
            return _value_of(source) if self._settings else NOTHING
        return source() if type(source) is providers.Object else NOTHING

    def call(self, added: Arguments | None) -> Call:
        return self._call if added is None else self._make_call(added)

    def _make_call(self, added: Arguments) -> Call:
        """The call that builds an instance, with `added` beside the factory's own arguments."""
        source, target = self._source, self.target
        if target is None:
            # DI injects an aggregate as it is, since calling one takes a key.
            is_injected = added is _NO_ARGUMENTS and isinstance(source, providers.Aggregate)
            return Call(self._checked, [Given(source) if is_injected else self._called(source, added)], {})

        args, kwargs = self._arguments(added)
        attributes = source.attributes if isinstance(source, providers.Factory) else {}
        if attributes or self._types or isinstance(target, providers.Provider):
            kwargs |= {f".{name}": self._argument(value) for name, value in attributes.items()}
            return Call(_packed, args, kwargs, Computed(self._finish, self._afinish))
        for name in positional_names(target)[len(args) :]:  # a call by position is the quicker one
            if name not in kwargs or name != next(iter(kwargs)):
                break
            args.append(kwargs.pop(name))
        return Call(target, args, kwargs)

    def _arguments(self, added: Arguments) -> tuple[list[Argument], dict[str, Argument]]:
        """The factory's injections that `added` leaves to be made, what is filled by its annotation, and `added`."""
        factory, parameters = self._source, _parameters(self._source)
        args = [self._argument(value) for value in factory.args]
        injected = dict(factory.kwargs)
        for parameter in _not_given(factory, parameters):
            if cls := annotated_as(parameter.annotation, self._fillers):
                if parameter.kind is parameter.POSITIONAL_ONLY:
                    args.append(Computed(self._fillers[cls]))
                else:
                    injected[parameter.name] = Computed(self._fillers[cls])

        plain, passed_on = split_keywords(added[1], injected)
        given = {*_by_position(parameters)[len(args) :][: len(added[0])], *plain}
        kwargs = {
            name: self._argument(value, ((), passed_on[name]) if name in passed_on else _NO_ARGUMENTS)
            for name, value in injected.items()
            if name not in given
        }
        return [*args, *map(Given, added[0])], kwargs | {name: Given(value) for name, value in plain.items()}

    def _argument(self, value: Any, call: Arguments = _NO_ARGUMENTS) -> Argument:
        if isinstance(value, Computed):
            return value
        if not providers.is_provider(value) or providers.is_delegated(value):
            return Given(value)
        return self._called(value, call)

    def _called(self, provider: AnyProvider, call: Arguments) -> Need | Computed:
        if isinstance(provider, Ref) and provider.request.gives != "provider" and provider.link.leads_to(self._app):
            return Need(provider.label) if call is _NO_ARGUMENTS else _looked_up(provider.label, call)
        return _provided(provider, call)

    def _inner(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Computed:
        """Where one factory is built on another, as in `Factory(base_factory, size=1)`."""
        step = self._called(self.target, (args, kwargs) if args or kwargs else _NO_ARGUMENTS)
        return _looked_up(step.question, None) if isinstance(step, Need) else step

    def _finish(self, build: Build, packed: _Packed) -> Any:
        args, kwargs, attributes = packed
        if isinstance(self.target, providers.Provider):
            return self._finished(self._inner(args, kwargs).get(build), attributes)
        return self._finished(self.target(*args, **kwargs), attributes)

    async def _afinish(self, build: Build, packed: _Packed) -> Any:
        args, kwargs, attributes = packed
        if isinstance(self.target, providers.Provider) and (aget := self._inner(args, kwargs).aget):
            return self._finished(await aget(build), attributes)
        if get_sync_caller() is None:
            return self._finish(build, packed)
        return await build.call_for_sync_caller(self._finish, build, packed)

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


def _packed(*args: Any, **kwargs: Any) -> _Packed:
    """A call's arguments, and apart from them the attributes to set, whose names start with a dot."""
    attributes = {name[1:]: kwargs.pop(name) for name in list(kwargs) if name.startswith(".")}
    return args, kwargs, attributes


def _looked_up(question: str, call: Arguments | None) -> Computed:
    return Computed(lambda build: look_up(build, question, call), lambda build: alook_up(build, question, call))


def _wiring_of(provider: AnyProvider) -> dict[str, Any] | None:
    if not isinstance(provider, providers.Factory | providers.Callable) or provider.last_overriding is not None:
        return None
    return injections_of(function_of(provider.provides))


def _reached_or_wired(provider: AnyProvider) -> Iterable[AnyProvider]:
    """A factory under `@inject` calls the providers that it is wired to, as if they were its arguments."""
    return [*reached(provider), *filter(providers.is_provider, (_wiring_of(provider) or {}).values())]


def _is_plain_factory(provider: Any) -> bool:
    """Whether it only calls its target with its arguments. A subclass that does more has to be called itself."""
    cls = type(provider)
    provides_as_base = provides_as(cls, providers.Factory) or provides_as(cls, providers.Callable)
    return provides_as_base and cls.__call__ is providers.Provider.__call__


def _handed_to(source: Any) -> list[Any]:
    """`source`, and then each provider that the one before passes its calls to: an override, a default or a selector's
    choice.

    It follows only steps that the recipe watches, so that a change to any of them makes a new recipe.
    """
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
    """The providers that every call of `provider` calls, with no cache or choice in between."""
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


def _by_position(parameters: list[inspect.Parameter]) -> list[str]:
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _not_given(factory: Any, parameters: list[inspect.Parameter]) -> list[inspect.Parameter]:
    given = {*_by_position(parameters)[: len(factory.args)], *factory.kwargs}
    return [p for p in parameters if p.name not in given and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _through_unnamed(provider: AnyProvider) -> Iterable[AnyProvider]:
    """The providers that `provider` calls, where an unnamed component counts as calling its source."""
    if isinstance(provider, Component) and provider.last_overriding is None:
        return provider.held()
    return called(provider)


def _value_of(option: providers.ConfigurationOption) -> Any:
    try:
        return read_setting(option)
    except (errors.Error, TypeError):
        return NOTHING  # it or a part of its name is undefined, but the build may not need it


def _is_named_by_settings(option: providers.ConfigurationOption) -> bool:
    """Whether it can be read without running the app's code, as `config.url` and `config.urls[config.region]` can."""
    parts = walk([option], reached)
    return all(isinstance(part, providers.ConfigurationOption) or type(part) is providers.Object for part in parts)


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and (a == b) is True)
