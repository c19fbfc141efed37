"""Validating tenants that an async function loads."""

import anyio
import pytest

from agentroster import Registry, Tenant
from agentroster.errors import ComponentNotFound, InvalidDefinition, TenantUnavailable, TypeMismatch, UnknownTenant

pytestmark = pytest.mark.anyio


def with_rows(rows, **options):
    async def load(id):
        if id == "slow":
            await anyio.sleep_forever()
        return Tenant.from_data(rows[id]) if id in rows else None

    registry = Registry(load, **options)
    registry.tools.register("refund", lambda: "refunded")
    return registry


async def test_each_named_row_is_checked_and_none_is_kept():
    registry = with_rows({"good": {}, "typo": {"deny": {"tools": ["refnud"]}}, "bad": {"denny": {}}})
    problems = await registry.avalidate(["good", "typo", "bad", "gone"])
    assert [type(problem) for problem in problems] == [ComponentNotFound, InvalidDefinition, UnknownTenant]
    assert str(problems[1]).startswith('tenant "bad" cannot be loaded')
    assert 'for tenant "typo"' in str(problems[0])
    assert registry.tenants.loaded() == []


async def test_a_loaded_tenant_is_read_afresh():
    rows = {"acme": {}}
    async with with_rows(rows) as registry:
        async with registry.run(tenant="acme"):
            rows["acme"] = {"deny": {"tools": ["refnud"]}}
        (problem,) = await registry.avalidate()
        assert "refnud" in str(problem)


async def test_a_loader_that_never_answers_is_a_problem():
    (problem,) = await with_rows({}, load_timeout=0.01).avalidate(["slow"])
    assert isinstance(problem, TenantUnavailable)


async def test_a_mapping_is_checked_as_by_validate():
    registry = Registry({"acme": Tenant(deny={"tools": ["refnud"]})})
    (problem,) = await registry.avalidate()
    assert [str(problem)] == [str(each) for each in registry.validate()]


async def test_a_tenant_that_is_due_for_a_reload_is_no_problem_to_validate():
    async with with_rows({"acme": {}}, max_age=0) as registry, registry.run(tenant="acme"):
        assert registry.tenants.loaded() == ["acme"]
        assert registry.validate() == []


async def test_validate_points_to_avalidate_for_a_tenant_that_it_cannot_load():
    (problem,) = with_rows({"acme": {}}).validate(["acme"])
    assert "avalidate" in str(problem)


def test_one_id_is_not_taken_for_a_list_of_letters():
    with pytest.raises(TypeMismatch, match=r"\['acme'\]"):
        Registry({"acme": Tenant()}).validate("acme")
