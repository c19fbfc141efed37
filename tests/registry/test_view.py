import functools
from dataclasses import dataclass
from typing import Annotated, Literal

import jsonschema
import pytest
from dependency_injector import providers
from dependency_injector.wiring import Provide
from pydantic import BaseModel, Field

from agentroster import Component, Ref, Registry, Required, RunConfig, Tenant
from agentroster.errors import (
    ComponentNotFound,
    DependencyCycle,
    DuplicateComponent,
    InvalidDefinition,
    InvalidName,
    MissingDependency,
    RegistryLocked,
    ScopeError,
    TypeMismatch,
)

VIEWS = ["agents", "graphs", "models", "tools", "stores", "middleware", "listeners", "credentials"]


@dataclass
class Thing:
    part: object = None
    size: int = 0


@pytest.mark.parametrize("name", VIEWS)
def test_one_view_serves_every_kind(registry, name):
    view = getattr(registry, name)
    view.register("b", thing := lambda *args: None)
    view.register("a", thing)
    assert view.get("a") is view["a"] is thing
    assert [d.id for d in view.list()] == [f"{view.kind}:a", f"{view.kind}:b"]
    view.remove("a")
    assert ("a" in view, "b" in view) == (False, True)
    assert [other for other in VIEWS if "b" in getattr(registry, other)] == [name]


def test_registries_share_nothing():
    one, other = Registry(), Registry()
    one.tools.register("x", print)
    with one.run(tools={"y": print}, user="u"):
        assert (other.tools.list(), other.config.user) == ([], None)


def test_register_takes_the_objects_name_and_decorates(registry):
    @registry.tools.register
    def refund(): ...

    @registry.tools.register(tags=["crm"])
    def search(): ...

    @registry.tools.register("crm/export@2")
    def anything(): ...

    assert [registry.tools[name] for name in ("refund", "search", "crm/export")] == [refund, search, anything]
    assert registry.tools.describe("search").metadata.tags == ("crm",)
    with pytest.raises(InvalidName, match="no name of its own"):
        registry.stores.register(Thing())


@pytest.mark.parametrize("place", ["register", "tenant", "run", "override"])
@pytest.mark.parametrize(
    "source",
    [Thing(1), providers.Factory(Thing, 1), providers.Object(Thing(1)), Component(providers.Factory(Thing, 1))],
)
def test_every_form_of_source_works_in_every_place(place, source):
    given = {name: {"stores": {"x": source}} if name == place else {} for name in ("tenant", "run", "override")}
    registry = Registry(tenants={"acme": Tenant(**given["tenant"])})
    registry.stores.register("x", source if place == "register" else Required())
    with registry.override(**given["override"]), registry.run(tenant="acme", **given["run"]):
        assert registry.stores.get("x") == Thing(1)


def test_a_required_that_no_layer_fills_raises(shared):
    shared.credentials.register("token", Required())
    shared.stores.register("crm", providers.Factory(Thing, Ref("credential:token")))
    with shared.run(tenant="acme"), pytest.raises(MissingDependency, match=r'(?s)"acme".*needed by store:crm'):
        shared.stores.get("crm")


def test_a_tenant_can_leave_a_component_to_its_runs():
    registry = Registry(tenants={"acme": Tenant(credentials={"token": Required()})})
    registry.credentials.register("token", "the app's")
    with registry.run(tenant="acme"), pytest.raises(MissingDependency):
        registry.credentials.get("token")


def test_get_checks_the_type(registry):
    registry.stores.register("x", [1])
    assert registry.stores.get("x", list) == registry.stores.get("x", list[int]) == [1]
    with pytest.raises(TypeMismatch, match='store "x" is a list, not a Thing'):
        registry.stores.get("x", Thing)
    with registry.override(stores={"x": "a fake"}):
        assert registry.stores.get("x", list) == "a fake"


