import copy
from dataclasses import dataclass

import pytest
from dependency_injector import containers, providers

from agentroster import Component, Components, Ref, Registry, RegistryContainer, Required, RunConfig, Tenant
from agentroster.errors import ComponentNotFound, InvalidDefinition, InvalidName, ScopeError, UnknownTenant


@dataclass(eq=False)
class Box:
    content: object = None


class App(RegistryContainer):
    config = providers.Configuration(default={"dsn": "real", "other": 1})
    db = providers.Singleton(Box, config.dsn)
    credentials = Components(key=Required())
    stores = Components(crm=Component(providers.Factory(Box, credentials["key"]), lifetime="tenant"))
    tools = Components(
        {"crm/search@2": providers.Factory(Box, Ref("tool:lookup"))},
        lookup=providers.Factory(Box, stores["crm"]),
        report=Component(providers.Factory(Box, db), lifetime="app"),
        dsn=Component(providers.Factory(Box, config.dsn), lifetime="app"),
        plain=Box(),
    )
    desk = Component(providers.Factory(Box, tools["plain"]), lifetime="app")
    handler = providers.Factory(Box, tools["lookup"])
    tenants = providers.Object(
        {
            "acme": Tenant(credentials={"key": "a"}, tools={"plain": Box(), "own": providers.Factory(Box, db)}),
            "globex": Tenant(credentials={"key": "g"}),
        }
    )


class Outer(containers.DeclarativeContainer):
    ai = providers.Container(App)
    handler = providers.Factory(Box, ai.tools["lookup"])
    bare = providers.Factory(Box, Ref("tool:lookup"))
    desk = Component(providers.Factory(Box, ai.tools["plain"]), lifetime="app")


@pytest.fixture(params=["alone", "nested"])
def top(request):
    return App() if request.param == "alone" else Outer()


@pytest.fixture
def app(top):
    return top.ai if hasattr(top, "ai") else top


def test_the_base_declares_each_kind_and_the_three_others():
    kinds = ["agents", "graphs", "models", "tools", "stores", "middleware", "listeners", "credentials"]
    assert issubclass(RegistryContainer, containers.DeclarativeContainer)
    assert all(isinstance(RegistryContainer.providers[kind], Components) for kind in kinds)
    assert {"tenants", "run_config", "registry"} <= RegistryContainer.providers.keys()


def test_each_instance_owns_one_registry_for_life(top, app):
    registry = app.registry()
    assert isinstance(registry, Registry)
    top.reset_singletons()
    top.shutdown_resources()
    top.reset_override()
    assert app.registry() is registry is copy.deepcopy(registry)
    assert app.tools() is registry.tools
    assert App().registry() is not registry is not Outer().ai.registry()
    registry.tools.register("only_here", print)
    assert "only_here" not in App().registry().root.tools


def test_plain_objects_are_held_by_reference_and_providers_are_copied():
    one, other = App().registry().root, App().registry().root
    assert one.tools["plain"] is other.tools["plain"]
    assert one.tools["report"].content is not other.tools["report"].content


def test_a_ref_follows_the_current_scope_in_the_apps_own_providers(top, app):
    for tenant in ("acme", "globex"):
        with app.registry().run(tenant=tenant) as run:
            assert top.handler().content.content.content == tenant[0]
            assert app.tools["crm/search"]().content.content.content == tenant[0]
            assert app.run_config() is run.config
    with pytest.raises(ScopeError):
        top.handler()


def test_a_bare_ref_in_an_outer_container_finds_the_only_registry():
    outer = Outer()
    with outer.ai.registry().run(tenant="acme"):
        assert outer.bare().content.content.content == "a"


def test_two_nested_registries_stay_apart():
    class Two(containers.DeclarativeContainer):
        one = providers.Container(App)
        other = providers.Container(App)
        both = providers.List(one.credentials["key"], other.credentials["key"])
        ambiguous = providers.Factory(Box, Ref("credential:key"))

    two = Two()
    with two.one.registry().run(tenant="acme"), two.other.registry().run(tenant="globex"):
        assert two.both() == ["a", "g"]
        with pytest.raises(ScopeError, match="belongs to no registry"):
            two.ambiguous()


def test_an_unnamed_component_follows_the_sharing_rule(top, app):
    desks = []
    for options in ({}, {"tenant": "globex"}, {"tenant": "acme"}, {"tenant": "acme"}):
        with app.registry().run(**options):
            desks.append(top.desk())
    assert desks[0] is desks[1] is not desks[2] is desks[3]
    with top.desk.override("di's own"):
        assert top.desk() == "di's own"


def test_a_tenant_in_the_class_body_gets_this_instances_providers(app):
    with app.registry().run(tenant="acme") as run:
        assert run.tools["own"].content is app.db()


