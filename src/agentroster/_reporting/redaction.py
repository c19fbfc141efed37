"""The secrets that a scope can know: its credentials, those behind its cached instances, and `configurable`."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from agentroster._names.layers import TENANT, Definition, Layer
from agentroster._names.recipes import NOTHING
from agentroster._names.tables import Table
from agentroster._scopes.reaper import all_runs
from agentroster._scopes.scope import AppScope, Scope
from agentroster._system.forks import repair_after_fork
from agentroster._values.frozen import EMPTY
from agentroster.events.payloads import Converter
from agentroster.events.secret_index import SecretIndex
from agentroster.events.secrets import Configurable, Scrubber, can_change, is_plain, strings_in


class Redaction:
    """A scope's scrubber, and its tags and metadata as events show them. A run keeps it while its secrets stay."""

    __slots__ = ("_tenants", "metadata", "own", "scrub", "tags")

    def __init__(self, scope: Scope, secrets: list[str], tenants: SecretIndex | None = None) -> None:
        self.own, self._tenants = secrets, tenants
        settings = [getattr(around, "settings", EMPTY).get("configurable") for around in scope.chain()]
        settings += [scope.root.parent_config.configurable] if scope.root and scope.root.parent_config else []
        configured = [text for values in settings if values for text in strings_in(Configurable(values))]
        self.scrub = Scrubber([*secrets, *configured], tenants)
        tags, metadata = raw_labels(scope)
        converter = Converter(self.scrub, summarise=False)
        self.tags = tuple(map(converter.text, tags))
        self.metadata: Mapping[str, Any] = converter.convert(metadata) if metadata else EMPTY

    @property
    def secrets(self) -> list[str]:
        return self.own + self._tenants.all() if self._tenants else self.own


class TenantSecrets:
    """The secrets of every loaded tenant, kept up to date at a cost that follows the changes and not the tenants.

    The exception is a credential that can change in place, such as a dict or an object: it is read each time.
    """

    def __init__(self, app: AppScope) -> None:
        self._app = app
        self._is_new: bool
        self._start_afresh()
        repair_after_fork(self, TenantSecrets._start_afresh)

    def current(self) -> SecretIndex:
        with self._lock:
            while self._collected:
                self._put(self._collected.pop(), [])
            for tenant, values in self._changes():
                self._put(weakref.ref(tenant, self._collected.append), values)
            for tenant_ref, values in self._changeable.items():
                self._index.put((tenant_ref, "changeable"), _strings(values))
            return self._index

    def _changes(self) -> list[tuple[Scope, list[Any]]]:
        app = self._app
        with app.lock:
            changed = [*app.scopes_with_new_secrets, *(app.shared_scopes if self._is_new else ())]
            app.scopes_with_new_secrets.clear()
            self._is_new = False
            return [(tenant, _held_by([tenant]) if tenant in app.shared_scopes else []) for tenant in changed]

    def _put(self, tenant: weakref.ref[Scope], values: list[Any]) -> None:
        changeable = [value for value in values if can_change(value)]
        self._index.put(tenant, _strings(value for value in values if not can_change(value)))
        if changeable:
            self._changeable[tenant] = changeable
        elif self._changeable.pop(tenant, None):
            self._index.put((tenant, "changeable"), ())

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._index = SecretIndex()
        self._is_new = True
        self._changeable: dict[weakref.ref[Scope], list[Any]] = {}
        self._collected: list[weakref.ref[Scope]] = []  # tenants that became garbage before their end was seen


def redaction_for(scope: Scope, table: Table, wide: TenantSecrets | None = None) -> Redaction:
    """Given the tenants' secrets as `wide`, it knows the secrets of every scope inside `scope` too."""
    if (declared := table.memo.get("credentials")) is None:
        with scope.owner.lock:
            declared = table.memo["credentials"] = _credentials([*table.layers, *table.overrides])
    values = [d.recipe().constant() if d.compile else scope.value_of(d) for d in declared]
    for around in scope.homes():
        if around.secrets:
            values += around.secrets.copy().values()
    if wide:
        values += _in_open_runs(scope.keeper)
    secrets = _strings(values)  # read each time, since a token may be refreshed in place
    if wide and scope.keeper is scope.owner:
        return Redaction(scope, secrets, wide.current())
    if (run := scope.run) is None:
        return Redaction(scope, secrets)
    if run.redaction is None or run.redaction.own != secrets:
        run.redaction = Redaction(scope, secrets)
    return run.redaction  # type: ignore[no-any-return]


def _strings(values: Iterable[Any]) -> list[str]:
    secrets = []
    for value in values:
        if type(value) is str and is_plain(value):
            secrets.append(value)
        elif value is not NOTHING:
            secrets += strings_in(value)
    return secrets


def _credentials(layers: Iterable[Layer | None]) -> list[Definition]:
    return [d for layer in layers if layer for d in layer.supplied() if d.id.kind == "credential"]


def _in_open_runs(keeper: Scope) -> list[Any]:
    app = keeper.owner
    with app.lock:
        inside = (run.homes() for run in all_runs(app) if keeper in (app, run.tenant) or keeper in run.homes())
        return _held_by(list({home: None for homes in inside for home in homes if home.level > TENANT}))


def _held_by(scopes: list[Any]) -> list[Any]:
    """The credentials of these tenants or runs, without those of the scopes around them. Call under the lock."""
    values = [each.value_of(d) for each in scopes for d in _credentials([each.layer]) if not (d.compile or d.required)]
    values += [value for each in scopes for value in (each.secrets or {}).values()]
    return values + [Configurable(each.settings["configurable"]) for each in scopes if "configurable" in each.settings]


def raw_labels(scope: Scope) -> tuple[tuple[str, ...], Mapping[str, Any]]:
    if (keeper := scope.run or scope.tenant) is None:
        return (), EMPTY
    config = keeper.config
    return config.tags + config.local_tags, {**config.metadata, **config.local_metadata}
