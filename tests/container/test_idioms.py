"""DI's idioms on a container. A test that takes `base` runs on a plain `DeclarativeContainer` too, as the standard."""

import copy

import pytest
from dependency_injector import containers, errors, providers

from agentroster import Component, Components, Ref, Registry, RegistryContainer, Tenant
from agentroster.errors import CaptiveDependency, ScopeError


@pytest.fixture(params=[containers.DeclarativeContainer, RegistryContainer])
def base(request):
    return request.param


@pytest.fixture(params=["class", "instance"])
def make(request):
    return (lambda cls: cls) if request.param == "class" else (lambda cls: cls())


def declare(base, **body):
    return type(base)("Declared", (base,), body)


def instance_of(container):
    return container() if isinstance(container, type) else container


def test_container_overrides_are_undone_one_by_one_or_all_at_once(base, make):
    app, first, second = (make(declare(base, db=providers.Object(name))) for name in ("real", "first", "second"))
    app.override(first)
    app.override(second)
    assert (app.db(), app.overridden) == ("second", (first, second))
    app.reset_last_overriding()
    assert (app.db(), app.overridden) == ("first", (first,))
    app.override(second)
    app.reset_override()
    assert (app.db(), app.overridden) == ("real", ())
    with pytest.raises(errors.Error, match="not overridden"):
        app.reset_last_overriding()
    with pytest.raises(errors.Error, match="itself"):
        app.override(app)


def test_undoing_an_override_undoes_the_components_that_it_brought_and_no_others(make):
    app = make(declare(RegistryContainer, tools=Components(x="real"), stores=Components(y="real")))
    app.override(make(declare(RegistryContainer, tools=Components(x="fake"))))
    app.override(make(declare(RegistryContainer, stores=Components(y="fake"))))
    seen = []
    for _ in range(2):
        seen.append((instance_of(app).tools["x"](), instance_of(app).stores["y"]()))
        app.reset_last_overriding()
    assert seen == [("fake", "fake"), ("fake", "real")]
    assert instance_of(app).tools["x"]() == "real"


def test_an_override_on_a_class_reaches_no_unrelated_class():
    app, unrelated = declare(RegistryContainer), declare(RegistryContainer)
    app.override(declare(RegistryContainer, tools=Components(x=1), tenants=providers.Object({"acme": Tenant()})))
    with app().registry().run(tenant="acme") as run:
        assert run.tools["x"] == 1
    assert "x" not in unrelated().tools()
    assert not unrelated.tenants.overridden


def test_an_overriding_container_leaves_alone_what_it_does_not_declare(make):
    app = make(declare(RegistryContainer, registry_options=providers.Dict(max_tenants=7)))
    app.override(make(declare(RegistryContainer)))
    assert app.registry_options() == {"max_tenants": 7}


def test_a_container_has_its_own_components_again_once_it_overrides_no_other():
    app, fakes = (declare(RegistryContainer, tools=Components(x=name))() for name in ("real", "fake"))
    app.override(fakes)
    app.reset_last_overriding()
    assert (app.tools["x"](), fakes.tools["x"]()) == ("real", "fake")


def test_settings_come_from_the_first_base_that_declares_them():
    with_tenants = declare(RegistryContainer, tenants=providers.Object({"acme": Tenant()}))

    class Both(declare(RegistryContainer), with_tenants):
        pass

    with Both().registry().run(tenant="acme") as run:
        assert run.config.tenant == "acme"


def test_a_nested_containers_override_is_undone(base):
    outer = declare(containers.DeclarativeContainer, ai=providers.Container(declare(base, db=providers.Object(1))))()
    with outer.ai.override(declare(base, db=providers.Object(2))()):
        assert outer.ai.db() == 2
    assert outer.ai.db() == 1


