"""Names, attributes and messages, as the GenAI semantic conventions have them."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as conventions
from opentelemetry.trace import StatusCode
from pydantic_ai import messages as pydantic

from agentroster import Release
from agentroster.integrations.otel import tracing
from tests.integrations.traces import Traces, parsed

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

PROVIDERS = conventions.GenAiProviderNameValues


@pytest.fixture
def traces(registry):
    traces = Traces()
    registry.listeners.register("otel", tracing(traces.provider, content=True))
    return traces


def text(content):
    return {"type": "text", "content": content}


async def test_each_kind_has_its_operation_and_its_name_without_the_version(registry, traces):
    for view in (registry.agents, registry.graphs, registry.tools):
        view.register("crm/find@2", lambda text: None)
        await view.invoke("crm/find", {"text": "hi"})
    found = {
        span.name: {key: value for key, value in span.attributes.items() if key.startswith("gen_ai.")}
        for span in traces.finished()
    }
    assert found == {
        "run": {},
        "invoke_agent crm/find": {
            conventions.GEN_AI_OPERATION_NAME: "invoke_agent",
            conventions.GEN_AI_AGENT_NAME: "crm/find",
            conventions.GEN_AI_AGENT_VERSION: "2",
        },
        "invoke_workflow crm/find": {
            conventions.GEN_AI_OPERATION_NAME: "invoke_workflow",
            conventions.GEN_AI_WORKFLOW_NAME: "crm/find",
        },
        "execute_tool crm/find": {
            conventions.GEN_AI_OPERATION_NAME: "execute_tool",
            conventions.GEN_AI_TOOL_NAME: "crm/find",
            conventions.GEN_AI_TOOL_TYPE: "function",
            conventions.GEN_AI_TOOL_CALL_ARGUMENTS: '{"text": "hi"}',
            conventions.GEN_AI_TOOL_CALL_RESULT: "null",
        },
    }
    assert parsed(traces.one("invoke_workflow crm/find"), "agentroster.input") == {"text": "hi"}


async def test_a_runs_span_has_the_versions_that_releases_chose(registry, traces):
    registry.prompts.register("support@1", "Be brief.")
    registry.prompts.register("support", Release("1"))
    with registry.run():
        pass
    assert traces.one("run").attributes["agentroster.versions"] == ("prompt:support@1",)


async def test_providers_have_the_conventions_names(registry, traces):
    expected = {
        **{known.value: known.value for known in PROVIDERS},
        "OpenAI": PROVIDERS.OPENAI.value,
        "azure": PROVIDERS.AZURE_AI_OPENAI.value,
        "bedrock": PROVIDERS.AWS_BEDROCK.value,
        "amazon_bedrock": PROVIDERS.AWS_BEDROCK.value,
        "google": PROVIDERS.GCP_GEN_AI.value,
        "gemini": PROVIDERS.GCP_GEMINI.value,
        "google-vertex": PROVIDERS.GCP_VERTEX_AI.value,
        "mistral": PROVIDERS.MISTRAL_AI.value,
        "x-ai": PROVIDERS.X_AI.value,
        "my-gateway": "my-gateway",
        None: "unknown",
    }
    with registry.run():
        for provider in expected:
            with registry.span("model:m", {"provider": provider}):
                pass
    assert [span.attributes["gen_ai.provider.name"] for span in traces.named("chat m")] == list(expected.values())


URL = "https://example.com/a.png"
CONVERSATIONS = {
    "Pydantic AI": [
        pydantic.ModelRequest(
            [pydantic.SystemPromptPart("Be brief"), pydantic.UserPromptPart(["Look", pydantic.ImageUrl(URL)])]
        ),
        pydantic.ModelResponse([pydantic.TextPart("Wait"), pydantic.ToolCallPart("find", '{"order": 7}', "c1")]),
        pydantic.ModelRequest([pydantic.ToolReturnPart("find", "shipped", "c1")]),
    ],
    "LangChain": [
        SystemMessage("Be brief"),
        HumanMessage(["Look", {"type": "image", "url": URL}]),
        AIMessage("Wait", tool_calls=[{"name": "find", "args": {"order": 7}, "id": "c1"}]),
        ToolMessage("shipped", tool_call_id="c1"),
    ],
    "LangChain with Anthropic's blocks": [
        ("system", "Be brief"),
        HumanMessage([{"type": "text", "text": "Look"}, {"type": "image", "source": {"type": "url", "url": URL}}]),
        AIMessage(
            [{"type": "text", "text": "Wait"}, {"type": "tool_use", "id": "c1", "name": "find", "input": {"order": 7}}],
            tool_calls=[{"name": "find", "args": {"order": 7}, "id": "c1"}],
        ),
        ToolMessage("shipped", tool_call_id="c1"),
    ],
    "OpenAI": [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": ["Look", {"type": "image_url", "image_url": {"url": URL}}]},
        {
            "role": "assistant",
            "content": "Wait",
            "tool_calls": [{"id": "c1", "function": {"name": "find", "arguments": '{"order": 7}'}}],
        },
        {"role": "tool", "tool_call_id": "c1", "content": "shipped"},
    ],
}


@pytest.mark.parametrize("conversation", CONVERSATIONS.values(), ids=CONVERSATIONS)
async def test_every_frameworks_messages_come_out_alike(registry, traces, conversation):
    registry.models.register("m", lambda messages: "It has shipped")
    await registry.models.invoke("m", conversation)
    call = {"type": "tool_call", "id": "c1", "name": "find", "arguments": {"order": 7}}
    image = {"type": "uri", "modality": "image", "mime_type": None, "uri": URL}
    assert parsed(traces.one("chat m"), "gen_ai.input.messages") == [
        {"role": "system", "parts": [text("Be brief")]},
        {"role": "user", "parts": [text("Look"), image]},
        {"role": "assistant", "parts": [text("Wait"), call]},
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "shipped"}]},
    ]
    assert parsed(traces.one("chat m"), "gen_ai.output.messages") == [
        {"role": "assistant", "parts": [text("It has shipped")], "finish_reason": "stop"}
    ]


async def test_files_and_thoughts_have_parts_of_their_own(registry, traces):
    registry.models.register("m", lambda messages: "")
    png = pydantic.BinaryContent(b"png", media_type="image/png")
    await registry.models.invoke(
        "m",
        [
            pydantic.ModelResponse([pydantic.ThinkingPart("Hm"), pydantic.FilePart(png)]),
            HumanMessage([{"type": "image_url", "image_url": "data:image/png;base64,cG5n"}]),
            HumanMessage([{"type": "file", "file_id": "f1", "mime_type": "application/pdf"}]),
        ],
    )
    blob = {"type": "blob", "modality": "image", "mime_type": "image/png"}
    assert [message["parts"] for message in parsed(traces.one("chat m"), "gen_ai.input.messages")] == [
        [{"type": "reasoning", "content": "Hm"}, {**blob, "content": ""}],
        [{**blob, "content": "cG5n"}],
        [{"type": "file", "modality": "document", "mime_type": "application/pdf", "file_id": "f1"}],
    ]


@pytest.mark.parametrize(
    "odd",
    [
        {"role": "user", "content": None, "tool_calls": 7},
        {"role": "assistant", "tool_calls": [{"function": "f", "id": []}, "[truncated]"]},
        {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "id": {}}]},
        {"messages": [HumanMessage("x" * 100)] * 3000},
        {"generations": [[7]]},
    ],
)
async def test_data_that_only_resembles_messages_costs_no_span(registry, traces, odd):
    registry.agents.register("echo", lambda given: given)
    await registry.agents.invoke("echo", odd)
    span = traces.one("invoke_agent echo")
    assert span.status.status_code == StatusCode.UNSET
    assert {"agentroster.output", "gen_ai.output.messages"} & span.attributes.keys()


async def test_a_credential_in_a_message_is_redacted(registry, traces):
    registry.credentials.register("key", "acme-key-123")
    registry.models.register("m", lambda prompt: prompt)
    await registry.models.invoke("m", "my key is acme-key-123")
    assert "my key is" in traces.one("chat m").to_json()
    assert "acme-key" not in traces.one("chat m").to_json()
