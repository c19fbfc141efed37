import dataclasses

import pytest
from dependency_injector import providers
from pydantic import ValidationError

from agentroster import Ref, Registry, Required, Tenant
from agentroster.errors import InvalidDefinition, MissingDependency, TypeMismatch

pytestmark = pytest.mark.anyio


def wraps(label):
    async def middleware(call, next):
        return f"{label}({await next(call)})"

    return middleware


def double(number: int):
    return number * 2


@pytest.mark.parametrize(("view", "input"), [("tools", {"number": 1}), ("agents", 1)])
async def test_middleware_adds_up_outermost_first_and_cannot_be_shadowed(view, input):
    registry = Registry(tenants={"acme": Tenant(middleware={"guard": wraps("acme")}), "globex": Tenant()})
    registry.middleware.register("guard", wraps("app"))
    registry.middleware.register("a_later_one", wraps("later"))
    view = getattr(registry, view)
    view.register(double)
    async with registry.run(tenant="acme", middleware={"guard": wraps("run")}):
        assert await view.invoke("double", input) == "app(later(acme(run(2))))"
        async with registry.run(tenant="globex"), registry.override(middleware={"guard": wraps("fake")}):
            assert await view.invoke("double", input) == "fake(later(2))"
    with pytest.raises(InvalidDefinition, match="cannot filter 'middleware'"):
        registry.run(allow={"middleware": []})


async def test_middleware_gets_a_frozen_call_with_validated_input(registry):
    calls = []

    async def refuse(call, next):
        calls.append(call)
        return "refused"

    registry.tools.register("x@1", double)
    async with registry.run(middleware={"refuse": refuse}) as run:
        assert await registry.tools.invoke("x", {"number": "7"}) == "refused"
    assert (calls[0].id, calls[0].input, calls[0].config) == ("tool:x@1", {"number": 7}, run.config)
    with pytest.raises(dataclasses.FrozenInstanceError):
        calls[0].input = {}
    with pytest.raises(TypeError):
        calls[0].input["number"] = 1


@pytest.mark.parametrize(
    ("change", "outcome"),
    [({"input": {"number": "4"}}, 8), ({"input": {"number": "x"}}, ValidationError), ({"id": "tool:y"}, TypeMismatch)],
)
async def test_changed_input_is_validated_again_and_the_id_stays(registry, change, outcome):
    registry.tools.register(double)
    registry.middleware.register("change", lambda call, next: next(dataclasses.replace(call, **change)))
    if outcome == 8:
        assert await registry.tools.invoke("double", {"number": 1}) == 8
    else:
        with pytest.raises(outcome):
            await registry.tools.invoke("double", {"number": 1})


async def test_built_middleware_follows_the_tenant_and_a_required_one_must_be_given(shared):
    shared.tools.register(double)
    shared.middleware.register("keyed", providers.Factory(wraps, Ref("credential:key")), lifetime="app")
    shared.middleware.register("guard", Required())
    for tenant, key in (("acme", "acme-key-123"), ("globex", "globex-key-456")):
        async with shared.run(tenant=tenant):
            with pytest.raises(MissingDependency, match="guard"):
                await shared.tools.invoke("double", {"number": 1})
            async with shared.run(middleware={"guard": wraps("given")}):
                assert await shared.tools.invoke("double", {"number": 1}) == f"{key}(given(2))"


async def test_middleware_that_forgets_to_await_still_runs_the_call(registry):
    async def forgetful(call, next):
        return next(call)

    registry.tools.register(double)
    registry.middleware.register(forgetful)
    assert await registry.tools.invoke("double", {"number": 2}) == 4
