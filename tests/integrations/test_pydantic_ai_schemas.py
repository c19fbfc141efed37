"""A registered tool's schema is put into a provider's dialect as the agent's own would be, for every tenant."""

import pytest
from pydantic_ai import Agent, ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.profiles import JsonSchemaTransformer
from pydantic_ai.profiles.openai import OpenAIJsonSchemaTransformer

from agentroster import Registry, Tenant
from agentroster.integrations.pydantic_ai import adapt

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


async def shown_to_each(registry, dialect):
    """The model spoils each schema that it is shown, which must reach no later request."""
    shown = []

    def answer(messages, info):
        [tool] = info.function_tools
        shown.append((dict(tool.parameters_json_schema), tool.strict))
        tool.parameters_json_schema.clear()
        return ModelResponse([TextPart("done")])

    model = FunctionModel(answer, profile={"json_schema_transformer": dialect})
    registry.root.agents.register("desk", adapt(Agent(model), tools=["find"]))
    for tenant in ("acme", "globex", "acme"):
        async with registry.run(tenant=tenant):
            await registry.agents.invoke("desk", "Where is it?")
    return shown


def by_number(order: int) -> str:
    return "found"


def by_name(name: str = "") -> str:
    return "found"


async def test_each_tenant_is_shown_its_own_tool_of_one_name():
    registry = Registry(tenants={"acme": Tenant(), "globex": Tenant(tools={"find": by_name})})
    registry.tools.register("find", by_number)
    shown = await shown_to_each(registry, OpenAIJsonSchemaTransformer)
    assert [([*schema["properties"]], strict) for schema, strict in shown] == [
        (["order"], True),
        (["name"], False),
        (["order"], True),
    ]


async def test_an_apps_own_dialect_is_asked_for_each_request():
    registry = Registry(tenants={"acme": Tenant(), "globex": Tenant()})
    registry.tools.register("find", by_number)

    class Signed(JsonSchemaTransformer):
        def transform(self, schema):
            return {**schema, "title": registry.config.tenant}

    assert [schema["title"] for schema, _ in await shown_to_each(registry, Signed)] == ["acme", "globex", "acme"]
