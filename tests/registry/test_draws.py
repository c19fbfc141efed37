"""What a root run's draw of its versions keeps, and whom it asks."""

import tracemalloc

from agentroster import Ref, Registry, Release, RunConfig, Tenant


def released(release, **tenants):
    registry = Registry({"acme": Tenant(), **tenants})
    for version in "12":
        registry.stores.register(f"crm@{version}", version)
    registry.stores.register("crm", release)
    return registry


def test_the_memory_for_users_is_bounded():
    registry = released(Release("1", canary="2", percent=50, by="user"))

    def held_after(users):
        for user in users:
            with registry.run(tenant="acme", user=f"{user:>1000}"):
                pass
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        full = held_after(range(9000))
        assert held_after(range(9000, 14_000)) - full < 1_000_000
    finally:
        tracemalloc.stop()


def test_a_config_is_resolved_with_the_percentage_of_its_own_tenant():
    eager = Tenant(stores={"percent": 100})
    registry = released(Release("1", canary="2", percent=Ref("store:percent")), eager=eager)
    registry.stores.register("percent", 0)

    with registry.run(tenant="acme"):
        assert registry.resolve("store:crm", RunConfig(tenant="eager")).id == "store:crm@2"


def test_a_release_by_user_picks_the_same_users_when_its_override_applies_everywhere(registry):
    registry.prompts.register("support@1", "old")
    registry.prompts.register("support@2", "new")

    def on_the_canary(everywhere):
        release = Release("1", canary="2", percent=50, by="user")
        users = []
        with registry.override(prompts={"support": release}, everywhere=everywhere):
            for user in (f"user-{number}" for number in range(20)):
                with registry.run(user=user):
                    if registry.prompts["support"] == "new":
                        users.append(user)
        return users

    in_one_task = on_the_canary(everywhere=False)

    assert in_one_task
    assert on_the_canary(everywhere=True) == in_one_task
