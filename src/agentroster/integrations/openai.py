"""For an adapter whose framework sends with OpenAI's client, and drops part of what the provider has answered."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from pydantic_core import to_json

from agentroster import Link, Media
from agentroster._system.extras import needs_extra
from agentroster.adapters import ModelCall, as_tool_result
from agentroster.adapters.variables import setting

with needs_extra("openai"):
    from openai._base_client import BaseClient

__all__ = ["as_tool_output", "reporting_to"]

_PARSE = "_process_response_data"
"""The client's private method that is given the JSON of each answer, and of each event of a stream."""

_INPUT = (
    "input_tokens",
    {
        "cached_tokens": "cache_read_tokens",
        "cache_write_tokens": "cache_write_tokens",
        "audio_tokens": "input_audio_tokens",
    },
)
_OUTPUT = "output_tokens", {"reasoning_tokens": "output_reasoning_tokens", "audio_tokens": "output_audio_tokens"}
_UNITS = {"prompt_tokens": _INPUT, "input_tokens": _INPUT, "completion_tokens": _OUTPUT, "output_tokens": _OUTPUT}
"""For a count's name in either of OpenAI's APIs, the catalog's unit for it and for each of its details."""

_METER: ContextVar[_Meter | None] = ContextVar("agentroster.openai.meter", default=None)


def reporting_to(call: ModelCall) -> AbstractContextManager[None]:
    """Within the block, `call` is told the usage, the model and the service tier that OpenAI's client receives.

    That covers chat completions, responses and embeddings, whole or streamed. The usage of several requests is added
    up. If the block sends with another client, nothing is reported, and so the call's usage is an estimate.
    """
    return setting(_METER, _Meter(call))


class _Meter:
    def __init__(self, call: ModelCall) -> None:
        self._call = call
        self._counts: dict[object, dict[str, int]] = {}
        """By HTTP response, since some servers repeat the counts so far in each event of a stream."""

    def hear(self, data: Mapping[str, Any], response: object) -> None:
        answer = data.get("response", data)  # an event of the Responses API has the answer inside it
        if not isinstance(answer, dict) or not isinstance(usage := answer.get("usage"), dict):
            return
        self._counts[response] = _units_of(usage)
        total: dict[str, int] = {}
        for counts in self._counts.values():
            for unit, count in counts.items():
                total[unit] = total.get(unit, 0) + count
        tier = {"service_tier": answer.get("service_tier")}
        self._call.report(total, model_id=answer.get("model"), price_context=tier, response_id=answer.get("id"))


def _units_of(usage: Mapping[str, Any]) -> dict[str, int]:
    """A server that only resembles OpenAI's may leave any count out, or send null for it."""
    counts = {}
    for name, (unit, detail_units) in _UNITS.items():
        if name in usage:
            counts[unit] = usage[name]
            details = usage.get(f"{name}_details") or {}
            for detail, detail_unit in detail_units.items():
                counts[detail_unit] = details.get(detail)
    return {unit: count for unit, count in counts.items() if isinstance(count, int) and count > 0}


def as_tool_output(result: Any) -> str | list[dict[str, str]]:
    """A tool's result as the OpenAI Agents SDK takes it: text, JSON, or a list of texts, images and files."""
    if isinstance(result, str):
        return result
    if rich := as_tool_result(result):
        return [_block(part) for part in rich.for_model()] or ""
    return to_json(result, fallback=str).decode()


def _block(part: str | Media | Link) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = part.url if isinstance(part, Link) else f"data:{part.mime_type};base64,{part.base64}"
    if (part.mime_type or "").startswith("image/"):
        return {"type": "image", "image_url": url}
    if isinstance(part, Link):
        return {"type": "file", "file_url": url}
    return {"type": "file", "file_data": url, "filename": part.uri or "file"}


def _listen_to_every_client() -> None:
    """Outside `reporting_to`, the wrapper changes nothing."""
    original = getattr(BaseClient, _PARSE)

    @wraps(original)
    def parse(client: object, *, data: object, response: object, **options: Any) -> Any:
        if (meter := _METER.get()) and isinstance(data, dict):
            meter.hear(data, response)
        return original(client, data=data, response=response, **options)

    setattr(BaseClient, _PARSE, parse)


_listen_to_every_client()
