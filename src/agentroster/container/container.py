"""`RegistryContainer`: a declarative container that has a registry."""

from __future__ import annotations

from typing import Any

from dependency_injector import containers, providers

from agentroster.components.ids import KINDS
from agentroster.components.settings import did_you_mean
from agentroster.container.components import Components
from agentroster.container.provider import NoTenants, RegistryProvider, RunConfigProvider
from agentroster.container.watch import nested, outermost
from agentroster.errors import InvalidDefinition
from agentroster.providers.define import check_source


class _Instance(containers.DynamicContainer):
    """What a `RegistryContainer` makes. A nested one is copied, not constructed, so the hooks are here."""

    def override_providers(self, **overriding_providers: Any) -> Any:
        # DI calls this once every provider is in place: on a new container, and on each that is nested in one.
        inside = [(container, container.providers.get("registry")) for _, container in nested(outermost(self))]
        for container, registry in inside:
            if isinstance(registry, RegistryProvider):
                registry.bind(container)
        context: Any = super().override_providers(**_declared(overriding_providers))
        self.providers["registry"].check()  # type: ignore[attr-defined]
        return context

    def override(self, overriding: Any) -> None:
        if overriding is self:
            return super().override(overriding)
        self.overridden += (overriding,)
        if isinstance(registry := overriding.providers.get("registry"), RegistryProvider):
            # Its components will be built here, so its refs must look here.
            registry.link.connect = self.providers["registry"].link.connect  # type: ignore[attr-defined]
        known = {name: provider for name, provider in overriding.providers.items() if name in self.providers}
        self.override_providers(**known)
        return None


def _declared(overriding: dict[str, Any]) -> dict[str, Any]:
    """Without what another `RegistryContainer` has only because it is one."""
    inherited = (RegistryProvider, RunConfigProvider, NoTenants)
    return {name: provider for name, provider in overriding.items() if not isinstance(provider, inherited)}


class RegistryContainer(containers.DeclarativeContainer):
    """Subclass this in place of `DeclarativeContainer`, and redeclare the kinds that the app uses."""

    instance_type = _Instance

    agents = Components()
    graphs = Components()
    models = Components()
    tools = Components()
    stores = Components()
    middleware = Components()
    listeners = Components()
    credentials = Components()

    tenants: providers.Provider[Any] = NoTenants()
    """Provides a mapping, or a sync or async function, from an id to a `Tenant`."""
    registry_options: providers.Provider[Any] = providers.Dict()
    """Provides the other keywords of `Registry`. It is read once, when the registry is first used."""
    run_config = RunConfigProvider()
    registry = RegistryProvider()

    def __init_subclass__(cls) -> None:
        for name, declared in vars(cls).items():
            if name in ("registry", "run_config", *KINDS) and not isinstance(
                declared, type(vars(RegistryContainer)[name])
            ):
                fix = f"Declare it as {name} = Components(...)" if name in KINDS else "Give yours another name"
                raise InvalidDefinition(f"{cls.__name__}.{name} is part of every RegistryContainer. {fix}")
            if isinstance(declared, Components) and name not in KINDS:
                raise InvalidDefinition(f"{cls.__name__}.{name} is no kind.{did_you_mean(name, KINDS)}")
        if "tenants" in vars(cls) and not providers.is_provider(cls.tenants):
            raise InvalidDefinition(f"{cls.__name__}.tenants must be a provider, such as providers.Object(...)")
        for name, kind in KINDS.items():
            bases = [vars(base)[name] for base in cls.__mro__[1:] if isinstance(vars(base).get(name), Components)]
            if name not in vars(cls):
                if all(bases[0].stands_for(base) for base in bases[1:]):
                    cls.providers[name] = bases[0]  # DI would take the last base's, and Python the first's
                    continue
                setattr(cls, name, Components())  # several bases declare it, so it needs merging too
            components = vars(cls)[name]
            components.kind = kind
            components.inherit(bases)
            for id, source in components.sources().items():
                check_source(id, source)
        for name in ("tenants", "registry_options"):
            declared = (vars(base)[name] for base in cls.__mro__ if name in vars(base))
            cls.providers[name] = next(declared)
