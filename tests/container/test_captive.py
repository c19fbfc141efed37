import asyncio
import contextvars
import sys
from dataclasses import dataclass

import pytest
from dependency_injector import containers, providers
from dependency_injector.wiring import Provide, inject

from agentroster import Component, Components, Ref, RegistryContainer, Tenant
from agentroster.errors import CaptiveDependency, ScopeError

HOLDERS = [
    providers.Singleton,
    providers.ThreadSafeSingleton,
    providers.ThreadLocalSingleton,
    providers.ContextLocalSingleton,
    providers.Resource,
]


@dataclass
class Box:
    content: object = None


class App(RegistryContainer):
    config = providers.Configuration()
    credentials = Components(key="app")
    client = providers.Factory(Box, credentials["key"])
    unnamed = Component(providers.Factory(Box), lifetime="tenant")
    tenants = providers.Object({name: Tenant(credentials={"key": name}) for name in ("acme", "globex")})


def with_providers(**body):
    return type(App)("Mine", (App,), body)


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    "reach",
    [
        App.credentials["key"],
        Ref("credential:key"),
        App.run_config.provided.tenant,
        App.unnamed,
        providers.List(providers.Dict(a=App.client)),
    ],
)
def test_a_singleton_that_reaches_a_component_is_refused_when_the_container_is_made(holder, reach):
    with pytest.raises(CaptiveDependency):
        with_providers(desk=holder(Box, reach))()


def test_the_message_gives_the_path_and_the_fix_and_the_fix_works():
    with pytest.raises(CaptiveDependency, match=r'desk -> client -> credential:key.*Component\(.*lifetime="app"'):
        with_providers(desk=providers.Singleton(Box, App.client))()
    app = with_providers(desk=Component(providers.Factory(Box, App.client), lifetime="app"))()
    for tenant in ("acme", "globex"):
        with app.registry().run(tenant=tenant):
            assert app.desk() is app.desk()
            assert app.desk().content.content == tenant


def test_a_singleton_in_an_outer_or_sibling_container_is_refused():
    class Services(containers.DeclarativeContainer):
        client = providers.Dependency()
        desk = providers.Singleton(Box, client)

    class Outer(containers.DeclarativeContainer):
        ai = providers.Container(App)
        desk = providers.Singleton(Box, ai.client)

    class Siblings(containers.DeclarativeContainer):
        ai = providers.Container(App)
        services = providers.Container(Services, client=ai.client)

    with pytest.raises(CaptiveDependency, match=r"desk -> ai\.client"):
        Outer()
    with pytest.raises(CaptiveDependency):
        siblings = Siblings()
        with siblings.ai.registry().run(tenant="acme"):
            siblings.services.desk()
    for pick in (lambda app: app.client, lambda app: app.credentials["key"]):
        app = App()
        with pytest.raises(CaptiveDependency):
            separate = Services(client=pick(app))
            with app.registry().run(tenant="acme"):
                separate.desk()


@pytest.mark.parametrize("inside_the_run", [False, True])
@pytest.mark.parametrize("how", ["new singleton", "new link", "new attribute"])
def test_what_is_added_later_is_refused_before_the_first_instance(how, inside_the_run):
    app = with_providers(part=(part := providers.Object(1)), desk=providers.Singleton(Box, part))()

    def add():
        if how == "new link":
            app.part.override(app.credentials["key"])
        elif how == "new singleton":
            app.desk.override(providers.Singleton(Box, app.credentials["key"]))
        else:
            app.desk = providers.Singleton(Box, app.credentials["key"])

    with pytest.raises(CaptiveDependency):
        inside_the_run or add()
        with app.registry().run(tenant="acme"):
            inside_the_run and add()
            app.desk()


def test_a_singleton_as_a_registered_source_is_refused(registry):
    with pytest.raises(CaptiveDependency):
        registry.stores.register("x", providers.Singleton(Box, Ref("credential:key")))


def test_an_option_chosen_by_the_tenant_is_refused_since_di_caches_it():
    config = providers.Configuration()
    with pytest.raises(CaptiveDependency):
        with_providers(config=config, region=providers.Factory(Box, config.regions[App.run_config.provided.tenant]))()


