import copy
import gc
import sys
import weakref
from typing import Annotated, Optional, Protocol, TypeVar

import pytest
from dependency_injector import providers
from dependency_injector.wiring import Provide, inject
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient

from agentroster import Component, Components, Key, Registry, RegistryContainer, Tenant
from agentroster.errors import CaptiveDependency, DuplicateComponent, InvalidDefinition, InvalidName, TypeMismatch
from agentroster.integrations.asgi import RegistryMiddleware

T = TypeVar("T", covariant=True)


class Crm:
    def __init__(self, token="none"):
        self.token = token


async def connect(token):
    return Crm(token)


TOKEN = Key[str]("credential:token")
CRM = Key[Crm]("store:crm")
REMOTE = Key[Crm]("store:remote")
DOUBLE = Key[object]("tool:double")


class App(RegistryContainer):
    credentials = Components({TOKEN: "app"})
    stores = Components(
        {CRM: Component(providers.Factory(Crm, TOKEN), lifetime="app"), REMOTE: providers.Factory(connect, token=TOKEN)}
    )
    tools = Components(desk=providers.Factory(dict, crm=stores[CRM]))
    tenants = providers.Object({"acme": Tenant(credentials={TOKEN: "acme"}), "globex": Tenant()})


@inject
def endpoint(crm: Annotated[Crm, Depends(Provide[CRM])], token: str = Depends(Provide[TOKEN])):
    return [crm.token, token]


@inject
async def tokens(crm=Provide[CRM], remote=Provide[App.stores.aget(REMOTE)]):
    return crm.token, remote.token


@pytest.fixture
def app():
    app = App()
    app.wire(modules=[sys.modules[__name__]])
    yield app
    app.unwire()


@pytest.mark.anyio
async def test_a_key_gets_what_its_name_gets_in_each_tenant(app):
    registry = app.registry()
    for tenant, token in [("acme", "acme"), ("globex", "app")] * 3:
        async with registry.run(tenant=tenant) as run:
            crm = registry.stores.get("crm")
            assert crm.token == (await registry.aget(REMOTE)).token == token
            assert crm is registry.get(CRM) is run.get(CRM) is registry.stores[CRM] is await run.stores.aget(CRM)
            assert crm is CRM() is registry.get("store:crm", Crm) is registry.get("tool:desk")["crm"]
            assert registry.root.get(CRM).token == "app"


@pytest.mark.anyio
async def test_a_key_serves_wherever_a_view_takes_a_name():
    registry = Registry()
    assert CRM not in registry.stores
    registry.stores.register_factory(CRM, Crm, dependencies=[DOUBLE])
    registry.tools.register(DOUBLE)(lambda number: number * 2)
    assert CRM in registry.stores
    assert registry.stores.describe(CRM).dependencies == ("tool:double",)
    assert registry.resolve(CRM).id == registry.explain(CRM).id == "store:crm"
    assert registry.stores.create(CRM, token="new").token == "new"
    assert await registry.tools.invoke(DOUBLE, {"number": 2}) == 4
    with registry.run(deny={"tools": [DOUBLE]}):
        assert DOUBLE not in registry.tools
    registry.stores.remove(CRM)
    assert CRM not in registry.stores


def test_a_key_that_was_got_before_follows_every_change():
    registry, source = Registry(), providers.Factory(Crm, "first")
    registry.stores.register(CRM, source, lifetime="app")

    def token():
        (token,) = {registry.get(CRM).token for _ in range(3)}
        return token

    assert token() == "first"
    with source.override(providers.Factory(Crm, "di")):
        assert token() == "di"
    with registry.override(stores={CRM: Crm("fake")}):
        assert token() == "fake"
    for each in "ab":
        with registry.run(stores={CRM: Crm(each)}):
            assert token() == each
    assert token() == "first"
    registry.stores.register(CRM, Crm("second"), replace=True)
    assert token() == "second"


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_provide_takes_a_key(app):
    async with app.registry().run(tenant="acme"):
        assert await tokens() == ("acme", "acme")


def test_fastapi_takes_a_key_under_depends(app):
    api = FastAPI()
    api.get("/")(endpoint)
    api.add_middleware(RegistryMiddleware, registry=app.registry(), tenant=lambda request: request.headers["tenant"])
    with TestClient(api) as client:
        assert client.get("/", headers={"tenant": "acme"}).json() == ["acme", "acme"]
        assert client.get("/", headers={"tenant": "globex"}).json() == ["app", "app"]


