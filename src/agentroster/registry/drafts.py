"""From a scope and a payload to the redacted event that receivers get."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from agentroster.components.frozen import EMPTY
from agentroster.components.ids import ComponentId
from agentroster.errors import RedactionFailed
from agentroster.events.bus import Bus, redacted
from agentroster.events.envelope import RegistryEvent, RunInfo
from agentroster.events.kinds import Level
from agentroster.events.payloads import Converter, as_payload
from agentroster.events.secrets import Configurable, Scrubber, strings_in
from agentroster.scopes.definition import NOTHING
from agentroster.scopes.scope import Scope
from agentroster.scopes.spans import Span
from agentroster.scopes.table import Table


def scrubber(scope: Scope, table: Table) -> Scrubber:
    """Knows each credential in the layers, each that was built for an instance here, and `configurable`."""
    if (declared := table.memo.get("credentials")) is None:
        declared = table.memo["credentials"] = [d for d in table.definitions() if d.id.kind == "credential"]
    values = [d.recipe().constant() if d.compile else d.value for d in declared]
    with scope.owner.lock:
        for around in scope.chain():
            values += around.secrets.values() if around.secrets else ()
            if configurable := getattr(around, "settings", EMPTY).get("configurable"):
                values.append(Configurable(configurable))
    if scope.root and scope.root.continues:
        values.append(Configurable(scope.root.continues.configurable))
    return Scrubber(text for value in values if value is not NOTHING for text in strings_in(value))


class ScopedDraft:
    def __init__(
        self,
        bus: Bus,
        scope: Scope,
        table: Table,
        kind: str,
        level: Level,
        component: ComponentId | None,
        payload: Any,
        span: Span | None,
        opens: bool,
    ) -> None:
        """With `opens`, it is the `started` event of `span` or, if there is none, of the scope's run."""
        self._bus, self._scope, self._table = bus, scope, table
        self._payload, self._span, self._opens = payload, span, opens
        self.kind, self.level, self.component = kind, level, component
        self.tenant = scope.tenant.id if scope.tenant else None
        self._run: RunInfo | None = None
        self._shared: tuple[Scrubber, dict[str, Any]] | None = None
        self._built: dict[bool, RegistryEvent | RedactionFailed] = {}

    @property
    def run(self) -> RunInfo | None:
        if self._run is None and self._scope.run:
            config = self._scope.run.config
            self._run = RunInfo(
                run_id=config.run_id,
                parent_run_id=config.parent_run_id,
                root_run_id=config.root_run_id,
                thread_id=config.thread_id,
                span_id=self._span.id if self._span else config.run_id,
            )
        return self._run

    @property
    def tags(self) -> tuple[str, ...]:
        return self._labels()[0]

    def ancestors(self) -> Iterator[str]:
        run = self._scope.run
        while run:
            yield run.config.parent_run_id or ""
            run = run.up

    def event(self, *, content: bool) -> RegistryEvent:
        if content not in self._built:
            scrub, envelope = self._shared = self._shared or self._envelope()
            payload = Converter(scrub, summarise=not content).convert(as_payload(self.kind, self._payload))
            try:
                self._built[content] = redacted(RegistryEvent(**envelope, payload=payload), self._hooks())
            except RedactionFailed as error:
                self._built[content] = error
        if isinstance(built := self._built[content], RedactionFailed):
            raise built
        return built

    def _labels(self) -> tuple[tuple[str, ...], Mapping[str, Any]]:
        if (keeper := self._scope.run or self._scope.tenant) is None:
            return (), EMPTY
        config = keeper.config
        metadata = {**config.metadata, **config.local_metadata} if config.local_metadata else config.metadata
        return config.tags + config.local_tags, metadata

    def _envelope(self) -> tuple[Scrubber, dict[str, Any]]:
        scope, span, run = self._scope, self._span, self._scope.run
        scrub = scrubber(scope, self._table)
        opener = span.id if span else run and run.config.run_id
        if not self._opens:
            id, parent = scope.owner.new_id(), opener
        elif span:
            id, parent = span.id, span.enclosing.id if span.enclosing else run and run.config.run_id
        else:
            assert run is not None
            id, parent = run.config.run_id, run.enclosing.id if run.enclosing else run.config.parent_run_id
        tags, metadata = self._labels()
        labels = Converter(scrub, summarise=False)
        return scrub, {
            "id": id,
            "time": self._bus.now(),
            "kind": self.kind,
            "level": self.level,
            "component": self.component,
            "tenant": self.tenant,
            "user": run and run.user,
            "run": self.run,
            "parent": parent,
            "tags": tuple(map(labels.text, tags)),
            "metadata": labels.convert(metadata) if metadata else EMPTY,
        }

    def _hooks(self) -> list[Any]:
        id = self.component
        if id is None or id.kind in ("listener", "component"):  # a listener's hook is for what it hears
            return self._bus.hooks
        declared = self._table.answer(id).declared
        hook = declared and declared.options.get("redact")
        return [hook, *self._bus.hooks] if hook else self._bus.hooks