@pytest.mark.parametrize(
    ("held", "use"),
    [
        (App.registry, lambda registry: registry.credentials["key"]),
        (App.credentials, lambda view: view["key"]),
        (App.credentials["key"].provider, lambda provider: provider()),
        (App.client.provider, lambda provider: provider().content),
    ],
)
def test_a_singleton_may_hold_a_way_to_look_things_up(held, use):
    app = with_providers(desk=providers.Singleton(Box, held))()
    for tenant in ("acme", "globex"):
        with app.registry().run(tenant=tenant):
            assert use(app.desk().content) == tenant


@inject
def injected(registry, key=Provide[App.credentials["key"]]):
    return key


def in_a_child_run(registry):
    with registry.run():
        return registry.credentials["key"]


def generator(registry):
    yield registry.credentials["key"]


CONSTRUCTORS = [
    lambda registry: registry.credentials["key"],
    lambda registry: registry.credentials.list(),
    lambda registry: registry.config,
    in_a_child_run,
    injected,
]


@pytest.mark.parametrize(
    "desk",
    [
        *(holder(fn, App.registry) for holder in HOLDERS for fn in CONSTRUCTORS),
        providers.Resource(generator, App.registry),
        providers.Singleton(Box, providers.Factory(CONSTRUCTORS[0], App.registry)),
        providers.Singleton(Box, App.registry.provided.credentials.get.call("key")),
        providers.Singleton(Box).add_attributes(key=App.credentials.provided["key"]),
    ],
)
def test_a_lookup_while_a_singleton_is_built_raises(desk):
    app = with_providers(desk=desk)()
    app.wire(modules=[sys.modules[__name__]])
    app.reset_override()
    try:
        with app.registry().run(tenant="acme"), pytest.raises(CaptiveDependency, match="desk is built once"):
            app.desk()
    finally:
        app.unwire()


def test_a_singleton_with_a_provided_type_is_guarded_too():
    class Desk:
        def __init__(self, registry, looks):
            self.key = looks and registry.credentials["key"]

    class DeskSingleton(providers.Singleton):
        provided_type = Desk

    app = with_providers(desk=DeskSingleton(Desk, App.registry))()
    with app.registry().run(tenant="acme"):
        with pytest.raises(CaptiveDependency):
            app.desk(looks=True)
        assert type(app.desk(looks=False)) is Desk


async def coroutine(registry):
    await asyncio.sleep(0)
    return registry.credentials["key"]


async def async_generator(registry):
    yield await coroutine(registry)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    "desk",
    [
        providers.Singleton(coroutine, App.registry),
        providers.Singleton(Box, providers.Coroutine(coroutine, App.registry)),
        providers.Resource(coroutine, App.registry),
        providers.Resource(async_generator, App.registry),
    ],
)
async def test_a_lookup_while_an_async_singleton_is_built_raises(desk):
    app = with_providers(desk=desk)()
    async with app.registry().run(tenant="acme"):
        with pytest.raises(CaptiveDependency):
            await app.desk()


def test_a_singleton_may_look_up_through_root():
    app = with_providers(desk=providers.Singleton(lambda registry: registry.root.credentials["key"], App.registry))()
    with app.registry().run(tenant="acme"):
        assert app.desk() == "app"


def test_a_task_that_a_singleton_starts_does_not_keep_the_request():
    app = with_providers(desk=providers.Singleton(contextvars.copy_context))()
    with app.registry().run(tenant="acme"), pytest.raises(ScopeError, match="outside any run"):
        app.desk().run(app.run_config)


def test_guarded_singletons_and_resources_work_as_before(ledger):
    pool = providers.Resource(ledger.sync("pool"), size=providers.Factory(int, "3"))
    desk = providers.Singleton(dict, pool=pool, box=providers.Factory(Box))
    app = with_providers(pool=pool, desk=desk)()
    assert app.desk(box__content=1) is app.desk()
    assert app.desk() == {"pool": {"name": "pool", "size": 3}, "box": Box(1)}
    assert app.desk.overridden == ()
    app.shutdown_resources()
    assert ledger.closed == ["pool"]