def test_two_containers_share_a_key_and_no_instance():
    first, second = App(), App(credentials={TOKEN: "second"})
    tokens = [app.registry().root.get(CRM).token for app in (first, second, copy.deepcopy(first), first)]
    assert tokens == ["app", "second", "app", "app"]


def test_a_key_still_names_its_component_after_di_has_copied_it():
    class Copied(App):
        tenants = providers.Dict(acme=providers.Factory(Tenant, credentials={TOKEN: "copied"}))

    with Copied().registry().run(tenant="acme") as run:
        assert run.get(CRM).token == "copied"


def test_a_singleton_cannot_keep_what_a_key_gives_however_often_the_key_was_used():
    for _ in range(2):
        app = App()
        with app.registry().run(tenant="acme"):
            assert CRM().token == "acme"
            app.late = providers.Singleton(dict, crm=CRM)
            with pytest.raises(CaptiveDependency):
                app.late()


@pytest.mark.parametrize(
    "use",
    [
        lambda registry: registry.tools.get(CRM),
        lambda registry: CRM in registry.tools,
        lambda registry: registry.tools.describe(CRM),
        lambda registry: registry.tools.create(CRM),
        lambda registry: registry.tools.register(CRM, 1),
        lambda registry: registry.override(tools={CRM: 1}),
        lambda registry: registry.run(credentials={CRM: "x"}).__enter__(),
        lambda registry: Tenant(tools={CRM: 1}),
        lambda registry: Tenant(deny={"tools": [CRM]}),
        lambda registry: App.tools[CRM],
        lambda registry: type("Wrong", (RegistryContainer,), {"tools": Components({CRM: 1})}),
    ],
)
def test_a_key_of_another_kind_is_refused(use):
    registry = Registry()
    registry.stores.register(CRM, Crm())
    registry.tools.register("crm", Crm())
    registry.get(CRM)
    with pytest.raises(InvalidName, match=r"store:crm.* has the kind store, where \w+ is expected"):
        use(registry)


def test_a_key_of_another_kind_is_refused_in_the_body_of_a_class():
    with pytest.raises(InvalidName, match="has the kind store, where tool is expected"):

        class Wrong(RegistryContainer):
            tools = Components()
            agents = Components(desk=providers.Factory(dict, crm=tools[CRM]))


def test_a_key_needs_its_kind_and_counts_as_its_name():
    with pytest.raises(InvalidName, match="must start with its kind"):
        Key[Crm]("crm")
    with pytest.raises(DuplicateComponent):
        Tenant(stores={CRM: 1, "crm": 2})


def test_keys_that_are_made_for_each_request_do_not_pile_up():
    registry = Registry()
    registry.stores.register("crm", crm := Crm())
    assert Key("store:crm") is CRM
    odd = Key("store:cRm")
    assert registry.get(odd) is crm
    gone = weakref.ref(odd)
    del odd
    gc.collect()
    assert gone() is None


class HasToken(Protocol[T]):
    @property
    def token(self) -> T: ...


@pytest.mark.parametrize("expected", [HasToken, HasToken[str], Optional[HasToken], Crm | None])  # noqa: UP045
def test_get_checks_against_a_protocol_or_a_union(expected):
    registry = Registry()
    registry.stores.register(CRM, crm := Crm())
    registry.stores.register("number", 1)
    assert registry.get(CRM, expected) is crm
    with pytest.raises(TypeMismatch) as raised:
        registry.stores.get("number", expected)
    assert raised.value.id == "store:number"


@pytest.mark.parametrize(
    ("view", "options", "owners"),
    [
        ("tools", {"offers": ["x"]}, "agents and graphs"),
        ("graphs", {"tools": ["x"]}, "agents"),
        ("agents", {"buffer": 1}, "listeners"),
        ("listeners", {"model_id": "x"}, "models"),
    ],
)
def test_a_kind_refuses_the_options_of_another(view, options, owners):
    with pytest.raises(InvalidDefinition, match=f"only {owners} take"):
        getattr(Registry(), view).register("x", print, **options)
