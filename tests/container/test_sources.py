"""DI's providers as the sources of components."""

import itertools

import pytest
from dependency_injector import errors, providers

from agentroster import Component, Ref, RunConfig
from agentroster.errors import InvalidDefinition

SHARED = [providers.Singleton, providers.ThreadSafeSingleton, providers.DelegatedSingleton, providers.Resource]
LOCAL = [providers.ThreadLocalSingleton, providers.ContextLocalSingleton, providers.ContextLocalResource]


def overridden(provider, by):
    provider.override(by)
    return provider


WRAPPERS = {
    "bare": lambda inner: inner,
    "selector": lambda inner: providers.Selector(lambda: "a", a=providers.Factory(list), b=inner),
    "default": lambda inner: providers.Dependency(default=inner),
    "supplied": lambda inner: overridden(providers.Dependency(), inner),
    "overridden": lambda inner: overridden(providers.Factory(list), inner),
    "provided": lambda inner: inner.provided.rows[0],
    "factory": lambda inner: providers.Factory(inner),
    "aggregate": lambda inner: providers.Callable(providers.Aggregate(a=inner), "a"),
    "several": lambda inner: providers.Dependency(default=providers.Selector(lambda: "a", a=inner.provided)),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_lifetime_on_what_di_caches_is_refused_however_it_is_wrapped(registry, wrap):
    refused = [*itertools.product(SHARED + LOCAL, ["call", "run", "tenant"]), *itertools.product(LOCAL, ["app"])]
    for caching, lifetime in refused:
        with pytest.raises(InvalidDefinition, match=f'{caching.__name__}.*lifetime "{lifetime}"'):
            registry.stores.register("x", wrap(caching(list)), lifetime=lifetime)
    registry.stores.register("without", wrap(providers.ThreadLocalSingleton(list)))
    registry.stores.register("app", wrap(providers.Singleton(list)), lifetime="app")
    registry.stores.register("built", wrap(providers.Factory(list)), lifetime="tenant")
    assert len(registry.stores.list()) == 3


def test_a_lifetime_on_an_object_provider_is_refused(registry):
    with pytest.raises(InvalidDefinition, match="one object"):
        registry.stores.register("x", providers.Object([]), lifetime="tenant")


@pytest.mark.parametrize(
    "source",
    [
        providers.Singleton(list).provided.copy.call(),
        providers.Factory(list, providers.Singleton(list)),
        overridden(providers.Singleton(list), providers.Factory(list)),
    ],
)
def test_what_is_only_made_from_a_singleton_may_have_a_lifetime(shared, source):
    shared.stores.register("x", source, lifetime="tenant")
    with shared.run(tenant="acme") as run:
        run.stores["x"].append("acme's")
    with shared.run(tenant="globex") as run:
        assert run.stores["x"] == []


def test_a_singleton_that_an_override_brings_in_later_is_refused_but_a_plain_fake_is_not(shared):
    source = providers.Dependency(default=providers.Factory(list))
    shared.stores.register("x", source, lifetime="tenant")
    with shared.run(tenant="acme") as run:
        real = [run.stores["x"] for _ in range(4)][-1]
        with source.override(providers.Singleton(list)), pytest.raises(InvalidDefinition, match="Singleton"):
            run.stores["x"]
        with source.override("fake"):
            assert run.stores["x"] == "fake"
        assert run.stores["x"] is real


def nested_factories():
    innermost = providers.Factory(dict, a=0)
    return providers.Factory(dict, inner=providers.Factory(dict, a=0, b=0, deep=innermost), literal=0)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "keywords",
    [{"inner__a": 1}, {"inner__deep__a": 1, "inner__c": 2, "more": 3}, {"inner": 1, "inner__a": 2}, {"literal__a": 1}],
)
async def test_keywords_reach_inner_providers_as_in_di(registry, keywords):
    registry.stores.register("x", nested_factories())
    registry.stores.register("chained", providers.Factory(nested_factories(), **keywords))
    expected = nested_factories()(**keywords)
    assert registry.stores.create("x", **keywords) == await registry.stores.acreate("x", **keywords) == expected
    assert registry.stores["chained"] == await registry.stores.aget("chained") == expected


async def connect(size=0):
    return f"pool of {size}"


@pytest.mark.anyio
async def test_keywords_make_a_new_instance_of_an_inner_component(registry):
    registry.stores.register_factory("pool", connect, lifetime="app")
    registry.stores.register("x", providers.Factory(dict, pool=Ref("store:pool")))
    assert await registry.stores.acreate("x", pool__size=2) == {"pool": "pool of 2"}
    assert await registry.stores.aget("x") == {"pool": "pool of 0"}


@pytest.mark.anyio
async def test_a_component_that_a_keyword_replaces_is_not_looked_up(registry):
    registry.stores.register("x", providers.Factory(dict, inner=providers.Factory(dict, key=Ref("credential:missing"))))
    assert await registry.stores.acreate("x", inner__key="k") == {"inner": {"key": "k"}}


