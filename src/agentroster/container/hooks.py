"""Providers through which DI's `reset_singletons()` and `shutdown_resources()` reach cached components.

DI finds singletons and resources by traversing the graph, so these work from an outer container too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from dependency_injector import providers

from agentroster.scopes.app import AppScope
from agentroster.scopes.teardown import Teardown, report


class ResetHook(providers.BaseSingleton[None]):
    def __init__(self, app: Callable[[], AppScope | None]) -> None:
        super().__init__()
        self._app = app

    def reset(self) -> Any:
        if app := self._app():
            app.reaper.sweep(lambda build: True)


class ShutdownHook(providers.Resource[None]):
    def __init__(self, app: Callable[[], AppScope | None]) -> None:
        super().__init__()
        self._app = app
        self.resources: list[providers.Provider[Any]] = []

    @property
    def related(self) -> Iterator[providers.Provider[Any]]:
        return iter(self.resources)  # DI shuts a resource down before those that it is related to

    @property
    def initialized(self) -> bool:
        return (app := self._app()) is not None and app.reaper.holds_instances()

    def init(self) -> None:
        pass

    def is_async_mode_enabled(self) -> bool:
        return (app := self._app()) is not None and app.reaper.needs_loop()

    def shutdown(self) -> Any:
        if (app := self._app()) is None:
            return None
        batch = app.reaper.everything(for_good=False)
        if batch.needs_loop:
            return _close(batch)
        return report(batch.run())


async def _close(batch: Teardown) -> None:
    report(await batch.arun())
