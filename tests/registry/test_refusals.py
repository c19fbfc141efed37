import pytest
from dependency_injector import providers

from agentroster import EventFilter, ModelResolverPolicy, Ref, Registry, Release, Tenant
from agentroster.errors import ComponentNotFound
from agentroster.events import RunTree

REFUSED = "registry.component_refused"


def make(**options):
    registry = Registry({"acme": Tenant(**options)})
    registry.tools.register("crm/refund@1", lambda: "done")
    registry.tools.register("crm/refund", Release("1"))
    registry.models.register("big", "model", provider="openai")
    return registry


@pytest.mark.parametrize(
    ("options", "ref", "rule", "pattern"),
    [
        ({"deny": {"tools": ["crm/*"]}}, "tool:crm/refund", "deny", "crm/*"),
        ({"deny": {"tools": ["crm/refund@1"]}}, "tool:crm/refund@1", "deny", "crm/refund@1"),
        ({"allow": {"tools": []}}, "tool:crm/refund", "allow", None),
        ({"model_policy": ModelResolverPolicy(denied_models=["openai/*"])}, "model:big", "denied_models", None),
        ({"model_policy": ModelResolverPolicy(allowed_models=[])}, "model:big", "allowed_models", None),
    ],
)
@pytest.mark.parametrize("layer", ["tenant", "run"])
def test_only_an_operator_is_told_the_layer_and_the_rule(options, ref, rule, pattern, layer):
    registry = make(**options) if layer == "tenant" else make()
    with registry.run(tenant="acme", **({} if layer == "tenant" else options)):
        explained = registry.explain(ref, denied=True)
        with pytest.raises(ComponentNotFound) as hidden:
            registry.explain(ref)
    assert vars(explained.refusal) == {"layer": layer, "rule": rule, "pattern": pattern}
    assert (explained.layer, explained.shared_by) == ("app", "nobody")
    assert f"the {layer}'s {rule} list" in explained.why

    empty = Registry({"acme": Tenant()})
    with empty.run(tenant="acme"), pytest.raises(ComponentNotFound) as absent:
        empty.explain(ref, denied=True)
    assert str(hidden.value) == str(absent.value)


@pytest.mark.anyio
async def test_a_refusal_is_in_the_runs_tree_and_reaches_none_of_the_tenants_receivers():
    everyone, tenants, runs = [], [], []
    registry = make(deny={"tools": ["crm/*"]}, listeners={"own": tenants.append})
    registry.listeners.register("audit", everyone.append)

    async def desk(input):
        for name in ("crm/refund", "never_there"):
            with pytest.raises(ComponentNotFound):
                await registry.tools.invoke(name)

    registry.agents.register("desk", desk)
    async with registry.run(tenant="acme", listeners={"own": runs.append}), registry.events.subscribe() as subscribed:
        await registry.agents.invoke("desk")
    heard = [*tenants, *runs, *[event async for event in subscribed]]
    assert {event.kind for event in heard} == {"run.started", "agent.started", "agent.completed", "run.completed"}

    (refusal,) = [event for event in everyone if event.kind == REFUSED]
    assert (refusal.component, refusal.payload["pattern"]) == ("tool:crm/refund@1", "crm/*")
    assert refusal.parent == next(event.id for event in everyone if event.kind == "agent.started")
    assert """tool:crm/refund@1 (the tenant's deny list has "crm/*")""" in RunTree(everyone).text(times=False)


def test_a_denied_dependency_is_reported_and_a_mere_question_is_not():
    heard = []
    registry = make(deny={"tools": ["crm/*"]})
    registry.listeners.register("audit", heard.append, filter=EventFilter(kinds=[REFUSED]))
    registry.agents.register("desk", providers.Factory(list, Ref("tool:crm/refund")))
    with registry.run(tenant="acme"):
        assert "crm/refund" not in registry.tools
        assert registry.validate()
        assert heard == []
        with pytest.raises(ComponentNotFound):
            registry.agents.get("desk")
    assert [event.component for event in heard] == ["tool:crm/refund@1"]
