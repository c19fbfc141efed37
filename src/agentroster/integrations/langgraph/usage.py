"""What LangChain says that a request used, in the catalog's units."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, LLMResult

from agentroster.adapters import ModelCall

# A detail's name may start with a service tier, as in `priority_cache_read`.
_INPUT_UNITS = {
    "cache_read": ("cache_read_tokens",),
    "cache_creation": ("cache_write_tokens",),
    "ephemeral_5m_input_tokens": ("cache_write_tokens", "cache_write_5m_tokens"),
    "ephemeral_1h_input_tokens": ("cache_write_tokens", "cache_write_1h_tokens"),
    "audio": ("input_audio_tokens",),
}
_OUTPUT_UNITS = {"reasoning": ("output_reasoning_tokens",), "audio": ("output_audio_tokens",)}


def add_units(counts: defaultdict[str, int], usage: Mapping[str, Any]) -> None:
    """From a message's `usage_metadata`."""
    for unit, known in (("input", _INPUT_UNITS), ("output", _OUTPUT_UNITS)):
        counts[f"{unit}_tokens"] += usage.get(f"{unit}_tokens") or 0
        for detail, count in (usage.get(f"{unit}_token_details") or {}).items():
            if count:
                for part in known.get(detail) or known.get(detail.partition("_")[2], ()):
                    counts[part] += count


def report(call: ModelCall, result: LLMResult, request: Any) -> None:
    """Tell the call of a whole answer. `request` is the messages and options that were sent."""
    answers = [choices[0] for choices in result.generations if choices]  # each choice repeats the usage of all
    call.report(response=result, output="".join(answer.text for answer in answers))
    messages = [answer.message for answer in answers if isinstance(answer, ChatGeneration)]
    if not messages:
        _report_completion(call, result.llm_output or {})
        return
    counts: defaultdict[str, int] = defaultdict(int)
    sent = [message for message in messages if not _is_from_cache(message)]
    for message in sent or messages:
        about = message.response_metadata
        usage = getattr(message, "usage_metadata", None)
        add_units(counts, usage or {})
        if searches := _searches(message):
            counts["web_searches"] += searches
        call.report(
            model_id=about.get("model_name"),
            price_context=_price_context(about),
            partial=not usage,
            finish_reason=about.get("finish_reason") or about.get("stop_reason"),
            response_id=about.get("id"),
        )
    if not sent:
        call.report(cached=True)
    elif written := counts.get("cache_write_tokens"):
        # LangChain drops the lifetimes from a streamed answer. Where the longer was asked for, assume the dearer.
        not_brief = written - counts.get("cache_write_5m_tokens", 0)
        if not_brief > counts.get("cache_write_1h_tokens", 0) and _asks_for_an_hour(request):
            counts["cache_write_1h_tokens"] = not_brief
            call.report(partial=True)
    call.report(counts)


def _report_completion(call: ModelCall, output: Mapping[str, Any]) -> None:
    """A model that takes text and not messages has no standard place for its usage, but most copy OpenAI's."""
    usage = output.get("token_usage") or {}
    counts = {"input_tokens": usage.get("prompt_tokens", 0), "output_tokens": usage.get("completion_tokens", 0)}
    call.report(counts, model_id=output.get("model_name"))


def _is_from_cache(message: Any) -> bool:
    return isinstance(message, AIMessage) and dict(message.usage_metadata or {}).get("total_cost") == 0


def _price_context(about: Mapping[str, Any]) -> dict[str, Any]:
    """Anthropic gives the tier and its kin inside the usage, and OpenAI beside it."""
    usage = about.get("usage")
    context = {**about, **usage} if usage and isinstance(usage, Mapping) else dict(about)
    context.pop("id", None)  # a price is remembered by its context, and no two answers have the same id
    return context


def _searches(message: Any) -> int:
    """The provider's own count. A streamed answer lacks it, and then each search has left a block."""
    match message.response_metadata:
        case {"usage": {"server_tool_use": {"web_search_requests": int(count)}}}:
            return count
    if isinstance(message.content, str):
        return 0
    blocks = message.content_blocks
    return sum(block["type"] == "server_tool_call" and block.get("name") == "web_search" for block in blocks)


def _asks_for_an_hour(value: Any) -> bool:
    if isinstance(value, Mapping):
        return value.get("ttl") == "1h" or any(_asks_for_an_hour(item) for item in value.values())
    if isinstance(value, list | tuple):
        return any(_asks_for_an_hour(item) for item in value)
    return hasattr(value, "content") and _asks_for_an_hour(value.content)