def test_a_subclass_merges_by_name_and_inherited_tools_get_its_store():
    class Sub(App):
        stores = Components(CRM="the subclass's", extra=1)
        tools = Components(added=providers.Factory(Box, App.tools["lookup"]))

    sub = Sub()
    with sub.registry().run(tenant="acme") as run:
        assert sub.handler().content.content == run.tools["added"].content.content == "the subclass's"
        assert [d.id for d in run.stores.list()] == ["store:crm", "store:extra"]
    assert "extra" not in App().registry().root.stores


def test_several_bases_are_merged_in_the_order_of_the_mro():
    class Billing(RegistryContainer):
        tools = Components(refund="billing's", plain="billing's")

    class Both(App, Billing):
        pass

    with Both().registry().run(tenant="globex") as run:
        assert run.tools["refund"] == "billing's"
        assert isinstance(run.tools["plain"], Box)
        assert run.stores["crm"].content == "g"


def takes_config(config: RunConfig): ...


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ({"tools": providers.List()}, InvalidDefinition, r"tools = Components"),
        ({"registry": providers.Singleton(dict)}, InvalidDefinition, "another name"),
        ({"tool": Components(x=1)}, InvalidDefinition, 'Did you mean "tools"'),
        ({"tenants": {"acme": Tenant()}}, InvalidDefinition, "providers.Object"),
        ({"tools": Components({"two words": 1})}, InvalidName, "two words"),
        ({"tools": Components(x=Component(providers.Factory(takes_config), lifetime="app"))}, InvalidDefinition, "Run"),
    ],
)
def test_mistakes_in_the_class_body_are_refused_there(body, error, message):
    with pytest.raises(error, match=message):
        type(RegistryContainer)("Bad", (RegistryContainer,), body)


def test_a_ref_on_the_class_says_to_use_an_instance():
    with pytest.raises(ScopeError, match="instance of the container"):
        App.tools["plain"]()


def test_calling_a_ref_with_arguments_creates():
    class Sized(RegistryContainer):
        stores = Components(box=Component(providers.Factory(Box), lifetime="app"))

    sized = Sized()
    assert (sized.stores["box"](5).content, sized.stores["box"]().content) == (5, None)


def test_overriding_a_ref_is_registry_wide_and_undone_as_in_di(top, app):
    def plain():
        with app.registry().run(tenant="acme"):
            return app.tools["plain"]()

    real = plain()
    with app.tools["plain"].override("fake"):
        assert plain() == "fake"
    assert plain() is real
    for undo in (app.tools["plain"].reset_override, app.tools.reset_override, top.reset_override):
        app.tools["plain"].override("first")
        app.tools["plain"].override(providers.Object("second"))
        assert (plain(), len(app.tools["plain"].overridden)) == ("second", 2)
        app.tools["plain"].reset_last_overriding()
        assert plain() == "first"
        undo()
        assert plain() is real
    with pytest.raises(ComponentNotFound):
        app.tools["typo"].override("fake")


def test_overriding_a_ref_inside_a_run_points_to_run(app):
    with app.registry().run(tenant="acme"), pytest.raises(ScopeError, match=r"run\(tools="):
        app.tools["plain"].override("fake")


def test_a_kind_or_a_whole_container_can_be_overridden():
    class Fakes(RegistryContainer):
        db = providers.Object("fake db")
        stores = Components(crm=providers.Factory(Box, Ref("credential:key")))

    assert App(tools={"plain": "fake"}).registry().root.tools["plain"] == "fake"
    app = App()
    app.override(Fakes())
    with app.registry().run(tenant="acme") as run:
        assert (run.tools["report"].content, run.stores["crm"].content) == ("fake db", "a")
        assert run.stores.describe("crm").layer == "override"
    app.reset_override()
    assert app.registry().root.stores.describe("crm").layer == "app"


def test_overrides_given_where_a_container_is_nested_apply():
    class Host(containers.DeclarativeContainer):
        db = providers.Object("the host's")
        ai = providers.Container(App, db=db, tenants=providers.Object({"initech": Tenant()}))

    with Host().ai.registry().run(tenant="initech") as run:
        assert run.tools["report"].content == "the host's"


def test_a_cached_component_follows_dis_own_override_and_the_original_returns(app):
    tools = app.registry().root.tools
    original = tools["report"]
    with app.db.override("fake"):
        assert tools["report"] is tools["report"]
        assert tools["report"].content == "fake"
    assert tools["report"] is original


def test_a_cached_component_follows_the_options_that_it_uses_and_no_others(app):
    tools = app.registry().root.tools
    original = tools["dsn"]
    with app.config.other.override(2):
        assert tools["dsn"] is original
    with app.config.dsn.override("fake"):
        assert tools["dsn"].content == "fake"
    assert tools["dsn"] is original


def test_an_instance_built_on_an_undone_di_override_is_closed(ledger):
    class Closing(RegistryContainer):
        db = providers.Object("real")
        stores = Components(x=Component(providers.Factory(ledger.sync("x"), db=db), lifetime="app"))

    app = Closing()
    with app.db.override("fake"):
        app.stores["x"]()
    assert (app.stores["x"]()["db"], ledger.settle()) == ("real", ["x"])


