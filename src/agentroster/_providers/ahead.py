"""Awaiting, ahead of a call to a DI provider, the components that DI will then ask for synchronously.

DI calls the refs inside a provider such as a `List` or a `Selector` without awaiting them. So `_prepare` first visits
the providers that DI is going to call, awaits each component, and leaves the instance on the build, where the sync
lookup finds it.

The visit must match DI's own call, or a factory would run twice or for nothing. So it takes only the chosen branch of a
selector, and DI is given the same choices again, in order. Those are kept in a context variable for the length of one
call, because all builds share the selector.
"""

from __future__ import annotations

import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from dependency_injector import providers

from agentroster._names.recipes import Arguments
from agentroster._providers.graph import CACHING, AnyProvider, called, fixed_option, is_handed_on, walk
from agentroster._providers.keywords import split_keywords
from agentroster._providers.refs import Ref
from agentroster._providers.sources import Component
from agentroster._scopes.build import Build
from agentroster._scopes.lookup import await_early, find
from agentroster._scopes.position import Position
from agentroster._system.sync_callers import get_sync_caller
from agentroster._values.signatures import is_async

_Choices = defaultdict[AnyProvider, deque[Any]]
_CHOICES: ContextVar[_Choices | None] = ContextVar("agentroster.choices", default=None)


async def call_prepared(provider: AnyProvider, call: Arguments, build: Build) -> Any:
    """Call `provider` once the components that it needs are ready. What it returns is not awaited."""
    choices: _Choices = defaultdict(deque)
    await _prepare(provider, call, build, choices)
    token = _CHOICES.set(choices)
    try:
        return await call_provider(provider, call, build)
    finally:
        choices.clear()  # for the tasks that have copied this context
        _CHOICES.reset(token)


async def call_provider(provider: AnyProvider, call: Arguments, build: Build) -> Any:
    """What it returns is not awaited. One with async parts stays on the loop, where DI makes futures of them."""
    if get_sync_caller() is None or any(map(_is_async, walk([provider], called))):
        return provider(*call[0], **call[1])
    return await build.call_for_sync_caller(provider, *call[0], **call[1])


def _is_async(provider: AnyProvider) -> bool:
    target = provider.provides if hasattr(provider, "set_provides") else None  # type: ignore[attr-defined]
    if provider.is_async_mode_enabled() or isinstance(provider, providers.Coroutine):
        return True
    if isinstance(provider, providers.Object) or not callable(target) or isinstance(target, providers.Provider):
        return False
    return is_async(target) or hasattr(target, "__aenter__") or inspect.isasyncgenfunction(inspect.unwrap(target))


def takes_components(provider: AnyProvider) -> bool:
    return any(isinstance(p, Ref | Component) and not is_handed_on(p) for p in walk([provider], called))


async def _prepare(provider: AnyProvider, call: Arguments, build: Build, choices: _Choices) -> None:
    app = build.scope.owner
    args, keywords = call
    if provider.last_overriding is not None:
        await _prepare(provider.last_overriding, call, build, choices)
    elif isinstance(provider, Ref):
        if provider.link.leads_to(app) and provider.request.gives == "instance" and not (args or keywords):
            await await_early(build, find(Position(build.scope, build), provider.label))
    elif isinstance(provider, Component):
        if provider.link.leads_to(app) and not (args or keywords):
            await await_early(build, provider.definition(app, build))
    elif isinstance(provider, CACHING) or not takes_components(provider):
        return
    elif isinstance(provider, providers.Selector):
        if chosen := provider.providers.get(await _choose(provider, build, choices)):
            await _prepare(chosen, call, build, choices)
    elif isinstance(provider, providers.Aggregate):
        if chosen := provider.providers.get(args[0] if args else keywords.get("factory_name")):
            await _prepare(chosen, (args[1:], keywords), build, choices)
    else:
        for other, its_keywords in _calls(provider, keywords):
            await _prepare(other, ((), its_keywords), build, choices)


def _calls(provider: AnyProvider, keywords: Mapping[str, Any]) -> Iterator[tuple[AnyProvider, dict[str, Any]]]:
    """The providers that `provider` calls when it is given `keywords`, each with those that are passed on to it."""
    others = list(called(provider))
    if isinstance(provider, providers.Factory | providers.Callable):
        plain, passed_on = split_keywords(keywords, provider.kwargs)
        for name, injected in provider.kwargs.items():
            places = [place for place, other in enumerate(others) if other is injected]
            if places and (name in plain or name in passed_on):
                del others[places[-1]]
                if name not in plain:
                    yield injected, passed_on[name]
    for other in others:
        yield other, {}


async def _choose(selector: Any, build: Build, choices: _Choices) -> Any:
    """The selector's next choice. It is not asked again when DI gets to it, since it may then answer otherwise."""
    if option := fixed_option(selector):
        return option()
    if not isinstance(selector.selector, _Replay):
        selector.set_selector(_Replay(selector, selector.selector))
    choose = selector.selector.choose
    if providers.is_provider(choose):
        choice = await call_prepared(choose, ((), {}), build)
    else:
        choice = choose()
    choices[selector].append(choice)
    return choice


class _Replay(providers.Provider[Any]):
    """Takes the place of a selector's function. It gives the choice that `_choose` made, or else calls the function."""

    def __init__(self, selector: AnyProvider, choose: Callable[[], Any]) -> None:
        super().__init__()
        self._selector = selector
        self.choose = choose

    def __deepcopy__(self, memo: Any) -> Any:
        return providers.deepcopy(self.choose, memo)

    def __repr__(self) -> str:
        return repr(self.choose)

    @property
    def related(self) -> Iterator[AnyProvider]:
        if isinstance(self.choose, providers.Provider):
            yield self.choose

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        choices = _CHOICES.get()
        if choices and choices.get(self._selector):
            return choices[self._selector].popleft()
        return self.choose()
