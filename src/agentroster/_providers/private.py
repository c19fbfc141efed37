"""What the library uses of dependency-injector beyond its public API, apart from `_system.di_changes`.

A test names each of these.
"""

from __future__ import annotations

import inspect
from typing import Any, TypeVar

from dependency_injector import providers, wiring

T = TypeVar("T")


class CustomProvider(providers.Provider[T]):
    """A provider that DI can override as it does its own. DI's hooks for that have private names."""

    def provide(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        """The result of a call, while the provider is not overridden."""
        raise NotImplementedError

    def copy_overrides_to(self, copied: providers.Provider[Any], memo: dict[int, Any]) -> None:
        """For `__deepcopy__`: override `copied` with a copy of each provider that overrides this one."""
        self._copy_overridings(copied, memo)

    def _provide(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        return self.provide(args, kwargs)


def provides_as(cls: Any, base: Any) -> bool:
    """Whether `cls` is `base`, or a subclass that leaves the making of the result to it."""
    return issubclass(cls, base) and cls._provide is base._provide


def injections_of(function: Any) -> dict[str, Any] | None:
    """For a function under `@inject`: the providers that it is wired to, in a dict that wiring changes. Else `None`."""
    function = function.__func__ if inspect.ismethod(function) else function
    patched = wiring._patched_registry.get_callable(function) if inspect.isfunction(function) else None
    return None if patched is None else patched.injections
