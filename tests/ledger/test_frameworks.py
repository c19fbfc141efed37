"""What a real client sends is within the hold that was taken for it, and a real caller who hangs up leaves none."""

import json
import socket

import anyio
import pytest
import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from langchain.agents.structured_output import ProviderStrategy
from pydantic import BaseModel, Field
from pydantic_ai import Agent, BinaryContent, ImageUrl, NativeOutput, PromptedOutput

from agentroster import AgentModelPolicy
from agentroster.integrations import langchain, pydantic_ai
from agentroster.integrations.asgi import RegistryMiddleware
from agentroster.limits import Budget
from tests.integrations.frameworks import FRAMEWORKS
from tests.integrations.providers import Reply, serving
from tests.ledger.kit import PRICED, eventually, registry_on, rows, total
from tests.ledger.worker import app

pytestmark = pytest.mark.anyio

LONG = "Be careful. " * 500
POLICY = AgentModelPolicy(default_model="real")


class Verdict(BaseModel):
    fine: bool = Field(description=LONG)


def documented(order: int) -> str:
    return "found"


documented.__doc__ = LONG


def of_pydantic_ai(prompt="hi", **options):
    agent = Agent(model_settings={"max_tokens": 999}, **options)
    return "Pydantic AI", pydantic_ai.adapt(agent, model_policy=POLICY), prompt


def of_langchain(content="hi", **options):
    prompt = {"messages": [{"role": "user", "content": content}]}
    return "LangChain", langchain.scoped_agent(model_policy=POLICY, **options), prompt


async def held_and_sent(url, framework, agent, prompt):
    """The tokens held for the input of the first request, and the bytes of its body."""
    holds = []

    def answer(request):
        holds.extend(rows(url, "agentroster_holds"))
        return Reply(words=['{"fine": true}'])

    with serving(answer) as server:
        async with FRAMEWORKS[framework].model(server, "openai", "gpt-4.1", "key") as model:
            async with registry_on(url, Budget(usd=100, per="day")) as registry, registry.run(tenant="acme"):
                registry.root.models.register("real", model, provider="lab", model_id="priced")
                registry.root.agents.register("support", agent)
                await registry.agents.invoke("support", prompt)
    return holds[0]["held_tokens"] - 999, len(json.dumps(server.requests[0].body))


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(lambda: of_pydantic_ai(instructions=LONG), id="instructions"),
        pytest.param(lambda: of_pydantic_ai(tools=[documented]), id="tool"),
        pytest.param(lambda: of_pydantic_ai(output_type=NativeOutput(Verdict)), id="native output"),
        pytest.param(lambda: of_pydantic_ai(output_type=PromptedOutput(Verdict)), id="prompted output"),
        pytest.param(lambda: of_langchain(system_prompt=LONG), id="LangChain's instructions"),
        pytest.param(lambda: of_langchain(tools=[documented]), id="LangChain's tool"),
        pytest.param(lambda: of_langchain(response_format=ProviderStrategy(Verdict)), id="LangChain's output"),
    ],
)
async def test_a_hold_has_a_token_for_each_byte_that_is_sent(sqlite, case):
    held, sent = await held_and_sent(sqlite, *case())
    assert len(LONG) < sent <= held < PRICED.context_window


@pytest.mark.parametrize(
    "case",
    [
        lambda: of_pydantic_ai([BinaryContent(b"a picture", media_type="image/png")]),
        lambda: of_pydantic_ai([ImageUrl("http://127.0.0.1/a.png")]),
        lambda: of_langchain([{"type": "image", "url": "http://127.0.0.1/a.png"}]),
        lambda: of_langchain([{"type": "file", "file_id": "file-1"}]),
        lambda: of_langchain([{"type": "image", "base64": "AAAA", "mime_type": "image/png"}]),
    ],
)
async def test_a_prompt_with_a_file_holds_the_whole_window(sqlite, case):
    held, _ = await held_and_sent(sqlite, *case())
    assert held == PRICED.context_window


async def test_a_caller_who_hangs_up_on_a_web_app_pays_an_estimate_and_leaves_no_hold(url):
    with serving(lambda request: Reply(then="stall", usage=None)) as provider:
        registry, web = app(url, provider.openai_url, Budget(usd=1, per="month"), "key"), FastAPI()
        web.add_middleware(RegistryMiddleware, registry=registry, tenant=lambda request: "acme")

        @web.get("/")
        async def chat():
            async def words():
                async with registry.agents.stream("support", "hi") as stream:
                    async for text in stream.text():
                        yield text

            return StreamingResponse(words())

        server = uvicorn.Server(uvicorn.Config(web, log_config=None, ws="none", lifespan="off"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            async with registry, anyio.create_task_group() as tasks:
                tasks.start_soon(server.serve, [listener])
                async with await anyio.connect_tcp(*listener.getsockname()) as caller:
                    await caller.send(b"GET / HTTP/1.1\r\nhost: here\r\n\r\n")
                    while b"Hello" not in await caller.receive():
                        pass
                await eventually(registry.usage.report)
                line = await total(registry)
                server.should_exit = True
    assert (line.requests, line.estimated, rows(url, "agentroster_holds")) == (1, 1, [])
    assert line.output_tokens > 0
