import json
import pickle
import traceback
from pathlib import Path
from types import MappingProxyType

import jsonschema
import pytest
from dependency_injector import providers
from hypothesis import given, settings
from hypothesis import strategies as st

from agentroster import ModelResolverPolicy, Ref, Registry, Release, Tenant
from agentroster.errors import InvalidTenant, RateLimited
from agentroster.limits import Budget, Concurrency, Rate

ROOT = Path(__file__).parents[2]
PLANS = {"pro": Tenant(tags=["pro"])}
SECRET = "sk-very secret"


def sample():
    return json.loads((ROOT / "tests" / "samples" / "tenant_v1.json").read_bytes())


def faults(data):
    with pytest.raises(InvalidTenant) as refused:
        Tenant.from_data(data, plans=PLANS)
    return refused.value.fields


def test_version_1_opens_whole():
    written = Tenant(
        plan=PLANS["pro"],
        allow={"tools": ["crm/*", "refund"]},
        deny={"tools": ["crm/delete"]},
        approve={"tools": ["refund"]},
        limits=[
            Budget(usd="50", per="month"),
            Budget(tokens=200_000, per="day", by="user"),
            Rate("10/minute", on="tool:refund", by="user"),
            Concurrency(5, wait=30),
        ],
        model_policy=ModelResolverPolicy(
            allowed_models=["cheap"],
            denied_models=["big"],
            default_model="fast",
            fallback_order=["local"],
            labels={"cheap": ["fast", "local"]},
        ),
        agents={"support": Release("1")},
        prompts={"greeting": "Grüezi. Keep {braces} and $signs."},
        credentials={"key": "acme-key", "crm": {"user": "acme", "password": "acme-password"}},
        tags=["paying"],
        metadata={"region": "eu"},
        configurable={"tone": {"formal": True}},
        max_concurrency=4,
        recursion_limit=10,
    )
    read = Tenant.from_data(MappingProxyType(sample()), plans=PLANS)
    assert (read.settings, read.sources) == (written.settings, written.sources)


def test_the_published_schema_is_current_and_the_sample_shows_every_field():
    schema = json.loads((ROOT / "docs" / "tenant.schema.json").read_bytes())
    assert schema == Tenant.data_schema()
    jsonschema.validate(sample(), schema)
    assert schema["properties"].keys() == sample().keys()


def test_a_whole_number_may_be_written_with_a_point():
    with_points = json.loads(json.dumps(sample()), parse_int=float)
    assert Tenant.from_data(with_points, plans=PLANS).settings == Tenant.from_data(sample(), plans=PLANS).settings


def test_any_field_may_be_null_or_left_out():
    assert repr(Tenant.from_data(dict.fromkeys(sample()))) == repr(Tenant.from_data({})) == repr(Tenant())


def test_an_empty_allow_list_allows_nothing():
    registry = Registry(
        {"acme": Tenant.from_data({"allow": {"tools": []}, "model_policy": {"allowed_models": []}})},
    )
    registry.tools.register("refund", print)
    registry.models.register("fast", "a model")
    with registry.run(tenant="acme"):
        assert registry.tools.list() == registry.models.list() == []


@pytest.mark.parametrize(
    ("data", "field", "says"),
    [
        ({"denny": {}}, "denny", 'Did you mean "deny"'),
        ({"tools": {"run": "os:system"}}, "tools", "no such field"),
        ({"resolver": "os:system"}, "resolver", "no such field"),
        ({"version": 2, "novelty": 1}, "version", "reads version 1"),
        ({"version": True}, "version", "reads version 1"),
        ({"deny": {"tool": ["refund"]}}, "deny.tool", "'tools'"),
        ({"deny": {"tools": "refund"}}, "deny.tools", "list"),
        ({"deny": {"tools": None}}, "deny.tools", "list"),
        ({"approve": {"stores": ["crm"]}}, "approve.stores", "'tools'"),
        ({"limits": [{"kind": "rate", "rate": "1/day", "by": "app"}]}, "limits.0.by", "'user'"),
        ({"limits": [{"kind": "budget", "usd": "5"}]}, "limits.0.per", "required"),
        ({"limits": [{"kind": "concurrency", "calls": True}]}, "limits.0.calls", "integer"),
        ({"limits": [{"rate": "1/day"}]}, "limits.0", "kind"),
        ({"model_policy": {"denied": ["big"]}}, "model_policy.denied", 'Did you mean "denied_models"'),
        ({"pins": {"agents": {"support": 1.10}}}, "pins.agents.support", "string"),
        ({"pins": {"middleware": {"audit": "1"}}}, "pins.middleware", "'agents'"),
        ({"prompts": {"greeting": {"factory": "os:system"}}}, "prompts.greeting", "string"),
        ({"credentials": {"key": None}}, "credentials.key", "null"),
        ({"max_concurrency": 0}, "max_concurrency", "1"),
        ('{"deny": {}}', "", "not a str"),
    ],
)
def test_the_reader_and_the_schema_refuse_what_has_the_wrong_shape(data, field, says):
    found = faults(data)
    assert list(found) == [field] and says in found[field]
    assert not jsonschema.Draft202012Validator(Tenant.data_schema()).is_valid(data)


