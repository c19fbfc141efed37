import pytest

from agentroster.errors import InvalidDefinition
from agentroster.sources import Plugin


def with_properties(count):
    return {"name": "wide", "parameters": [{"name": f"p{number}", "type": "string"} for number in range(count)]}


def test_a_feature_has_at_most_two_thousand_properties():
    assert Plugin("p", tools=[with_properties(2000)]).problems() == []
    (problem,) = Plugin("p", tools=[with_properties(2001)]).problems()
    assert problem.message == 'tool "wide": it has more than 2,000 properties'


def test_a_plugin_has_at_most_twenty_thousand_tools():
    plugin = Plugin("p", tools=[{"name": f"t{number}"} for number in range(20_000)])
    plugin.register("tool", {"name": "t0"}, replace=True)
    with pytest.raises(InvalidDefinition, match="at most 20,000 tools"):
        plugin.register("tool", {"name": "another"})


def test_a_hundred_problems_are_listed_and_a_secret_behind_them_is_still_not_saved(tmp_path):
    broken = [{"name": f"t{number}", "parameters": [{"name": "a", "type": "strin"}]} for number in range(150)]
    secret = {"name": "last", "parameters": [{"name": "key", "type": "encrypted_string", "default": "hunter2"}]}
    plugin = Plugin("p", tools=[*broken, secret])
    assert len(plugin.problems()) == 100
    with pytest.raises(InvalidDefinition, match="is secret"):
        plugin.save(tmp_path / "definition.json")
