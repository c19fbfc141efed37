"""What an adapter needs to bring components from elsewhere into a layer, and to keep them up to date."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from agentroster._providers.arguments import check_type
from agentroster._providers.sources import Component
from agentroster._registry.registry import Registry
from agentroster._scopes import reaper
from agentroster._scopes.lookup import aprovide
from agentroster._scopes.position import locate
from agentroster._values.access import covers, denies
from agentroster._values.ids import VIEWS, ComponentId

T = TypeVar("T")


class LayerHandle:
    """The layer that `registry.tools.register` would write to: the app's or a run's. It follows no context."""

    def __init__(self, registry: Registry) -> None:
        check_type("registry", registry, Registry)
        self._scope = registry.tools._own("register")
        self.registry = registry if registry._bound else registry.root
        """The registry that is bound to the layer."""
        self.state: dict[Any, Any] = vars(self.registry).setdefault("_adapter_state", {})
        """Where adapters keep what should last as long as the layer. Use a class or a module's name in the key."""

    @property
    def is_open(self) -> bool:
        """False from the moment that the layer's run, or the registry, starts to close."""
        return not (self._scope.closed or self._scope.closing or self._scope.owner.closing)

    def holds(self, id: ComponentId) -> bool:
        """Whether this very layer has a component under `id`, or an alias leads elsewhere from it."""
        scope = self._scope
        with scope.owner.lock:
            is_alias = any(id in outer.own().aliases for outer in scope.chain())
            return is_alias or scope.own().exact(id.key, id.version) is not None

    def admits(self, id: ComponentId, renamed_from: Sequence[str] = ()) -> bool:
        """Whether the `allow` and `deny` lists here would let `id` through if it were inherited."""
        return self._scope.plain_table().admits(id, renamed_from)

    def may_admit(self, kind: str, namespace: str) -> bool:
        """False if the `allow` and `deny` lists here refuse everything in the namespace."""
        prefix = f"{namespace}/"
        for layer in (scope.own() for scope in self._scope.chain()):
            allowed = layer.allow.get(VIEWS[kind], ("*",))
            is_allowed = covers(allowed, prefix) or any(pattern.startswith(prefix) for pattern in allowed)
            if not is_allowed or denies(layer.deny, kind, [prefix]):
                return False
        return True


class OpenRun:
    """Tells later whether a root run has ended. Those of the same run are equal."""

    def __init__(self, root: Any) -> None:
        self._root = root

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpenRun) and other._root is self._root

    def __hash__(self) -> int:
        return id(self._root)

    @property
    def has_ended(self) -> bool:
        return bool(self._root.closed)

    @property
    def tenant(self) -> str | None:
        """Whose run it is, for counting what it uses. Reading it ties no instance to that tenant."""
        tenant: str | None = self._root.tenant_id
        return tenant


def current_run(registry: Registry) -> OpenRun | None:
    """The root run that the caller is in, if any. Asking is no lookup, so it ties no instance to that run."""
    root = locate(registry._app, registry._bound).untied.root
    return None if root is None else OpenRun(root)


def unbound(registry: Registry) -> Registry:
    """The registry that follows the context, given itself, its `root` or a run."""
    main: Registry = registry._app.registry
    return main


def has_tenants(registry: Registry) -> bool:
    """Whether the registry was given `tenants`."""
    return bool(registry._app.has_tenants)


class Unnamed(Generic[T]):
    """A component under the sharing rule that is in no layer: it shadows nothing, and works in a locked registry."""

    def __init__(self, registry: Registry, source: Component[T], label: str) -> None:
        """`label` is what errors and the factory's descriptor call it, such as `"store:crm"`."""
        self._app = registry._app
        self._component: Component[T] = Component(source)
        self._component.label = label

    async def aget(self, registry: Registry) -> T:
        """The instance for `registry`, which is the one that follows the context, its `root` or a run's."""
        position = locate(self._app, registry._bound, self._component.label)
        instance: T = await aprovide(position, self._component.definition(self._app))
        return instance

    def retire(self) -> None:
        """Close its instances when the runs that are open now have ended. It must not be used afterwards."""
        with self._app.lock:
            for definition in self._component._definitions.values():
                definition.retired = True
        reaper.sweep(self._app)
