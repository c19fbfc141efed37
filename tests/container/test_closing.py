"""`Closing[...]` shuts down the resources of the request, and no others."""

import asyncio
import sys
from typing import Annotated

import pytest
from dependency_injector import containers, providers
from dependency_injector.wiring import Closing, Provide, inject
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient

from agentroster import Component, Components, Ref, RegistryContainer, Tenant
from agentroster.integrations.asgi import RegistryMiddleware

on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])
closed = []


def resource(name):
    yield [name]
    closed.append(name)


async def async_resource(name):
    await asyncio.sleep(0)
    yield [name]
    await asyncio.sleep(0)
    closed.append(name)


class App(RegistryContainer):
    pool = providers.Resource(resource, "pool")
    session = providers.Resource(resource, "session")
    async_session = providers.Resource(async_resource, "async session")
    local = providers.ContextLocalResource(async_resource, "local")
    stores = Components(
        session=session,
        repo=providers.Factory(dict, session=session),
        outer=providers.Factory(dict, repo=Ref("store:repo")),
        per_run=Component(providers.Factory(dict, session=session), lifetime="run"),
        declared=Component(providers.Factory(dict), dependencies=["store:repo"]),
        cycle=providers.Factory(dict, session=session, again=Ref("store:cycle").provider),
        crm=Component(providers.Factory(lambda pool: (yield from resource("crm")), pool), lifetime="tenant"),
        inline=providers.Factory(dict, pool=providers.Resource(resource, "inline")),
        async_repo=providers.Factory(dict, session=async_session, other=session),
        local_repo=providers.Factory(dict, session=local),
        local_outer=providers.Factory(dict, repo=Ref("store:local_repo")),
    )
    plain = providers.Factory(dict, session=session)
    service = providers.Factory(dict, repo=stores["outer"])
    unnamed = Component(providers.Factory(dict, repo=stores["repo"]))
    shared = Component(providers.Factory(dict, pool=pool, own=providers.Resource(resource, "own")), lifetime="app")
    holder = providers.Factory(
        dict, session=session, registry=RegistryContainer.registry, view=stores, crm=stores["crm"], shared=shared
    )
    tenants = providers.Object(
        {
            "acme": Tenant(),
            "globex": Tenant(stores={"repo": providers.Factory(dict, own=providers.Resource(resource, "globex's"))}),
        }
    )


class Outer(containers.DeclarativeContainer):
    ai = providers.Container(App)


@pytest.fixture
def wire():
    """Wires the functions that have been decorated so far."""
    closed.clear()
    made = []

    def wire(cls=App):
        made.append(container := cls())
        container.wire(modules=[sys.modules[__name__]])
        return container

    yield wire
    for container in made:
        container.unwire()


@pytest.mark.parametrize(
    "provider",
    [
        App.plain,
        App.stores["session"],
        App.stores["repo"],
        App.stores["outer"],
        App.stores["per_run"],
        App.stores["cycle"],
        App.stores["former"],
        App.stores["outer"].provided["repo"],
        Ref("store:repo"),
        App.service,
        App.unnamed,
    ],
    ids=lambda provider: str(provider)[:30],
)
def test_a_resource_is_closed_behind_a_component_as_behind_a_factory(wire, provider):
    @inject
    def handle(given=Closing[Provide[provider]]):
        assert not closed

    registry = wire().registry()
    registry.stores.alias("former", "repo", reason="renamed")
    with registry.run(tenant="acme"):
        handle()
        assert closed == ["session"]


def test_a_declared_dependency_counts(wire):
    @inject
    def handle(given=Closing[Provide[App.stores["declared"]]], repo=Provide[App.stores["repo"]]): ...

    with wire().registry().run(tenant="acme"):
        handle()
        assert closed == ["session"]


def test_it_closes_what_the_name_means_for_the_tenant_also_after_an_error(wire):
    @inject
    def handle(given=Closing[Provide[Outer.ai.stores["outer"]]]):
        raise KeyError

    outer = wire(Outer)
    outer.ai.session()
    with outer.ai.registry().run(tenant="globex"), pytest.raises(KeyError):
        handle()
    assert closed == ["globex's"]


def test_it_stops_at_the_registry_a_view_and_shared_components(wire):
    @inject
    def handle(given=Closing[Provide[App.holder]]):
        return given["crm"], given["view"]["inline"]

    with wire().registry().run(tenant="acme"):
        assert handle()[0] is handle()[0]
        assert closed == ["session", "session"]


def test_the_container_still_shuts_down_all_of_them_components_first(wire):
    app = wire()
    with app.registry().run(tenant="acme"):
        app.holder()["view"]["inline"]
    app.shutdown_resources()
    assert closed[0] == "crm"
    assert sorted(closed) == ["crm", "inline", "own", "pool", "session"]


def test_a_full_reset_of_a_singleton_that_holds_the_registry_drops_no_component():
    class Holding(App):
        keeper = providers.Singleton(dict, registry=App.registry)

    app = Holding()
    with app.registry().run(tenant="acme"):
        shared = app.shared()
        app.keeper.full_reset()
        assert app.shared() is shared
    app.shutdown_resources()


@pytest.mark.anyio
@on_asyncio
async def test_async_and_sync_resources_are_closed_behind_aget(wire):
    @inject
    async def handle(given=Closing[Provide[App.stores.aget("async_repo")]]):
        return given["session"]

    async with wire().registry().run(tenant="acme"):
        assert await handle() is not await handle()
        assert sorted(closed) == ["async session"] * 2 + ["session"] * 2


@pytest.mark.anyio
@on_asyncio
async def test_concurrent_requests_each_share_and_close_their_own_context_local_resource(wire):
    both = asyncio.Barrier(2)

    @inject
    async def handle(
        repo=Closing[Provide[App.stores.aget("local_repo")]], outer=Provide[App.stores.aget("local_outer")]
    ):
        await both.wait()
        assert repo["session"] is outer["repo"]["session"]
        return repo["session"]

    async def request():
        async with registry.run(tenant="acme"):
            return await handle()

    registry = wire().registry()
    one, other = await asyncio.gather(request(), request())
    assert one is not other
    assert closed == ["local", "local"]


@pytest.mark.parametrize("path", ["/sync", "/async", "/dependency"])
def test_it_works_under_fastapis_depends(wire, path):
    api = FastAPI()

    @api.get("/sync")
    @inject
    def in_thread(repo=Depends(Closing[Provide[App.stores["repo"]]])):
        return repo

    @api.get("/async")
    @inject
    async def on_loop(repo: Annotated[dict, Depends(Closing[Provide[App.stores.aget("repo")]])]):
        return repo

    @inject
    async def dependency(repo: Annotated[dict, Depends(Closing[Provide[App.stores["repo"]]])]):
        yield repo

    @api.get("/dependency")
    async def through(repo: Annotated[dict, Depends(dependency)]):
        return repo

    api.add_middleware(RegistryMiddleware, registry=wire().registry(), tenant=lambda request: request.headers["tenant"])
    with TestClient(api) as client:
        assert client.get(path, headers={"tenant": "acme"}).json() == {"session": ["session"]}
        assert client.get(path, headers={"tenant": "globex"}).json() == {"own": ["globex's"]}
    assert closed == ["session", "globex's"]
