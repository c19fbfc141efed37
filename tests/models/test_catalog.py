import json
import socket
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import genai_prices
import pytest
from pydantic import ValidationError

from agentroster import CatalogEntry, CatalogSnapshot, EventFilter, Prices, PriceTier, Registry, Tenant
from agentroster.errors import (
    CatalogStale,
    DependencyCycle,
    DuplicateComponent,
    InvalidDefinition,
    RegistryLocked,
    ScopeError,
)
from agentroster.events import Usage
from agentroster.models import snapshots
from agentroster.testing import EventRecorder, deterministic

SAMPLES = Path(__file__).parents[1] / "samples"
LITELLM, SNAPSHOT = SAMPLES / "litellm.json", SAMPLES / "catalog_v1.json"
PAST = datetime(2025, 6, 1, tzinfo=UTC)  # built-in prices of the past stay as they are


def entry(model_id="private", **fields):
    return CatalogEntry(provider="example", model_id=model_id, **fields)


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *args: pytest.fail("the catalog opened a connection"))


@pytest.fixture
def catalog(registry):
    registry.catalog.import_litellm(LITELLM, date=date.today())
    tiers = [PriceTier(above=1000, input=6, output="22.5")]
    registry.catalog.override(
        entry(prices=Prices(input=3, output=15, cache_read="0.3", cache_write="3.75", tiers=tiers))
    )
    return registry.catalog


@pytest.mark.parametrize(
    ("model", "usage", "by_hand"),
    [
        # Built in: $0.40 in, $0.10 cached and $1.60 out, per million.
        ("openai/gpt-4.1-mini", (1000, 500, 0, 0), "0.0012"),  # 400 + 800 millionths
        ("openai/gpt-4.1-mini", (1000, 500, 600, 0), "0.00102"),  # 160 + 60 + 800
        # Imported: $1.10, $0.10 and $4; above 200,000 tokens, $2.20 and $6.
        ("example/chat-1", (200_000, 1000, 0, 0), "0.224"),  # 220,000 + 4,000
        ("example/chat-latest", (200_001, 1000, 1, 0), "0.4460001"),  # 440,000 + 0.1 + 6,000
        ("example/stepped", (1000, 10, 0, 0), "0.00102"),  # 1,000 + 20
        ("example/stepped", (2000, 10, 500, 0), "0.00605"),  # 6,000 + 50, with no rate of its own for the cache
        # Overridden, as in the fixture.
        ("example/private", (1000, 100, 200, 400), "0.00426"),  # 1,200 + 60 + 1,500 + 1,500
        ("EXAMPLE/Private", (2000, 100, 0, 0), "0.01425"),  # 12,000 + 2,250
    ],
)
def test_costs_match_figures_worked_by_hand(catalog, model, usage, by_hand):
    names = ["input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"]
    cost = catalog.cost(*model.split("/"), at=PAST, **dict(zip(names, usage, strict=True)))
    assert (type(cost), cost) == (Decimal, Decimal(by_hand))


def test_built_in_prices_cover_other_units_too(catalog):
    usage = {"input_tokens": 300_000, "output_tokens": 10, "web_searches": 2}
    theirs = genai_prices.calc_price(genai_prices.Usage(**usage), "claude-sonnet-4-5", provider_id="anthropic")
    assert catalog.cost("anthropic", "claude-sonnet-4-5", **usage) == theirs.total_price


@pytest.mark.parametrize(
    ("provider", "model_id", "usage"),
    [
        ("openai", "no-such-model", {}),
        ("no-such-provider", "gpt-4.1-mini", {}),
        (None, None, {}),
        ("example", "unpriced", {}),
        ("example", "private", {"web_searches": 1}),
        ("example", "chat-1", {"input_audio_tokens": 5}),
        ("openai", "whisper-1", {}),
        ("openai", "text-embedding-3-small", {"output_tokens": 1}),
    ],
)
def test_an_unknown_price_is_none_and_never_zero(catalog, provider, model_id, usage):
    assert catalog.cost(provider, model_id, input_tokens=10, **usage) is None


def test_usage_that_was_not_reported_has_no_cost(catalog):
    assert catalog.cost("example", "private", input_tokens=None, output_tokens=None) is None


def test_an_imported_zero_or_a_fee_per_request_is_unknown_and_an_exact_id_beats_a_pattern(catalog, tmp_path):
    chat = {"litellm_provider": "anthropic", "mode": "chat", "input_cost_per_token": 7e-06}
    models = {"zero": {**chat, "output_cost_per_token": 0}, "fee": {**chat, "input_cost_per_request": 0.005}}
    (path := tmp_path / "more.json").write_text(json.dumps({**models, "claude-sonnet-4-5-special": chat}))
    with pytest.raises(InvalidDefinition, match="another name"):
        catalog.import_litellm(path, save_as=path)
    catalog.import_litellm(path)
    assert (
        catalog.cost("anthropic", "zero", output_tokens=1) is catalog.cost("anthropic", "fee", input_tokens=1) is None
    )
    assert catalog.cost("anthropic", "claude-sonnet-4-5-special", input_tokens=10**6) == 7


