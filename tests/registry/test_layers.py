import pytest
from dependency_injector import providers

from agentroster import Component, Ref, Registry, Tenant
from agentroster.adapters import LayerHandle, Unnamed


def test_a_layer_is_not_open_while_the_registry_closes():
    registry, seen = Registry(), []
    layer = LayerHandle(registry)

    def session():
        yield
        seen.append(layer.is_open)

    registry.stores.register_factory("session", session, lifetime="app")
    with registry:
        registry.stores.get("session")
        assert layer.is_open
    assert seen == [False]
    with registry:
        assert layer.is_open


@pytest.mark.anyio
async def test_an_unnamed_component_is_the_apps_through_the_root():
    registry = Registry({"acme": Tenant(credentials={"key": "acme"})})
    registry.credentials.register("key", "app")
    unnamed = Unnamed(
        registry, Component(providers.Factory(dict, key=Ref("credential:key")), lifetime="app"), "store:x"
    )
    assert (apps := await unnamed.aget(registry.root)) == {"key": "app"}
    async with registry.run(tenant="acme") as run:
        assert await unnamed.aget(registry.root) is apps
        assert await unnamed.aget(run) is await unnamed.aget(registry)
        assert await unnamed.aget(run) == {"key": "acme"}
