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
