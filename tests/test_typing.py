"""What a user's type checker sees. The functions are checked by mypy, and never run."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from typing import Any, Protocol, assert_type

from dependency_injector import providers
from dependency_injector.wiring import Provide
from mypy import api

from agentroster import (
    Component,
    ComponentDescriptor,
    Components,
    Key,
    Registry,
    RegistryContainer,
    ResolvedModel,
    RunConfig,
    Tenant,
    View,
)


class Crm:
    pass


class Store(ABC):
    @abstractmethod
    def read(self) -> str: ...


class App(RegistryContainer):
    stores = Components(crm=providers.Factory(Crm))
    desk = Component(providers.Factory(Crm), lifetime="app")


def refund(order: int) -> str:
    return str(order)


async def usage(app: App) -> None:
    registry = app.registry()
    assert_type(registry, Registry)
    assert_type(app.stores(), View)
    assert_type(app.desk(), Crm)
    assert_type(await app.desk.async_(), Crm)
    assert_type(app.run_config(), RunConfig)
    assert_type(registry.stores.get("crm"), Any)
    assert_type(registry.stores.get("crm", Crm), Crm)
    assert_type(registry.stores.get("crm", Store), Store)
    assert_type(await registry.stores.aget("crm", Crm), Crm)
    assert_type(registry.models.resolve("support"), tuple[Any, ResolvedModel])
    assert_type(registry.tools.list(), list[ComponentDescriptor])
    assert_type(registry.tools.register(refund)(1), str)
    assert_type(registry.tools.register(tags=["billing"])(refund)(1), str)
    with registry.run(tenant="acme") as run:
        assert_type(run.config, RunConfig)
    async with registry.run() as run:
        assert_type(run.root.stores.get("crm", Crm), Crm)
    registry.run(tool={})  # type: ignore[call-arg]
    registry.run(tenant=None)  # type: ignore[arg-type]
    registry.tools.register_factory("x", Crm, lifetime="request")  # type: ignore[arg-type]


class Readable(Protocol):
    def read(self) -> str: ...


CRM = Key[Crm]("store:crm")
READABLE = Key[Readable]("store:readable")


async def keys(app: App, registry: Registry, injected: Crm = Provide[CRM]) -> None:
    assert_type(registry.get(CRM), Crm)
    assert_type(await registry.aget(CRM), Crm)
    assert_type(registry.get("store:crm"), Any)
    assert_type(registry.get("store:crm", Crm), Crm)
    assert_type(registry.stores.get(CRM), Crm)
    assert_type(registry.stores[CRM], Crm)
    assert_type(await app.stores().aget(CRM), Crm)
    assert_type(registry.stores.create(CRM, size=1), Crm)
    assert_type(await registry.stores.acreate(CRM), Crm)
    assert_type(registry.stores.describe(CRM), ComponentDescriptor)
    assert_type(CRM in registry.stores, bool)
    assert_type(registry.stores.register(CRM, Crm(), dependencies=[READABLE, "tool:x"]), Crm)
    assert_type(registry.tools.register(Key[object]("tool:refund"))(refund)(1), str)
    assert_type(CRM(), Crm)
    assert_type(Component(CRM), Component[Crm])
    assert_type(registry.get(READABLE), Readable)
    assert_type(registry.stores.get("crm", Readable), Readable)
    assert_type(await registry.stores.aget(CRM, Readable), Readable)
    by_key, by_name = {CRM: Crm()}, {"crm": Crm()}
    registry.run(stores=by_key, credentials=by_name, deny={"stores": [CRM]})
    registry.override(stores={CRM: Crm(), "other": 1})
    Tenant(stores=by_key)
    Components(by_key)
    registry.get(CRM).missing()  # type: ignore[attr-defined]


def iterator() -> Iterator[Crm]:
    yield Crm()


def generator() -> Generator[Crm, None, None]:
    yield Crm()


async def async_iterator() -> AsyncIterator[Crm]:
    yield Crm()


async def async_generator() -> AsyncGenerator[Crm, None]:
    yield Crm()


async def coroutine() -> Crm:
    return Crm()


class Cursor(Iterator[str]):
    def __next__(self) -> str:
        return "row"


def components() -> None:
    assert_type(Component(providers.Factory(iterator)), Component[Crm])
    assert_type(Component(providers.Factory(generator)), Component[Crm])
    assert_type(Component(providers.Factory(async_iterator)), Component[Crm])
    assert_type(Component(providers.Factory(async_generator)), Component[Crm])
    assert_type(Component(providers.Factory(coroutine), lifetime="run"), Component[Crm])
    assert_type(Component(providers.Coroutine(coroutine)), Component[Crm])
    made_earlier = providers.Factory(iterator)
    assert_type(Component(made_earlier), Component[Crm])
    assert_type(Component(providers.Factory(Cursor)), Component[Cursor])
    assert_type(Component(providers.Factory(list[Crm])), Component[list[Crm]])
    assert_type(Component(Crm()), Component[Crm])


def options(registry: Registry) -> list[View]:
    registry.agents.register("x", 1, tools=["refund"], offers=["refund"], replace=True)
    registry.graphs.register("x", 1, graph={}, offers=["refund"])
    registry.models.register_factory("x", Crm, context_window=8, lifetime="app")
    registry.listeners.register(refund, buffer=8)
    registry.tools.register("x", 1, context_window=8)  # type: ignore[call-overload]
    registry.agents.register(buffer=8)  # type: ignore[call-overload]
    registry.graphs.register(refund, tools=[])  # type: ignore[call-overload]
    registry.models.register("x", 1, graph={})  # type: ignore[call-overload]
    registry.stores.register_factory("x", Crm, offers=[])  # type: ignore[call-arg]
    registry.listeners.register_factory("x", Crm, model_id="y")  # type: ignore[call-arg]
    return [registry.tools, registry.models]


def test_lookups_are_typed():
    report, errors, status = api.run(["--strict", "--allow-untyped-defs", "--no-error-summary", __file__])
    assert (report, errors, status) == ("", "", 0)
