import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from agentroster import Registry, RunConfig, Tenant
from agentroster.errors import ComponentNotFound, InvalidDefinition, MissingDependency, UnknownTenant
from agentroster.limits import Budget, Concurrency, Rate

SAMPLE = Path(__file__).parents[1] / "samples" / "run_config_v1.json"
ADDED_IN_2 = {"version": 2, "approve": {}, "limits": [], "versions": []}


def test_a_config_is_frozen_down_to_its_nested_containers(registry):
    with registry.run(metadata={"a": {"b": [{"c": {1}}]}}, deny={"tools": ["x"]}) as run:
        config = run.config
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.user = "x"
    nested = config.metadata["a"]
    for change in (nested.clear, lambda: nested["b"].append(1), lambda: nested["b"][0].update(d=1), config.deny.clear):
        with pytest.raises(TypeError, match="frozen"):
            change()
    assert config.metadata == {"a": {"b": [{"c": frozenset({1})}]}}


def test_a_child_that_changes_what_it_was_handed_changes_nobody_elses(registry):
    mine, tags = {"limits": {"rows": 1}}, ["a"]
    with registry.run(configurable=mine, tags=tags) as parent:
        mine["limits"]["rows"] = 2  # before the config is first read
        tags.append("late")
        with registry.run(configurable={"limits": {"rows": 9}}, tags=["b"]) as child:
            assert (child.config.configurable, child.config.tags) == ({"limits": {"rows": 9}}, ("a", "b"))
            with pytest.raises(TypeError):
                child.config.configurable["limits"]["rows"] = 10
        with registry.run() as sibling:
            for config in (parent.config, sibling.config):
                assert (config.configurable, config.tags) == ({"limits": {"rows": 1}}, ("a",))
    assert mine == {"limits": {"rows": 2}}


def test_children_inherit_all_but_the_local_fields(shared):
    options = {"user": "u", "thread_id": "t", "metadata": {"a": 1}, "model_policy": None}
    with shared.run(tenant="acme", local_tags=["x"], local_metadata={"b": 2}, **options) as parent:
        with shared.run(metadata={"c": 3}):
            child = shared.config
    assert (child.tenant, child.user, child.thread_id, child.metadata) == ("acme", "u", "t", {"a": 1, "c": 3})
    assert (child.local_tags, child.local_metadata) == ((), {})
    assert (parent.config.local_tags, parent.config.local_metadata) == (("x",), {"b": 2})


def test_limits_can_only_be_lowered():
    registry = Registry(tenants={"acme": Tenant(max_concurrency=8)})
    with registry.run(tenant="acme", max_concurrency=100, recursion_limit=40) as root:
        with registry.run(max_concurrency=2, recursion_limit=50) as child, registry.run(max_concurrency=5) as last:
            limits = [(run.config.max_concurrency, run.config.recursion_limit) for run in (root, child, last)]
    assert limits == [(8, 40), (2, 40), (2, 40)]
    assert (registry.root.config.max_concurrency, registry.root.config.recursion_limit) == (None, 25)


def test_the_tenants_configurable_beats_the_runs(shared):
    with shared.run(tenant="acme", configurable={"region": "us", "page": 2}):
        with shared.run(configurable={"region": "asia"}):
            assert shared.config.configurable == {"region": "eu", "page": 2}


def test_configurable_is_in_no_repr_or_json(registry):
    with registry.run(configurable={"token": "hunter2"}) as run:
        config = run.config
    shown = [repr(config), str(config), config.to_json(), TypeAdapter(RunConfig).dump_json(config).decode()]
    shown.append(repr(Tenant(configurable={"token": "hunter2"}, credentials={"key": "hunter2"})))
    assert not any("hunter2" in text for text in shown)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"user": 5}, "user must be a string"),
        ({"tags": [1]}, "list of strings"),
        ({"max_concurrency": 0}, "at least 1"),
        ({"metadata": ["a"]}, "must be a mapping"),
        ({"deny": {"tool": ["x"]}}, "cannot filter 'tool'"),
        ({"deny": ["refund"]}, "must be a mapping"),
        ({"allow": {"tools": None}}, "Give a list"),
        ({"tools": [print]}, "mapping by name"),
    ],
)
def test_bad_options_are_refused_with_the_cause(registry, options, message):
    with pytest.raises(InvalidDefinition, match=message):
        registry.run(**options)


def test_a_misspelt_option_is_refused_with_a_hint():
    with pytest.raises(TypeError, match='Did you mean "deny"'):
        Tenant(denied={"tools": ["refund"]})


def test_metadata_that_contains_itself_is_refused(registry):
    loop = {}
    loop["self"] = loop
    with pytest.raises(InvalidDefinition, match="contains itself"):
        registry.run(metadata=loop)


def test_version_1_opens_whole():
    config = RunConfig.from_json(SAMPLE.read_bytes())
    assert json.loads(config.to_json()) == json.loads(SAMPLE.read_text()) | ADDED_IN_2
    assert (config.tenant, config.deny, config.recursion_limit) == ("acme", {"tools": ("crm/delete",)}, 10)


@pytest.mark.parametrize(
    "damage",
    [{"version": 2}, {"version": 3}, {"deny": None}, {"surprise": 1}, {"components": ["bad name"]}],
)
def test_damaged_json_is_refused(damage):
    stored = {
        key: value for key, value in {**json.loads(SAMPLE.read_text()), **damage}.items() if key != "deny" or value
    }
    with pytest.raises(InvalidDefinition, match=next(iter(damage))):
        RunConfig.from_json(json.dumps(stored))