def test_overriding_tenants_counts_at_the_next_run(app):
    with app.registry().run(tenant="acme"):
        pass
    with app.tenants.override({"acme": Tenant(credentials={"key": "test"})}):
        with app.registry().run(tenant="acme") as run:
            assert run.credentials["key"] == "test"
        with pytest.raises(UnknownTenant), app.registry().run(tenant="globex"):
            pass
    with app.registry().run(tenant="acme") as run:
        assert run.credentials["key"] == "a"


def test_registry_options_may_come_from_the_configuration():
    class Tuned(App):
        registry_options = providers.Dict(max_tenants=App.config.max_tenants)

    app = Tuned()
    app.config.max_tenants.from_value(7)
    assert app.registry()._app.tenants.max_tenants == 7


@pytest.fixture(params=["alone", "nested"])
def closing(request, ledger):
    """Makes the outermost container and the registry, for a component on a DI resource."""

    def make(factory):
        class Closing(RegistryContainer):
            pool = providers.Resource(ledger.sync("pool"))
            stores = Components(x=Component(providers.Factory(factory, pool=pool), lifetime="app"))

        class Host(containers.DeclarativeContainer):
            ai = providers.Container(Closing)

        top = Closing() if request.param == "alone" else Host()
        top.init_resources()
        return top, getattr(top, "ai", top).registry()

    return make


@pytest.mark.parametrize(("method", "closed"), [("reset_singletons", ["x"]), ("shutdown_resources", ["x", "pool"])])
def test_dis_reset_and_shutdown_drop_and_close_cached_components(closing, ledger, method, closed):
    top, registry = closing(ledger.sync("x"))
    first = registry.stores["x"]
    getattr(top, method)()
    assert ledger.settle() == closed
    assert registry.stores["x"] is not first


def test_shutdown_drops_components_that_have_no_teardown_too():
    class Simple(RegistryContainer):
        stores = Components(x=Component(providers.Factory(Box), lifetime="app"))

    app = Simple()
    first = app.stores["x"]()
    app.shutdown_resources()
    assert app.stores["x"]() is not first


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_shutdown_is_awaited_where_a_component_is_async(closing, ledger):
    top, registry = closing(ledger.later("x"))
    async with registry:
        await registry.stores.aget("x")
        await top.shutdown_resources()
        assert ledger.closed == ["x", "pool"]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_component_can_take_dis_async_resource(ledger):
    class Async(RegistryContainer):
        pool = providers.Resource(ledger.later("pool"))
        stores = Components(x=providers.Factory(Box, pool))

    app = Async()
    for _ in range(2):
        assert (await app.stores().aget("x")).content == {"name": "pool"}
    await app.shutdown_resources()
    assert ledger.closed == ["pool"]


@pytest.mark.parametrize("on", ["class", "instance"])
def test_a_source_that_is_added_later_reads_the_instances_configuration(on):
    class Configured(RegistryContainer):
        config = providers.Configuration(default={"url": "default"})

    app = Configured()
    app.config.url.from_value("loaded")
    config = (Configured if on == "class" else app).config
    app.registry().stores.register("db", providers.Factory(dict, url=config.url))
    assert app.stores["db"]() == {"url": "loaded"}


def test_what_was_built_on_an_overridden_option_closes_after_the_block(ledger):
    class Configured(RegistryContainer):
        config = providers.Configuration(default={"url": "real"})
        stores = Components(db=Component(providers.Factory(ledger.sync("db"), url=config.url), lifetime="app"))

    app = Configured()
    with app.config.url.override("fake"):
        assert app.stores["db"]()["url"] == "fake"
    assert app.stores["db"]()["url"] == "real"
    assert ledger.settle() == ["db"]


def test_a_resource_may_be_overridden_with_a_factory_on_a_component(tenants):
    class WithResource(RegistryContainer):
        db = providers.Resource(dict)
        credentials = Components(key=Required())

    app = WithResource(tenants=tenants)
    registry = app.registry()
    app.db.override(providers.Factory(dict, key=app.credentials["key"]))
    with registry.run(tenant="acme"):
        assert app.db() == {"key": "acme-key-123"}


def test_a_warm_get_sees_an_option_that_changed_with_no_override():
    settings = {"dsn": "first"}

    class Configured(RegistryContainer):
        config = providers.Configuration()
        stores = Components(db=Component(providers.Factory(dict, dsn=config.dsn), lifetime="app"))

    app = Configured()
    app.config.override(settings)
    stores = app.registry().stores
    assert [stores.get("db")["dsn"] for _ in range(3)] == ["first"] * 3

    settings["dsn"] = "second"
    app.config.reset_cache()

    assert stores.get("db")["dsn"] == "second"


def test_a_warm_get_sees_an_override_where_overrides_cannot_be_counted(app, monkeypatch):
    monkeypatch.setattr("agentroster._system.di_changes.DI_CHANGES.count", float("nan"))
    tools = app.registry().root.tools
    original = tools["report"]
    assert tools["report"] is tools["report"] is original

    with app.db.override("fake"):
        assert tools["report"].content == "fake"
