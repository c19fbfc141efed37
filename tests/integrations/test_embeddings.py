"""A request for embeddings inside an agent or a graph is a model's request: checked, refused and priced like one."""

from decimal import Decimal

import pytest
from langchain_core.embeddings import Embeddings
from langchain_openai import OpenAIEmbeddings
from pydantic_ai import Agent, Embedder
from pydantic_ai.embeddings import WrapperEmbeddingModel
from pydantic_ai.embeddings.openai import OpenAIEmbeddingModel
from pydantic_ai.providers.openai import OpenAIProvider

from agentroster import AgentModelPolicy, CatalogEntry, Prices, Registry
from agentroster.errors import BudgetExceeded, NoModelAvailable
from agentroster.events import Usage
from agentroster.integrations import langgraph, pydantic_ai
from agentroster.integrations.sql import Ledger
from agentroster.limits import Budget
from agentroster.testing import FakeCall, FakeModel
from tests.integrations.frameworks import client
from tests.integrations.lang import Refused, graph_of, listen
from tests.integrations.providers import serving

pytestmark = pytest.mark.anyio

SMALL = "text-embedding-3-small"
FREE = {"provider": "local", "model_id": "free"}
COST = Decimal("0.00002")  # of the server's 1,000 tokens


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def server():
    with serving() as server:
        yield server


@pytest.fixture
async def registry(tmp_path):
    async with Registry(ledger=Ledger(f"sqlite:///{tmp_path}/usage.db")) as registry:
        yield registry


def openai_embeddings(server, **options):
    return OpenAIEmbeddings(
        model=SMALL, base_url=server.openai_url, api_key="key", check_embedding_ctx_length=False, **options
    )


def in_a_graph(registry, work):
    async def node(state):
        await work()

    registry.graphs.register("search", langgraph.adapt(graph_of(node)))
    return lambda: registry.graphs.invoke("search", {"messages": []})


@pytest.fixture(params=["LangChain", "LangChain, sync", "Pydantic AI"])
async def search(request, registry, server):
    """Invokes a graph or an agent that embeds one text."""
    if request.param == "Pydantic AI":
        async with client(server, "openai", "key") as opened:
            embedder = Embedder(
                WrapperEmbeddingModel(OpenAIEmbeddingModel(SMALL, provider=OpenAIProvider(openai_client=opened)))
            )

            async def look() -> int:
                return len((await embedder.embed_query("refunds")).embeddings)

            registry.models.register("chat", FakeModel(*[FakeCall("look"), "found"] * 2), **FREE)
            registry.catalog.override(CatalogEntry(**FREE, context_window=1000, prices=Prices(input=0, output=0)))
            policy = AgentModelPolicy(default_model="chat")
            registry.agents.register("search", pydantic_ai.adapt(Agent(tools=[look]), model_policy=policy))
            yield lambda: registry.agents.invoke("search", "hi")
    else:
        model = openai_embeddings(server)

        async def embed():
            assert (model.embed_query("a") if "sync" in request.param else await model.aembed_query("a")) == [0.5]

        yield in_a_graph(registry, embed)


async def test_it_is_priced_once_by_the_providers_count(registry, search):
    events = listen(registry, "model.completed")
    await search()
    total = Usage(event for event in events if event.component != "model:chat").total
    assert (total.cost, total.tokens["input_tokens"], total.complete) == (COST, 1000, True)


async def test_a_budget_counts_it(registry, server, search):
    async with registry.run(limits=[Budget(usd=str(COST), per="month")]):
        with pytest.raises(BudgetExceeded):  # at the next request, which may be the same agent's
            await search()
            await search()
    (row,) = await registry.usage.report()
    assert (row.cost, len(server.requests)) == (COST, 1)


async def test_middleware_refuses_it_before_anything_is_sent(registry, server, search):
    async def refuse(call, next):
        if call.id.kind == "model" and call.input.model_id == SMALL:
            raise Refused(call.input.provider, call.input.prompt_tokens > 0, call.input.max_output_tokens)
        return await next(call)

    registry.middleware.register("refuse", refuse)
    with pytest.raises(Refused) as refusal:
        await search()
    assert (refusal.value.args, server.requests) == (("openai", True, 0), [])


async def test_a_scope_that_restricts_models_needs_it_registered_and_allowed(registry, server, search):
    async with registry.run(allow={"models": ["chat", "small"]}):
        with pytest.raises(NoModelAvailable, match=SMALL):
            await search()
    assert server.requests == []
    registry.models.register("small", SMALL, provider="openai", model_id=SMALL)
    registry.models.register("chat", FakeModel(FakeCall("look"), "found"), replace="chat" in registry.models)
    async with registry.run(allow={"models": ["chat", "small"]}):
        await search()
    assert len(server.requests) == 1


async def test_the_batches_of_one_call_add_up_and_a_wrapper_is_not_billed(registry, server):
    class Cached(Embeddings):
        def __init__(self):
            self.inner = openai_embeddings(server, chunk_size=1)

        def embed_documents(self, texts):
            return self.inner.embed_documents([text for text in texts if text != "known"])

        embed_query = None

    events = listen(registry, "model.completed")
    await in_a_graph(registry, lambda: Cached().aembed_documents(["a", "known", "b"]))()
    total = Usage(events).total
    assert (len(events), total.cost, total.complete) == (1, 2 * COST, True)


async def test_a_model_that_gives_no_count_is_estimated_at_its_registered_price(registry):
    class Lengths(Embeddings):
        def embed_documents(self, texts):
            return [self.embed_query(text) for text in texts]

        def embed_query(self, text):
            return [len(text)]

    model, events = Lengths(), listen(registry, "model.completed")
    registry.models.register("lengths", model, provider="openai", model_id=SMALL)
    model.embed_query("outside the graph")
    await in_a_graph(registry, lambda: model.aembed_documents(["word " * 400] * 2))()
    total = Usage(events).total
    assert ([event.component for event in events], total.cost, total.complete) == (["model:lengths"], COST, False)
