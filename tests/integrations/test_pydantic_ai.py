import re
import subprocess
import sys

import pytest
from dependency_injector import providers
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    DeferredToolRequests,
    ModelResponse,
    RetryPromptPart,
    RunContext,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

from agentroster import AgentModelPolicy, Component, ComponentId, ModelResolverPolicy, Ref, Registry, Tenant
from agentroster.adapters import wire_name
from agentroster.errors import InvalidDefinition, NoModelAvailable, TypeMismatch
from agentroster.integrations.pydantic_ai import Prompt, RegistryCapability, RegistryToolset, adapt, build_agent
from agentroster.sources import AgentFolder
from agentroster.testing import FakeModel, FakeTool

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def calling(name, **arguments):
    """A model that calls one tool, and answers with what it is told."""

    async def respond(messages, info):
        if isinstance(last := messages[-1].parts[-1], ToolReturnPart | RetryPromptPart):
            return ModelResponse([TextPart(str(last.content))])
        return ModelResponse([ToolCallPart(name, arguments)])

    return FunctionModel(respond)


async def tells_its_offer(messages, info):
    return ModelResponse([TextPart(f"{info.instructions} {sorted(tool.name for tool in info.function_tools)}")])


def double(number: int) -> int:
    """Twice as much."""
    return 2 * number


async def answer(registry, agent, input="hi", **options):
    async with registry.run(**options):
        return (await registry.agents.invoke(agent, input)).output


@pytest.mark.parametrize("native", [True, False])
async def test_every_tool_passes_the_gate(registry, recorder, native):
    async def add_one(call, next):
        return await next(call) + 1 if call.id.kind == "tool" else await next(call)

    agent = Agent(calling("double", number="4"), tools=[double] if native else [])
    if not native:
        registry.tools.register(double)
    registry.agents.register("a", adapt(agent, tools=[] if native else ["double"]))
    registry.middleware.register(add_one)

    assert await answer(registry, "a") == "9"
    assert [e.kind for e in recorder.events if e.component == "tool:double"][-2:] == ["tool.started", "tool.completed"]
    with registry.override(tools={"double": (fake := FakeTool(0))}, create=True):
        assert (await answer(registry, "a"), fake.calls) == ("1", [{"number": 4}])

    registry.agents.register("without", adapt(Agent(calling("double", number="4"))))
    assert await answer(registry, "a", deny={"tools": ["double"]}) == await answer(registry, "without")


async def test_a_deny_list_may_name_an_agents_own_tool():
    registry = Registry({"acme": Tenant(deny={"tools": ["double"]})})
    registry.agents.register("a", adapt(Agent(TestModel(), tools=[double])))
    assert registry.validate() == []


async def test_bad_arguments_go_back_to_the_model_and_a_tools_own_error_does_not(registry):
    registry.tools.register(double)
    registry.tools.register("strict", FakeTool(), schema={"type": "object", "required": ["x"]})
    registry.tools.register("broken", lambda: TypeAdapter(int).validate_python("a private row"))
    for name in ("double", "strict", "broken"):
        registry.agents.register(
            name, adapt(Agent(calling(name, **({"number": "x"} if name == "double" else {}))), tools=["*"])
        )
    assert "number: Input should be a valid integer" in await answer(registry, "double")
    assert "Invalid arguments" in await answer(registry, "strict")
    with pytest.raises(RuntimeError, match="raised a ValidationError"):
        await answer(registry, "broken")


async def test_each_tenant_is_offered_its_own_tools_and_deps():
    def make(key):
        def whoami(prefix: str) -> str:
            return prefix + key

        return whoami

    agent = Agent(calling("crm__whoami", prefix="I am "))
    agent.output_validator(lambda ctx, text: f"{text} / {ctx.deps}")
    registry = Registry({name: Tenant(credentials={"key": f"key of {name}"}) for name in ("acme", "globex")})
    registry.tools.register("crm/whoami", providers.Factory(make, Ref("credential:key")))
    registry.agents.register("a", adapt(agent, tools=["crm/*", "absent"], deps=Ref("credential:key")))
    for name in ("acme", "globex"):
        assert await answer(registry, "a", tenant=name) == f"I am key of {name} / key of {name}"
    with pytest.raises(TypeMismatch):
        await answer(registry, "a", {"user_prompt": "hi", "deps": "key of globex"}, tenant="acme")


