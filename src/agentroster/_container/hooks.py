"""Providers through which DI's calls on a whole container reach the components.

DI finds singletons and resources by traversing the graph, so these work from an outer container too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from dependency_injector import providers

from agentroster._container.watch import outermost
from agentroster._providers.closing import StandInResource
from agentroster._providers.graph import AnyProvider, Handle, declared, walk
from agentroster._providers.link import HoldsSources
from agentroster._scopes import reaper
from agentroster._scopes.scope import AppScope
from agentroster._scopes.teardown import Teardown, report
from agentroster._system.loops import block_on, wait_on


class Hooks(Handle):
    """Relates the container to its components' sources, and to the hooks that reset and close their instances.

    No provider depends on this one. So only a traversal of the container finds them, and not that of a service which
    holds the registry, a view or a shared component, as `Closing[...]` and `full_reset()` make.
    """

    def __init__(self) -> None:
        super().__init__()
        self._container: Any = None
        self._app: Callable[[], AppScope | None] = lambda: None

    def bind(self, container: Any, app: Callable[[], AppScope | None]) -> None:
        """`app` gives the app scope once the container's registry has been made."""
        self._container, self._app = container, app

    @property
    def related(self) -> Iterator[AnyProvider]:
        if self._container is None:
            return
        link, resources = self._container.registry.link, []
        for provider in walk(outermost(self._container).providers.values(), declared):
            if isinstance(provider, providers.BaseResource):
                resources.append(provider)
            if isinstance(provider, HoldsSources) and provider.link.connect is link.connect:
                yield from provider.held()
        yield _ResetHook(self._app)
        yield _ShutdownHook(self._app, resources)


class _ResetHook(providers.BaseSingleton[None]):
    """Looks like a singleton to DI, so that `reset_singletons()` drops the app's and the tenants' instances."""

    def __init__(self, app: Callable[[], AppScope | None]) -> None:
        super().__init__()
        self._app = app

    def reset(self) -> Any:
        if app := self._app():
            reaper.retire_all(app)


class _ShutdownHook(StandInResource):
    """Looks like a resource to DI, so that `shutdown_resources()` closes the instances before the real resources."""

    def __init__(self, app: Callable[[], AppScope | None], resources: list[Any]) -> None:
        super().__init__()
        self._app = app
        self._resources = resources

    @property
    def related(self) -> Iterator[AnyProvider]:
        if self.container_is_shutting_down:  # DI shuts a resource down before those that it is related to
            yield from self._resources

    def has_work(self) -> bool:
        return (app := self._app()) is not None and reaper.holds_instances(app)

    def is_async_mode_enabled(self) -> bool:
        return (app := self._app()) is not None and reaper.needs_loop(app)

    def shutdown(self) -> Any:
        if not self.container_is_shutting_down or (app := self._app()) is None:
            return None
        batch = reaper.everything(app, for_good=False)
        if batch.needs_loop:
            return _close(app, batch)
        return report(app, block_on(batch.steps(blocking=True)))


async def _close(app: AppScope, batch: Teardown) -> None:
    report(app, await wait_on(batch.steps(blocking=False)))
