from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import anyio
import pytest
from dependency_injector import providers

from agentroster import Component, ComponentDescriptor, Ref, Registry, RunConfig
from agentroster.errors import DependencyCycle, InvalidDefinition, TypeMismatch

if TYPE_CHECKING:
    from decimal import Decimal

pytestmark = pytest.mark.anyio


@dataclass
class Holder:
    part: object


def function(config: RunConfig):
    return Holder(config.user)


class Class(Holder):
    def __init__(self, config: RunConfig):
        self.part = config.user


async def coroutine(config: RunConfig):
    await anyio.lowlevel.checkpoint()
    return Holder(config.user)


def generator(config: RunConfig):
    yield Holder(config.user)


async def async_generator(config: RunConfig):
    yield Holder(config.user)


@pytest.mark.parametrize("lifetime", ["call", "run"])
@pytest.mark.parametrize("fn", [function, Class, coroutine, generator, async_generator])
async def test_every_form_of_factory_receives_the_config(registry, fn, lifetime):
    registry.stores.register_factory("x", fn, lifetime=lifetime)
    async with registry.run(user="u"):
        assert (await registry.stores.aget("x", Holder)).part == "u"


def test_parameters_are_filled_by_annotation_even_beside_one_that_cannot_be_resolved(registry):
    def make(price: Decimal, r: Registry, /, d: ComponentDescriptor, *, c: RunConfig | None = None):
        return price, r, d.id, c.user

    registry.stores.register("x", providers.Factory(make, 5))
    with registry.run(user="u"):
        assert registry.stores.get("x") == (5, registry, "store:x", "u")


def test_an_argument_that_is_given_is_not_filled(registry):
    registry.stores.register("x", providers.Factory(function, RunConfig(user="fixed")), lifetime="app")
    assert registry.stores.get("x").part == "fixed"


def test_an_app_wide_factory_cannot_take_the_config(registry):
    with pytest.raises(InvalidDefinition, match="RunConfig"):
        registry.stores.register_factory("x", function, lifetime="app")


def test_attributes_are_injected_as_by_di(registry):
    registry.stores.register("a", 1)
    registry.stores.register("x", providers.Factory(Holder, 0).add_attributes(extra=Ref("store:a")))
    assert registry.stores.get("x").extra == 1


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        (Ref("store:slow"), Holder("u")),
        (Ref("store:slow").provided.part, "u"),
        (providers.List(Ref("store:slow"), Ref("store:slow")), [Holder("u"), Holder("u")]),
        (providers.Factory(Holder, providers.Dict(a=Ref("store:slow"))), Holder({"a": Holder("u")})),
        (providers.Selector(lambda: "a", a=Ref("store:slow"), b=Ref("store:missing")), Holder("u")),
        (Component(providers.Factory(coroutine), lifetime="run"), Holder("u")),
    ],
)
async def test_a_plain_class_can_take_an_async_dependency(registry, argument, expected):
    registry.stores.register_factory("slow", coroutine)
    registry.stores.register("x", providers.Factory(Holder, argument))
    async with registry.run(user="u"):
        assert (await registry.stores.aget("x")).part == expected


async def test_a_sync_factory_can_get_an_async_dependency_that_it_declares(registry):
    registry.stores.register_factory("slow", coroutine, lifetime="run")
    registry.stores.register_factory("x", lambda: registry.stores.get("slow"), dependencies=["store:slow"])
    async with registry.run(user="u"):
        assert await registry.stores.aget("x") is await registry.stores.aget("slow")


@pytest.mark.parametrize("fn", [coroutine, async_generator, lambda: coroutine(RunConfig())])
@pytest.mark.parametrize("name", ["slow", "dependent"])
async def test_get_of_an_async_component_names_aget_whether_or_not_it_is_cached(registry, fn, name):
    registry.stores.register_factory("slow", fn, lifetime="run")
    registry.stores.register("dependent", providers.Factory(Holder, Ref("store:slow")), lifetime="run")
    async with registry.run():
        for _ in range(2):
            with pytest.raises(TypeMismatch, match="aget"):
                registry.stores.get(name)
            assert isinstance(await registry.stores.aget(name), Holder)


async def test_acreate_passes_arguments(registry):
    async def make(size):
        return size

    registry.stores.register_factory("x", make)
    assert await registry.stores.acreate("x", size=3) == 3


def test_a_factorys_own_exception_passes_through_with_the_path(registry):
    error = KeyError("mine")

    def broken():
        raise error

    registry.stores.register_factory("db", broken)
    registry.tools.register("lookup", providers.Factory(Holder, Ref("store:db")))
    registry.agents.register("support", providers.Factory(Holder, Ref("tool:lookup")))
    with pytest.raises(KeyError) as raised:
        registry.agents.get("support")
    assert raised.value is error
    assert error.__notes__ == ['while building store "db" in the app\n  needed by agent:support -> tool:lookup']


@pytest.mark.parametrize("lifetime", ["call", "run", "app"])
async def test_a_cycle_raises_with_its_path(registry, lifetime):
    registry.stores.register("a", providers.Factory(Holder, Ref("store:b")), lifetime=lifetime)
    registry.stores.register_factory("b", lambda: registry.stores.get("a"), lifetime=lifetime)
    async with registry.run():
        with pytest.raises(DependencyCycle, match="store:a -> store:b -> store:a"):
            registry.stores.get("a")
        with pytest.raises(DependencyCycle, match="store:a -> store:b -> store:a"):
            await registry.stores.aget("a")


def test_a_provider_argument_breaks_a_cycle(registry):
    registry.stores.register("a", providers.Factory(Holder, Ref("store:b").provider), lifetime="app")
    registry.stores.register("b", providers.Factory(Holder, Ref("store:a")), lifetime="app")
    a = registry.stores.get("a")
    assert a.part().part is a
    assert registry.validate() == []


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_generator_must_yield_once(registry, is_async):
    def times(count):
        yield from range(count)

    async def async_times(count):
        for number in range(count):
            yield number

    for count in (0, 2):
        registry.stores.register(f"x{count}", providers.Factory(async_times if is_async else times, count))
    with pytest.RaisesGroup(pytest.RaisesExc(InvalidDefinition, match="yielded again")):
        async with registry.run():
            with pytest.raises(InvalidDefinition, match="yielded nothing"):
                await registry.stores.aget("x0")
            await registry.stores.aget("x2")


def test_a_factory_that_the_configuration_selects_receives_the_config(registry):
    config = providers.Configuration(default={"kind": "a"})
    selector = providers.Selector(config.kind, a=providers.Factory(function), b=providers.Factory(Holder, "b"))
    registry.stores.register("x", selector, lifetime="run")
    with registry.run(user="u"):
        assert registry.stores["x"].part == "u"
        with config.kind.override("b"):
            assert registry.stores["x"].part == "b"
