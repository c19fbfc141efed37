"""The secrets that a scope can know: its credentials, those behind its cached instances, and `configurable`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from agentroster.components.frozen import EMPTY
from agentroster.events.payloads import Converter
from agentroster.events.secrets import Configurable, Scrubber, is_plain, strings_in
from agentroster.scopes.definition import NOTHING, Definition
from agentroster.scopes.scope import Scope
from agentroster.scopes.table import Table


class Redaction:
    """A scope's scrubber, and its tags and metadata as events show them. A run keeps it while its secrets stay."""

    __slots__ = ("metadata", "scrub", "secrets", "tags")

    def __init__(self, scope: Scope, secrets: list[str]) -> None:
        self.secrets = secrets
        settings = [getattr(around, "settings", EMPTY).get("configurable") for around in scope.chain()]
        settings += [scope.root.continues.configurable] if scope.root and scope.root.continues else []
        configured = [text for values in settings if values for text in strings_in(Configurable(values))]
        self.scrub = Scrubber([*secrets, *configured])
        tags, metadata = raw_labels(scope)
        converter = Converter(self.scrub, summarise=False)
        self.tags = tuple(map(converter.text, tags))
        self.metadata: Mapping[str, Any] = converter.convert(metadata) if metadata else EMPTY


def redaction_for(scope: Scope, table: Table, *, wide: bool = False) -> Redaction:
    """With `wide`, it knows the secrets of every scope inside `scope` too."""
    if (declared := table.memo.get("credentials")) is None:
        with scope.owner.lock:
            declared = table.memo["credentials"] = _credentials([*scope.chain(), *table.overrides])
    values = [d.recipe().constant() if d.compile else d.value for d in declared]
    around: Scope | None = scope
    while around is not None:
        if around.secrets:
            values += around.secrets.copy().values()
        around = around.parent
    if wide:
        values += _inside(scope.keeper)
    secrets = []
    for value in values:  # read each time, since a token may be refreshed in place
        if type(value) is str and is_plain(value):
            secrets.append(value)
        elif value is not NOTHING:
            secrets += strings_in(value)
    if (run := scope.run) is None:
        return Redaction(scope, secrets)
    if run.redaction is None or run.redaction.secrets != secrets:
        run.redaction = Redaction(scope, secrets)
    return run.redaction  # type: ignore[no-any-return]


def _credentials(scopes: Iterable[Scope]) -> list[Definition]:
    return [d for scope in scopes if scope.layer for d in scope.layer.supplied() if d.id.kind == "credential"]


def _inside(keeper: Scope) -> list[Any]:
    app = keeper.owner
    with app.lock:
        runs = [run for root in app.reaper.open_runs for run in root.family()]
        scopes: list[Any] = [each for each in (*app.tenant_scopes, *runs) if keeper in (app, each.tenant)]
        values = [definition.value for definition in _credentials(scopes)]
        values += [value for each in scopes for value in (each.secrets or {}).values()]
    return values + [Configurable(each.settings["configurable"]) for each in scopes if "configurable" in each.settings]


def raw_labels(scope: Scope) -> tuple[tuple[str, ...], Mapping[str, Any]]:
    if (keeper := scope.run or scope.tenant) is None:
        return (), EMPTY
    config = keeper.config
    return config.tags + config.local_tags, {**config.metadata, **config.local_metadata}
