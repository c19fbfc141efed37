"""What an admin is told about a row that leaves an agent without its prompt."""

import pytest

from agentroster import Release, Tenant

pytestmark = pytest.mark.anyio


async def problems_of(registry, row):
    registry.prompts.register("tone@1", "brief")
    registry.prompts.register("tone@2", "kind")
    registry.prompts.register("tone", Release("1"))
    registry.agents.register("desk", lambda input: input, dependencies=["prompt:tone"])
    return [str(problem) for problem in await registry.tenants.check(Tenant.from_data(row))]


async def test_a_pin_to_no_version_is_one_problem_however_many_need_the_name(registry):
    (problem,) = await problems_of(registry, {"pins": {"prompts": {"tone": "3"}}})
    assert problem.endswith("Its versions: 1, 2")


async def test_a_dependency_that_the_row_denies_is_called_denied(registry):
    (problem,) = await problems_of(registry, {"deny": {"prompts": ["tone@1"]}})
    assert problem.startswith('prompt "tone@1" is denied for tenant "draft"')
    assert problem.endswith("needed by agent:desk")
