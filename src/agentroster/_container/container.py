"""`RegistryContainer`: a declarative container that has a registry."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dependency_injector import containers, errors, providers

from agentroster._container.components import Components
from agentroster._container.hooks import Hooks
from agentroster._container.provider import NoOptions, NoTenants, RegistryProvider, RunConfigProvider
from agentroster._container.watch import nested, outermost
from agentroster._providers.define import check_source
from agentroster._providers.graph import declared, walk
from agentroster._providers.refs import Ref
from agentroster._values.ids import KINDS, ComponentId
from agentroster._values.settings import did_you_mean
from agentroster.errors import InvalidDefinition

if TYPE_CHECKING:
    _DeclarativeMeta = type  # DI's stubs leave the metaclass out
else:
    _DeclarativeMeta = type(containers.DeclarativeContainer)

_DEFAULTS = {"tenants": NoTenants, "registry_options": NoOptions}
_FIXED = ("registry", "run_config", "_registry_hooks")
_BUILT_IN = frozenset({*KINDS, *_DEFAULTS, *_FIXED})
"""The names that every `RegistryContainer` has. `provider_type` does not apply to them."""


class _Instance(containers.DynamicContainer):
    """What calling a `RegistryContainer` class returns.

    Its `registry` provider is bound to it before any override applies. DI constructs an outermost container but copies
    a nested one, so both `override_providers` and `__deepcopy__` bind. When it overrides another container, the
    providers that it has only by default are left out, and its refs look in the other's registry until the override is
    undone.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _BUILT_IN and providers.is_provider(value):
            self.providers[name] = vars(self)[name] = value
            if isinstance(value, providers.Dependency):
                value.assign_parent(self)
        else:
            super().__setattr__(name, value)
        self._tell_registry()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._tell_registry()

    def _tell_registry(self) -> None:
        """A provider has come or gone, or the container has been given a parent."""
        if isinstance(registry := vars(self).get("registry"), RegistryProvider):
            registry.outdate()

    def __deepcopy__(self, memo: Any) -> Any:
        copied = super().__deepcopy__(memo)
        _bind(copied)
        return copied

    def override_providers(self, **overriding_providers: Any) -> Any:
        # DI calls this once every provider is in place: on a new container, and on each that is nested in one.
        for _, container in nested(outermost(self)):
            _bind(container)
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

    def reset_last_overriding(self) -> None:
        overriding = _pop_overriding(self)
        _reconnect(overriding)
        _reset_last(self.providers, overriding.providers)

    def reset_override(self) -> None:
        for overriding in self.overridden:
            _reconnect(overriding)
        super().reset_override()


def _bind(container: Any) -> None:
    if isinstance(registry := container.providers.get("registry"), RegistryProvider):
        registry.bind(container)


def _reconnect(container: Any) -> None:
    if isinstance(registry := container.providers.get("registry"), RegistryProvider):
        registry.connect()


def _is_default(provider: Any) -> bool:
    """Whether a `RegistryContainer` has this provider only because it is one."""
    if isinstance(provider, Components):
        return not provider.names
    return isinstance(provider, RegistryProvider | RunConfigProvider | Hooks | NoTenants | NoOptions)


def _declared(overriding: Mapping[str, Any]) -> dict[str, Any]:
    return {name: provider for name, provider in overriding.items() if not _is_default(provider)}


def _pop_overriding(container: Any) -> Any:
    if not container.overridden:
        raise errors.Error(f"Container {container} is not overridden")
    *others, last = container.overridden
    container.overridden = tuple(others)
    return last


def _reset_last(own: Mapping[str, Any], overriding: Mapping[str, Any]) -> None:
    """Undo one container's overrides. DI's own method expects every provider to be overridden, and ours may not be."""
    for name in _BUILT_IN & _declared(overriding).keys():
        own[name].reset_last_overriding()
    for name, provider in own.items():
        if name not in _BUILT_IN and not isinstance(provider, providers.Self):
            provider.reset_last_overriding()


class _Meta(_DeclarativeMeta):
    """Applies `provider_type` to the app's own providers only."""

    def __new__(mcs, name: str, bases: tuple[type, ...], attributes: dict[str, Any]) -> Any:
        cls: Any = super().__new__(mcs, name, bases, {**attributes, "provider_type": providers.Provider})
        if "provider_type" in attributes:
            cls.provider_type = attributes["provider_type"]
        else:
            del cls.provider_type
        for attribute, provider in cls.providers.items():
            if attribute not in _BUILT_IN and not isinstance(provider, (cls.provider_type, providers.Self)):
                raise errors.Error(f"{cls} can contain only {cls.provider_type} instances")
        return cls

    def __setattr__(cls: Any, name: str, value: Any) -> None:
        if name in _BUILT_IN and providers.is_provider(value):
            cls.providers[name] = cls.cls_providers[name] = value
            type.__setattr__(cls, name, value)
        else:
            super().__setattr__(name, value)


