"""What the catalog knows about one model."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, StringConstraints, field_validator

from agentroster.errors import DuplicateComponent, InvalidDefinition

Price = Annotated[Decimal, Field(ge=0, le=10**9, allow_inf_nan=False)]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=256)]
Source = Literal["base", "snapshot", "builtin", "app", "tenant"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, protected_namespaces=())


class Rates(Record):
    """US dollars per million tokens. A cache rate that is left out is the input's."""

    input: Price | None = None
    output: Price | None = None
    cache_read: Price | None = None
    cache_write: Price | None = None
    cache_write_1h: Price | None = None


class PriceTier(Rates):
    """The rates for the whole of a request with more than `above` input tokens."""

    above: PositiveInt


class Prices(Rates):
    """US dollars per million tokens: `input`, `output`, `cache_read`, `cache_write` and `cache_write_1h`.

        Prices(input="3", output="15", tiers=[PriceTier(above=200_000, input="6", output="22.5")])

    A cache rate that is left out is the input's. Prices replace those of a lower layer of the catalog as a whole.
    """

    tiers: tuple[PriceTier, ...] = ()

    @field_validator("tiers")
    @classmethod
    def _in_order(cls, tiers: tuple[PriceTier, ...]) -> tuple[PriceTier, ...]:
        if len({tier.above for tier in tiers}) < len(tiers):
            raise ValueError("two tiers start at the same size")
        return tuple(sorted(tiers, key=lambda tier: tier.above))


class CatalogEntry(Record):
    """A model in a snapshot or an override. What is `None` comes from the layers beneath."""

    provider: Name
    model_id: Name
    aliases: tuple[Name, ...] = ()
    """Other ids of the same model, at the same provider."""
    base_model: Name | None = None
    """For a fine-tune or a deployment: the id of the provider's model that fills in the rest."""
    capabilities: tuple[str, ...] | None = None
    context_window: PositiveInt | None = None
    max_output_tokens: PositiveInt | None = None
    deprecation_date: date | None = None
    prices: Prices | None = None

    @property
    def id(self) -> str:
        return f"{self.provider}/{self.model_id}"


class ModelInfo(CatalogEntry):
    """All that the layers of the catalog know of one model."""

    sources: dict[str, Source]
    """For each field that is known, the layer that it comes from."""

    @property
    def overridden(self) -> bool:
        return not {"app", "tenant"}.isdisjoint(self.sources.values())


Key = tuple[str, str]


def key_of(provider: str, model_id: str) -> Key:
    return provider.strip().lower(), model_id.strip().lower()


def index(entries: Iterable[Any]) -> dict[Key, CatalogEntry]:
    """The entries by id and by alias. Refuses duplicates and clashes."""
    found: dict[Key, CatalogEntry] = {}
    for entry in entries:
        if not isinstance(entry, CatalogEntry):
            raise InvalidDefinition(f"the catalog takes CatalogEntry objects, not a {type(entry).__name__}")
        for name in (entry.model_id, *entry.aliases):
            if other := found.get(key := key_of(entry.provider, name)):
                raise DuplicateComponent(f'the catalog has "{"/".join(key)}" twice: for {other.id} and for {entry.id}')
            found[key] = entry
    return found