@pytest.mark.parametrize(
    ("data", "field", "says"),
    [
        ({"plan": "proo"}, "plan", 'Did you mean "pro"'),
        ({"deny": {"tools": ["refund, credit"]}}, "deny", "not a valid tool name"),
        ({"limits": [{"kind": "rate", "rate": "often"}]}, "limits.0", "10/minute"),
        ({"limits": [{"kind": "budget", "usd": "1,000", "per": "day"}]}, "limits.0", "usd is an amount"),
        ({"model_policy": {"default_model": "a b"}}, "model_policy", "not a valid model name"),
        ({"pins": {"agents": {"support": "a b"}}}, "pins.agents.support", "version"),
        ({"pins": {"agents": {"support@2": "1"}}}, "pins.agents.support@2", "without a version"),
        ({"pins": {"prompts": {"hi": "1"}}, "prompts": {"hi": "Hello"}}, "pins.prompts.hi", "given twice"),
        ({"credentials": {"api-key": "a", "api_key": "b"}}, "credentials.api_key", "given twice"),
        ({"credentials": {"key": providers.Factory(dict)}}, "credentials.key", "JSON"),
        ({"metadata": {"ratio": float("nan")}}, "metadata.ratio", "finite"),
    ],
)
def test_the_reader_refuses_values_that_cannot_work(data, field, says):
    found = faults(data)
    assert list(found) == [field] and says in found[field]


def test_all_faults_are_listed_in_one_error():
    with pytest.raises(ValueError, match=r"not valid\n  deny.tools.0: .*\n  tags: ") as refused:
        Tenant.from_data({"deny": {"tools": [7]}, "tags": "paying"})
    assert pickle.loads(pickle.dumps(refused.value)).fields == refused.value.fields


@pytest.mark.parametrize(
    "data",
    [
        {"credentials": SECRET},
        {"credentials": [SECRET]},
        {"credentials": {SECRET: "key"}},
        {"credentials": {SECRET: None}},
        {"credentials": {"key": {SECRET: object()}}},
        {"credentials": {"key": SECRET.encode()}},
        {"credentials": {"key": SECRET}, "deny": 7},
        {"credential": {"key": SECRET}},
        {"configurable": {"db": {SECRET: {1}}}},
        {"prompts": {"greeting": [SECRET]}},
    ],
)
def test_no_error_holds_a_secret(data):
    with pytest.raises(InvalidTenant) as refused:
        Tenant.from_data(data)
    assert SECRET not in "".join(traceback.format_exception(refused.value)) + repr(refused.value)
    assert refused.value.__context__ is None


def places(value, path=()):
    yield path
    for key, item in value.items() if type(value) is dict else enumerate(value) if type(value) is list else ():
        yield from places(item, (*path, key))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=3,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=200, suppress_health_check=["too_slow"])
@given(st.sampled_from(list(places(sample()))[1:]), JSON)
def test_any_value_anywhere_is_refused_by_its_field_or_fits_the_schema(path, value):
    data = holder = sample()
    for step in path[:-1]:
        holder = holder[step]
    holder[path[-1]] = value
    try:
        Tenant.from_data(data, plans=PLANS)
    except InvalidTenant as refused:
        assert all(field.startswith(path[0]) for field in refused.fields)
    else:
        assert jsonschema.Draft202012Validator(Tenant.data_schema()).is_valid(data)


def backwards(value):
    return {key: backwards(value[key]) for key in reversed(value)} if type(value) is dict else value


@pytest.mark.anyio
async def test_reloading_an_unchanged_row_keeps_its_instances_and_its_counts():
    row = sample() | {"pins": None, "model_policy": {"labels": {"a": ["fast"], "b": ["fast"]}}, "approve": None}
    row |= {"limits": [{"kind": "rate", "rate": "1/day"}]}
    row |= {"allow": None, "deny": {"graphs": ["*"], "agents": ["*"]}, "metadata": {"a": 1, "b": {"c": 2, "d": 3}}}

    def load(id):
        nonlocal row
        row = backwards(json.loads(json.dumps(row)))
        return Tenant.from_data(row, plans=PLANS)

    async def client():
        async with registry.run(tenant="acme"):
            return registry.stores.get("crm")

    registry = Registry(load, max_age=0)
    registry.models.register("fast", "a model")
    registry.tools.register("refund", lambda: "paid")
    registry.stores.register("crm", providers.Factory(dict, key=Ref("credential:key")), lifetime="tenant")
    first = await client()
    async with registry.run(tenant="acme"):
        await registry.tools.invoke("refund")
    assert await client() is first
    row["credentials"]["key"] = "rotated"
    assert await client() == {"key": "rotated"}
    async with registry.run(tenant="acme"):
        with pytest.raises(RateLimited):
            await registry.tools.invoke("refund")
