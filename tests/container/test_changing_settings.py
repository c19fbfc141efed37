"""A change to DI's `Configuration` reaches releases and cached components, also when it races with their readers."""

import asyncio
import os
import threading

import pytest
from dependency_injector import providers

from agentroster import Ref, Registry, Release


class Interrupted(dict):
    """Settings whose first reader is overtaken by `change`, as a thread can be."""

    def __init__(self, change, **values):
        super().__init__(values)
        self.changes = [change]

    def get(self, key, default=None):
        if self.changes:
            self.changes.pop()()
        return super().get(key, default)


def using(setting):
    registry = Registry()
    registry.prompts.register("support@1", "1")
    registry.prompts.register("support@2", "2")
    registry.prompts.register("support", Release("1", canary="2", percent=setting))
    registry.stores.register("client", providers.Factory(dict, value=setting), lifetime="app")
    return registry


def seen(registry):
    with registry.run():
        return registry.prompts["support"], registry.stores["client"]["value"]


@pytest.mark.parametrize("as_number", [False, True])
def test_a_required_option_is_followed(as_number):
    config = providers.Configuration(default={"canary": 100})
    option = config.canary.required()
    registry = using(option.as_int() if as_number else option)
    assert seen(registry) == ("2", 100)
    config.canary.from_value(0)
    assert seen(registry) == ("1", 0)


@pytest.mark.parametrize("named_by", ["option", "object"])
def test_an_option_that_a_provider_names_is_followed(named_by):
    config = providers.Configuration(default={"region": "eu", "canary": {"eu": 100, "us": 100}})
    registry = using(config.canary[config.region if named_by == "option" else providers.Object("eu")])
    assert seen(registry) == ("2", 100)
    config.set("canary.eu", 0)
    assert seen(registry) == ("1", 0)


@pytest.mark.parametrize("is_section", [False, True])
@pytest.mark.parametrize("first", ["run", "component"])
def test_a_change_that_overtakes_a_reader_is_not_lost(first, is_section):
    config, outer = providers.Configuration(), providers.Configuration()
    registry = using(config.canary)
    if is_section:
        config.override(outer.ai)
        outer.override(Interrupted(lambda: outer.override({"ai": {"canary": 0}}), ai={"canary": 100}))
    else:
        config.override(Interrupted(lambda: config.override({"canary": 0}), canary=100))
    if first == "run":
        seen(registry)
    else:
        registry.stores.get("client")
    assert seen(registry) == ("1", 0)


def test_settings_from_the_environment_or_a_provider_keep_their_instance(monkeypatch):
    monkeypatch.setenv("canary", "100")
    for source in (os.environ, providers.Callable(lambda: {"canary": object()})):
        config, registry = providers.Configuration(), Registry()
        config.override(source)
        registry.stores.register("client", providers.Factory(dict, value=config.canary), lifetime="app")
        first = registry.stores["client"]
        providers.Object(1).override(2)
        assert registry.stores["client"] is first


@pytest.mark.parametrize("in_run", [False, True])
@pytest.mark.parametrize("what", ["option", "provider"])
def test_an_override_that_begins_during_a_build_does_not_outlast_its_block(what, in_run):
    async def slow():
        started.set()
        await go_on.wait()

    async def get():
        if not in_run:
            return await registry.stores.aget("client")
        async with registry.run():
            return await registry.stores.aget("client")

    url = providers.Configuration(default={"url": "real"}).url if what == "option" else providers.Object("real")
    registry, started, go_on = Registry(), asyncio.Event(), asyncio.Event()
    registry.stores.register("slow", providers.Factory(slow))
    registry.stores.register("client", providers.Factory(dict, first=Ref("store:slow"), url=url), lifetime="app")

    async def get_afterwards():
        building = asyncio.create_task(get())
        await started.wait()
        with url.override("fake"):
            go_on.set()
            await building
        return await get()

    assert asyncio.run(get_afterwards())["url"] == "real"


def test_what_was_built_on_a_setting_closes_after_many_further_changes():
    def connect(key):
        yield key
        if key == 0:
            first_closed.set()

    config, first_closed = providers.Configuration(), threading.Event()
    with Registry() as registry:
        registry.stores.register("client", providers.Factory(connect, config.key), lifetime="app")
        for key in range(20):
            config.key.from_value(key)
            assert registry.stores["client"] == key
        assert first_closed.wait(30)