def test_create_takes_arguments_and_is_never_cached(registry):
    registry.stores.register("x", providers.Factory(Thing, part="declared"), lifetime="app")
    cached = registry.stores.get("x")
    assert registry.stores.create("x", size=2) == Thing("declared", 2)
    assert registry.stores.create("x", part="mine") == Thing("mine")
    assert registry.stores.create("x") is not cached
    assert registry.stores.get("x") is cached
    registry.stores.register_factory("free", dict)
    assert registry.stores.create("free", ref=1, a__b=2) == {"ref": 1, "a__b": 2}
    registry.stores.register("plain", Thing())
    with pytest.raises(TypeMismatch, match="plain object"):
        registry.stores.create("plain")


def test_describing_builds_nothing(registry):
    options = {"description": "Helps", "tags": ["a"], "capabilities": ["b"], "created_by": "me", "provider": "p"}
    factory = providers.Factory(pytest.fail, Ref("model:fast"), tools=providers.List(Ref("tool:x")))
    registry.agents.register("support", factory, dependencies=["store:db"], event_kinds=["my.event"], **options)
    descriptor = registry.agents.describe("support")
    assert "support" in registry.agents
    assert registry.agents.list() == [descriptor] == [registry.resolve("agent:support")]
    assert descriptor.dependencies == ("model:fast", "tool:x", "store:db")
    assert descriptor.event_kinds == ("my.event",)
    metadata = descriptor.metadata
    assert (metadata.description, metadata.tags, metadata.capabilities) == ("Helps", ("a",), ("b",))
    assert (metadata.created_by, metadata.provider) == ("me", "p")


def test_resolve_describes_as_another_config_would_see_it():
    registry = Registry(tenants={"acme": Tenant(tools={"x": Component(print, description="acme's")})})
    registry.tools.register("x", print, description="the app's")
    assert registry.root.resolve("tool:x").metadata.description == "the app's"
    assert registry.resolve("tool:x", RunConfig(tenant="acme")).layer == "tenant"
    with pytest.raises(ComponentNotFound):
        registry.resolve("tool:x", RunConfig(tenant="acme", deny={"tools": ["x"]}))


def test_hidden_components_work_but_are_listed_only_on_request(registry):
    registry.agents.register("builder", print, hidden=True)
    assert (registry.agents.list(), registry.agents.get("builder")) == ([], print)
    assert len(registry.agents.list(include_hidden=True)) == 1


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (print, {"lifetme": "run"}, 'Did you mean "lifetime"'),
        (providers.Factory(Thing), {"lifetime": "request"}, "not 'request'"),
        (Thing, {"lifetime": "run"}, "providers.Factory"),
        (providers.Singleton(Thing), {"lifetime": "tenant"}, "one object for everyone"),
        (print, {"content": True}, "only listeners"),
    ],
)
def test_options_that_cannot_work_are_refused(registry, source, options, message):
    with pytest.raises(InvalidDefinition, match=message):
        registry.stores.register("x", source, **options)


class Receipt(BaseModel):
    total: float


def refund(order: int, reason: Annotated[Literal["late", "lost"], Field(description="Why")] = "late") -> Receipt:
    """Refund an order.

    In full.
    """


class Refund:
    """Refund an order.

    In full.
    """

    def __call__(
        self, order: "int", reason: Annotated[Literal["late", "lost"], Field(description="Why")] = "late"
    ) -> "Receipt": ...


@pytest.mark.parametrize("source", [refund, Refund(), providers.Factory(Refund), functools.partial(refund)])
def test_a_tool_gets_its_description_and_schemas_from_its_signature(registry, source):
    registry.tools.register("refund", source)
    metadata = registry.tools.describe("refund").metadata
    assert metadata.description == "Refund an order.\n\nIn full."
    assert metadata.schema["properties"]["reason"]["description"] == "Why"
    assert metadata.output_schema["properties"]["total"]["type"] == "number"
    jsonschema.Draft202012Validator.check_schema(metadata.schema)
    valid = jsonschema.Draft202012Validator(metadata.schema).is_valid
    assert [valid(x) for x in ({"order": 1}, {}, {"order": 1, "reason": "x"}, {"order": 1, "y": 2})] == [1, 0, 0, 0]


