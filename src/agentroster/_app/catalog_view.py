"""`registry.catalog`: prices, capabilities and limits, as the current scope sees them. It never uses the network."""

from __future__ import annotations

import datetime
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from agentroster._names.tables import MODEL_RULES
from agentroster._reporting.reporter import Reporter
from agentroster._scopes import reaper
from agentroster._scopes.position import Position, locate
from agentroster._scopes.scope import AppScope, Scope
from agentroster.errors import CatalogStale, InvalidDefinition, RegistryLocked, ScopeError
from agentroster.events.failures import logger
from agentroster.events.payloads import failure
from agentroster.models import prices
from agentroster.models.catalog import Entries, Found, look_up
from agentroster.models.entries import CatalogEntry, ModelInfo, Source, index, key_of
from agentroster.models.litellm import ImportReport, import_litellm
from agentroster.models.snapshots import CatalogSnapshot, FilePath

OnStale = Literal["warn", "fail"]

_MAX_KNOWN = 16
"""How many answers a table remembers. Each holds for a minute, as a built-in price does."""


@dataclass
class Loaded:
    """The snapshot in use. It is replaced whole, so a lookup never sees half of a refresh."""

    snapshot: CatalogSnapshot
    entries: Entries
    max_age: datetime.timedelta | None
    on_stale: OnStale
    warned_on: datetime.date | None = None