class RegistryContainer(containers.DeclarativeContainer, metaclass=_Meta):
    """A `DeclarativeContainer` with a registry. Subclass it, and declare the kinds that the app uses.

        class App(RegistryContainer):
            db = providers.Singleton(Database)
            stores = Components(crm=providers.Factory(Crm, db))
            tenants = providers.Object({"acme": Tenant()})

        registry = App().registry()

    Each instance has one `Registry`, which `registry` provides. `run_config` provides the current `RunConfig`.

    A class that uses a kind's name, `registry` or `run_config` for something else raises `InvalidDefinition`. Making an
    instance raises `CaptiveDependency` if a singleton or a resource depends on a component.

    `tenants` provides the first argument of `Registry`, and `registry_options = providers.Dict(...)` its keywords,
    which are read on first use. To nest a container, write `ai = providers.Container(App)`, and use `ai.tools["x"]`.

    dependency-injector's own calls work on an instance `app` as follows:

    - `app.tools["x"].override(fake)`, `app.tools.override({...})`, `App(tools={...})` and `app.override(Other())` are
      overrides for every task. Inside a run they raise `ScopeError`.
    - `app.db.override(fake)` rebuilds the cached components that depend on `db`, and the originals return afterwards.
      `app.tenants.override(...)` applies from the next run.
    - `app.tools["x"](**kwargs)` builds a new instance. `inner__a=1` passes `a=1` to what is injected as `inner`, and a
      keyword whose prefix names no injection goes to the factory.
    - `copy.deepcopy(app)` has the same providers and overrides, and a new registry without what `register` added.
    - `app.reset_singletons()` drops the app's and the tenants' instances, which close when the open runs have ended.
      `app.shutdown_resources()` closes them now, before DI's resources: await it if any is async. Resetting a single
      provider drops no component.
    - `provider_type` restricts your own providers, and not the kinds, `tenants` or `registry_options`.

    The check for singletons covers the outermost container, those nested in it, and those whose `Dependency` providers
    it supplies. Providers that are added or overridden later are checked when the next root run starts. The check wraps
    each singleton's constructor, so `singleton.provides` is no longer your class.
    """

    instance_type = _Instance

    agents = Components()
    graphs = Components()
    models = Components()
    tools = Components()
    prompts = Components()
    stores = Components()
    middleware = Components()
    listeners = Components()
    credentials = Components()

    tenants: providers.Provider[Any] = NoTenants()
    """Provides a mapping, or a sync or async function, from an id to a `Tenant`."""
    registry_options: providers.Provider[Any] = NoOptions()
    """Provides the other keywords of `Registry`. It is read once, when the registry is first used."""
    run_config = RunConfigProvider()
    registry = RegistryProvider()
    _registry_hooks = Hooks()

    def __init_subclass__(cls) -> None:
        _check_body(cls)
        for name in KINDS:
            _inherit_kind(cls, name)
        for name in _DEFAULTS:
            _inherit_setting(cls, name)
        _check_refs(cls)

    @classmethod
    def override(cls, overriding: Any) -> None:
        """Override the providers of this class with those that the class `overriding` declares."""
        if issubclass(cls, overriding):
            return super().override(overriding)
        cls.overridden += (overriding,)
        for name, provider in _declared(overriding.cls_providers).items():
            if name in cls.providers:
                cls.providers[name].override(provider)
        return None

    @classmethod
    def reset_last_overriding(cls) -> None:
        """Undo the last `override`."""
        _reset_last(cls.providers, _pop_overriding(cls).cls_providers)


def _check_body(cls: Any) -> None:
    for name, value in vars(cls).items():
        if name in (*_FIXED, *KINDS) and not isinstance(value, type(vars(RegistryContainer)[name])):
            fix = f"Declare it as {name} = Components(...)" if name in KINDS else "Give yours another name"
            raise InvalidDefinition(f"{cls.__name__}.{name} is part of every RegistryContainer. {fix}")
        if isinstance(value, Components) and name not in KINDS:
            raise InvalidDefinition(f"{cls.__name__}.{name} is no kind.{did_you_mean(name, KINDS)}")
    if "tenants" in vars(cls) and not providers.is_provider(cls.tenants):
        raise InvalidDefinition(f"{cls.__name__}.tenants must be a provider, such as providers.Object(...)")


def _check_refs(cls: Any) -> None:
    """Refuse `tools[key]` with a key of another kind. While the class's body ran, `tools` did not know its kind."""
    for provider in walk(cls.cls_providers.values(), declared):
        if isinstance(provider, Ref) and provider.anchor.kind:
            ComponentId(provider.request.name, provider.anchor.kind)


def _inherit_kind(cls: Any, name: str) -> None:
    """Give the class the `Components` of one kind, merged by name with those of its bases."""
    bases = [vars(base)[name] for base in cls.__mro__[1:] if isinstance(vars(base).get(name), Components)]
    if name not in vars(cls):
        # Those of `RegistryContainer` itself are never shared, or an override on one class would reach all others.
        if len(bases) > 1 and all(bases[0].stands_for(base) for base in bases[1:]):
            cls.providers[name] = bases[0]  # DI would take the last base's, and Python the first's
            return
        setattr(cls, name, Components())
    components = vars(cls)[name]
    components.kind = KINDS[name]
    components.inherit(bases)
    for id, source in components.sources().items():
        check_source(id, source)


def _inherit_setting(cls: Any, name: str) -> None:
    """Give the class the nearest `tenants` or `registry_options` that was declared, or else a default of its own."""
    found = [vars(base)[name] for base in cls.__mro__ if name in vars(base) and base is not RegistryContainer]
    candidates = [provider for provider in found if not _is_default(provider)] or found or [_DEFAULTS[name]()]
    cls.providers[name] = candidates[0]
    type.__setattr__(cls, name, candidates[0])
