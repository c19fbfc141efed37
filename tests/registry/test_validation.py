import json
import socket
from pathlib import Path

import pytest
from dependency_injector import providers

from agentroster import Component, Components, Ref, Registry, RegistryContainer, Required, Snapshot, Tenant
from agentroster.errors import (
    CaptiveDependency,
    ComponentNotFound,
    DependencyCycle,
    InvalidDefinition,
    InvalidSchema,
    MissingDependency,
    UnknownTenant,
)

SAMPLE = Path(__file__).parents[1] / "samples" / "snapshot_v1.json"


def needs(*refs):
    return providers.Factory(pytest.fail, *map(Ref, refs))


def test_validate_lists_every_problem_and_builds_nothing(registry):
    def odd(connection: socket.socket): ...

    registry.agents.register("a", needs("tool:absent", "agent:b"))
    registry.agents.register("b", needs("agent:a"))
    registry.agents.register("c", needs("agent:c"))
    registry.credentials.register("key", Required())
    registry.tools.alias("old", "gone", reason="")
    registry.tools.register("typo", print, schema={"properties": {"a": {"type": "str"}}, "required": "a"})
    registry.tools.register(odd)
    found = sorted((type(problem).__name__, str(problem)) for problem in registry.validate())
    expected = [
        (ComponentNotFound, 'alias of "gone"'),
        (DependencyCycle, "agent:a -> agent:b"),
        (DependencyCycle, "agent:c -> agent:c"),
        (InvalidSchema, 'tool "odd" has a parameter without a JSON Schema'),
        (InvalidSchema, "#/properties/a/type: 'str'"),
        (InvalidSchema, "#/required: 'a' is not of type 'array'"),
        (MissingDependency, 'credential "key" is required'),
        (MissingDependency, 'tool "absent" is not registered in the app.\n  needed by agent:a'),
    ]
    assert len(found) == len(expected)
    for (name, message), (cls, part) in zip(found, expected, strict=True):
        assert name == cls.__name__
        assert part in message


def test_validate_checks_each_tenant_and_reports_what_they_share_once():
    registry = Registry(
        tenants={
            "good": Tenant(credentials={"key": "k"}),
            "keyless": Tenant(),
            "strict": Tenant(credentials={"key": "k"}, deny={"tools": ["refund", "serch"]}),
        }
    )
    registry.credentials.register("key", Required())
    registry.credentials.register("token", Component(Required(), lifetime="run"))
    registry.tools.register("refund", print)
    registry.tools.register("search", print)
    registry.agents.register("support", needs("tool:refund", "store:nowhere"))
    assert [str(problem).splitlines()[0].split(". Give")[0] for problem in registry.validate()] == [
        'store "nowhere" is not registered in the app.',
        'credential "key" is required, but nothing supplies it for tenant "keyless"',
        'tool "refund" is denied for tenant "strict": the tenant\'s deny list has "refund"',
        'deny names tool "serch" for tenant "strict", which is not registered. Did you mean "search"?',
    ]
    assert registry.tenants.loaded() == []


def test_validate_takes_the_ids_of_tenants_that_a_function_supplies():
    registry = Registry(tenants={"acme": Tenant()}.get)
    registry.credentials.register("key", Required())
    assert registry.validate() == []
    assert [type(problem) for problem in registry.validate(["acme", "gone"])] == [MissingDependency, UnknownTenant]


@pytest.fixture
def snapshot(shared):
    options = {"lifetime": "tenant", "tags": ["sales"], "event_kinds": ["store.read"]}
    shared.stores.register("CRM@2", needs("credential:key"), **options)
    shared.stores.alias("contacts", "crm", reason="renamed")
    with shared.run(tenant="acme"):
        return shared.snapshot()


def test_version_1_is_written_and_opens_whole(snapshot):
    assert json.loads(snapshot.model_dump_json()) == json.loads(SAMPLE.read_text())
    assert Snapshot.model_validate_json(SAMPLE.read_bytes()) == snapshot


def test_mermaid_draws_dependencies_and_aliases(snapshot):
    lines = [line.strip() for line in snapshot.mermaid().splitlines()]
    assert lines[:3] == ["flowchart LR", 'n0["credential:key"]', 'n1["store:crm@2"]']
    assert lines[3:] == ['n2["store:contacts"]', "n1 --> n0", "n2 -.-> n1"]


def test_a_snapshot_does_not_depend_on_the_order_of_registration():
    one, other = Registry(), Registry()
    for registry, names in ((one, "abc"), (other, "cba")):
        for name in names:
            registry.stores.register(name, object())
    assert one.snapshot().model_dump_json() == other.snapshot().model_dump_json()


def test_a_snapshot_has_no_secret_and_no_denied_name(shared):
    def search(api_key: str = "default-s3cret", account: str = "acme-key-123"): ...

    shared.tools.register(search, description="See https://crm.test/?token=url-s3cret or from-configurable")
    shared.tools.register("refund", print)
    shared.tools.alias("pay_back", "refund", reason="")
    with shared.run(tenant="acme", deny={"tools": ["refund"]}, configurable={"crm": "from-configurable"}):
        text = shared.snapshot().model_dump_json()
    assert "tool:search" in text
    assert not [word for word in ("s3cret", "acme-key-123", "from-configurable", "refund") if word in text]


@pytest.mark.parametrize("view", ["stores", "tools"])
def test_a_singleton_that_a_later_override_brings_in_is_listed_once(view):
    registry, source = Registry({"acme": Tenant(), "globex": Tenant()}), providers.Factory(dict)
    getattr(registry, view).register("db", source, lifetime="run")
    with source.override(providers.Singleton(dict)):
        (problem,) = registry.validate()
        assert isinstance(problem, InvalidDefinition) and "comes from a Singleton" in str(problem)
    assert registry.validate() == []


def test_a_captive_singleton_that_a_later_override_brings_in_is_listed():
    class App(RegistryContainer):
        credentials = Components(key="secret")
        client = providers.Factory(dict)

    app = App()
    with app.client.override(providers.Singleton(dict, key=app.credentials["key"])):
        assert [type(problem) for problem in app.registry().validate()] == [CaptiveDependency]
    assert app.registry().validate() == []
