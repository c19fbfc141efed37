"""What the pytest plugin's fixtures do. `pytest_agentroster` imports this only when a test uses one."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Unpack

from agentroster import Registry
from agentroster._values.settings import OverrideOptions


class Overrides(ExitStack):
    """The `override` fixture.

    Its overrides are registry-wide, because a fixture, its test and a `TestClient` each have a context of their own.
    """

    def __init__(self, registry: Registry) -> None:
        super().__init__()
        self._registry = registry

    def __call__(self, *, create: bool = False, **options: Unpack[OverrideOptions]) -> None:
        self.enter_context(self._registry.override(everywhere=True, create=create, **options))


class Losses:
    """Notices events that did not arrive. In production they stop nothing, so a test would not see them."""

    def __init__(self, registry: object) -> None:
        if not isinstance(registry, Registry):
            raise TypeError(f"the `registry` fixture must give a Registry, not a {type(registry).__name__}")
        self._events = registry.root.events
        self._counted = self._events.failures, self._events.dropped

    def since_last_asked(self) -> str | None:
        now = self._events.failures, self._events.dropped
        failures, dropped = (new - old for new, old in zip(now, self._counted, strict=True))
        self._counted = now
        if failures or dropped:
            return f"listener failures: {failures}, dropped events: {dropped}. The captured log says where they failed"
        return None
