"""The container's `registry` and `run_config` providers."""

from __future__ import annotations

import threading
from typing import Any

from dependency_injector import providers

from agentroster._app.app import App
from agentroster._container.watch import Watch, nested, outermost
from agentroster._names.model_rules import refuse_label_clash
from agentroster._providers.graph import Handle, declared, walk
from agentroster._providers.link import UNBOUND, FollowsScope
from agentroster._providers.private import CustomProvider
from agentroster._providers.refs import Anchor
from agentroster._providers.versions import provider_in, with_provider_copied
from agentroster._registry.registry import Registry
from agentroster._scopes.scope import AppScope
from agentroster._system.di_changes import root_of
from agentroster._values.config import RunConfig
from agentroster._values.ids import KINDS
from agentroster.errors import InvalidDefinition


class NoTenants(providers.Object[Any]):
    """The default of `tenants`."""


class NoOptions(providers.Dict):
    """The default of `registry_options`."""


class RunConfigProvider(CustomProvider[RunConfig], FollowsScope):
    """The container's `run_config`, which provides `registry.config`."""

    label = "run_config"

    def __init__(self) -> None:
        super().__init__()
        self.disable_async_mode()
        self.link = UNBOUND

    def __deepcopy__(self, memo: Any) -> RunConfigProvider:
        copied = memo[id(self)] = RunConfigProvider()
        copied.link = providers.deepcopy(self.link, memo)
        self.copy_overrides_to(copied, memo)
        return copied

    def provide(self, args: Any, kwargs: Any) -> RunConfig:
        config: RunConfig = self.link.app(self.label).registry.config
        return config


class RegistryProvider(Handle):
    """Makes the container's one registry on first use, when the app has loaded its configuration.

    It is bound to one container instance, once. The registry is made under the lock, and other threads see it only when
    all its components are defined. The thread that is making it may come back here through a ref, and is given
    `_making`. If making it fails, the next call starts again. A copy that no container has bound gives the registry
    that its link leads to.
    """

    def __init__(self) -> None:
        super().__init__()
        self.link = UNBOUND
        self._container: Any = None
        self._registry: Registry | None = None
        self._lock = threading.RLock()
        self._making: Registry | None = None
        self._tenants_from: object = None

    def __deepcopy__(self, memo: Any) -> RegistryProvider:
        copied = memo[id(self)] = RegistryProvider()
        copied.link = providers.deepcopy(self.link, memo)
        return copied

    def __call__(self) -> Registry:  # type: ignore[override]
        if self._registry is None:
            if self._container is None:
                return self.link.app("registry").registry  # type: ignore[no-any-return]
            self._make()
        return self._registry or self._making  # type: ignore[return-value]

    def override(self, provider: Any) -> Any:
        raise InvalidDefinition("a container's registry keeps its identity. Override its components instead")

    def bind(self, container: Any) -> None:
        """Connect the container's providers to this registry."""
        if self._container is None:
            self._container, self._watch = container, Watch(container, self.link, self._changed)
            self.notice_changes = self._watch.look
            container._registry_hooks.bind(container, self._app_if_made)
            self.connect()

    def outdate(self) -> None:
        """Have the next run check the container."""
        if self._container is not None:
            self._watch.outdate()

    def connect(self) -> None:
        """Make the container's refs look in this registry."""
        if self._container is not None:
            self.link.connect = lambda: (self._registry or self())._app

    def check(self) -> None:
        """Connect the copied refs that belong to no registry to this one, and raise if a singleton is captive."""
        top = outermost(self._container)
        inside = [c.providers.get("registry") for _, c in nested(top)]
        registries = [provider for provider in inside if isinstance(provider, RegistryProvider)]
        links = [provider.link for provider in registries]
        for provider in walk((top if len(registries) == 1 else self._container).providers.values(), declared):
            if not isinstance(provider, FollowsScope | Anchor):
                continue
            if not provider.link.connect and provider.link not in (UNBOUND, *links):
                provider.link = self.link
        self._watch.check()

    def _app_if_made(self) -> AppScope | None:
        return self._registry._app if self._registry else None

    def _make(self) -> None:
        with self._lock:
            if self._registry or self._making:  # defining a component can lead back here
                return
            container = self._container
            try:
                self._making = registry = Registry._hosted_by(self, container.registry_options())
                app = registry._app
                for view in KINDS:
                    for id, source in getattr(container, view).sources().items():
                        app.own().put(app.define(id, source, app))
                refuse_label_clash([app.own()])
                for view in KINDS:
                    getattr(container, view).open_overrides()
                self._follow_tenants(app)
                self._registry = registry
            finally:
                self._making = None

    def _changed(self) -> None:
        self._follow_tenants(self()._app)
        self.check()

    def _follow_tenants(self, app: App) -> None:
        tenants = self._container.tenants
        source = tenants.last_overriding or tenants
        if source is not self._tenants_from:
            self._tenants_from = source
            app.tenants.use(None if isinstance(source, NoTenants) else tenants)

    def adopt(self, source: Any) -> Any:
        """The source with this instance's providers in place of the class's, such as `App.db`, if it names any."""
        if (
            not providers.is_provider(provider_in(source)) or self._making
        ):  # the container's own are its instance's already
            return source
        memo = {
            id(provider): self._container.providers[name]
            for cls in self._container.declarative_parent.__mro__
            for name, provider in getattr(cls, "cls_providers", {}).items()
            if name in self._container.providers
        }
        found = walk([provider_in(source)], declared)
        reached = (root_of(p) if isinstance(p, providers.ConfigurationOption) else p for p in found)
        if not any(id(provider) in memo for provider in reached):
            return source
        return with_provider_copied(source, {**memo, id(UNBOUND): UNBOUND})