def test_a_tools_schema_leaves_out_what_its_caller_must_not_set(registry):
    def search(query: str, key: str, config: RunConfig, db=Provide["db"]): ...

    registry.tools.register("search", functools.partial(search, key="s3cret-key"))
    assert list(registry.tools.describe("search").metadata.schema["properties"]) == ["query"]


def test_changing_a_described_schema_changes_nothing(registry):
    registry.tools.register(refund)
    registry.tools.describe("refund").metadata.schema["properties"].clear()
    assert "order" in registry.tools.describe("refund").metadata.schema["properties"]


def test_aliases_chain(registry):
    registry.tools.register("new@2", print)
    registry.tools.alias("old", "new", reason="renamed")
    registry.tools.alias("oldest", "old", reason="renamed")
    assert registry.tools.get("oldest") is registry.tools.get("old@2") is print
    assert registry.tools.describe("oldest").id == "tool:new@2"
    assert len(registry.tools.list()) == 1
    registry.tools.remove("oldest")
    assert "oldest" not in registry.tools


def test_alias_loops_and_shadowing_are_refused(registry):
    registry.tools.register("real", print)
    registry.tools.alias("a", "b", reason="")
    for old, new in (("b", "a"), ("c", "c")):
        with pytest.raises(DependencyCycle):
            registry.tools.alias(old, new, reason="")
    for old in ("real", "a"):
        with pytest.raises(DuplicateComponent):
            registry.tools.alias(old, "other", reason="")
    with pytest.raises(DuplicateComponent, match="alias"):
        registry.tools.register("a", print)


def test_a_tenants_component_survives_the_rename(shared):
    shared.credentials.register("crm_key", "the app's")
    shared.credentials.alias("key", "crm_key", reason="renamed")
    with shared.run(tenant="acme"):
        assert shared.credentials.get("crm_key") == shared.credentials.get("key") == "acme-key-123"
        assert len(shared.credentials.list()) == 1


def test_remove_names_what_is_missing_or_inherited(registry):
    registry.tools.register("refund", print)
    with pytest.raises(ComponentNotFound, match="refund"):
        registry.tools.remove("refnd")
    with registry.run() as run, pytest.raises(ScopeError, match="deny"):
        run.tools.remove("refund")


def test_lock_refuses_app_level_changes_only(shared):
    shared.tools.register("x", print)
    shared.lock()
    for change in (
        lambda: shared.tools.register("y", print),
        lambda: shared.tools.remove("x"),
        lambda: shared.root.tools.alias("z", "x", reason=""),
    ):
        with pytest.raises(RegistryLocked):
            change()
    with shared.override(tools={"x": len}), shared.run(tenant="acme") as run:
        run.tools.register("y", max)
        assert (run.tools["x"], run.tools["y"]) == (len, max)


def test_a_message_says_what_where_by_which_path_and_what_to_do(shared):
    shared.tools.register("lookup_user", print)
    shared.graphs.register("triage", providers.Factory(Thing, Ref("tool:lookup_usr")))
    shared.agents.register("support", providers.Factory(Thing, Ref("graph:triage")))
    with shared.run(tenant="acme"), pytest.raises(ComponentNotFound) as raised:
        shared.agents.get("support")
    assert str(raised.value) == (
        'tool "lookup_usr" is not registered for tenant "acme". Did you mean "lookup_user"?\n'
        "  needed by agent:support -> graph:triage"
    )


def test_names_that_do_not_exist_are_not_remembered_for_ever(registry):
    for number in range(5000):
        assert f"made_up_{number}" not in registry.tools
    assert len(registry._app.names.lookups) < 1100
