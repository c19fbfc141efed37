"""For a command or a test kit, which looks into a registry that is not serving anyone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

from dependency_injector import containers

from agentroster._container.provider import RegistryProvider
from agentroster._container.watch import nested
from agentroster._registry.registry import Registry
from agentroster._values.ids import ComponentId
from agentroster.events.bus import Tap
from agentroster.events.envelope import RegistryEvent
from agentroster.events.filters import EventFilter


def registry_in(container: containers.Container) -> Registry | None:
    """The container's own registry, or else that of the one container inside it that has one."""
    inside = [each for _, each in nested(container) if isinstance(each.providers.get("registry"), RegistryProvider)]
    if inside and (len(inside) == 1 or "registry" in container.providers):
        found: Registry = inside[0].registry()
        return found
    return None


def unlock(registry: Registry) -> None:
    """Undo `registry.lock()`, to try out further components in a copy of the app."""
    registry._app.locked = False


async def pin_tenant(registry: Registry, tenant: str) -> Registry:
    """A registry that shows what the tenant sees, without a run. From now on `registry` has no other tenant."""
    await registry._app.tenants.pin(tenant)
    return registry._app.bind(registry._app.tenants.peek(tenant))  # type: ignore[no-any-return]


def follow_aliases(registry: Registry, id: ComponentId) -> list[ComponentId]:
    """The id, and each that the app's aliases lead to from it. It works in a closed registry too."""
    return registry._app.last_table().follow(id)


def tap_events(
    registry: Registry, receive: Callable[[RegistryEvent], None], filter: EventFilter | None, *, content: bool
) -> Callable[[], None]:
    """`receive` gets every tenant's events, until the function that this returns is called. It is no component."""
    bus, tap = registry._app.reporter.bus, Tap("the recorder", receive, filter, content=content)
    bus.attach(tap)
    return lambda: bus.detach(tap)


@contextmanager
def use_ids_and_clock(registry: Registry, new_id: Callable[[], str], now: Callable[[], datetime]) -> Iterator[None]:
    """Within the block, runs and events take their ids and times from these."""
    app, bus = registry._app, registry._app.reporter.bus
    before = app.new_id, bus.now
    app.new_id, bus.now = new_id, now
    try:
        yield
    finally:
        app.new_id, bus.now = before
