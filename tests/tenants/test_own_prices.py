"""A price that has been looked up for one tenant is not another's, and does not outlive a change."""

from agentroster import CatalogEntry, Prices, Registry, Tenant


def priced(dollars):
    return CatalogEntry(provider="own", model_id="m", prices=Prices(input=dollars, output=0))


def cost(registry):
    return registry.catalog.cost("own", "m", input_tokens=1_000_000)


def test_each_tenant_pays_its_own_price_whoever_asked_before():
    tenants = {"acme": Tenant(catalog=[priced(2)]), "globex": Tenant(catalog=[priced(3)]), "plain": Tenant()}
    registry = Registry(tenants, catalog=[priced(1)])
    for tenant, dollars in [("acme", 2), ("plain", 1), ("globex", 3)] * 2:
        with registry.run(tenant=tenant), registry.run(credentials={"token": "of this run"}):
            assert (cost(registry), cost(registry.root)) == (dollars, 1)


def test_an_open_run_sees_a_new_price():
    registry = Registry({"acme": Tenant()}, catalog=[priced(1)])
    with registry.run(tenant="acme"):
        assert cost(registry) == 1
        registry.root.catalog.override(priced(5), replace=True)
        assert cost(registry) == 5
