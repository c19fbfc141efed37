import pytest
from dependency_injector import providers

from agentroster import Component, ModelResolverPolicy, Ref, Registry, Required, Tenant
from agentroster.errors import DuplicateComponent, LimitUnavailable, MissingDependency, TypeMismatch
from agentroster.limits import Budget, Rate

pytestmark = pytest.mark.anyio

TYPOS = [
    ({"deny": {"tools": ["refnud"]}}, 'deny names tool "refnud" for tenant "acme", which is not registered. Did you'),
    ({"allow": {"tools": ["refnud"]}, "plan": Tenant(allow={"tools": ["refund"]})}, 'allow names tool "refnud"'),
    ({"approve": {"tools": ["refnud"]}}, 'approve names tool "refnud"'),
    ({"limits": [Rate("1/day", on="tool:refnud")]}, 'a rate names tool "refnud"'),
    ({"deny": {"tools": ["cmr/*"]}}, 'deny names "cmr/*" for tenant "acme", which covers none of the tools'),
    (
        {"credentials": {"kye": "own"}},
        'credential "kye" replaces nothing for tenant "acme", and no component takes it. D',
    ),
    ({"prompts": {"suport": "Be brief."}}, 'Did you mean "support"?'),
    ({"model_policy": ModelResolverPolicy(denied_models=["fsat"])}, 'names "fsat"'),
]


async def never(id):
    raise AssertionError("the loader was called")


def desk(tenants=never, **options):
    registry = Registry(tenants, **options)
    registry.tools.register("refund", lambda: "paid")
    registry.tools.register("crm/find", lambda: "found")
    registry.tools.alias("pay_back", "refund", reason="renamed")
    registry.models.register("fast", "a model")
    registry.credentials.register("key", "the app's")
    registry.prompts.register("support", "Be kind.")
    return registry


async def test_a_credential_of_the_tenants_own_is_no_typo_if_it_is_used_or_like_no_other():
    crm = providers.Factory(dict, key=Ref("credential:key2"))
    assert await desk().tenants.check(Tenant(credentials={"key2": "a", "github": "b"}, stores={"crm": crm})) == []


@pytest.mark.parametrize(("options", "says"), TYPOS)
async def test_a_drafts_typo_is_found_without_loading_anything(options, says):
    registry = desk()
    [problem] = await registry.tenants.check(Tenant(**options), "acme")
    assert says in str(problem) and registry.tenants.loaded() == []


async def test_a_sound_draft_has_no_problems_even_if_the_app_has():
    registry = desk(approve={"tools": ["gone"]})
    registry.tools.alias("older", "gone", reason="renamed")
    draft = Tenant(
        plan=Tenant(tools={"report": lambda: "done"}),
        allow={"tools": ["*"], "agents": []},
        deny={"tools": ["report", "pay_back", "crm/*"]},
        approve={"tools": ["refund"]},
    )
    assert await registry.tenants.check(draft) == []


async def test_a_draft_must_bring_what_the_app_leaves_to_tenants():
    registry = desk()
    registry.credentials.register(
        "key", Component(Required(), schema={"type": "string", "minLength": 20}), replace=True
    )
    registry.stores.register("crm", providers.Factory(dict, token=Ref("credential:token")))
    missing = await registry.tenants.check(Tenant())
    assert {(type(each), each.id) for each in missing} == {
        (MissingDependency, "credential:key"),
        (MissingDependency, "credential:token"),
    }
    [misfit] = await registry.tenants.check(Tenant(credentials={"key": "sk-short", "token": "t"}))
    assert '"key"' in str(misfit) and "sk-short" not in str(misfit)


@pytest.mark.parametrize("data", [{"pins": {"tools": {"pay": "7"}}}, {"deny": {"tools": ["pay@7"]}}])
async def test_a_version_that_is_not_registered_is_found_in_a_draft_and_at_load(data, caplog):
    registry = desk(lambda id: Tenant.from_data(data))
    registry.tools.register("pay@1", lambda: "paid")
    [problem] = await registry.tenants.check(Tenant.from_data(data), "acme")
    assert "pay" in str(problem) and "7" in str(problem)
    async with registry.run(tenant="acme"):
        assert caplog.messages == [str(problem)]


async def test_what_would_stop_the_tenant_from_loading_or_spending_is_a_problem():
    registry = desk()
    [clash] = await registry.tenants.check(Tenant(model_policy=ModelResolverPolicy(labels={"fast": ["slow"]})))
    [no_ledger] = await registry.tenants.check(Tenant(limits=[Budget(usd=5, per="day")]))
    assert (type(clash), type(no_ledger)) == (DuplicateComponent, LimitUnavailable)
    with pytest.raises(TypeMismatch, match="from_data"):
        await registry.tenants.check({"deny": {}})


@pytest.mark.parametrize(("options", "says"), TYPOS)
async def test_a_typo_is_reported_once_when_the_tenant_loads(options, says):
    registry, events = desk(lambda id: Tenant(**options), max_age=0), []
    registry.listeners.register("problems", events.append)
    for _ in range(2):
        async with registry.run(tenant="acme"):
            pass
    [event] = [event for event in events if event.kind == "registry.validation_failed"]
    [problem] = event.payload["problems"]
    assert says in problem and event.payload["tenant"] == "acme"


def test_it_is_logged_too_and_is_no_event_of_the_run_around_it(caplog):
    registry, events = desk({"acme": Tenant(deny={"tools": ["refnud"]}), "globex": Tenant()}), []
    registry.listeners.register("problems", events.append)
    with registry.run(tenant="globex"), registry.run(tenant="acme"):
        assert "refund" in registry.tools
    [event] = [event for event in events if event.kind == "registry.validation_failed"]
    assert "globex" not in event.model_dump_json()
    assert 'deny names tool "refnud" for tenant "acme"' in caplog.text


def test_validate_finds_a_typo_in_the_apps_own_lists_unless_a_tenant_has_the_name():
    tenants = {"acme": Tenant(tools={"report": lambda: "done"})}
    registry = desk(tenants, approve={"tools": ["refnud", "report"]}, limits=[Rate("1/day", on="model:fsat")])
    assert sorted(problem.id for problem in registry.validate()) == ["model:fsat", "tool:refnud"]