class Catalog:
    """`registry.catalog`: the prices, capabilities and limits of models. It never uses the network.

    For each field of a model, the last of these layers that has it wins:

    - `base`: the entry's `base_model`. That includes prices, so give a fine-tune its own.
    - `snapshot`: a loaded file.
    - `builtin`: the prices and context windows of genai-prices. Where that matches only by pattern, a snapshot's exact
      entry wins. Its first use blocks briefly, so look something up at start-up.
    - `app`: `Registry(catalog=[...])` and `override`.
    - `tenant`: `Tenant(catalog=[...])`.

    A free model's price counts as unknown, because the published data does not tell the two apart. Override it with
    `Prices(input=0, output=0)`. Inside a run, `override`, `load` and `import_litellm` take `registry.root.catalog`.
    """

    def __init__(self, app: AppScope, reporter: Reporter, bound: Scope | None) -> None:
        self._app, self._reporter, self._bound = app, reporter, bound

    @property
    def snapshot(self) -> CatalogSnapshot | None:
        loaded: Loaded | None = self._app.names.loaded_catalog
        return loaded.snapshot if loaded else None

    def entry(self, provider: str, model_id: str) -> ModelInfo | None:
        """What is known of the model, with the layer that each field comes from."""
        found = self.find(provider, model_id, locate(self._app, self._bound, "the catalog"))
        return found.info.model_copy(update={"sources": dict(found.info.sources)}) if found else None

    def cost(
        self, provider: str | None, model_id: str | None, *, at: datetime.datetime | None = None, **usage: float | None
    ) -> Decimal | None:
        """In US dollars, or `None` if a price is unknown. `input_tokens` includes the cached ones.

        `usage` takes the units of genai-prices, such as `output_tokens`, `cache_read_tokens` and `web_searches`. Only
        built-in prices cover audio, images and video. `at` is the time, for prices that change.
        """
        if not isinstance(at, datetime.datetime | None):
            raise InvalidDefinition(f"at is a datetime, not a {type(at).__name__}")
        position = locate(self._app, self._bound, "the catalog")
        found = self.find(provider, model_id, position, at=at) if provider and model_id else None
        return prices.calculate(found.price if found else None, usage, text_only=not found or found.text_only)

    def override(self, entry: CatalogEntry, *, replace: bool = False) -> None:
        """Lay an entry of the app's over the others: a private model, a fine-tune or a contract price."""
        app = self._require_app("override")
        with app.lock:
            if app.locked:
                raise RegistryLocked("the registry is locked, so the catalog cannot be overridden")
            layer = app.own()
            old = layer.catalog.get(key_of(entry.provider, entry.model_id)) if replace else None
            layer.catalog = index([*{id(e): e for e in layer.catalog.values() if e is not old}.values(), entry])
            self._changed()
        reaper.sweep(app)

    def load(
        self,
        snapshot: CatalogSnapshot | FilePath,
        *,
        max_age: datetime.timedelta | None = datetime.timedelta(days=90),
        on_stale: OnStale = "warn",
    ) -> CatalogSnapshot:
        """Use a snapshot or its file. If that fails, the one before stays in place.

        One that is older than `max_age` is logged and reported once a day. With `on_stale="fail"`, loading and lookups
        raise `CatalogStale`. It works after `lock()`, and refuses a file over 64 MB.
        """
        app = self._require_app("load")
        with self._reporting_failure("catalog.snapshot_failed"):
            if on_stale not in ("warn", "fail"):
                raise InvalidDefinition(f'on_stale is "warn" or "fail", not {on_stale!r}')
            if not isinstance(max_age, datetime.timedelta | None):
                raise InvalidDefinition(f"max_age is a timedelta or None, not {max_age!r}")
            snapshot = snapshot if isinstance(snapshot, CatalogSnapshot) else CatalogSnapshot.read(snapshot)
            loaded = Loaded(snapshot, index(snapshot.entries), max_age, on_stale)
            self._check_age(loaded)
        with app.lock:
            app.names.loaded_catalog = loaded
            self._changed()
        reaper.sweep(app)
        self._emit("catalog.snapshot_loaded", {**_about(snapshot), "models": len(snapshot.entries)})
        return snapshot

    def import_litellm(
        self, path: FilePath, *, date: datetime.date | None = None, save_as: FilePath | None = None
    ) -> ImportReport:
        """Refresh from LiteLLM's file, under the staleness policy in force. By default its date is the file's.

        That file is `model_prices_and_context_window.json`. The report has the `snapshot`, its `diff` from the last
        one, and the `skipped` entries with reasons. If the import fails, the last snapshot and `save_as` are unchanged.

        `supports_x` becomes the capability `x`, except that `function_calling`, `parallel_function_calling`,
        `response_schema` and `native_streaming` become `tool_calling`, `parallel_tool_calling`, `structured_output` and
        `streaming`. A price with a fee for each request counts as unknown.
        """
        old: Loaded | None = self._require_app("import_litellm").names.loaded_catalog
        with self._reporting_failure("catalog.refresh_failed"):
            self._emit("catalog.refresh_started", None)
            report = import_litellm(path, self.snapshot, date)
            policy: dict[str, Any] = {"max_age": old.max_age, "on_stale": old.on_stale} if old else {}
            if old and old.on_stale == "fail":
                self._check_age(Loaded(report.snapshot, {}, **policy))  # before a file is overwritten
            if save_as is not None:
                if Path(save_as).expanduser().resolve() == Path(path).expanduser().resolve():
                    raise InvalidDefinition("save_as is the file that is being imported. Choose another name")
                report.snapshot.save(save_as)
            self.load(report.snapshot, **policy)
        counts = {name: len(getattr(report.diff, name)) for name in ("added", "removed", "changed")}
        self._emit("catalog.refresh_completed", {**counts, "skipped": len(report.skipped)})
        return report

    def find(
        self,
        provider: str,
        model_id: str,
        position: Position,
        *,
        at: datetime.datetime | None = None,
        quietly: bool = False,
    ) -> Found | None:
        position.ask(MODEL_RULES)
        scope = position.untied
        return self.read(scope, provider, model_id, at=at, quietly=quietly)

    def read(
        self,
        scope: Scope,
        provider: str,
        model_id: str,
        *,
        at: datetime.datetime | None = None,
        context: Mapping[str, str] | None = None,
        quietly: bool = False,
    ) -> Found | None:
        """Like `find`, but it is no lookup. So it also prices a request that has outlived its run."""
        known = scope.last_table().memo.setdefault("catalog", {})  # first, since a change of the catalog outdates it
        if loaded := self._app.names.loaded_catalog:
            self._check_age(loaded)
        at = at and at.replace(second=0, microsecond=0)
        minute = time.time() // 60
        question = provider, model_id, at or minute, frozenset(context.items()) if context else None
        found: Found | None = known.get(question)
        if found is None:
            around: list[tuple[Source, Scope | None]] = [("app", self._app), ("tenant", scope.tenant)]
            overrides = [(source, each.own().catalog) for source, each in around if each]
            if len(known) >= _MAX_KNOWN:
                known.clear()
            at = at or datetime.datetime.fromtimestamp(minute * 60, datetime.UTC)
            found = look_up(provider, model_id, loaded.entries if loaded else {}, overrides, at, context)
            known[question] = found
        which = {"provider": provider, "model_id": model_id}
        if found is None and not quietly:
            self._reporter.emit(scope, "catalog.lookup_failed", None, which)
        elif found and found.info.overridden and not quietly:
            self._reporter.emit(scope, "catalog.override_applied", None, {**which, "sources": found.info.sources})
        return found

    def edition(self) -> str:
        """Which data a lookup is made in, for a `ResolvedModel`."""
        return prices.builtin_version() + (f" + {self.snapshot.checksum}" if self.snapshot else "")

    def _changed(self) -> None:
        """Call under the lock, and then sweep."""
        self._app.names.catalog_edition += 1
        self._app.changed()

    def _check_age(self, loaded: Loaded) -> None:
        today = self._reporter.bus.now().date()
        if loaded.max_age is None or (age := today - loaded.snapshot.date) <= loaded.max_age:
            return
        message = (
            f"the catalog's snapshot is {age.days} days old, and max_age is {loaded.max_age.days}. Import a newer one"
        )
        if loaded.warned_on != today:
            loaded.warned_on = today
            logger.warning("%s", message)
            self._emit("catalog.stale", {**_about(loaded.snapshot), "days": age.days})
        if loaded.on_stale == "fail":
            raise CatalogStale(message)

    @contextmanager
    def _reporting_failure(self, kind: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._emit(kind, failure(error))
            raise

    def _emit(self, kind: str, payload: Any) -> None:
        self._reporter.emit(self._app, kind, None, payload)

    def _require_app(self, method: str) -> AppScope:
        if locate(self._app, self._bound).untied.keeper is not self._app:
            raise ScopeError(
                f"catalog.{method}() is for every tenant, so inside a run it takes registry.root.catalog. "
                "For one tenant, use Tenant(catalog=[...])"
            )
        return self._app


def _about(snapshot: CatalogSnapshot) -> dict[str, Any]:
    return {"source": snapshot.source, "date": snapshot.date, "checksum": snapshot.checksum}
