"""Offline stand-ins for language models. They follow a script, call no provider, and have made-up prices."""

import re
from collections.abc import AsyncIterator
from decimal import Decimal
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

from agentroster import CatalogEntry, Prices
from examples.support_desk.crm import Order

PROVIDER = "offline-stand-in"

CATALOG = [
    CatalogEntry(
        provider=PROVIDER, model_id="large", context_window=100_000, prices=Prices(input=Decimal(3), output=Decimal(15))
    ),
    CatalogEntry(
        provider=PROVIDER,
        model_id="small",
        context_window=16_000,
        prices=Prices(input=Decimal("0.2"), output=Decimal("0.8")),
    ),
]

_ORDER = re.compile(r"(?:\border\b\D{0,12}|#)(\d{1,12})\b", re.IGNORECASE)
_WANTS_REFUND = re.compile(r"refund|money back", re.IGNORECASE)
_DECLINES = re.compile(r"\b(?:no|not|never|without|don.?t)\b[^.,;!?]{0,30}(?:refund|money back)", re.IGNORECASE)


def scripted(name: str) -> FunctionModel:
    """A model that follows a script. Pydantic AI estimates its tokens from the words."""
    return FunctionModel(_respond, stream_function=_stream, model_name=name)


async def _respond(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    questions: list[str] = []
    results: dict[str, Any] = {}
    for part in (part for message in messages for part in message.parts):
        if isinstance(part, UserPromptPart):
            questions.append(str(part.content))
            results = {}
        elif isinstance(part, ToolReturnPart):
            results[part.tool_name] = part.content
    step = _next_step(questions, results, {tool.name for tool in info.function_tools})
    if isinstance(step, ToolCallPart):
        return ModelResponse([step])
    thanks = "Thank you for writing. " if "Thank the customer" in (info.instructions or "") else ""
    return ModelResponse([TextPart(thanks + step)])


async def _stream(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[str | DeltaToolCalls]:
    response = await _respond(messages, info)
    for index, call in enumerate(response.tool_calls):
        yield {index: DeltaToolCall(call.tool_name, call.args_as_json_str())}
    for word in re.findall(r"\S+\s*", response.text or ""):
        yield word


def _next_step(questions: list[str], results: dict[str, Any], tools: set[str]) -> str | ToolCallPart:
    ticket = questions[-1]
    about = questions if _WANTS_REFUND.search(ticket) else [ticket]  # "Refund it" means the order that was named last
    numbers = [number for question in about for number in _ORDER.findall(question)[:1]]
    if not numbers:
        if "search_faq" not in results:
            return ToolCallPart("search_faq", {"question": ticket})
        return results["search_faq"] or "I can help with an order, if you give me its number."
    which = {"number": int(numbers[-1])}
    if "lookup_order" not in results:
        return ToolCallPart("lookup_order", which)
    if results["lookup_order"] is None:
        return f"I cannot find order {which['number']} in your account."
    order = Order.model_validate(results["lookup_order"])  # after a pause, it comes back as JSON
    named = f"Order {order.number} ({order.item})"
    if not _WANTS_REFUND.search(ticket) or _DECLINES.search(ticket):
        return f"{named} is {order.status}."
    if order.status == "refunded" or results.get("refund") is False:
        return f"{named} was refunded earlier."
    if "refund" in results:
        return f"{named} is now refunded." if results["refund"] is True else f"{named}: our staff declined the refund."
    if "escalate" in results:
        return f"{named}: I cannot pay it back myself, so I have passed it to our staff."
    tool = next((name for name in ("refund", "escalate") if name in tools), None)
    return ToolCallPart(tool, which) if tool else f"{named}: I cannot pay it back."
