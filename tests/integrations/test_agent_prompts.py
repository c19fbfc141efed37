"""A registered prompt as an agent's instructions, in both frameworks."""

import itertools

import pytest
from dependency_injector import providers
from langchain_core.messages import SystemMessage
from pydantic_ai import Agent

from agentroster import AgentModelPolicy, Registry, Tenant
from agentroster.errors import InvalidName, TypeMismatch
from agentroster.integrations.langchain import scoped_agent
from agentroster.integrations.pydantic_ai import Prompt, adapt, build_agent
from agentroster.sources import AgentFolder
from agentroster.testing import FakeModel
from tests.integrations.frameworks import FRAMEWORKS
from tests.integrations.providers import Reply, serving

pytestmark = pytest.mark.anyio

POLICY = AgentModelPolicy(default_model="main")
AGENTS = {
    "Pydantic AI": lambda own, **options: adapt(Agent(instructions=own), model_policy=POLICY, **options),
    "LangChain": lambda own, **options: scoped_agent(system_prompt=own, model_policy=POLICY, **options),
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Desk:
    def __init__(self, server, agent):
        self.server, self.agent = server, agent
        self.registry = Registry({"acme": Tenant(prompts={"support": "Say {arr}."}), "globex": Tenant()})
        self.registry.prompts.register("support", "Be brief.")

    async def instructions(self, tenant="globex", input="hi"):
        """Those of each request of one invocation."""
        self.server.requests.clear()
        async with self.registry.run(tenant=tenant):
            await self.registry.agents.invoke("desk", input)
        return [
            "\n\n".join(_text(each["content"]) for each in request.body["messages"] if each["role"] == "system")
            for request in self.server.requests
        ]


def _text(content):
    return content if isinstance(content, str) else "\n\n".join(block["text"] for block in content)


@pytest.fixture(params=AGENTS)
async def desk(request):
    with serving() as server:
        async with FRAMEWORKS[request.param].model(server, "openai", "gpt-4.1", "key") as model:
            desk = Desk(server, AGENTS[request.param])
            desk.registry.models.register("main", model)
            yield desk


async def test_each_run_gets_its_tenants_present_prompt_as_plain_text(desk):
    desk.registry.agents.register("desk", desk.agent(None, prompt="support"))
    assert [await desk.instructions(tenant) for tenant in ("acme", "globex")] == [["Say {arr}."], ["Be brief."]]
    desk.registry.prompts.register("support", "Be kind.", replace=True)
    assert await desk.instructions() == ["Be kind."]


async def test_a_factory_is_asked_once_for_each_run_and_follows_the_agents_own_instructions(desk):
    numbers = itertools.count(1)
    desk.registry.prompts.register("support", providers.Factory(lambda: f"Run {next(numbers)}."), replace=True)
    desk.registry.tools.register("look", lambda: "found")
    desk.server.script = lambda request: Reply(calls=() if request.results else [("look", {})])
    desk.registry.agents.register("desk", desk.agent("Own.", prompt="support", tools=["look"]))
    assert [await desk.instructions() for _ in range(2)] == [["Own.\n\nRun 1."] * 2, ["Own.\n\nRun 2."] * 2]


@pytest.mark.parametrize("desk", ["Pydantic AI"], indirect=True)
async def test_the_instructions_of_one_call_follow_the_prompt(desk):
    desk.registry.agents.register("desk", desk.agent(None, prompt="support"))
    assert await desk.instructions(input=Prompt("hi", instructions="Rhyme.")) == ["Be brief.\n\nRhyme."]


@pytest.mark.parametrize("desk", ["LangChain"], indirect=True)
async def test_a_system_prompt_of_blocks_keeps_them(desk):
    own = SystemMessage([{"type": "text", "text": "Own."}])
    desk.registry.agents.register("desk", desk.agent(own, prompt="support"))
    assert await desk.instructions() == ["Own.\n\nBe brief."]


async def test_a_prompt_that_is_missing_is_no_name_or_is_no_text_is_reported(desk):
    desk.registry.agents.register("desk", desk.agent(None, prompt="suport"))
    assert any('prompt "suport"' in str(problem) for problem in desk.registry.validate())
    with pytest.raises(InvalidName):
        desk.agent(None, prompt="Be brief, please!")
    desk.registry.prompts.register("suport", providers.Factory(int))
    with pytest.raises(TypeMismatch):
        await desk.instructions()


async def test_create_gives_its_keywords_to_the_agent_of_a_manifest(registry, tmp_path):
    (tmp_path / "clerk").mkdir()
    (tmp_path / "clerk/manifest.yaml").write_text("id: clerk\nname: Clerk\ninstructions: Count.\nmodels: [main]\n")
    registry.models.register("main", FakeModel("three"))
    AgentFolder(registry, tmp_path, builder=build_agent).discover()
    agent = registry.agents.create("clerk", deps="ann", instructions=lambda ctx: f"Help {ctx.deps}.")
    result = await agent.ainvoke("hi")
    assert (result.output, result.all_messages()[0].instructions) == ("three", "Help ann.")