def test_provider_type_restricts_the_apps_own_providers(base):
    strict = declare(base, provider_type=providers.Object, x=providers.Object(1))
    app = strict()
    assert (app.x(), strict.provider_type, app.provider_type) == (1, providers.Object, providers.Object)
    for attempt in (
        lambda: declare(strict, y=providers.Factory(list)),
        lambda: declare(base, provider_type=providers.Object, y=providers.Factory(list)),
        lambda: setattr(strict, "y", providers.Factory(list)),
        lambda: setattr(app, "y", providers.Factory(list)),
    ):
        with pytest.raises(errors.Error, match="can contain only"):
            attempt()


def test_provider_type_leaves_room_for_components_and_tenants():
    strict = declare(RegistryContainer, provider_type=providers.Factory)
    app = declare(strict, tools=Components(x=1), tenants=providers.Object({"acme": Tenant()}))()
    with app.registry().run(tenant="acme"):
        assert app.tools["x"]() == 1


def test_a_copied_container_keeps_overrides_and_shares_no_singleton(base):
    app = declare(base, db=providers.Singleton(list), name=providers.Object("real"))()
    app.name.override("fake")
    db = app.db()
    copied = copy.deepcopy(app)
    assert (copied.name(), copied.db()) == ("fake", [])
    assert copied.db() is not db


class App(RegistryContainer):
    credentials = Components(key="app")
    stores = Components(
        crm=Component(providers.Factory(dict, key=credentials["key"]), lifetime="app"),
        cache="real",
    )
    service = providers.Factory(dict, crm=stores["crm"])
    tenants = providers.Object({"acme": Tenant(credentials={"key": "acme"})})


@pytest.mark.parametrize("nested", [False, True])
def test_a_copied_container_has_a_registry_of_its_own(nested):
    top = declare(containers.DeclarativeContainer, ai=providers.Container(App))() if nested else App()
    app = top.ai if nested else top
    app.stores["cache"].override("fake")
    crm = app.registry().root.stores["crm"]
    copied = copy.deepcopy(top).ai if nested else copy.deepcopy(top)
    assert copied.registry() is not app.registry()
    assert copied.registry().root.stores["crm"] is not crm
    with copied.registry().run(tenant="acme"):
        assert (copied.service(), copied.stores["cache"]()) == ({"crm": {"key": "acme"}}, "fake")
    copied.stores.reset_override()
    assert (copied.registry().root.stores["cache"], app.registry().root.stores["cache"]) == ("real", "fake")


def test_a_copied_container_is_checked_for_captive_singletons():
    copied = copy.deepcopy(App())
    copied.keeper = providers.Singleton(dict, crm=copied.stores["crm"])
    with pytest.raises(CaptiveDependency), copied.registry().run(tenant="acme"):
        pass


def test_a_copied_provider_looks_in_the_same_registry():
    app = App()
    copied = copy.deepcopy(app.service)
    with app.registry().run(tenant="acme"):
        assert copied()["crm"] is app.service()["crm"]


def test_a_copied_source_with_bare_refs_works_as_a_source_only():
    registry = Registry()
    source = copy.deepcopy(
        providers.Factory(dict, one=Ref("credential:key"), all=providers.List(Ref("credential:key")))
    )
    with registry.run(credentials={"key": "k"}, stores={"x": source}) as run:
        assert run.stores["x"] == {"one": "k", "all": ["k"]}
        with pytest.raises(ScopeError, match="belongs to no registry"):
            source()


def test_the_copy_decorator_points_inherited_sources_at_the_new_providers():
    class Base(RegistryContainer):
        db = providers.Object("base")
        tools = Components(x=providers.Factory(dict, db=db))
        service = providers.Factory(dict, x=tools["x"])

    @containers.copy(Base)
    class Derived(Base):
        db = providers.Object("derived")

    assert (Derived().service(), Base().service()) == ({"x": {"db": "derived"}}, {"x": {"db": "base"}})


def test_the_container_reaches_the_providers_inside_sources():
    started = []
    source = providers.Factory(dict, a=providers.Resource(lambda: started.append(1)), b=providers.Dependency())
    app = declare(RegistryContainer, tools=Components(x=source))()
    app.init_resources()
    assert started == [1]
    with pytest.raises(errors.Error, match="undefined dependencies"):
        app.check_dependencies()
