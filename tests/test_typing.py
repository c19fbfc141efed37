"""What a user's type checker sees. The function is checked by mypy, and never run."""

from abc import ABC, abstractmethod
from typing import Any, assert_type

from dependency_injector import providers
from mypy import api

from agentroster import (
    Component,
    ComponentDescriptor,
    Components,
    Registry,
    RegistryContainer,
    ResolvedModel,
    RunConfig,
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


def test_lookups_are_typed():
    report, errors, status = api.run(["--strict", "--allow-untyped-defs", "--no-error-summary", __file__])
    assert (report, errors, status) == ("", "", 0)