def test_validate_finds_a_misspelt_tool():
    registry = Registry({"acme": Tenant(tools={"own": double}), "globex": Tenant(deny={"tools": ["double"]})})
    registry.tools.register(double)
    registry.agents.register("a", adapt(Agent(TestModel()), tools=["double", "own"]))
    assert registry.validate() == []
    registry.agents.register("b", adapt(Agent(TestModel()), tools=["duoble"]))
    (problem,) = registry.validate()
    assert 'Did you mean "double"?' in str(problem)


@pytest.mark.parametrize("part", [RegistryCapability, RegistryToolset])
def test_a_missing_registry_is_named(part):
    with pytest.raises(InvalidDefinition, match="registry must be a Registry, not list"):
        part(["refund"])


def test_the_descriptor_names_models_and_tools(registry):
    policy = AgentModelPolicy(default_model="big", fallback_models=["small"])
    registry.agents.register(
        "a", adapt(Agent(tools=[double], description="Doubles."), tools=["crm/*"], model_policy=policy)
    )
    registry.agents.register("b", adapt(Agent(TestModel())))
    a, b = (registry.agents.describe(name).metadata for name in "ab")
    assert (a.models, a.tools, a.description) == (("big", "small"), ("crm/*", "double"), "Doubles.")
    assert b.models == ("test:test",)


@pytest.mark.parametrize(
    "limit",
    [
        {"model_policy": ModelResolverPolicy(denied_models=["big"])},
        {"model_policy": ModelResolverPolicy(allowed_models=["small"])},
        {"deny": {"models": ["big"]}},
    ],
)
async def test_no_route_reaches_a_denied_model(registry, limit):
    big, small, stranger = (
        TestModel(custom_output_text=name, model_name=name) for name in ("big", "small", "stranger")
    )
    registry.models.register("big", big)
    registry.models.register("small", small)
    registry.models.alias("best", "big", reason="for now")
    policy = AgentModelPolicy(default_model="best", fallback_models=["small"], reuse_resolved_model=True)
    registry.agents.register("chooses", Component(adapt(agent := Agent()), model_policy=policy))
    for model in (big, small, stranger):
        registry.agents.register(f"own_{model.model_name}", adapt(Agent(model)))
    _, record = registry.models.resolve("chooses")

    assert [await answer(registry, name) for name in ("chooses", "own_big", "own_stranger")] == [
        "big",
        "big",
        "stranger",
    ]
    for input in ("hi", Prompt("hi", model="big"), Prompt("hi", previous=record)):
        assert await answer(registry, "chooses", input, **limit) == "small"
    assert await answer(registry, "own_small", **limit) == "small"
    for name in ("own_big", "own_stranger"):
        with pytest.raises(NoModelAvailable, match="own model"):
            await answer(registry, name, **limit)
    with agent.override(model=big), pytest.raises(NoModelAvailable):
        await answer(registry, "chooses", **limit)


