"""The most that a request to a model can use, which is what a budget holds for it while it is under way."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING

from agentroster.models.spending import EXACT
from agentroster.models.usage import MAX_COUNT, ModelRequest, measure

if TYPE_CHECKING:
    from genai_prices.types import ModelPrice

ADDED_BY_THE_PROVIDER = 1000
"""Tokens that are billed as input and are not in the prompt: the chat template, and instructions for calling tools."""

UNKNOWN_WINDOW = 1_000_000
"""Stands for the context window of a model of which none is known."""

DEARER_SERVICES = (
    {"service_tier": "priority", "speed": "fast"},
    {"service_tier": "fast"},
    {"service_tier": "ultrafast"},
)
"""Only the response says which of these was used, since an account's settings can choose one."""


def most_tokens(request: ModelRequest, context_window: int | None, max_output_tokens: int | None) -> tuple[int, int]:
    """Of input and of output, given what is known of the model.

    No tokenizer makes more than a token of each byte. Nothing but the model's window bounds a file.
    """
    window = min(context_window or UNKNOWN_WINDOW, MAX_COUNT)
    size = measure(request._prompt, as_sent=True)
    most_input = window if size.files or size.links else size.bytes + ADDED_BY_THE_PROVIDER
    if (most_output := cap_of(request)) is None:
        most_output = min(max_output_tokens or window, MAX_COUNT)
    return most_input, most_output


def cap_of(request: ModelRequest) -> int | None:
    """Some providers take -1 to mean that there is no cap."""
    cap = request.max_output_tokens
    return min(cap, MAX_COUNT) if isinstance(cap, int) and cap >= 0 else None


def has_rates_for(request: ModelRequest, price: ModelPrice) -> bool:
    return price.input_mtok is not None and (price.output_mtok is not None or cap_of(request) == 0)


def most_cost(prices: Sequence[ModelPrice], input_tokens: int, output_tokens: int) -> Decimal:
    """What the tokens cost at the highest rate that any of them could have, such as that for writing to a cache."""
    input_rate = output_rate = fee = Decimal(0)
    for price in prices:
        for name, listed in vars(price).items():
            if listed is None:
                continue
            tiers = (tier.price for tier in getattr(listed, "tiers", ()) if tier.start <= input_tokens)
            rate = max([getattr(listed, "base", listed), *tiers])
            if name == "requests_kcount":
                fee = max(fee, rate)
            elif name.endswith("_mtok") and name.startswith("output"):
                output_rate = max(output_rate, rate)
            elif name.endswith("_mtok"):
                input_rate = max(input_rate, rate)
    millionths = EXACT.fma(input_rate, input_tokens, EXACT.fma(output_rate, output_tokens, EXACT.multiply(fee, 1000)))
    return EXACT.scaleb(millionths, -6)