def test_a_price_of_zero_that_the_app_states_is_zero(catalog):
    catalog.override(entry("local", prices=Prices(input=0, output=0)))
    assert catalog.cost("example", "local", input_tokens=10, output_tokens=1) == 0


def test_a_total_with_an_unknown_price_in_it_says_that_it_is_incomplete(registry, catalog):
    with EventRecorder(registry) as recorder, registry.run():
        for name in ("private", "unheard-of"):
            with registry.span(f"model:{name}") as span:
                span.payload.update(usage={"input_tokens": 1000}, cost=catalog.cost("example", name, input_tokens=1000))
    total = Usage(recorder.events).total
    assert (total.cost, total.complete) == (Decimal("0.003"), False)
    assert "model:unheard_of completed cost unknown" in recorder.tree.text(times=False)
    assert (
        recorder.saw("catalog.override_applied").saw("catalog.lookup_failed").event.payload["model_id"] == "unheard-of"
    )


@pytest.mark.parametrize(
    ("usage", "message"),
    [
        ({"total_tokens": 1}, "no unit"),
        ({"input_tokens": -1}, "input_tokens"),
        ({"input_tokens": 1, "cache_read_tokens": 2}, "includes"),
    ],
)
def test_usage_that_cannot_be_is_refused(catalog, usage, message):
    with pytest.raises(InvalidDefinition, match=message):
        catalog.cost("example", "private", **usage)


def test_a_tenants_override_lies_on_top_for_that_tenant_alone_and_is_marked():
    contract = CatalogEntry(provider="openai", model_id="gpt-4.1-mini", prices=Prices(input="0.2", output=1))
    tuned = CatalogEntry(provider="openai", model_id="acme-tuned", base_model="gpt-4.1-mini", max_output_tokens=9)
    registry = Registry(tenants={"acme": Tenant(catalog=[contract, tuned]), "globex": Tenant()})

    def price():
        return registry.catalog.cost("openai", "gpt-4.1-mini", at=PAST, input_tokens=10**6)

    registry.stores.register_factory("price", price, lifetime="app")
    with registry.run(tenant="acme"):
        info, derived = (registry.catalog.entry("openai", name) for name in ("gpt-4.1-mini", "acme-tuned"))
        assert (info.overridden, info.sources) == (
            True,
            {"context_window": "builtin", "max_output_tokens": "builtin", "prices": "tenant"},
        )
        assert (derived.context_window, derived.sources["prices"], derived.max_output_tokens) == (
            info.context_window,
            "base",
            9,
        )
        assert (
            registry.stores["price"]
            == registry.catalog.cost("openai", "acme-tuned", input_tokens=10**6)
            == Decimal("0.2")
        )
        with pytest.raises(ScopeError, match="Tenant"):
            registry.catalog.override(contract)
    with registry.run(tenant="globex"):
        assert (registry.stores["price"], registry.catalog.entry("openai", "acme-tuned")) == (Decimal("0.4"), None)
        assert not registry.catalog.entry("openai", "gpt-4.1-mini").overridden
        registry.root.catalog.override(contract)
        assert registry.stores["price"] == Decimal("0.2")
    with pytest.raises(ScopeError, match="outside any run"):
        price()


def test_a_contract_price_covers_the_dated_ids_of_its_model(registry):
    registry.catalog.override(CatalogEntry(provider="openai", model_id="gpt-4.1-mini", prices=Prices(input=7)))
    assert registry.catalog.cost("openai", "gpt-4.1-mini-2025-04-14", input_tokens=10**6) == 7


def test_negative_prices_duplicates_and_alias_clashes_are_refused(registry, catalog):
    for price in (-1, "NaN"):
        with pytest.raises(ValidationError):
            Prices(input=price)
    for clash in (entry("PRIVATE"), entry("other", aliases=["private"])):
        with pytest.raises(DuplicateComponent):
            catalog.override(clash)
        with pytest.raises(DuplicateComponent):
            CatalogSnapshot.of([entry(), clash], source="", date=date.today())
    catalog.override(entry(base_model="private"), replace=True)
    with pytest.raises(DependencyCycle):
        catalog.entry("example", "private")
    registry.lock()
    with pytest.raises(RegistryLocked):
        catalog.override(entry("late"))


