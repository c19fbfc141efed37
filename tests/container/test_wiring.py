import sys

import pytest
from dependency_injector import containers, providers
from dependency_injector.wiring import Provide, Provider, inject

from agentroster import Components, Ref, RegistryContainer, Tenant
from agentroster.errors import ComponentNotFound


async def connect(key):
    return f"connected with {key}"


class App(RegistryContainer):
    credentials = Components(key="app")
    stores = Components(crm=providers.Factory(connect, credentials["key"]))
    tenants = providers.Object({"acme": Tenant(credentials={"key": "acme"})})


class Sub(App):
    credentials = Components(more="more")


class Outer(containers.DeclarativeContainer):
    ai = providers.Container(App)


@inject
def keys(
    plain=Provide[App.credentials["key"]],
    bare=Provide[Ref("credential:key")],
    chained=Provide[App.credentials["key"].provided.lower.call()],
    delegated=Provide[App.credentials["key"].provider],
    provider=Provider[App.credentials["key"]],
    view=Provide[App.credentials],
    registry=Provide[App.registry],
    config=Provide[App.run_config],
):
    return {plain, bare, chained, delegated(), provider(), view["key"], registry.credentials["key"], config.tenant}


@inject
def nested_key(key=Provide[Outer.ai.credentials["key"]]):
    return key


@inject
def typo(tool=Provide[App.tools["typo"]]): ...


@inject
async def crm(client=Provide[App.stores.aget("crm")]):
    return client


@pytest.fixture
def wire():
    wired = []

    def wire(container):
        container.wire(modules=[sys.modules[__name__]])
        wired.append(container)
        return container

    yield wire
    for container in wired:
        container.unwire()


@pytest.mark.parametrize("cls", [App, Sub])
def test_every_form_of_marker_follows_the_scope_also_for_a_subclass(wire, cls):
    with wire(cls()).registry().run(tenant="acme"):
        assert keys() == {"acme"}


def test_a_nested_container_wires(wire):
    with wire(Outer()).ai.registry().run(tenant="acme"):
        assert nested_key() == "acme"


def test_an_unrelated_container_does_not_take_over_the_markers(wire):
    class Other(RegistryContainer):
        credentials = Components(key="other")

    @inject
    def key(key=Provide[App.credentials["key"]]):
        return key

    app = wire(App())
    wire(Other())
    with app.registry().run(tenant="acme"):
        assert key() == "acme"


def test_a_typo_raises_and_injects_no_marker(wire):
    with wire(App()).registry().run(tenant="acme"), pytest.raises(ComponentNotFound, match="typo"):
        typo()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("fake", ["fake", providers.Factory(str, "fake")])
async def test_a_sync_fake_replaces_an_async_component_and_the_real_one_works_afterwards(wire, fake):
    registry = wire(App()).registry()
    async with registry.run(tenant="acme"):
        for _ in range(2):
            with registry.override(stores={"crm": fake}):
                assert await crm() == await registry.stores.aget("crm") == "fake"
            assert await crm() == await registry.stores.aget("crm") == "connected with acme"