def test_a_continued_run_is_a_child_that_never_has_more_access(shared):
    for name in ("refund", "search", "export"):
        shared.tools.register(name, name)
    with shared.run(tenant="acme", user="u", credentials={"key": "narrow"}, allow={"tools": ["refund", "search"]}):
        with shared.run(deny={"tools": ["refund"]}) as run:
            config = run.config
            run.stores.register("scratch", {})  # after the config was read
            text = config.to_json()
    with shared.run(parent=RunConfig.from_json(text), allow={"tools": ["*"]}) as continued:
        assert (continued.config.parent_run_id, continued.config.root_run_id) == (config.run_id, config.root_run_id)
        assert (continued.config.user, continued.config.configurable) == ("u", {"region": "eu"})
        assert [d.id for d in continued.tools.list()] == ["tool:search"]
        with pytest.raises(ComponentNotFound):
            continued.tools.get("refund")
        for view, name in ((continued.credentials, "key"), (continued.stores, "scratch")):
            with pytest.raises(MissingDependency):
                view.get(name)
        again = continued.config.to_json()
    with shared.run(parent=RunConfig.from_json(again), credentials={"key": "given again"}):
        assert shared.credentials.get("key") == "given again"
        with pytest.raises(MissingDependency):
            shared.stores.get("scratch")


def test_a_continued_run_loads_its_tenant_itself(shared, registry):
    with shared.run(tenant="acme") as run:
        config = RunConfig.from_json(run.config.to_json())
    with pytest.raises(UnknownTenant), registry.run(parent=config):
        pass


def test_a_run_continues_in_another_process(shared):
    program = """
import sys
from agentroster import Registry, RunConfig, Tenant
registry = Registry(tenants={"acme": Tenant(credentials={"key": "the worker's copy"})})
with registry.run(parent=RunConfig.from_json(sys.stdin.read())) as run:
    print(run.config.root_run_id, run.config.thread_id, run.credentials.get("key"))
"""
    with shared.run(tenant="acme", thread_id="t-17") as run:
        printed = subprocess.check_output([sys.executable, "-c", program], input=run.config.to_json(), text=True)
    assert printed.strip() == f"{run.config.run_id} t-17 the worker's copy"


def test_no_id_is_made_until_one_is_read(shared, monkeypatch):
    made = []
    monkeypatch.setattr("os.urandom", lambda size: made.append(size) or b"x" * size)
    with shared.run(tenant="acme"), shared.run() as child:
        shared.credentials.get("key")
        assert made == []
        assert child.config is child.config
        assert len(made) == 2


def test_version_1_with_a_single_model_policy_opens_whole():
    stored = json.loads(SAMPLE.with_name("run_config_v1_one_policy.json").read_text())
    written = json.loads(RunConfig.from_json(json.dumps(stored)).to_json())
    assert (written.pop("model_policies"), {**written, "model_policy": None}) == ([], stored | ADDED_IN_2)
    denying = RunConfig.from_json(json.dumps({**stored, "model_policy": {"denied_models": ["big"]}}))
    assert denying.model_policy.denied_models == ("big",)
    for damaged in (written, {**stored, "model_policies": []}):
        with pytest.raises(InvalidDefinition):
            RunConfig.from_json(json.dumps(damaged))


@pytest.mark.parametrize("field", ["metadata", "local_metadata"])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), [{"deep": -float("inf")}]])
def test_a_number_that_json_lacks_is_refused_and_not_written_as_null(registry, field, value):
    with registry.run(**{field: {"score": value}}) as run, pytest.raises(InvalidDefinition, match="not JSON"):
        run.config.to_json()
    with registry.run(**{field: {"score": "NaN"}}) as run:
        assert getattr(RunConfig.from_json(run.config.to_json()), field) == {"score": "NaN"}


def version_2(**changes):
    return json.dumps(json.loads(SAMPLE.with_name("run_config_v2.json").read_text()) | changes)


def test_version_2_opens_whole():
    config = RunConfig.from_json(version_2())
    assert json.loads(config.to_json()) == json.loads(version_2())
    assert config.limits == (
        Budget(usd="0.5", per="day", by="user"),
        Budget(tokens=200_000, per="month"),
        Rate("10/minute", on="tool:refund", by="user"),
        Concurrency(5, wait=30),
    )
    assert config.approve == {"agents": ("*",), "tools": ("refund",)}
    assert [(choice.id.version, choice.reason) for choice in config.versions] == [("2", "canary")]


@pytest.mark.parametrize(
    "damage",
    [
        {"approve": None},
        {"approve": {"stores": ["crm"]}},
        {"limits": [{"kind": "rate", "rate": "often"}]},
        {"limits": [{"kind": "quota"}]},
        {"limits": [{"kind": "concurrency", "calls": 1, "by": "app"}]},
        {"versions": [{"id": "prompt:support", "reason": "canary", "layer": "app"}]},
        {"versions": [{"id": f"prompt:support@{n}", "reason": "canary", "layer": "app"} for n in (1, 2)]},
    ],
)
def test_damaged_version_2_is_refused(damage):
    with pytest.raises(InvalidDefinition, match=next(iter(damage))):
        RunConfig.from_json(version_2(**damage))
