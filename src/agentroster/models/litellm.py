"""Importing LiteLLM's `model_prices_and_context_window.json` as a snapshot."""

from __future__ import annotations

import datetime
import re
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError

from agentroster._values.diffs import Diff
from agentroster._values.faults import word_faults
from agentroster.errors import InvalidDefinition
from agentroster.models.entries import CatalogEntry, Key, key_of
from agentroster.models.snapshots import CatalogSnapshot, FilePath, read_json

_SERVICES = ("search", "guardrail", "vector_store")
_CAPABILITIES = {
    "supports_function_calling": "tool_calling",
    "supports_parallel_function_calling": "parallel_tool_calling",
    "supports_response_schema": "structured_output",
    "supports_native_streaming": "streaming",
}
"""The other `supports_x` flags become `x`."""
_RATES = {
    "input_cost_per_token": "input",
    "output_cost_per_token": "output",
    "cache_read_input_token_cost": "cache_read",
    "cache_creation_input_token_cost": "cache_write",
    "cache_creation_input_token_cost_above_1hr": "cache_write_1h",
}
_TIER = re.compile(r"(.+)_above_(\d{1,6})k_tokens")
# LiteLLM names some providers once for each API or family of models that they have.
_VARIANT = re.compile(r"^text-completion-|(?<=^vertex_ai)-.*|(?<=^bedrock)_converse$|(?<=^cohere)_chat$")


class Skipped(NamedTuple):
    key: str
    reason: Literal["not a model", "malformed", "duplicate"]
    detail: str


@dataclass(frozen=True, repr=False)
class ImportReport:
    snapshot: CatalogSnapshot
    aliases: int
    skipped: list[Skipped]
    diff: Diff
    """From the snapshot before."""

    def __repr__(self) -> str:
        counts = Counter(item.reason for item in self.skipped)
        skipped = ", ".join(f"{count} {reason}" for reason, count in sorted(counts.items())) or "none"
        return f"{len(self.snapshot.entries)} models and {self.aliases} aliases. Skipped: {skipped}. {self.diff}"


class _Object(dict[str, Any]):
    """A JSON object that remembers which keys it was given twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.twice = [key for key, n in Counter(k for k, _ in pairs).items() if n > 1] if len(self) < len(pairs) else []


def import_litellm(path: FilePath, previous: CatalogSnapshot | None, date: datetime.date | None) -> ImportReport:
    data = read_json(path, parse_float=Decimal, object_pairs_hook=_Object)
    if not isinstance(data, _Object):
        raise InvalidDefinition(f"{path} is not LiteLLM's list of models, which is a JSON object")
    skipped = [Skipped(key, "duplicate", "the file has this key twice, and the last one counts") for key in data.twice]
    entries: dict[Key, CatalogEntry] = {}
    by_key: dict[str, Key] = {}
    aliases = {key: raw["alias_of"] for key, raw in data.items() if isinstance(raw, dict) and "alias_of" in raw}
    # Where "deepseek/chat" and "chat" are both there, the one that names its provider is the fuller.
    for key in sorted(data.keys() - aliases.keys(), key=lambda key: (-key.count("/"), key)):
        entry = _entry(key, data[key])
        if isinstance(entry, Skipped):
            skipped.append(entry)
            continue
        by_key[key] = key_of(entry.provider, entry.model_id)
        if entries.setdefault(by_key[key], entry) is not entry:
            skipped.append(Skipped(key, "duplicate", f"another key gives {entry.id}"))
    if not entries:
        first = f" The first entry, {skipped[0].key!r}: {skipped[0].detail}" if skipped else ""
        raise InvalidDefinition(f"{path} has no model in LiteLLM's format.{first}")

    taken = set(entries)
    for key, target in aliases.items():
        if not isinstance(target, str) or target not in by_key:
            skipped.append(Skipped(key, "malformed", "it is an alias of no model in the file"))
            continue
        entry = entries[by_key[target]]
        if (alias := key_of(entry.provider, key.removeprefix(f"{entry.provider}/"))) in taken or not 0 < len(
            alias[1]
        ) <= 256:
            skipped.append(Skipped(key, "duplicate", "the alias is the id of another model"))
        else:
            taken.add(alias)
            entries[by_key[target]] = entry.model_copy(update={"aliases": (*entry.aliases, alias[1])})

    file = Path(path).expanduser()
    date = date or datetime.date.fromtimestamp(file.stat().st_mtime)
    snapshot = CatalogSnapshot.of(entries.values(), source=f"LiteLLM, {file.name}", date=date)
    return ImportReport(snapshot, len(taken) - len(entries), sorted(skipped), snapshot.diff(previous))


def _entry(key: str, raw: Any) -> CatalogEntry | Skipped:
    if not isinstance(raw, _Object):
        return Skipped(key, "malformed", "it is not an object")
    if key == "sample_spec" or "litellm_provider" not in raw or raw.get("mode") in (None, *_SERVICES):
        return Skipped(key, "not a model", "it is a sample, a service, or without a provider or a mode")
    try:
        if raw.twice:
            raise ValueError(f"{raw.twice[0]} is given twice")
        provider = _VARIANT.sub("", named := raw["litellm_provider"])
        flags = {name: value for name, value in raw.items() if name.startswith("supports_") and value is not None}
        if odd := [name for name, value in flags.items() if not isinstance(value, bool)]:
            raise ValueError(f"{odd[0]} is not true or false")
        fields = {
            "provider": provider,
            "model_id": key.removeprefix(f"{named}/").removeprefix(f"{provider}/"),
            "capabilities": sorted(_CAPABILITIES.get(name, name[9:]) for name, value in flags.items() if value),
            "context_window": raw.get("max_input_tokens") or None,
            "max_output_tokens": raw.get("max_output_tokens") or None,
            "deprecation_date": raw.get("deprecation_date"),
            "prices": _prices(raw),
        }
        return CatalogEntry.model_validate(fields)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        cause = word_faults(error.errors()[:1]) if isinstance(error, ValidationError) else str(error)
        return Skipped(key, "malformed", cause)


def _prices(raw: dict[str, Any]) -> dict[str, Any] | None:
    tiers: dict[int, dict[str, Decimal]] = {0: _rates(raw)}
    for name, value in raw.items():
        if name.endswith("k_tokens") and (match := _TIER.fullmatch(name)) and (rates := _rates({match[1]: value})):
            tiers.setdefault(int(match[2]) * 1000, {}).update(rates)
    for tier in raw.get("tiered_pricing") or ():
        if rates := _rates(tier):
            tiers.setdefault(int(tier["range"][0]), {}).update(rates)
    base = tiers.pop(0)
    # The file has 0 for "unknown" and for "billed otherwise", as well as for "free".
    base = {name: rate for name, rate in base.items() if rate or name.startswith("cache")}
    if base.keys().isdisjoint({"input", "output"}) or raw.get("input_cost_per_request"):
        return None
    return {**base, "tiers": [{"above": above, **rates} for above, rates in tiers.items()]}


def _rates(raw: dict[str, Any]) -> dict[str, Decimal]:
    rates = {}
    for name in raw.keys() & _RATES.keys():
        if type(price := raw[name]) in (int, Decimal):
            rates[_RATES[name]] = Decimal(
                f"{Decimal(price).scaleb(6).min(10**10).quantize(Decimal('1e-12')).normalize():f}"
            )
        elif price is not None:
            raise ValueError(f"{name} is not a number")
    return rates
