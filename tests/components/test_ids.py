import copy
import pickle

import pytest

from agentroster import ComponentId, errors
from agentroster.errors import ComponentNotFound, DuplicateComponent, InvalidName, RegistryError


def test_an_id_knows_its_parts():
    id = ComponentId("tool:CRM/eu/Search-Users@1.2")
    assert id == "tool:crm/eu/search_users@1.2"
    assert (id.kind, id.namespace, id.name, id.version) == ("tool", "crm/eu", "search_users", "1.2")


def test_an_id_survives_copying_and_pickling_with_its_spelling():
    id = ComponentId("agent:My-Agent")
    for twin in (copy.deepcopy(id), pickle.loads(pickle.dumps(id))):
        assert (twin, twin.spelling) == (id, "My-Agent")


@pytest.mark.parametrize(("typed", "normal"), [("my-agent", "my_agent"), ("GPT-4.1-mini", "gpt_4_1_mini")])
def test_names_are_normalised_and_the_typed_spelling_is_kept(registry, typed, normal):
    registry.models.register(typed, "handle")
    assert registry.models.get(normal) == registry.models[typed] == registry.models.get(f"model:{typed}") == "handle"
    descriptor = registry.models.describe(normal)
    assert (descriptor.id, descriptor.metadata.display_name) == (f"model:{normal}", typed)


@pytest.mark.parametrize(
    "name", ["", " ", "two words", "a\n", "café", "a/", "/a", "a@", "a@1@2", "a*", "x" * 129, "agent:a", "\u212a"]
)
def test_invalid_names_are_refused(registry, name):
    with pytest.raises(InvalidName):
        registry.tools.register(name, print)
    with pytest.raises(InvalidName):
        registry.tools.get(name)
    assert name not in registry.tools


def test_a_name_may_have_128_characters(registry):
    registry.tools.register("x" * 128, print)
    assert "x" * 128 in registry.tools


def test_a_duplicate_raises_in_any_spelling_unless_it_replaces(registry):
    registry.stores.register("my-db", 1)
    with pytest.raises(DuplicateComponent, match="replace=True"):
        registry.stores.register("My.DB", 2)
    registry.stores.register("my_db", 3, replace=True)
    assert registry.stores.get("my-db") == 3


def test_two_spellings_in_one_mapping_are_a_duplicate(registry):
    with pytest.raises(DuplicateComponent):
        registry.run(tools={"a-b": 1, "a_b": 2})


def test_a_versioned_id_is_never_replaced(registry):
    registry.stores.register("db@1", 1)
    with pytest.raises(DuplicateComponent, match="never replaced"):
        registry.stores.register("db@1", 2, replace=True)


def test_a_bare_reference_means_the_unversioned_entry_else_the_highest_version(registry):
    for version in ("1.9", "1.10", "1.10rc1", "1.2"):
        registry.stores.register(f"db@{version}", version)
    assert registry.stores.get("db") == "1.10"
    assert [d.id.version for d in registry.stores.list()] == ["1.2", "1.9", "1.10rc1", "1.10"]
    registry.stores.register("db", "bare")
    assert (registry.stores.get("db"), registry.stores.get("db@1.9")) == ("bare", "1.9")
    with pytest.raises(ComponentNotFound):
        registry.stores.get("db@3")


def test_every_error_of_the_contract_is_a_registry_error():
    names = """DuplicateComponent ComponentNotFound InvalidName InvalidSchema MissingDependency DependencyCycle
        CaptiveDependency TypeMismatch RegistryLocked ScopeError ScopeClosed UnknownTenant LimitExceeded
        ListenerFailed EventQueueFull RedactionFailed NoModelAvailable InvalidDefinition"""
    assert all(issubclass(getattr(errors, name), RegistryError) for name in names.split())
    assert issubclass(ComponentNotFound, KeyError)
