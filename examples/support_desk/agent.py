"""A rule-based agent. One instance serves every tenant, and finds out per call which tools and model it has."""

import re

from agentroster import Registry

_ORDER = re.compile(r"(?:\border\b\D{0,12}|#)(\d{1,12})\b", re.IGNORECASE)


class SupportAgent:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._tools = registry.tools

    async def ainvoke(self, text: str) -> str:
        if not (mention := _ORDER.search(text)):
            answer: str | None = await self._tools.invoke("search_faq", {"question": text})
            return answer or "I can help with an order, if you give me its number."
        which = {"number": int(mention[1])}
        order = await self._tools.invoke("lookup_order", which)
        if order is None:
            return f"I cannot find order {which['number']} in your account."
        named = f"Order {order.number} ({order.item})"
        if await self._intent(text) != "refund":
            return f"{named} is {order.status}."
        if "refund" in self._tools:
            is_new = await self._tools.invoke("refund", which)
            return f"{named} is now refunded." if is_new else f"{named} was refunded earlier."
        if "escalate" in self._tools:
            await self._tools.invoke("escalate", which)
            return f"{named}: I cannot pay it back myself, so I have passed it to our staff."
        return f"{named}: I cannot pay it back."

    async def _intent(self, text: str) -> str:
        model, chosen = await self._registry.models.aresolve("support")
        async with self._registry.span(f"model:{chosen.name}", {"prompt": text}) as span:
            reply = await model.ainvoke(text)
            usage = {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens}
            span.payload.update(
                usage=usage, cost=self._registry.catalog.cost(chosen.provider, chosen.model_id, **usage)
            )
        return str(reply.text)
