"""Looking a model up through the catalog's layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from agentroster.errors import DependencyCycle
from agentroster.models import prices
from agentroster.models.entries import CatalogEntry, Key, ModelInfo, Source, key_of

if TYPE_CHECKING:
    from genai_prices.types import ModelPrice

Entries = Mapping[Key, CatalogEntry]

_FIELDS = ("base_model", "capabilities", "context_window", "max_output_tokens", "deprecation_date", "prices")

# What LiteLLM calls the providers that genai-prices or Pydantic AI name otherwise.
_IN_SNAPSHOTS = {
    "aws": "bedrock",
    "bedrock_converse": "bedrock",
    "fireworks": "fireworks_ai",
    "google": "gemini",
    "google-gla": "gemini",
    "google-vertex": "vertex_ai",
    "moonshotai": "moonshot",
    "together": "together_ai",
    "x-ai": "xai",
}


def synonyms(provider: str) -> set[str]:
    named = _IN_SNAPSHOTS.get(provider, provider)
    return {provider, named, *(other for other, same in _IN_SNAPSHOTS.items() if same == named)}


class Found(NamedTuple):
    info: ModelInfo
    price: ModelPrice | None
    text_only: bool = True
    """Whether the price says nothing of audio, images and video."""


def look_up(
    provider: str,
    model_id: str,
    snapshot: Entries,
    overrides: Sequence[tuple[Source, Entries]],
    at: datetime,
    context: Mapping[str, str] | None = None,
    path: tuple[str, ...] = (),
) -> Found | None:
    """Field by field, a later layer wins: the base model, the snapshot, the built-in data, then `overrides`."""
    key = key_of(provider, model_id)
    if key[1] in path:
        raise DependencyCycle(f"a model is its own base_model: {' -> '.join([*path, key[1]])}")
    for _, entries in (*reversed(overrides), ("snapshot", snapshot)):  # an alias means the same in every layer
        if named := entries.get(key):
            model_id, key = named.model_id, key_of(provider, named.model_id)
            break
    builtin, builtin_price = prices.builtin(provider, model_id, at, context) or (None, None)
    as_built_in = key_of(provider, builtin.model_id) if builtin else key  # "gpt-x", for "gpt-x-2025-01-01"
    layers: list[tuple[Source, CatalogEntry | None]] = [
        ("snapshot", snapshot.get(key) or snapshot.get((_IN_SNAPSHOTS.get(key[0], ""), key[1]))),
        ("builtin", builtin),
        *((source, entries.get(key) or entries.get(as_built_in)) for source, entries in overrides),
    ]
    if builtin and key_of(provider, builtin.model_id) != key:  # matched by a pattern, so an exact entry knows better
        layers[:2] = layers[1::-1]
    if not (known := [(source, entry) for source, entry in layers if entry]):
        return None
    base_id = next((entry.base_model for _, entry in reversed(known) if entry.base_model), None)
    if base := base_id and look_up(provider, base_id, snapshot, overrides, at, context, (*path, key[1])):
        known.insert(0, ("base", base.info))

    fields: dict[str, Any] = {}
    sources: dict[str, Source] = {}
    for source, entry in known:
        for name in _FIELDS:
            if (value := getattr(entry, name)) is not None:
                fields[name], sources[name] = value, source
    info = ModelInfo(provider=provider, model_id=model_id, sources=sources, **fields)
    if base and sources.get("prices") == "base":
        return base._replace(info=info)
    if sources.get("prices") == "builtin":
        return Found(info, builtin_price, text_only=False)
    return Found(info, prices.native(info.prices) if info.prices else None)
