"""What a release's `percent` function may do with the registry."""

import pytest

from agentroster import Registry, Release, RunConfig, Tenant


def released(percent):
    registry = Registry({"acme": Tenant(), "platform": Tenant()})
    registry.prompts.register("support@1", "1")
    registry.prompts.register("support@2", "2")
    registry.prompts.register("support", Release("1", canary="2", percent=percent))
    return registry


def version(registry, **options):
    with registry.run(**options):
        return registry.prompts["support"]


def test_it_sees_the_fakes_around_the_run():
    registry = released(lambda: registry.stores["flags"]["canary"])
    registry.stores.register("flags", {"canary": 0})
    with registry.override(stores={"flags": {"canary": 100}}):
        assert version(registry, tenant="acme") == "2"
    assert version(registry, tenant="acme") == "1"


def test_a_job_keeps_the_version_when_the_percentage_comes_from_a_tool(caplog):
    def flag(config: RunConfig):
        asked_as.append((config.tenant, config.user))
        return 100

    registry, asked_as = released(lambda: registry.tools.invoke_sync("flag")), []
    registry.tools.register("flag", flag)
    with registry:
        with registry.run(tenant="acme", user="ada") as run:
            assert registry.prompts["support"] == "2"
            job = run.config.to_json()
        assert asked_as == [("acme", None)]
        assert version(registry, parent=RunConfig.from_json(job)) == "2"
    assert not caplog.records


@pytest.mark.parametrize("options", [{}, {"tenant": "platform"}, {"parent": None}, {"credentials": {"key": "k"}}])
def test_a_run_that_it_opens_gets_the_stable_version_and_does_not_ask_again(options):
    def percent():
        inside.append(version(registry, **options))
        return 100

    registry, inside = released(percent), []
    with registry.run(tenant="acme") as run:
        assert (registry.prompts["support"], run.config.versions[0].id.version) == ("2", "2")
    assert inside == ["1"]
