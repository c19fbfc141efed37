"""Walking the graph of DI providers.

`walk` takes one of three kinds of edges. `declared` gives all that the app wrote, overridden or not. `reached` gives
what is in use under the present overrides. `called` leaves out of that the providers which are injected uncalled. None
of them goes past a ref, since what a name means depends on the scope.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dependency_injector import providers

from agentroster._providers.link import FollowsScope, HoldsSources
from agentroster._providers.refs import Anchor, Ref

AnyProvider = providers.Provider[Any]

CACHING = (providers.BaseSingleton, providers.BaseResource)
CONTEXT_LOCAL = (providers.ContextLocalSingleton, providers.ContextLocalResource)


class Handle(providers.Provider[Any]):
    """Marks a provider of something that looks components up only when it is used, such as the registry."""


# Calling one of these calls no other provider, whatever it lists as related.
_LEAVES = (FollowsScope, Anchor, Handle, providers.Object, providers.Container, providers.Self)


def declared(provider: AnyProvider) -> Iterable[AnyProvider]:
    """The providers that the app has put in `provider`: with the sources that it holds, and without our hooks."""
    if isinstance(provider, Handle | Ref):
        return ()
    if isinstance(provider, HoldsSources):
        return [*provider.held(), *provider.related]
    return provider.related


def reached(provider: AnyProvider) -> Iterable[AnyProvider]:
    """The providers that `provider` calls, or hands on to be called."""
    if provider.last_overriding is not None:
        return [provider.last_overriding]
    if isinstance(provider, providers.ConfigurationOption):
        return [segment for segment in provider.get_name_segments() if not isinstance(segment, str | int)]
    return () if isinstance(provider, _LEAVES) else provider.related


def called(provider: AnyProvider) -> Iterable[AnyProvider]:
    """The providers that calling `provider` calls."""
    if isinstance(provider, providers.Delegate) and provider.last_overriding is None:
        return ()
    return [other for other in reached(provider) if not is_handed_on(other)]


def fixed_option(selector: Any) -> providers.ConfigurationOption | None:
    """What a `Selector` chooses by, if that is an option whose name no provider works out."""
    option = selector.selector
    if isinstance(option, providers.ConfigurationOption) and not list(reached(option)):
        return option
    return None


def is_handed_on(provider: AnyProvider) -> bool:
    """Whether it is injected as a provider, for its receiver to call later."""
    return providers.is_delegated(provider) or (isinstance(provider, Ref) and provider.request.gives == "provider")


def walk(roots: Iterable[AnyProvider], edges: Callable[[AnyProvider], Iterable[AnyProvider]]) -> Iterator[AnyProvider]:
    """Each provider once, in the order of declaration."""
    seen: dict[int, AnyProvider] = {}
    stack = list(roots)[::-1]
    while stack:
        provider = stack.pop()
        if id(provider) not in seen:
            seen[id(provider)] = provider
            yield provider
            stack += list(edges(provider))[::-1]