def test_an_import_counts_and_reports_what_it_skips(registry):
    report = registry.catalog.import_litellm(LITELLM, date=date.today())
    assert (
        str(report)
        == "4 models and 1 aliases. Skipped: 1 duplicate, 4 malformed, 2 not a model. 4 added, 0 removed, 0 changed"
    )
    assert {item.key: item.detail for item in report.skipped if item.reason == "malformed"} == {
        "example/dangling": "it is an alias of no model in the file",
        "example/list": "it is not an object",
        "example/negative": "prices.input: Input should be greater than or equal to 0",
        "example/wordy": "output_cost_per_token is not a number",
    }
    info = registry.catalog.entry("example", "chat-1")
    assert (info.capabilities, info.context_window, info.max_output_tokens) == (
        ("tool_calling", "vision"),
        400_000,
        8000,
    )
    assert (info.deprecation_date, info.overridden) == (date(2031, 5, 1), False)
    assert registry.catalog.entry("google-vertex", "family-1").capabilities == ("structured_output",)


def test_a_second_import_gives_a_diff(catalog, tmp_path):
    data = json.loads(LITELLM.read_text())
    data["example/chat-1"]["max_output_tokens"] = 9000
    data["example/new"] = data.pop("example/unpriced")
    (path := tmp_path / "newer.json").write_text(json.dumps(data), "utf-16")
    diff = catalog.import_litellm(path).diff
    assert (diff.added, diff.removed) == (("example/new",), ("example/unpriced",))
    assert diff.changed == {"example/chat-1": {"max_output_tokens": (8000, 9000)}}


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "No such file"), ("", "Expecting value"), (LITELLM.read_text()[:400], "line"), ("[]", "JSON object"),
     ("{}", "no model"), ("[" * 100_000, "nests too deeply"), (" " * 200_001, "larger than")],
    ids=lambda value: str(value)[:12],
)  # fmt: skip
def test_a_failed_import_leaves_the_previous_snapshot_in_place(registry, catalog, tmp_path, monkeypatch, text, cause):
    monkeypatch.setattr(snapshots, "MAX_BYTES", 200_000)
    before, path, saved = catalog.snapshot, tmp_path / "bad.json", tmp_path / "saved.json"
    before.save(saved)
    if text is not None:
        path.write_text(text)
    with EventRecorder(registry) as recorder, pytest.raises(InvalidDefinition, match=cause):
        catalog.import_litellm(path, save_as=saved)
    assert catalog.snapshot is before
    assert CatalogSnapshot.read(saved) == before
    assert [event.kind for event in recorder.events] == ["catalog.refresh_started", "catalog.refresh_failed"]


def test_version_1_is_written_and_opens_whole(registry, tmp_path):
    with EventRecorder(registry, EventFilter(min_level="info")) as recorder, deterministic(registry):
        report = registry.catalog.import_litellm(LITELLM, date=date(2000, 1, 1), save_as=tmp_path / "catalog.json")
    assert (tmp_path / "catalog.json").read_text() == SNAPSHOT.read_text()
    assert Registry().catalog.load(SNAPSHOT, max_age=None) == report.snapshot
    assert [event.kind[8:] for event in recorder.events] == ["refresh_started", "snapshot_loaded", "refresh_completed"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("400000", "500000", "checksum"), ('"version": 1', '"version": 2', "version"), ('"1.1"', '"-1"', "greater")],
)
def test_a_damaged_snapshot_is_refused(registry, catalog, tmp_path, old, new, cause):
    before = catalog.snapshot
    (path := tmp_path / "catalog.json").write_text(SNAPSHOT.read_text().replace(old, new))
    with EventRecorder(registry) as recorder, pytest.raises(InvalidDefinition, match=cause):
        catalog.load(path)
    assert catalog.snapshot is before
    recorder.saw("catalog.snapshot_failed")


def test_staleness_warns_once_a_day_or_fails_by_policy(registry, caplog):
    catalog, later = registry.catalog, datetime(2000, 1, 12, tzinfo=UTC)
    with EventRecorder(registry) as recorder, deterministic(registry, later):
        catalog.load(SNAPSHOT, max_age=timedelta(days=10))
        assert catalog.entry("example", "chat-1")
    assert [event.payload["days"] for event in recorder.events if event.kind == "catalog.stale"] == [11]
    assert "11 days old" in caplog.text
    with deterministic(registry):
        catalog.load(SNAPSHOT, max_age=timedelta(days=10), on_stale="fail")
    with deterministic(registry, later):
        for use in (
            lambda: catalog.entry("example", "chat-1"),
            lambda: catalog.load(SNAPSHOT, max_age=timedelta(1), on_stale="fail"),
        ):
            with pytest.raises(CatalogStale):
                use()


def test_importing_the_package_does_not_import_the_price_data():
    program = """
import sys, agentroster
registry = agentroster.Registry()
registry.models.register("fast", "handle", provider="openai", model_id="gpt-4.1-mini")
registry.models.get("fast")
print("genai_prices" in sys.modules)
registry.models.resolve(override="fast")
print("genai_prices" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False", "True"]
