"""Keeping DI's singletons from capturing one scope's components for everyone.

What a singleton's arguments reach can be read from the graph. What its constructor looks up cannot,
so each singleton is also built behind a barrier that refuses lookups.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any

from dependency_injector import providers

from agentroster._providers.graph import CACHING, AnyProvider, Handle, called, declared, walk
from agentroster._providers.link import FollowsScope
from agentroster._providers.refs import Anchor
from agentroster._scopes.context import CURRENT, Frame, within
from agentroster.errors import CaptiveDependency

_INERT = (*CACHING, Anchor, Handle, providers.Object, providers.Delegate, providers.ConfigurationOption)


def secure(roots: Iterable[AnyProvider], names: Mapping[int, str]) -> None:
    """Guard every singleton that `roots` lead to, and raise if one reaches a component."""
    everything = list(walk(roots, declared))
    for provider in everything:
        if isinstance(provider, CACHING):
            _guard(provider, _name(provider, names))
    cleared: set[int] = set()
    for provider in everything:
        # An option remembers its value too, as in `config.keys[run_config.provided.tenant]`.
        keeps = isinstance(provider, (*CACHING, providers.ConfigurationOption))
        if keeps and provider.last_overriding is None and (path := _path_to_scoped(provider, cleared)):
            steps = [_name(step, names) for step in path if not isinstance(step, _Guard)]
            raise _captive(steps[0], f"reaches {steps[-1]} ({' -> '.join(steps)})")


def _path_to_scoped(start: AnyProvider, cleared: set[int]) -> list[AnyProvider] | None:
    """The calls that lead from `start` to a provider that follows the scope. `cleared` has those that lead to none."""
    paths = [[start]]
    while paths:
        path = paths.pop()
        if isinstance(path[-1], FollowsScope) and path[-1].last_overriding is None:
            return path
        if id(path[-1]) not in cleared:
            cleared.add(id(path[-1]))
            paths += [[*path, provider] for provider in called(path[-1])]
    return None


def _name(provider: Any, names: Mapping[int, str]) -> str:
    if id(provider) in names or isinstance(provider, FollowsScope):
        return names.get(id(provider)) or provider.label
    if isinstance(provider, providers.ConfigurationOption):
        return "a configuration option"
    target = provider.provides if isinstance(provider, (*CACHING, providers.Factory)) else None
    target = target.target if isinstance(target, _Guard) else target
    name = getattr(target, "__name__", None)
    return f"{type(provider).__name__}({name})" if isinstance(name, str) else type(provider).__name__


def _captive(holder: str, offence: str) -> CaptiveDependency:
    return CaptiveDependency(
        f"{holder} is built once, but {offence}, so it would keep the first scope's for everyone. "
        'Declare it as Component(providers.Factory(...), lifetime="app"), which is built again wherever '
        "its components differ. Or let it hold the registry, a view or `.provider`, and look up per call"
    )


class _Barrier(Frame):
    """Sits in the context while one singleton is constructed, and makes a lookup there raise.

    A lookup passes the context's frames from the innermost outward, so it meets this one before the run that is outside
    it. A run that the constructor opens itself is inside, and works. Once it is lifted, the barrier refuses nothing and
    leads nowhere.
    """

    def __init__(self, holder: str) -> None:
        self.outer: Frame | None = CURRENT.get()
        self.holder: str | None = holder

    def passed(self, asked: str | None) -> None:
        if self.holder and asked is not None:
            raise _captive(self.holder, f"asks for {asked} while it is built")

    def lift(self, _: object = None) -> None:
        """Let the tasks that the constructor started go on, cut off from the run that first needed the singleton."""
        self.holder = self.outer = None


class _Guard(providers.Provider[Any]):
    """Takes the place of a singleton's constructor, or of one of its arguments, and calls it behind a barrier.

    Every part of the construction is behind one: the call, the await of its result, and for a resource (`enters`) the
    entering of its context manager. The teardown is not. A guard never wraps a guard, so `secure` may run any number of
    times.
    """

    def __init__(self, target: Any, holder: str, *, enters: bool = False) -> None:
        super().__init__()
        self.target = target
        self._holder = holder
        self._enters = enters

    def __deepcopy__(self, memo: Any) -> Any:
        # Without the guard: each container instance guards its own.
        return providers.deepcopy(self.target, memo) if providers.is_provider(self.target) else self.target

    def __repr__(self) -> str:
        return repr(self.target)

    @property
    def related(self) -> Iterator[AnyProvider]:
        return filter(providers.is_provider, [self.target])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._finish(self._behind_barrier(lambda: self.target(*args, **kwargs)))

    def _behind_barrier(self, step: Callable[[], Any]) -> Any:
        barrier, result = _Barrier(self._holder), None
        try:
            with within(barrier):
                return (result := step())
        finally:
            if asyncio.isfuture(result):  # DI's callbacks are still to run, in this context
                result.add_done_callback(barrier.lift)
            else:
                barrier.lift()

    async def _await_behind_barrier(self, awaitable: Awaitable[Any]) -> Any:
        barrier = _Barrier(self._holder)
        try:
            with within(barrier):
                return await awaitable
        finally:
            barrier.lift()

    def _finish(self, result: Any) -> Any:
        """Guard the part of the construction that DI runs later."""
        if inspect.iscoroutine(result):
            return self._awaited(result)
        if self._enters and hasattr(result, "__enter__") and hasattr(result, "__exit__"):
            return _Entered(self, result)
        if self._enters and hasattr(result, "__aenter__") and hasattr(result, "__aexit__"):
            return _AsyncEntered(self, result)
        return result

    async def _awaited(self, coroutine: Awaitable[Any]) -> Any:
        result = await self._await_behind_barrier(coroutine)
        if self._enters and hasattr(result, "__aenter__"):  # after an await, DI prefers the async protocol
            return _AsyncEntered(self, result)
        return self._finish(result)


class _Entered:
    def __init__(self, guard: _Guard, manager: Any) -> None:
        self._guard, self._manager = guard, manager

    def __enter__(self) -> Any:
        return self._guard._behind_barrier(self._manager.__enter__)

    def __exit__(self, *details: Any) -> Any:
        return self._manager.__exit__(*details)


class _AsyncEntered:
    def __init__(self, guard: _Guard, manager: Any) -> None:
        self._guard, self._manager = guard, manager

    async def __aenter__(self) -> Any:
        return await self._guard._await_behind_barrier(self._manager.__aenter__())

    async def __aexit__(self, *details: Any) -> Any:
        return await self._manager.__aexit__(*details)


def _guard(singleton: Any, holder: str) -> None:
    """Put guards on a singleton's constructor, and on those of its arguments that run the app's code."""

    def guarded(argument: Any) -> Any:
        runs_code = providers.is_provider(argument) and not providers.is_delegated(argument)
        return _Guard(argument, holder) if runs_code and not isinstance(argument, (_Guard, *_INERT)) else argument

    target = singleton.provides
    if target is not None and not isinstance(target, _Guard) and getattr(target, "__guarded__", None) is not True:
        guard = _Guard(target, holder, enters=isinstance(singleton, providers.BaseResource))
        if getattr(singleton, "provided_type", None):  # DI insists on a subclass here
            members = {"__new__": lambda _, *args, **kwargs: guard(*args, **kwargs), "__guarded__": True}
            singleton.set_provides(type(target.__name__, (target,), members))
        else:
            singleton.set_provides(guard)
    singleton.set_args(*map(guarded, singleton.args))
    singleton.set_kwargs(**{name: guarded(value) for name, value in singleton.kwargs.items()})
    if isinstance(singleton, providers.BaseSingleton):
        singleton.set_attributes(**{name: guarded(value) for name, value in singleton.attributes.items()})
