"""What a run was asked and what it answered, as text, from the content of its events."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from agentroster.events.messages import Message, input_messages, output_messages


def question_in(input: Any) -> str | None:
    """The user's last message, or else the input as JSON."""
    match input:
        case {"answers": Mapping() as answers, "state": _}:  # as `Pause.resume` makes it
            return f"Resumed: {', '.join(map(_answer_to_pause, answers.values()))}"
    asked = [message for message in input_messages(input) if message["role"] == "user"]
    return _text_of(asked[-1:]) or _as_text(input)


def answer_in(output: Any) -> str | None:
    """What it paused for, or the assistant's last message, or else the output as JSON."""
    if isinstance(output, Mapping) and output.keys() == {"output"}:  # as a Pydantic AI result is reported
        output = output["output"]
    match output:
        case {"calls": [*calls], "approvals": [*approvals]} if calls or approvals:  # its `DeferredToolRequests`
            tools = (str(call.get("tool_name")) for call in (*approvals, *calls) if isinstance(call, Mapping))
            return f"Paused before calling {', '.join(tools)}"
        case {"__interrupt__": [{"value": {"tool": str(tool), "fingerprint": _}}, *_]}:
            return f"Paused before calling {tool}"
        case {"__interrupt__": [{"value": value}, *_]}:
            return f"Paused to ask: {value if isinstance(value, str) else _as_text(value)}"
    return _text_of(output_messages(output, None)) or _as_text(output)


def words_in(content: Any) -> Iterator[str]:
    """The texts and numbers at any depth, without the keys that they are under."""
    if is_withheld(content):
        return
    if isinstance(content, Mapping):
        content = list(content.values())
    if isinstance(content, list | tuple):
        for item in content:
            yield from words_in(item)
    elif content is not None:
        yield str(content)


def is_withheld(content: Any) -> bool:
    """Whether it is the summary that a log without content has in its place."""
    return isinstance(content, Mapping) and content.keys() == {"type", "size"}


def _answer_to_pause(answer: Any) -> str:
    match answer:
        case {"approved": bool(approved), "by": by}:
            return ("approved" if approved else "refused") + (f" by {by}" if by else "")
    return json.dumps(answer, ensure_ascii=False)


def _text_of(messages: list[Message]) -> str:
    return "\n".join(part["content"] for message in messages for part in message["parts"] if part["type"] == "text")


def _as_text(content: Any) -> str | None:
    if content is None or is_withheld(content):
        return None
    return json.dumps(content, ensure_ascii=False)
