"""Messages in the form of the GenAI conventions.

They are read from events, where they are plain data and already redacted, so no framework is imported. The known forms
are Pydantic AI's, LangChain's, and dicts with a `role` as OpenAI and Anthropic take them.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

Message = dict[str, Any]
Part = dict[str, Any]

_ROLES = {"human": "user", "ai": "assistant", "function": "tool", "developer": "system"}
_LANGCHAIN_TYPES = ("system", "human", "ai", "tool", "function")
_MODALITIES = ("image", "audio", "video")
_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "tool_calls": "tool_call",
    "tool_use": "tool_call",
    "function_call": "tool_call",
    "refusal": "content_filter",
    "safety": "content_filter",
}


def input_messages(given: Any) -> list[Message]:
    """From a text, a message, a list of them, a `Prompt` or a state with `messages`. Empty for anything else."""
    match given:
        case str():
            return [_message("user", [_text(given)])]
        case {"messages": inner} | {"user_prompt": inner}:
            return input_messages(inner)
        case [*items]:
            each = [_messages(item) for item in items]
            if any(each):  # then a text among them is a user's, as it is for LangChain
                texts = (input_messages(item) if isinstance(item, str) else [] for item in items)
                return [message for known, text in zip(each, texts, strict=True) for message in known or text]
    return _messages(given)


def instructions(given: Any) -> list[Part]:
    """Those that are sent apart from the history. Pydantic AI keeps them on each request, and sends the last."""
    for item in reversed(given) if isinstance(given, list | tuple) else ():
        match item:
            case {"kind": "request", "instructions": str(text)}:
                return [_text(text)]
    return []


def output_messages(answer: Any, finish_reason: str | None) -> list[Message]:
    """One message for each candidate answer. Empty if `answer` is neither a text nor holds a message."""
    match answer:
        case str():
            found = [_message("assistant", [_text(answer)])]
        case {"generations": [[*candidates], *_]}:
            own = (each.get("message", each.get("text")) for each in candidates if isinstance(each, Mapping))
            return [message for each in own for message in output_messages(each, finish_reason)]
        case {"messages": [*_, last]}:
            found = _messages(last)
        case _:
            found = _messages(answer)
    answers = [message for message in found if message["role"] == "assistant"]
    return [{**message, "finish_reason": _finish_reason(message, finish_reason)} for message in answers]


def _finish_reason(message: Message, reported: str | None) -> str:
    if reported:
        return _FINISH_REASONS.get(reported.lower(), reported.lower())
    return "tool_call" if any(part["type"] == "tool_call" for part in message["parts"]) else "stop"


def _messages(item: Any) -> list[Message]:
    """What one message of a framework amounts to."""
    match item:
        case {"kind": "request", "parts": [*parts]}:
            said = [pair for part in parts for pair in _request_parts(part)]
            return [_message(role, [part for _, part in pairs]) for role, pairs in groupby(said, lambda pair: pair[0])]
        case {"kind": "response", "parts": [*parts]}:
            return [_message("assistant", [each for part in parts for each in _response_parts(part)])]
        case {"role": str(role), "content": _} | {"role": str(role), "tool_calls": _}:
            return [_chat_message(role, item)]
        case {"type": str(name), "content": _}:
            if (role := name.removesuffix("MessageChunk").lower()) in _LANGCHAIN_TYPES:
                return [_chat_message(role, item)]
        case ["system" | "human" | "user" | "ai" | "assistant" as role, content]:
            return [_chat_message(role, {"content": content})]
    return []


def _request_parts(part: Any) -> list[tuple[str, Part]]:
    """Each with the role that it speaks in."""
    match part:
        case {"part_kind": "system-prompt", "content": content}:
            return [("system", each) for each in _content(content)]
        case {"tool_name": str(), "tool_call_id": id, "content": content}:
            return [("tool", _tool_response(id, content))]
        case {"content": content}:
            return [("user", each) for each in _content(content)]
    return []


def _response_parts(part: Any) -> list[Part]:
    match part:
        case {"part_kind": "thinking", "content": str(text)}:
            return [{"type": "reasoning", "content": text}]
        case {"part_kind": "tool-call", "tool_name": name}:
            return [_tool_call(part.get("tool_call_id"), name, part.get("args"))]
        case {"part_kind": "builtin-tool-call", "tool_name": name, "tool_call_id": id}:
            call = {"type": name, "arguments": part.get("args")}
            return [{"type": "server_tool_call", "id": id, "name": name, "server_tool_call": call}]
        case {"part_kind": "builtin-tool-return", "tool_name": name, "tool_call_id": id}:
            response = {"type": name, "response": part.get("content")}
            return [{"type": "server_tool_call_response", "id": id, "server_tool_call_response": response}]
        case {"content": content} if content is not None:
            return _content(content)
    return []


def _chat_message(role: str, item: Mapping[str, Any]) -> Message:
    role = _ROLES.get(role, role)
    if role == "tool":
        return _message(role, [_tool_response(item.get("tool_call_id"), item.get("content"))])
    parts = _content(item.get("content"))
    in_content = [part.get("id") for part in parts if part["type"] == "tool_call"]
    calls = item.get("tool_calls")
    for call in calls if isinstance(calls, list | tuple) else ():
        match call:
            case {"function": {"name": name, "arguments": arguments}} | {"name": name, "args": arguments}:
                if call.get("id") not in in_content:
                    parts.append(_tool_call(call.get("id"), name, arguments))
    return _message(role, parts)


def _content(content: Any) -> list[Part]:
    blocks = content if isinstance(content, list | tuple) else [content]
    return [part for block in blocks if block and (part := _block(block))]


def _block(block: Any) -> Part | None:
    match block:
        case str(text) | {"type": "text", "text": str(text)} | {"kind": "text-content", "content": str(text)}:
            return _text(text)
        case {"type": "thinking", "thinking": str(text)} | {"type": "reasoning", "reasoning": str(text)}:
            return {"type": "reasoning", "content": text}
        case {"type": "tool_use" | "tool_call", "name": name}:
            arguments = block.get("args") or block.get("input") or block.get("partial_json") or {}
            return _tool_call(block.get("id"), name, arguments)
        case {"type": "tool_result"}:
            return _tool_response(block.get("tool_use_id"), block.get("content"))
        case {"kind": "cache-point"}:
            return None
        case {"kind": str(kind)} | {"type": str(kind)}:
            return _media(kind, block) or {"type": kind}
    return _text(json.dumps(block, ensure_ascii=False))


def _media(kind: str, block: Mapping[str, Any]) -> Part | None:
    """Events keep no bytes, so a file that was given as bytes has an empty `content`."""
    inner = block.get("image_url") or block.get("source") or block
    source = inner if isinstance(inner, Mapping) else {"url": inner}
    mime_type = source.get("mime_type") or source.get("media_type")
    url, data = source.get("url"), source.get("base64") or source.get("data")
    if isinstance(url, str) and url.startswith("data:") and ";base64," in url:
        mime_type, _, data = url.removeprefix("data:").partition(";base64,")
        url = None
    modality = next((name for name in _MODALITIES if str(mime_type or kind).startswith(name)), "document")
    about = {"modality": modality, "mime_type": mime_type}
    if url:
        return {"type": "uri", **about, "uri": url}
    if file_id := source.get("file_id"):
        return {"type": "file", **about, "file_id": file_id}
    if data:
        return {"type": "blob", **about, "content": data if isinstance(data, str) else ""}
    return None


def _message(role: str, parts: list[Part]) -> Message:
    return {"role": role, "parts": parts}


def _text(text: str) -> Part:
    return {"type": "text", "content": text}


def _tool_call(id: Any, name: Any, arguments: Any) -> Part:
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a model may write what is no JSON, which is recorded as written
            arguments = json.loads(arguments)
    return {"type": "tool_call", "id": id, "name": name, "arguments": arguments}


def _tool_response(id: Any, response: Any) -> Part:
    return {"type": "tool_call_response", "id": id, "response": response}
