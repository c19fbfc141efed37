"""What a replacement inherits, and what a run's own values do and do not share with other runs."""

import pytest
from dependency_injector import providers

from agentroster import Component, Ref, Registry, RunConfig, Tenant
from agentroster.errors import DuplicateComponent, InvalidName


@pytest.mark.parametrize("stated", [None, "call"])
@pytest.mark.parametrize("by", ["tenant", "run", "override", "register"])
def test_a_replacement_keeps_the_lifetime_unless_it_states_one(by, stated):
    source = Component(providers.Factory(list), lifetime=stated) if stated else providers.Factory(list)
    own = {name: {"stores": {"db": source}} if name == by else {} for name in ("tenant", "run", "override")}
    registry = Registry({"acme": Tenant(**own["tenant"])})
    registry.stores.register_factory("db", dict, lifetime="run")
    registry.stores.register("repo", providers.Factory(dict, db=Ref("store:db")))
    if by == "register":
        registry.stores.register("db", source, replace=True)
    with registry.override(**own["override"]), registry.run(tenant="acme", **own["run"]):
        db = registry.stores["db"]
        assert (db, registry.stores.describe("db").lifetime) == ([], stated or "run")
        assert (registry.stores["repo"]["db"] is db) is (stated is None)


@pytest.fixture
def keyed(shared):
    shared.stores.register("crm", providers.Factory(dict, key=Ref("credential:key")), lifetime="app")
    return shared


def test_runs_that_bring_the_same_names_keep_their_own_values(keyed):
    with keyed.run(tenant="acme", credentials={"key": "root's"}) as root:
        with root.run(credentials={"key": "one's"}) as one, root.run(credentials={"key": "other's"}) as other:
            with keyed.run(tenant="acme", parent=None, credentials={"key": "second root's"}) as second:
                keys = [run.stores["crm"]["key"] for run in (root, one, other, second) * 2]
    assert keys == ["root's", "one's", "other's", "second root's"] * 2


def test_changing_one_such_run_changes_no_other(keyed):
    with keyed.run(tenant="acme", credentials={"key": "a", "token": "t"}) as one:
        with keyed.run(tenant="acme", parent=None, credentials={"key": "b", "token": "u"}) as other:
            assert [run.stores["crm"]["key"] for run in (one, other)] == ["a", "b"]
            one.credentials.register("key", "new", replace=True)
            one.tools.register("mine", print)
            other.credentials.remove("token")
            assert [run.stores["crm"]["key"] for run in (one, other)] == ["new", "b"]
            assert (one.credentials["token"], "token" in other.credentials, "mine" in other.tools) == (
                "t",
                False,
                False,
            )
    with keyed.run(tenant="acme", credentials={"key": "c", "token": "v"}) as later:
        assert (later.stores["crm"]["key"], later.credentials["token"], later.tools.list()) == ("c", "v", [])


def test_a_run_goes_on_while_others_bring_ever_new_names(keyed):
    with keyed.run(tenant="acme", credentials={"key": "mine"}) as run:
        crm = run.stores["crm"]
        for number in range(200):
            with keyed.run(tenant="acme", parent=None, credentials={f"name{number}": "x"}):
                assert keyed.stores["crm"]["key"] == "acme-key-123"
        assert run.stores["crm"] is crm


def test_a_runs_values_are_copied_named_in_its_config_and_checked(keyed):
    given = {"key": "mine"}
    with keyed.run(tenant="acme", credentials=given) as run:
        given["key"] = "changed"
        assert run.credentials["key"] == "mine"
        job = run.config.to_json()
    with keyed.run(parent=RunConfig.from_json(job)) as worker:
        assert worker.credentials.describe("key").required
    for names, error in (({"no spaces": "x"}, InvalidName), ({"a-b": "x", "A_B": "y"}, DuplicateComponent)):
        with pytest.raises(error), keyed.run(tenant="acme", credentials=names):
            pass
