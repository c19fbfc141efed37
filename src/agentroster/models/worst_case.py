"""The most that a request to a model can use, which is what a budget holds for it while it is under way."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from agentroster.models import prices
from agentroster.models.catalog import Found
from agentroster.models.spending import EXACT
from agentroster.models.usage import MAX_COUNT, ModelRequest

if TYPE_CHECKING:
    from genai_prices.types import ModelPrice

ADDED_BY_THE_PROVIDER = 1000
"""Tokens that are billed as input and are not in the prompt: the chat template, and instructions for calling tools."""

UNKNOWN_WINDOW = 1_000_000
"""Stands for the context window of a model of which none is known."""

_USUAL_RATES = "input_mtok", "output_mtok", "requests_kcount"
_DEARER_SERVICES = (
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
    size = request._size
    most_input = window if size.files or size.links else size.text + size.structure + ADDED_BY_THE_PROVIDER
    if (most_output := cap_of(request)) is None:
        most_output = min(max_output_tokens or window, MAX_COUNT)
    return most_input, most_output


def cap_of(request: ModelRequest) -> int | None:
    """Some providers take -1 to mean that there is no cap."""
    cap = request.max_output_tokens
    return min(cap, MAX_COUNT) if isinstance(cap, int) and cap >= 0 else None


def has_rates_for(request: ModelRequest, found: Found | None) -> bool:
    """A request with a cap of 0, as for embeddings, needs no rate for output."""
    if found is None or found.price is None or found.price.input_mtok is None:
        return False
    return found.price.output_mtok is not None or cap_of(request) == 0


def most_cost(found: Found | None, at: datetime, input_tokens: int, output_tokens: int) -> Decimal:
    """What the tokens cost at the highest rate that any of them could have, such as that for writing to a cache."""
    listed = [rate for price in _possible_prices(found, at) for rate in vars(price).items()]
    return _cost(listed, input_tokens, output_tokens)


def usual_cost(found: Found | None, input_tokens: int, output_tokens: int) -> Decimal:
    """What the tokens cost as plain text. Those without a rate cost nothing."""
    listed = vars(found.price).items() if found and found.price else ()
    return _cost([(name, rate) for name, rate in listed if name in _USUAL_RATES], input_tokens, output_tokens)


def _possible_prices(found: Found | None, at: datetime) -> Iterator[ModelPrice]:
    if found is None or found.price is None:
        return
    yield found.price
    info = found.info
    if model_id := {"builtin": info.model_id, "base": info.base_model}.get(info.sources.get("prices", "")):
        for service in _DEARER_SERVICES:
            if dearer := prices.builtin(info.provider, model_id, at, service):
                yield dearer[1]


def _cost(listed: Iterable[tuple[str, Any]], input_tokens: int, output_tokens: int) -> Decimal:
    """At the highest of the listed rates."""
    input_rate = output_rate = fee = Decimal(0)
    for name, rate in listed:
        if rate is None:
            continue
        if hasattr(rate, "tiers"):
            rate = max([rate.base, *(tier.price for tier in rate.tiers if tier.start < input_tokens)])
        if name == "requests_kcount":
            fee = max(fee, rate)
        elif name.endswith("_mtok") and name.startswith("output"):
            output_rate = max(output_rate, rate)
        elif name.endswith("_mtok"):
            input_rate = max(input_rate, rate)
    millionths = EXACT.fma(input_rate, input_tokens, EXACT.fma(output_rate, output_tokens, EXACT.multiply(fee, 1000)))
    return EXACT.divide(millionths, 1_000_000)
