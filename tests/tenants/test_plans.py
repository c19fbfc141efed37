import pytest
from dependency_injector import providers

from agentroster import CatalogEntry, ModelResolverPolicy, Registry, Release, Tenant
from agentroster.errors import ApprovalNeeded, DuplicateComponent, InvalidDefinition, RateLimited
from agentroster.limits import Rate


def serving(tenant, **options):
    registry = Registry(tenant if callable(tenant) else lambda id: tenant, **options)
    for name in ("search", "refund", "export"):
        registry.tools.register(name, lambda: "the app's")
    for name in ("fast", "smart", "local"):
        registry.models.register(name, name)
    return registry


def seen(registry, view="tools"):
    with registry.run(tenant="acme"):
        return [each.id.ref for each in getattr(registry, view).list()]


def test_a_tenant_can_narrow_its_plans_filters_and_not_widen_them():
    plan = Tenant(allow={"tools": ["search", "refund"]}, deny={"models": ["smart"]})
    registry = serving(Tenant(plan=plan, allow={"tools": ["refund", "export"]}, deny={"models": ["local"]}))
    assert (seen(registry), seen(registry, "models")) == (["refund"], ["fast"])


@pytest.mark.parametrize(
    "filters",
    [{"deny": {"tools": ["report"]}}, {"deny": {"tools": ["old_report"]}}, {"allow": {"tools": ["search", "chart"]}}],
)
def test_a_tenants_filters_cover_what_its_plans_bring(filters):
    plan = Tenant(allow={"tools": ["search"]}, tools={"report": print, "chart": print})
    for tenant in (Tenant(plan=plan, **filters), Tenant(plan=Tenant(plan=plan, **filters), deny={"agents": ["*"]})):
        registry = serving(tenant)
        registry.tools.alias("old_report", "report", reason="renamed")
        assert seen(registry) == ["chart", "search"]


def test_a_tenants_component_replaces_every_version_of_its_plans():
    plan = Tenant(prompts={"hello@1": "one", "hello@5": "five", "bye": "the plan's"}, credentials={"key": "shared"})
    registry = serving(Tenant(plan=plan, prompts={"hello@3": "three"}, credentials={"KEY": "own"}))
    assert seen(registry, "prompts") == ["bye", "hello@3"]
    with registry.run(tenant="acme"):
        assert registry.credentials.get("key") == "own"


def test_no_model_policy_or_label_gets_past_that_of_a_plan():
    plan = Tenant(model_policy=ModelResolverPolicy(allowed_models=["cheap"], labels={"cheap": ["fast", "local"]}))
    plan = Tenant(plan=plan, model_policy=ModelResolverPolicy(default_model="fast"))
    own = {"allowed_models": ["smart", "local"], "labels": {"cheap": ["smart"]}, "default_model": "local"}
    registry = serving(Tenant.from_data({"plan": "pro", "model_policy": own}, plans={"pro": plan}))
    assert seen(registry, "models") == ["local"]
    with registry.run(tenant="acme"):
        assert registry.models.resolve()[0] == "local"


def test_settings_add_up_and_the_lower_bound_wins():
    plan = Tenant(tags=["pro"], metadata={"a": 1, "b": 1}, configurable={"c": 1}, max_concurrency=2, recursion_limit=9)
    tenant = Tenant(plan=plan, tags=["eu"], metadata={"b": 2}, max_concurrency=50, recursion_limit=3)
    with serving(tenant).run(tenant="acme") as run:
        config = run.config
    assert (config.tags, config.metadata, config.configurable) == (("pro", "eu"), {"a": 1, "b": 2}, {"c": 1})
    assert (config.max_concurrency, config.recursion_limit) == (2, 3)


def test_a_tenants_catalog_entry_beats_its_plans():
    def entries(window, *ids):
        return [CatalogEntry(provider="own", model_id=id, context_window=window) for id in ids]

    with serving(Tenant(plan=Tenant(catalog=entries(1, "a", "b")), catalog=entries(2, "B"))).run(tenant="acme") as run:
        assert [run.catalog.entry("own", id).context_window for id in "ab"] == [1, 2]


@pytest.mark.anyio
async def test_the_limits_and_approvals_of_both_apply_and_each_tenant_counts_for_itself():
    plan = Tenant(limits=[Rate("1/day")], approve={"tools": ["refund"]})
    registry = serving(Tenant(plan=plan, limits=[Rate("100/day")], approve={"tools": ["export"]}))
    for tenant in ("acme", "globex"):
        async with registry.run(tenant=tenant):
            for name in ("refund", "export"):
                with pytest.raises(ApprovalNeeded):
                    await registry.tools.invoke(name)
            await registry.tools.invoke("search")
            with pytest.raises(RateLimited):
                await registry.tools.invoke("search")


def test_the_plans_resolver_is_asked_first_and_a_reload_keeps_instances():
    def of_plan(id):
        return "the plan's" if id.name == "a" else None

    def own(id):
        return "its own"

    plan = Tenant(resolver=of_plan, stores={"crm": providers.Factory(object)}, tools={"report": print})
    registry = serving(lambda id: Tenant(plan=plan, resolver=own, deny={"tools": ["report"]}), max_age=0)
    registry.stores.register_factory("crm", object, lifetime="tenant")
    clients = []
    for tenant in ("acme", "acme", "globex"):
        with registry.run(tenant=tenant):
            assert [registry.stores.get(name) for name in "ab"] == ["the plan's", "its own"]
            clients.append(registry.stores.get("crm"))
    assert clients[0] is clients[1] is not clients[2]


def test_a_plans_middleware_cannot_be_replaced():
    with pytest.raises(DuplicateComponent, match="cannot replace"):
        Tenant(plan=Tenant(middleware={"audit": print}), middleware={"audit": repr})


def test_a_plan_is_a_tenant():
    with pytest.raises(InvalidDefinition, match="a plan is a Tenant"):
        Tenant(plan="pro")


@pytest.mark.parametrize(
    ("data", "served"),
    [
        ({}, "one"),
        ({"pins": {"prompts": {"hello": "2"}}}, "two"),
        ({"pins": {"prompts": {"hello": "4"}}}, "the plan's"),
        ({"pins": {"prompts": {"hello": "3"}}}, "two"),
        ({"allow": {"prompts": ["hello@1", "hello@2"]}}, "one"),
        ({"prompts": {"hello": "its own"}}, "its own"),
    ],
)
def test_a_pin_chooses_among_the_versions_that_the_plan_permits(data, served):
    plan = Tenant(prompts={"hello": Release("1"), "hello@4": "the plan's"}, deny={"prompts": ["hello@3"]})
    registry = serving(Tenant.from_data({"plan": "pro", **data}, plans={"pro": plan}))
    for version, text in enumerate(["one", "two", "three"], 1):
        registry.prompts.register(f"hello@{version}", text)
    with registry.run(tenant="acme"):
        assert registry.prompts.get("hello") == served


def test_a_plans_pin_does_not_bring_back_what_the_tenant_denies():
    plan = Tenant(tools={"pay": Release("1")})
    registry = serving(Tenant(plan=plan, deny={"tools": ["pay"]}))
    registry.tools.register("pay@1", print)
    with registry.run(tenant="acme"):
        assert "pay" not in registry.tools
