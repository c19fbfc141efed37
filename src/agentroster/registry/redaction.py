"""The secrets that a scope can know: its credentials, those behind its cached instances, and `configurable`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from agentroster.components.frozen import EMPTY
from agentroster.events.payloads import Converter
from agentroster.events.secrets import Configurable, Scrubber, strings_in
from agentroster.scopes.definition import NOTHING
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


def redaction_for(scope: Scope, table: Table) -> Redaction:
    if (declared := table.memo.get("credentials")) is None:
        declared = table.memo["credentials"] = [d for d in table.definitions() if d.id.kind == "credential"]
    values = [d.recipe().constant() if d.compile else d.value for d in declared]
    around: Scope | None = scope
    while around is not None:
        if around.secrets:
            values += around.secrets.copy().values()
        around = around.parent
    secrets = []
    for value in values:  # read each time, since a token may be refreshed in place
        if type(value) is str and (text := value.strip()):
            secrets.append(text)
        elif value is not NOTHING:
            secrets += strings_in(value)
    if (run := scope.run) is None:
        return Redaction(scope, secrets)
    if run.redaction is None or run.redaction.secrets != secrets:
        run.redaction = Redaction(scope, secrets)
    return run.redaction  # type: ignore[no-any-return]


def raw_labels(scope: Scope) -> tuple[tuple[str, ...], Mapping[str, Any]]:
    if (keeper := scope.run or scope.tenant) is None:
        return (), EMPTY
    config = keeper.config
    return config.tags + config.local_tags, {**config.metadata, **config.local_metadata}
