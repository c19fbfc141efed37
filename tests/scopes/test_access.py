import pytest
from dependency_injector import providers

from agentroster import Ref, Registry, Tenant
from agentroster.errors import ComponentNotFound

ALL = ["crm/eu/export", "crm/search", "crm_admin", "refund@1", "refund@2"]


def make(**tenant):
    registry = Registry(tenants={"acme": Tenant(**tenant)})
    for name in ALL:
        registry.tools.register(name, print)
    registry.tools.alias("pay-back", "refund", reason="renamed")
    return registry


def names(registry):
    return [descriptor.id.ref for descriptor in registry.tools.list()]


@pytest.mark.parametrize("on_tenant", [True, False])
@pytest.mark.parametrize(
    ("lists", "visible"),
    [
        ({"deny": {"tools": ["Refund"]}}, ALL[:3]),
        ({"deny": {"tools": "refund"}}, ALL[:3]),
        ({"deny": {"tools": ["pay_back"]}}, ALL[:3]),
        ({"deny": {"tools": ["CRM/*"]}}, ALL[2:]),
        ({"deny": {"tools": ["*"]}}, []),
        ({"deny": {"agents": ["refund"]}}, ALL),
        ({"allow": {"tools": ["crm/*"]}}, ALL[:2]),
        ({"allow": {"tools": ["pay.back"]}}, ALL[3:]),
        ({"allow": {"tools": []}}, []),
        ({"allow": {"agents": []}}, ALL),
        ({"allow": {"tools": ["crm/*"]}, "deny": {"tools": ["crm/eu/*"]}}, ["crm/search"]),
    ],
)
def test_lists_filter_after_aliases_and_normalisation(on_tenant, lists, visible):
    registry = make(**lists) if on_tenant else make()
    with registry.run(tenant="acme", **({} if on_tenant else lists)):
        assert names(registry) == visible
        assert [name for name in ALL if name in registry.tools] == visible
        assert ("pay_back" in registry.tools) == ("refund" in registry.tools) == ("refund@1" in visible)


def test_lists_only_ever_narrow():
    registry = make(allow={"tools": ["crm/*", "refund"]}, deny={"tools": ["refund"]})
    with registry.run(tenant="acme", allow={"tools": ["*"]}, deny={"tools": []}):
        assert names(registry) == ALL[:2]
        with registry.run(allow={"tools": ["crm/search", "crm_admin", "refund"]}):
            assert names(registry) == ["crm/search"]


def test_lists_filter_what_is_inherited_and_not_the_layers_own():
    registry = make(allow={"tools": []}, tools={"own": print})
    with registry.run(tenant="acme"):
        assert names(registry) == ["own"]
        with registry.run(deny={"tools": ["own"]}):
            assert names(registry) == []


def test_a_filtered_component_is_absent_exactly_as_one_that_never_existed():
    def message(registry, name):
        with registry.run(tenant="acme"), pytest.raises(ComponentNotFound) as raised:
            registry.tools.get(name)
        return str(raised.value)

    filtered, empty = make(deny={"tools": ["*"]}), Registry(tenants={"acme": Tenant()})
    for name in ("refund", "refnd", "pay_back"):
        assert message(filtered, name) == message(empty, name)


def test_a_filtered_component_is_absent_as_a_dependency_even_of_a_cached_instance():
    registry = make(deny={"tools": ["refund"]})
    registry.agents.register("support", providers.Factory(dict, tool=Ref("tool:refund")), lifetime="app")
    with registry.run():
        registry.agents.get("support")
    with registry.run(tenant="acme"), pytest.raises(ComponentNotFound, match="needed by agent:support"):
        registry.agents.get("support")


def test_a_run_cannot_reach_a_denied_tool_through_an_alias_of_its_own():
    registry = make(deny={"tools": ["refund"]})
    with registry.run(tenant="acme", tools={"mine": len}) as run:
        with pytest.raises(ComponentNotFound):
            run.tools.alias("sneaky", "refund", reason="")
        run.tools.alias("refund", "mine", reason="")
        run.tools.remove("mine")
        assert "refund" not in run.tools
        assert "mine" not in run.tools
