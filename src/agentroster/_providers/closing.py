"""Letting DI's `Closing[...]` find the resources behind a component.

DI collects the resources to close when a module is wired, but what a name means depends on the run. So a ref lists a
stand-in among its related providers, which finds the real resources when the wired function returns.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Generator, Iterable, Iterator
from typing import Any

from dependency_injector import providers

from agentroster._names.layers import Definition
from agentroster._providers.link import Link
from agentroster._scopes.position import locate
from agentroster._scopes.scope import AppScope
from agentroster._values.ids import ComponentId

SHARED_LIFETIMES = ("thread", "user", "tenant", "app")
"""An instance with one of these outlives the request, and so do the resources that it holds."""


class StandInResource(providers.Resource[None]):
    """A resource that holds nothing, and is there to hear DI's calls. Each traversal must be given a new one.

    DI calls `shutdown()` both for `Closing[...]` and for `container.shutdown_resources()`. Only the second reads
    `initialized` first, which is how a stand-in tells the two apart.
    """

    def __init__(self) -> None:
        super().__init__()
        self.container_is_shutting_down = False

    @property
    def initialized(self) -> bool:
        self.container_is_shutting_down = True
        return self.has_work()

    def has_work(self) -> bool:
        """Whether the container's shutdown has to call it."""
        return False

    def init(self) -> None:
        pass


class ResourcesBehind(StandInResource):
    """Stands for the resources that a named component is built on.

    It holds only the id, and finds the resources at each shutdown, in the run that is current then. It stops at a
    component that outlives the run, so that one request never closes what another is using.
    """

    def __init__(self, link: Link, id: ComponentId) -> None:
        super().__init__()
        self.link = link
        self.id = id

    def shutdown(self) -> Any:
        if self.container_is_shutting_down:  # it finds the resources itself, and closes them in order
            return None
        resources = dict.fromkeys(_resources(self.link.app(self.id.label), self.id, set()))
        results = [resource.shutdown() for resource in resources]
        pending = [result for result in results if inspect.isawaitable(result)]
        return _AllOf(pending) if pending else None


def request_definition(app: AppScope, id: ComponentId) -> Definition | None:
    """What `id` means here, if that is built anew for each request."""
    lookup = locate(app, None).untied.last_table().answer(id)
    if lookup.definition is None or lookup.definition.compile is None or lookup.lifetime in SHARED_LIFETIMES:
        return None
    return lookup.definition


def _resources(app: AppScope, id: ComponentId, seen: set[Definition]) -> Iterator[Any]:
    definition = request_definition(app, id)
    if definition is None or definition in seen:
        return
    seen.add(definition)
    recipe: Any = definition.recipe()
    for resource in providers.traverse(recipe.declared, types=[providers.BaseResource]):
        if isinstance(resource, ResourcesBehind):
            owner = resource.link.connect() if resource.link.connect else app
            yield from _resources(owner, resource.id, seen)
        else:
            yield resource
    for dependency in definition.options.get("dependencies", ()):
        yield from _resources(app, dependency, seen)


class _AllOf:
    """Awaits every shutdown, also after one has failed. It is no coroutine, since a sync function never awaits it."""

    def __init__(self, pending: Iterable[Awaitable[Any]]) -> None:
        self._pending = pending

    def __await__(self) -> Generator[Any, None, None]:
        failures = []
        for shutdown in self._pending:
            try:
                yield from shutdown.__await__()
            except Exception as error:
                failures.append(error)
        if failures:
            raise failures[0]
