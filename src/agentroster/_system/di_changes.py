"""Telling at a glance whether any DI provider may have been overridden, or any setting changed.

DI has no hook for that. But every override and every reset takes the lock `Provider.overriding_lock`, and an option of
a `Configuration` keeps its value until its `reset_cache` is called. Importing this module wraps both, to count them.

The count rises after the change. So whoever reads the count first, and then the providers, misses none.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from dependency_injector.errors import Error
from dependency_injector.providers import ConfigurationOption, Object, Provider, TypedConfigurationOption

_UNDEFINED = object()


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
        is_plain = source.provides in (int, float) and len(source.args) == 1 and not source.kwargs
        return is_plain and source.last_overriding is None
    return isinstance(source, ConfigurationOption)


def read_setting(setting: Any) -> Any:
    """Call an option, or its `as_int()` or `as_float()`, and get what its `Configuration` has now.

    An option can be left with an old value. DI never resets one that `required()` has made. And a thread that reads an
    option while another changes it may store the old value after the reset.
    """
    if isinstance(setting, TypedConfigurationOption):
        if setting.last_overriding is not None:
            return setting()
        return setting.provides(read_setting(setting.option))  # type: ignore[misc]
    source = root_of(setting)
    while source.last_overriding is not None:
        source = source.last_overriding
    if isinstance(source, ConfigurationOption):  # a section of an outer container's configuration
        read_setting(source)
    elif not isinstance(source, Object):  # the app's own code, which only DI should call
        return setting()
    # A mapping such as `os.environ` gives a new object each time, and then a difference proves nothing.
    if setting() is not (present := _look_up(setting)) and present is _look_up(setting):
        setting.reset_cache()  # which counts, so a change that races with this read is looked at again
    return setting()


def _look_up(option: Any) -> object:
    root: Any = root_of(option)
    try:
        return root.get(option.get_name().removeprefix(f"{root.get_name()}."), option.is_required())
    except Error:
        return _UNDEFINED


def root_of(option: Any) -> Provider[Any]:
    """An option's `Configuration`. DI's stubs offer `option.root`, but that makes a child option named "root"."""
    root: Provider[Any] = option._get_root()
    return root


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
