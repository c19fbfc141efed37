"""What one request to a model has used: the provider's own counts where it gave them, and else an estimate."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from agentroster._values.frozen import EMPTY, FrozenDict
from agentroster.errors import RegistryError
from agentroster.models import prices
from agentroster.models.catalog import Found
from agentroster.models.usage import (
    BYTES_PER_TOKEN,
    MAX_COUNT,
    ModelRequest,
    ModelUsage,
    estimate_tokens,
    was_turned_away,
)

Find = Callable[..., Found | None]
"""Looks a provider and a model's id up in the scope's catalog."""


class Meter:
    """Collects what the adapter reports while the request runs."""

    counts: Mapping[str, int | float] = EMPTY
    answered_by: str | None = None
    price_context: Mapping[str, Any] | None = None
    billed: Decimal | None = None
    output: Any = None
    streamed_bytes: int = 0
    unseen_bytes: int = 0
    is_partial: bool = False
    is_cached: bool = False

    def usage(self, request: ModelRequest, error: BaseException | None, find: Find) -> ModelUsage:
        counts = {unit: min(count, MAX_COUNT) for unit, count in self.counts.items() if _is_a_count(count)}
        is_counted = any(counts.values())
        if self.is_cached or (error and not is_counted and not self.streamed_bytes and was_turned_away(error)):
            return unused(request)
        estimated = error is not None or self.is_partial or not is_counted
        if estimated:
            produced = math.ceil(self.streamed_bytes / BYTES_PER_TOKEN) or estimate_tokens(self.output)
            produced += math.ceil(self.unseen_bytes / BYTES_PER_TOKEN)
            counts["input_tokens"] = counts.get("input_tokens") or request.prompt_tokens
            counts["output_tokens"] = max(counts.get("output_tokens", 0), produced)
        try:
            cost = self._cost(request, counts, find)
        except RegistryError:  # counts that contradict each other, or a stale catalog, must not lose the answer
            cost = None
        return ModelUsage(
            provider=request.provider,
            model_id=self.answered_by or request.model_id,
            tokens=FrozenDict(counts),
            cost=cost,
            estimated=estimated,
        )

    def _cost(self, request: ModelRequest, counts: Mapping[str, Any], find: Find) -> Decimal | None:
        """By the app's or tenant's own price, else the provider's bill, else the price of the model that answered."""
        provider, found = request.provider, None
        context = {key: value for key, value in (self.price_context or EMPTY).items() if isinstance(value, str)}
        if provider and request.model_id:
            found = find(provider, request.model_id, context=context)
        if provider and self.answered_by not in (None, request.model_id) and not _is_own_price(found):
            found = find(provider, self.answered_by, context=context, quietly=True) or found
        if self.billed is not None and not _is_own_price(found):
            return self.billed
        return prices.calculate(found.price, prices.known_units(counts), text_only=found.text_only) if found else None


def _is_a_count(count: object) -> bool:
    """A tenant may bring its own provider, whose negative count must not pay a budget back."""
    return isinstance(count, int | float) and count >= 0


def _is_own_price(found: Found | None) -> bool:
    return found is not None and found.info.sources.get("prices") in ("app", "tenant")


def unused(request: ModelRequest) -> ModelUsage:
    return ModelUsage(
        provider=request.provider, model_id=request.model_id, tokens=EMPTY, cost=Decimal(0), estimated=False
    )