async def test_a_sub_agent_is_a_child_run_and_may_inherit_the_model(registry, recorder):
    lead = Agent()

    @lead.tool
    async def delegate(ctx: RunContext) -> str:
        return (await registry.agents.invoke("helper", "help")).output

    registry.models.register("leads", FakeModel(ToolCallPart("delegate"), "helped", "done"))
    registry.models.register("other", FakeModel("never"))
    for name, agent, model in (("lead", lead, "leads"), ("helper", Agent(), "other")):
        policy = AgentModelPolicy(default_model=model, inherit_parent_model=True)
        registry.agents.register(name, adapt(agent, model_policy=policy))

    assert await answer(registry, "lead") == "done"
    assert [e.payload["source"] for e in recorder.events if e.kind == "model.resolved"] == ["agent_default", "parent"]
    assert [(e.kind, e.component, e.payload.get("child")) for e in recorder.events if e.kind.startswith("agent.")][
        -6:
    ] == [
        ("agent.started", "agent:lead", None),
        ("agent.child_started", "agent:lead", "agent:helper"),
        ("agent.started", "agent:helper", None),
        ("agent.completed", "agent:helper", None),
        ("agent.child_completed", "agent:lead", "agent:helper"),
        ("agent.completed", "agent:lead", None),
    ]


async def test_a_manifest_agent_gets_its_instructions_tools_and_models(registry, tmp_path):
    (folder := tmp_path / "helper").mkdir()
    (folder / "manifest.yaml").write_text("id: helper\nname: H\ninstructions: Be brief.\ntools: double\nmodels: [a, b]")
    registry.tools.register(double)
    registry.tools.register("other", double)
    registry.models.register("b", FunctionModel(tells_its_offer))
    assert not AgentFolder(registry, tmp_path, builder=build_agent).refresh().problems
    assert await answer(registry, "helper") == "Be brief. ['double']"
    assert registry.agents.describe("helper").metadata.tools == ("double",)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.from_regex(r"(a{60})?[a_]{1,3}(/[a_]{1,3}){0,2}(@[12])?", fullmatch=True), max_size=30))
def test_wire_names_are_valid_and_distinct(refs):
    names = {wire_name(ref) for ref in refs}
    assert len(names) == len({ComponentId(ref, "tool") for ref in refs})
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name) for name in names)


def test_importing_without_the_extra_says_what_to_install():
    code = "import sys; sys.modules['pydantic_ai'] = None; import agentroster.integrations.pydantic_ai"
    assert (
        "agentroster[pydantic-ai]"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


async def test_a_denied_model_gets_in_neither_as_a_twin_nor_as_a_member(registry):
    private, public = TestModel(custom_output_text="private"), TestModel(custom_output_text="public")
    for name, model in (("private", private), ("public", public)):
        registry.models.register(name, model, provider="test", model_id="test")
    registry.models.register("both", FallbackModel(private, public))
    registry.agents.register("own", adapt(Agent(private)))
    registry.agents.register("both", adapt(Agent(), model_policy=AgentModelPolicy(default_model="both")))
    for name in ("own", "both"):
        assert await answer(registry, name) == "private"
        with pytest.raises(NoModelAvailable):
            await answer(registry, name, model_policy=ModelResolverPolicy(denied_models=["private"]))


async def test_a_credential_that_is_split_over_chunks_is_redacted(shared):
    async def chunks(messages, info):
        for chunk in ("It is ", "acme-", "key-1", "23 or ", "not, ", "a"):
            yield chunk

    shared.listeners.register("all", (events := []).append, content=True)
    shared.agents.register("a", adapt(Agent(FunctionModel(stream_function=chunks))))
    async with shared.run(tenant="acme"), shared.agents.stream("a", "hi") as stream:
        assert "acme-key-123" in "".join([text async for text in stream.text()])
    deltas = [event.payload["delta"] for event in events if event.kind == "model.delta"]
    assert deltas == ["It is ", "[redacted] or ", "not, ", "a"]


async def test_a_tool_that_waits_for_approval_has_not_failed(registry, recorder):
    def pay():
        raise ApprovalRequired

    agent = Agent(calling("pay"), tools=[pay], output_type=[str, DeferredToolRequests])
    registry.agents.register("a", adapt(agent))
    assert [call.tool_name for call in (await answer(registry, "a")).approvals] == ["pay"]
    assert recorder.never("*.failed").saw("tool.completed", "pay").event.payload == {"interrupted": True}