def test_a_keyword_whose_prefix_names_no_injection_goes_to_the_factory(registry):
    registry.stores.register_factory("x", dict)
    assert registry.stores.create("x", age__gt=1) == {"age__gt": 1}


class Client:
    def __init__(self, pool, config: RunConfig = None):
        self.pool, self.config = pool, config


class ClientFactory(providers.Factory):
    provided_type = Client


class Stamping(providers.Factory):
    def _provide(self, args, kwargs):
        made = super()._provide(args, kwargs)
        made.stamped = True
        return made


@pytest.mark.anyio
@pytest.mark.parametrize(
    "wrap",
    [
        lambda factory: factory,
        lambda factory: overridden(providers.AbstractFactory(Client), factory),
        lambda factory: providers.Dependency(instance_of=Client, default=factory),
    ],
)
async def test_a_subclass_of_factory_gets_its_config_and_async_arguments(shared, wrap):
    shared.stores.register_factory("pool", connect)
    shared.stores.register("x", wrap(ClientFactory(Client, Ref("store:pool"))), lifetime="tenant")
    async with shared.run(tenant="acme") as run:
        client = await run.stores.aget("x")
    assert (client.pool, client.config.tenant) == ("pool of 0", "acme")


@pytest.mark.anyio
async def test_an_overridden_provide_is_called(registry):
    registry.stores.register_factory("pool", connect)
    registry.stores.register("x", Stamping(Client, Ref("store:pool")))
    client = await registry.stores.aget("x")
    assert (client.pool, client.stamped) == ("pool of 0", True)


def test_an_overridden_call_is_called_also_when_the_provider_is_overridden(registry):
    class Boxing(providers.Factory):
        def __call__(self, *args, **kwargs):
            return [super().__call__(*args, **kwargs)]

    source = registry.stores.register("x", Boxing(str))
    assert registry.stores["x"] == source() == [""]
    with source.override("fake"):
        assert registry.stores["x"] == source() == ["fake"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (providers.AbstractFactory(Client), "must be overridden"),
        (providers.Dependency(), "not defined"),
        (providers.Dependency(instance_of=Client, default=providers.Factory(list)), "not an instance"),
        (overridden(providers.Dependency(instance_of=Client), providers.Object(1)), "not an instance"),
    ],
)
def test_what_di_refuses_is_refused(registry, source, message):
    registry.stores.register("x", source)
    for attempt in (source, lambda: registry.stores["x"]):
        with pytest.raises(errors.Error, match=message):
            attempt()


@pytest.mark.anyio
async def test_a_factory_can_be_built_on_a_component_or_on_a_factory_that_takes_one(registry):
    registry.stores.register_factory("pool", connect)
    registry.stores.register("big", providers.Factory(Ref("store:pool"), size=9))
    registry.stores.register("x", providers.Factory(providers.Factory(dict, pool=Ref("store:big")), a=1))
    assert await registry.stores.aget("x") == {"pool": "pool of 9", "a": 1}


@pytest.mark.anyio
async def test_an_aggregate_is_injected_whole_and_builds_only_the_chosen_factory(registry):
    games = providers.FactoryAggregate(
        chess=providers.Factory(dict, pool=Ref("store:pool")), go=providers.Factory(dict, key=Ref("credential:missing"))
    )
    registry.stores.register_factory("pool", connect)
    registry.stores.register("games", games)
    registry.stores.register("lobby", providers.Factory(dict, games=Ref("store:games")))
    registry.stores.register("chess", providers.Factory(games, "chess", players=2))
    assert registry.stores["lobby"] == providers.Factory(dict, games=games)()
    assert await registry.stores.aget("chess") == {"pool": "pool of 0", "players": 2}


@pytest.mark.anyio
@pytest.mark.parametrize("as_provider", [False, True])
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda selector: selector, lambda made: made),
        (lambda selector: providers.Factory(dict, x=providers.List(selector)), lambda made: made["x"][0]),
        (lambda selector: providers.Selector(lambda: "only", only=Component(selector)), lambda made: made),
    ],
)
async def test_one_aget_asks_a_selector_once(registry, as_provider, wrap, unwrap):
    turn = itertools.cycle("ab").__next__
    selector = providers.Selector(providers.Callable(turn) if as_provider else turn, a=Ref("model:a"), b=Ref("model:b"))
    registry.models.register("a", "a")
    registry.models.register_factory("b", connect)
    registry.stores.register("any", wrap(selector))
    async with registry.run():
        assert [unwrap(await registry.stores.aget("any")) for _ in range(6)] == ["a", "pool of 0"] * 3
        assert unwrap(registry.stores["any"]) == "a"


@pytest.mark.anyio
async def test_a_selector_is_asked_once_when_it_first_chooses_something_async(registry):
    turns = iter("aaaaba")
    selector = providers.Selector(turns.__next__, a=providers.Object("a"), b=providers.Coroutine(connect))
    registry.stores.register("any", selector)
    async with registry.run():
        assert [await registry.stores.aget("any") for _ in range(6)] == [*"aaaa", "pool of 0", "a"]
