"""Telling at a glance whether any DI provider may have been overridden, or any setting changed.

DI has no hook for that. But every override and every reset takes the lock `Provider.overriding_lock`, and an option of
a `Configuration` keeps its value until its `reset_cache` is called. Importing this module wraps both, to count them.

The count rises after the change. So whoever reads the count first, and then the providers, misses none.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from dependency_injector.providers import ConfigurationOption, Provider, TypedConfigurationOption


class _CountingLock:
    def __init__(self, lock: Any) -> None:
        self.acquire, self.release = lock.acquire, lock.release
        self.count: float = 0
        """Where changes cannot be counted it is NaN, which differs from every earlier reading."""

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *outcome: object) -> None:
        self.count += 1
        self.release()


DI_CHANGES = _CountingLock(Provider.overriding_lock)  # type: ignore[attr-defined]


def is_setting(source: object) -> bool:
    """Whether calling it gives the same value for as long as the count stays the same."""
    if isinstance(source, TypedConfigurationOption):
        return source.provides in (int, float) and source.last_overriding is None
    return isinstance(source, ConfigurationOption)


_reset_cache = ConfigurationOption.reset_cache  # type: ignore[attr-defined]


@functools.wraps(_reset_cache)
def _counted_reset_cache(self: ConfigurationOption) -> None:
    with DI_CHANGES:
        _reset_cache(self)


try:
    Provider.overriding_lock = DI_CHANGES  # type: ignore[attr-defined]
    ConfigurationOption.reset_cache = _counted_reset_cache  # type: ignore[attr-defined]
except TypeError:  # built without the stable ABI that its wheels use, DI's classes cannot be changed
    DI_CHANGES.count = math.nan
