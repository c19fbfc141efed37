import gc
import weakref

import pytest
from dependency_injector import providers

from agentroster import Component, ModelResolverPolicy, Ref, Registry, Release, RunConfig, Tenant
from agentroster.errors import ComponentNotFound, DuplicateComponent


def with_versions(*versions, **tenants):
    registry = Registry(tenants or None)
    for version in versions:
        registry.prompts.register(f"support@{version}", version)
    return registry


@pytest.mark.parametrize(
    ("versions", "default"),
    [
        (["1", "2rc1"], "1"),
        (["1", "2-beta", "3.dev4"], "1"),
        (["1", "2rc1", "2"], "2"),
        (["2rc1", "2rc2"], "2rc2"),
        (["v1", "v2"], "v2"),
        (["1", "2+eu"], "2+eu"),
        (["1", "2.post1"], "2.post1"),
    ],
)
def test_a_pre_release_is_the_default_only_while_there_is_no_final_version(versions, default):
    assert with_versions(*versions).prompts["support"] == default


def test_a_hidden_version_is_the_default_only_while_there_is_no_other():
    registry = with_versions("1")
    registry.prompts.register("support@2", "2", hidden=True)
    assert (registry.prompts["support"], registry.prompts["support@2"]) == ("1", "2")
    registry.prompts.remove("support@1")
    assert registry.prompts["support"] == "2"


@pytest.mark.parametrize(("own", "default"), [("3rc1", "2"), ("1", "own")])
def test_a_tenants_own_version_comes_first_if_it_is_final(own, default):
    registry = with_versions("2", acme=Tenant(prompts={f"support@{own}": "own"}))
    with registry.run(tenant="acme"):
        assert registry.prompts["support"] == default


def test_a_tenants_hidden_version_still_replaces_the_apps_unversioned_entry():
    registry = Registry({"acme": Tenant(credentials={"key@1": Component("acme's", hidden=True)})})
    registry.credentials.register("key", "the app's")
    with registry.run(tenant="acme"):
        assert registry.credentials["key"] == "acme's"


@pytest.mark.parametrize(
    ("lists", "visible"),
    [
        ({"allow": {"prompts": ["support@1"]}}, ["1"]),
        ({"allow": {"prompts": ["support@1", "support@2"]}}, ["1", "2"]),
        ({"deny": {"prompts": ["support@3"]}}, ["1", "2"]),
        ({"deny": {"prompts": ["support@1"]}}, ["2", "3"]),
        ({"deny": {"prompts": ["help@3"]}}, ["1", "2"]),
        ({"allow": {"prompts": ["help@2"]}}, ["2"]),
        ({"allow": {"prompts": ["support"]}, "deny": {"prompts": ["support@3"]}}, ["1", "2"]),
        ({"deny": {"prompts": ["support"]}}, []),
    ],
)
def test_a_version_in_a_list_means_that_version(lists, visible):
    registry = with_versions("1", "2", "3", acme=Tenant(**lists), plain=Tenant())
    registry.prompts.alias("help", "support", reason="renamed")
    with registry.run(tenant="plain", **lists) as run:
        job = RunConfig.from_json(run.config.to_json())
    for options in ({"tenant": "acme"}, {"tenant": "plain", **lists}, {"parent": job}):
        with registry.run(**options):
            assert [each.id.version for each in registry.prompts.list()] == visible
            assert [each for each in "123" if f"support@{each}" in registry.prompts] == visible
            assert [registry.prompts[name] for name in ["support"] if name in registry.prompts] == visible[-1:]


def test_a_child_cannot_widen_an_allowed_version():
    registry = with_versions("1", "2")
    with registry.run(allow={"prompts": ["support@1"]}), registry.run(allow={"prompts": ["support"]}) as child:
        assert (child.prompts["support"], child.config.allow["prompts"]) == ("1", ("support@1",))


def test_allowing_a_version_does_not_allow_the_unversioned_entry():
    registry = with_versions("1")
    registry.prompts.register("support", "bare")
    with registry.run(allow={"prompts": ["support@1"]}):
        assert registry.prompts["support"] == "1"


def test_a_ref_to_a_version_of_its_own_name_is_a_pin():
    registry = with_versions("1", "2", acme=Tenant(prompts={"support": Ref("prompt:support@1")}))
    assert registry.validate() == []
    with registry.run(tenant="acme"):
        assert (registry.prompts["support"], registry.prompts["support@2"]) == ("1", "2")


def test_a_tag_gives_the_version_that_the_name_means():
    registry = Registry(model_policy=ModelResolverPolicy(default_model="cheap"))
    for version in "123":
        registry.models.register(f"fast@{version}", version, tags=["cheap"])
    registry.models.register("fast", Release("2"))
    assert registry.models.resolve()[0] == "2"


def make(**settings):
    return settings


@pytest.mark.parametrize(
    ("source", "other"),
    [
        (lambda: "Be brief.", "Be rude."),
        (lambda: {"a": [1]}, {"a": [True]}),
        (lambda: make, print),
        (lambda: providers.Factory(make, key=Ref("credential:a")), providers.Factory(make, key=Ref("credential:b"))),
        (lambda: Component("same", tags=["a"]), Component("same", tags=["b"])),
    ],
)
def test_a_removed_version_comes_back_only_as_it_was(registry, source, other):
    registry.stores.register("db@1", source())
    for _ in range(2):
        registry.stores.remove("db@1")
        with pytest.raises(DuplicateComponent, match="cannot come back with other content"):
            registry.stores.register("db@1", other)
        with pytest.raises(ComponentNotFound):
            registry.stores.get("db@1")
        registry.stores.register("db@1", source())


def test_a_hidden_version_can_come_back_in_sight(registry):
    registry.prompts.register("support@1", "Be brief.", hidden=True)
    registry.prompts.remove("support@1")
    registry.prompts.register("support@1", "Be brief.")
    assert len(registry.prompts.list()) == 1


def test_a_removed_version_is_not_kept_alive(registry):
    class Client:
        pass

    gone = weakref.ref(registry.stores.register("db@1", Client()))
    registry.stores.remove("db@1")
    gc.collect()
    assert gone() is None
    with pytest.raises(DuplicateComponent):
        registry.stores.register("db@1", Client())
