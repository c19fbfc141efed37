"""The name and the attributes of a span, from its events."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from agentroster import RegistryEvent
from agentroster.events import messages
from agentroster.events.kinds import prefix_of

_OPERATIONS = {"agent": "invoke_agent", "graph": "invoke_workflow", "tool": "execute_tool", "model": "chat"}
_USAGE = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cache_read_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
    "output_reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
}
_SPELLINGS = {
    "anthropic": "anthropic",
    "aws.bedrock": "aws bedrock aws_bedrock amazon_bedrock bedrock_converse amazon_bedrock_converse bedrock_mantle",
    "azure.ai.inference": "azure_ai azure_ai_inference",
    "azure.ai.openai": "azure azure_openai azure_ai_openai",
    "cohere": "cohere cohere_chat",
    "deepseek": "deepseek",
    "gcp.gemini": "gemini google_gla gcp_gemini",
    "gcp.gen_ai": "google google_genai gcp_gen_ai",
    "gcp.vertex_ai": "vertex_ai vertexai google_cloud google_vertex google_vertexai google_anthropic_vertex",
    "groq": "groq",
    "ibm.watsonx.ai": "ibm watsonx",
    "mistral_ai": "mistral mistralai mistral_ai",
    "openai": "openai openai_chat openai_responses",
    "perplexity": "perplexity",
    "x_ai": "xai x_ai grok",
}
"""The conventions' name for each provider, with those that frameworks and price lists have for it."""
_PROVIDERS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}


def span_name(started: RegistryEvent) -> str:
    kind = _kind(started)
    return f"{_OPERATIONS.get(kind, kind)} {_subject(started)}".strip()


def provider_name(started: RegistryEvent) -> str:
    provider = _typed(started.payload, "provider", str) or "unknown"
    return _PROVIDERS.get(re.sub(r"[-.]", "_", provider.lower()), provider)


def at_start(event: RegistryEvent, *, content: bool) -> dict[str, Any]:
    assert event.run is not None
    kind, payload, component = _kind(event), event.payload, event.component
    found: dict[str, Any] = {
        "agentroster.run_id": event.run.run_id,
        "agentroster.tenant": event.tenant,
        "agentroster.component": component and str(component),
        "gen_ai.conversation.id": event.run.thread_id,
        "gen_ai.operation.name": _OPERATIONS.get(kind),
    }
    if isinstance(versions := payload.get("versions"), dict):
        found["agentroster.versions"] = tuple(versions)
    if kind == "agent":
        found["gen_ai.agent.name"] = _subject(event)
        found["gen_ai.agent.version"] = component and component.version
    elif kind == "graph":
        found["gen_ai.workflow.name"] = _subject(event)
    elif kind == "tool":
        found["gen_ai.tool.name"] = _subject(event)
        found["gen_ai.tool.type"] = "function"
        found["gen_ai.tool.call.id"] = _typed(payload, "call_id", str)
    elif kind == "model":
        found["gen_ai.provider.name"] = provider_name(event)
        found["gen_ai.request.model"] = _subject(event)
        found["gen_ai.request.max_tokens"] = _typed(payload, "max_output_tokens", int)
        found["gen_ai.request.stream"] = _typed(payload, "streamed", bool) or None
    if content and "input" in payload:
        found |= _as_json(_input(kind, payload["input"]))
    return _present(found)


def at_end(event: RegistryEvent, *, content: bool) -> dict[str, Any]:
    kind, payload = _kind(event), event.payload
    found: dict[str, Any] = {"agentroster.interrupted": _typed(payload, "interrupted", bool) or None}
    if event.kind.endswith("failed"):
        found["error.type"] = _typed(payload, "error", str) or "_OTHER"
    if isinstance(usage := payload.get("usage"), Mapping):
        found |= {name: _number(usage.get(unit), int) for unit, name in _USAGE.items()}
        found["agentroster.cost"] = _number(payload.get("cost"), float)
        found["agentroster.usage_estimated"] = _typed(payload, "estimated", bool) or None
    reason = _typed(payload, "finish_reason", str)
    if kind == "model":
        found["gen_ai.response.id"] = _typed(payload, "response_id", str)
        found["gen_ai.response.finish_reasons"] = reason and [reason]
        if event.kind.endswith("completed"):
            found["gen_ai.response.model"] = _typed(payload, "answered_by", str)
    if content and "output" in payload:
        found |= _as_json(_output(kind, payload, reason))
    return _present(found)


def _input(kind: str, given: Any) -> dict[str, Any]:
    if kind == "tool":
        return {"gen_ai.tool.call.arguments": given}
    if kind not in _OPERATIONS or not (history := messages.input_messages(given)):
        return {"agentroster.input": given}
    if instructions := messages.instructions(given):
        return {"gen_ai.input.messages": history, "gen_ai.system_instructions": instructions}
    return {"gen_ai.input.messages": history}


def _output(kind: str, payload: Mapping[str, Any], reason: str | None) -> dict[str, Any]:
    output = payload["output"]
    if kind == "tool":
        return {"gen_ai.tool.call.result": output}
    if kind == "agent" and isinstance(output, Mapping) and isinstance(output.get("output"), str):
        output = output["output"]  # as in the result of a Pydantic AI run
    if kind in _OPERATIONS:
        for answer in (payload.get("response"), output):
            if answers := messages.output_messages(answer, reason):
                return {"gen_ai.output.messages": answers}
    return {"agentroster.output": output}


def _kind(event: RegistryEvent) -> str:
    return prefix_of(event.kind)[:-1]


def _subject(started: RegistryEvent) -> str:
    own = _typed(started.payload, "model_id" if _kind(started) == "model" else "node", str)
    return own or (started.component.path if started.component else "")


def _typed(payload: Mapping[str, Any], key: str, expected: type) -> Any:
    """An app's own spans and its redaction hooks may put anything in a payload."""
    value = payload.get(key)
    return value if isinstance(value, expected) else None


def _number(value: Any, cls: type[int] | type[float]) -> int | float | None:
    try:
        return cls(value)
    except (TypeError, ValueError):
        return None


def _as_json(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: json.dumps(value, ensure_ascii=False) for name, value in values.items()}


def _present(found: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in found.items() if value is not None}
