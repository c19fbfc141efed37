import json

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


def load(tmp_path, properties):
    (file := tmp_path / "definition.json").write_text(
        json.dumps({"name": "p", "tools": [{"name": "t", "parameters": properties}]})
    )
    return Plugin.load(file)


def many(count, **fields):
    return [{"name": f"p{number}", "type": "string", **fields} for number in range(count)]


@pytest.mark.parametrize(
    ("properties", "limit"),
    [
        (lambda: many(1, enum=[0] * 500_000), "500,000 values"),
        (lambda: many(1, display={"show": {"$or": [{"a": 1}] * 10_000}}), "20,000 values in display"),
        (lambda: many(1, display={"show": {"a." * 20_000: 1}}), "20,000 values in display"),
        (lambda: many(5001, type="file_ref"), "5,000 properties of the types"),
        (lambda: many(2001, pattern="a"), "2,000 patterns"),
        (lambda: many(1, pattern="a" * 200_001), "200,000 characters in patterns"),
        (lambda: many(21, pattern=r"^\p{L}{1,100}-$"), "20 patterns that are large"),
        (lambda: many(21, display={"show": {"a": {"$regex": r"^\p{L}{1,100}-$"}}}), "20 patterns that are large"),
    ],
)
def test_a_file_that_would_take_long_to_install_is_refused_with_the_limit(tmp_path, properties, limit):
    with pytest.raises(InvalidDefinition, match=f"definition.json: it has more than {limit}"):
        load(tmp_path, properties())


@pytest.mark.parametrize("pattern", [r"^[\w.+-]{1,64}@[\w.-]{1,255}$", r"^\p{L}+$", r"^(?!-)[^/]{1,100}$"])
def test_everyday_patterns_are_not_large(tmp_path, pattern):
    assert load(tmp_path, many(21, pattern=pattern)).problems() == []


def test_a_condition_on_a_field_with_a_huge_default_is_a_problem(tmp_path):
    shown = {"name": "b", "type": "string", "required": True, "display": {"show": {"p0": "x"}}}
    (problem,) = load(tmp_path, [*many(1, default="x" * 10_000), shown]).problems()
    assert 'compares "p0", whose default is over 10,000 characters' in problem.message
