"""The one calculator, for built-in, imported and overridden prices: that of `genai-prices`.

It is imported inside the functions, because its data takes longer to load than all the rest.
"""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from agentroster.errors import InvalidDefinition
from agentroster.models.entries import CatalogEntry, Prices, PriceTier, Rates
from agentroster.models.output_limits import OUTPUT_LIMITS

if TYPE_CHECKING:
    from genai_prices.types import ModelPrice

_RATES = tuple(Rates.model_fields)


def builtin_version() -> str:
    import genai_prices

    return f"genai-prices {genai_prices.__version__}"


def builtin(
    provider: str, model_id: str, at: datetime, context: Mapping[str, str] | None = None
) -> tuple[CatalogEntry, ModelPrice] | None:
    """The built-in entry, and its prices for every unit: audio and searches as well as text.

    `context` is what a response says that changes the price, such as its `service_tier`.
    """
    # Prices change with the date and the hour. By the minute, a refresh of genai-prices' own data is soon seen too.
    return _builtin(provider, model_id, at.replace(second=0, microsecond=0), frozenset((context or {}).items()))


@lru_cache(maxsize=1024)
def _builtin(
    provider: str, model_id: str, at: datetime, context: frozenset[tuple[str, str]]
) -> tuple[CatalogEntry, ModelPrice] | None:
    """It reads only the published prices, so tenants can share its answers."""
    import genai_prices

    try:
        found = genai_prices.calc_price(
            genai_prices.Usage(),
            model_id,
            provider_id=provider,
            genai_request_timestamp=at,
            price_context=dict(context),
        )
    except LookupError:
        return None
    price = found.model_price
    # It has no prices for free models, nor for those whose price nobody knows.
    prices = _shown(price) if any(value is not None for value in vars(price).values()) else None
    entry = CatalogEntry(
        provider=found.provider.id,
        model_id=found.model.id,
        context_window=found.model.context_window,
        max_output_tokens=OUTPUT_LIMITS.get((found.provider.id, found.model.id)),
        prices=prices,
    )
    return entry, price


def _shown(price: ModelPrice) -> Prices:
    base: dict[str, Any] = {}
    tiers: dict[int, dict[str, Any]] = {}
    for name in _RATES:
        rate = getattr(price, f"{name}_mtok")
        base[name] = getattr(rate, "base", rate)
        for tier in getattr(rate, "tiers", ()):
            tiers.setdefault(tier.start, {})[name] = tier.price
    return Prices(**base, tiers=tuple(PriceTier(above=start, **rates) for start, rates in tiers.items()))


def native(prices: Prices) -> ModelPrice:
    from genai_prices.types import ModelPrice, Tier, TieredPrices

    rates: dict[str, Any] = {}
    for name in _RATES:
        if (base := getattr(prices, name)) is not None:
            tiers = [Tier(tier.above, rate) for tier in prices.tiers if (rate := getattr(tier, name)) is not None]
            rates[f"{name}_mtok"] = TieredPrices(base, tiers) if tiers else base
    if "input_mtok" not in rates:  # the calculator takes the cache's rates as exceptions to the input's
        return ModelPrice(output_mtok=rates.get("output_mtok"))
    if "cache_write_1h_mtok" in rates:
        rates.setdefault("cache_write_mtok", rates["input_mtok"])
    return ModelPrice(**rates)


def known_units(usage: Mapping[str, Any]) -> dict[str, Any]:
    return {name: count for name, count in usage.items() if _is_a_unit(name)}


@lru_cache(maxsize=256)
def _is_a_unit(name: str) -> bool:
    from genai_prices import Usage

    return hasattr(Usage(), name)


def calculate(price: ModelPrice | None, usage: Mapping[str, Any], *, text_only: bool) -> Decimal | None:
    """The cost, or `None` if any of the usage has no price. The calculator itself would count that as free."""
    from genai_prices import Usage

    if unknown := sorted(usage.keys() - known_units(usage)):
        raise InvalidDefinition(
            f"{unknown[0]} is no unit of usage. Some are input_tokens, output_tokens and web_searches"
        )
    try:
        counted = Usage(**usage)
        if price is None or all(count is None for count in usage.values()):
            return None
        total = price.calc_price(counted)["total_price"]
        for name in (name for name, count in usage.items() if count):
            if text_only and any(medium in name for medium in ("audio", "image", "video")):
                is_priced = False
            elif name.endswith("_tokens"):
                is_priced = (price.output_mtok if name.startswith("output") else price.input_mtok) is not None
            else:
                stem = name.removesuffix("_seconds").removesuffix("_characters").removesuffix("_pages")
                is_priced = any(key.startswith(stem) and not key.endswith("_mtok") for key in vars(price))
            if not is_priced:
                return None
    except ValueError as error:
        raise InvalidDefinition(f"{error}. Note that input_tokens includes the cached ones") from None
    return total
