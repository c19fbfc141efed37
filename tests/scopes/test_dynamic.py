import pytest
from dependency_injector import providers

from agentroster import Component, Registry, Tenant
from agentroster.errors import ComponentNotFound


class Resolver:
    def __init__(self, label):
        self.label, self.asked = label, []

    def __call__(self, id):
        self.asked.append(id)
        if id.namespace == "api":
            return Component(providers.Factory(lambda: lambda: f"{self.label} {id.name}"), lifetime="app")
        return None


@pytest.mark.anyio
@pytest.mark.parametrize("on_tenant", [True, False])
async def test_a_resolver_accepts_or_refuses_unregistered_names_for_its_scope_alone(on_tenant):
    own = {"resolver": (resolver := Resolver("acme's")), "deny": {"tools": ["api/delete", "refund"]}}
    registry = Registry(tenants={"acme": Tenant(**own if on_tenant else {}), "globex": Tenant()})
    registry.tools.register("refund", pytest.fail)
    registry.tools.register("api/known", lambda: "registered")
    async with registry.run(tenant="acme", **{} if on_tenant else own):
        assert await registry.tools.invoke("api/Search") == "acme's search"
        assert registry.tools["api/search"] is registry.tools["api/search"]
        assert await registry.tools.invoke("api/known") == "registered"
        for name in ("unknown", "api/delete", "refund"):
            with pytest.raises(ComponentNotFound):
                await registry.tools.invoke(name)
        assert [d.id for d in registry.tools.list()] == ["tool:api/known"]
        async with registry.run(allow={"tools": []}):
            assert "api/search" not in registry.tools
        async with registry.run(tenant="globex"):
            assert "api/search" not in registry.tools
    assert resolver.asked == ["tool:api/search", "tool:unknown"]


def test_a_runs_resolver_cannot_supply_what_its_tenant_denies():
    registry = Registry(tenants={"acme": Tenant(deny={"tools": ["api/*"]})})
    with registry.run(tenant="acme", resolver=(resolver := Resolver("run"))):
        assert "api/search" not in registry.tools
    assert resolver.asked == []


@pytest.mark.parametrize("order", [("acme", "globex", "plain"), ("plain", "globex", "acme")])
def test_what_a_resolver_supplies_is_a_lookup_like_any_other(order):
    tenants = {name: Tenant(resolver=Resolver(name)) for name in ("acme", "globex")}
    registry = Registry(tenants={**tenants, "plain": Tenant()})
    tools = registry.tools
    registry.agents.register_factory("x", lambda: tools["api/a"]() if "api/a" in tools else "plain a", lifetime="app")
    for tenant in order:
        with registry.run(tenant=tenant):
            assert registry.agents["x"] == f"{tenant} a"


def test_a_tenants_resolver_sees_nothing_of_the_request():
    registry = Registry(tenants={"acme": Tenant(resolver=lambda id: (registry.config.tenant, registry.config.tags))})
    with registry.run(tenant="acme", tags=["u"]):
        assert registry.stores["anything"] == ("acme", ())
