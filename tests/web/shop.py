"""An app with one of everything that the inspector shows: tenants, a release, a budget and a call to approve."""

import threading
from decimal import Decimal

import anyio
from dependency_injector import providers
from pydantic_ai import Agent, DeferredToolRequests
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from agentroster import (
    AgentModelPolicy,
    CatalogEntry,
    ModelResolverPolicy,
    Prices,
    Ref,
    Registry,
    Release,
    Required,
    Tenant,
)
from agentroster.integrations.pydantic_ai import adapt
from agentroster.integrations.sql import Ledger
from agentroster.limits import Budget

POLICY = AgentModelPolicy(default_model="large", fallback_models=["small"])


async def respond(messages, info):
    parts = [part for message in messages for part in message.parts]
    question = next(part.content for part in parts if isinstance(part, UserPromptPart))
    results = [part.content for part in parts if isinstance(part, ToolReturnPart)]
    if results:
        return ModelResponse([TextPart(f"Here is what I found: {results[-1]}")])
    can_refund = any(tool.name == "refund" for tool in info.function_tools)
    return ModelResponse([ToolCallPart("refund" if can_refund and "refund" in question else "lookup", {"order": 7})])


async def respond_in_pieces(messages, info):
    response = await respond(messages, info)
    for call in response.tool_calls:
        yield {0: DeltaToolCall(call.tool_name, call.args_as_json_str())}
    if response.text:
        yield response.text


class Shop:
    """acme's refunds need approval. globex has a tool of its own, pins the canary, and is denied a tool and a model."""

    def __init__(self, folder):
        self.refunds = []
        self.proceed = threading.Event()
        """The agent `typist` waits for this between its two words."""
        tenants = {
            "acme": Tenant(
                credentials={"crm_key": "acme-key-123"},
                approve={"tools": ["refund"]},
                limits=[Budget(usd="10", per="month"), Budget(tokens=50_000, per="day", by="user")],
            ),
            "globex": Tenant(
                credentials={"crm_key": "globex-key-456"},
                tools={"escalate": lambda order: "escalated"},
                prompts={"tone": Release("2")},
                deny={"tools": ["refund"]},
                model_policy=ModelResolverPolicy(denied_models=["large"]),
                limits=[Budget(usd="1", per="day")],
            ),
        }
        catalog = [
            CatalogEntry(provider="shop", model_id=name, context_window=1000, prices=Prices(input=price, output=price))
            for name, price in (("large", Decimal(30)), ("small", Decimal(2)))
        ]
        self.registry = registry = Registry(tenants, catalog=catalog, ledger=Ledger(f"sqlite:///{folder}/usage.db"))
        registry.credentials.register("crm_key", Required())
        registry.stores.register("crm", providers.Factory(dict, key=Ref("credential:crm_key")), lifetime="tenant")
        registry.stores.register("session", providers.Factory(dict), lifetime="user", ttl=300)
        registry.stores.register("notes", providers.Factory(list), lifetime="thread")
        registry.prompts.register("tone@1", "Be brief.")
        registry.prompts.register("tone@2", "Be brief and kind.")
        registry.prompts.register("tone", Release("1"))
        for name in ("large", "small"):
            model = FunctionModel(respond, stream_function=respond_in_pieces, model_name=name)
            registry.models.register(name, model, provider="shop", model_id=name)
        registry.tools.register(self.lookup, dependencies=["store:crm"])
        registry.tools.register(self.refund, dependencies=["store:crm"])
        agent = Agent(output_type=[str, DeferredToolRequests])
        registry.agents.register("support", adapt(agent, prompt="tone", tools=["*"], model_policy=POLICY))
        registry.agents.register(self.teller, tools=["refund"])
        registry.agents.register(self.typist)

    def lookup(self, order: int) -> str:
        """Find an order."""
        return f"order {order} is shipped"

    def refund(self, order: int) -> str:
        """Pay an order back."""
        self.refunds.append(order)
        return f"order {order} is refunded"

    async def teller(self, question: str) -> str:
        """A plain function, which cannot pause."""
        return await self.registry.tools.invoke("refund", {"order": 7})

    async def typist(self, question: str):
        yield "First "
        while not self.proceed.is_set():
            await anyio.sleep(0.01)
        yield "second."

    def spend(self, usd, tenant, **who):
        with self.registry.run(tenant=tenant, **who):
            self.registry.usage.charge(usd)
