"""What is remembered of tools between requests never hides a change, or shows in another scope."""

import pytest
from langchain_core.language_models.fake_chat_models import FakeListChatModel
from langchain_core.utils.function_calling import convert_to_openai_function

from agentroster import AgentModelPolicy, Registry, Tenant
from agentroster.adapters import offered_tools
from agentroster.integrations.langgraph import ScopedModel, adapt, scoped_tools
from tests.integrations.lang import graph_of

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def find(order: int) -> str:
    """Find an order."""


def refund(order: int) -> str:
    """Refund an order."""


async def test_the_same_names_offer_what_each_scope_has_now():
    registry = Registry(tenants={"acme": Tenant(), "globex": Tenant(deny={"tools": ["refund"]})})
    registry.tools.register(find)
    registry.tools.register(refund)

    async def offer(tenant, **options):
        async with registry.run(tenant=tenant, **options):
            return {
                name: tool.description for name, tool in (await offered_tools(registry, ["find", "refund"])).items()
            }

    assert [*await offer("acme")] == ["find", "refund"]
    assert [*await offer("globex")] == ["find"]
    assert [*await offer("acme", deny={"tools": ["find"]})] == ["refund"]
    registry.tools.register("find", refund, replace=True)
    assert (await offer("acme"))["find"] == "Refund an order."


async def test_each_offer_by_an_alias_is_reported():
    registry, heard = Registry(), []
    registry.tools.register(find)
    registry.tools.alias("search", "find", reason="renamed")
    registry.listeners.register("ear", lambda event: heard.append(event.kind))
    for _ in range(2):
        await offered_tools(registry, ["search"])
    assert heard.count("registry.alias_resolved") == 2


async def test_a_model_is_bound_again_only_when_its_tools_or_options_have_changed():
    bindings = []

    class Model(FakeListChatModel):
        def bind_tools(self, tools, **options):
            shown = [convert_to_openai_function(each) for each in tools]
            bindings.append(([(each["description"], *each["parameters"]["properties"]) for each in shown], options))
            return self

    registry = Registry()
    registry.models.register("main", Model(responses=["done"]))
    registry.tools.register(find)
    model = ScopedModel(registry, AgentModelPolicy(default_model="main"))

    async def think(state):
        tools = await scoped_tools(registry)
        await model.bind_tools(tools).ainvoke("hi")
        await model.bind_tools(await scoped_tools(registry)).ainvoke("hi")
        tools[0].description = "Edited."
        await model.bind_tools(tools).ainvoke("hi")
        tools[0].args_schema["properties"]["note"] = {"type": "string"}
        await model.bind_tools(tools).ainvoke("hi")
        await model.bind_tools(tools, tool_choice="any").ainvoke("hi")
        return {}

    registry.graphs.register("desk", adapt(graph_of(think, dict)))
    for _ in range(2):
        await registry.graphs.invoke("desk", {})
    assert bindings == 2 * [
        ([("Find an order.", "order")], {}),
        ([("Edited.", "order")], {}),
        ([("Edited.", "order", "note")], {}),
        ([("Edited.", "order", "note")], {"tool_choice": "any"}),
    ]
