"""From a scope and a payload to the redacted event that receivers get."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from agentroster._names.tables import Table
from agentroster._reporting.redaction import Redaction, TenantSecrets, raw_labels, redaction_for
from agentroster._scopes.scope import Scope
from agentroster._scopes.spans import Span
from agentroster._values.ids import ComponentId
from agentroster.errors import RedactionFailed
from agentroster.events.bus import Bus, redacted
from agentroster.events.envelope import RegistryEvent, RunInfo, trusted_event, trusted_run
from agentroster.events.kinds import Level, is_bookkeeping
from agentroster.events.payloads import convert_payload


class ScopedDraft:
    __slots__ = (
        "_built", "_bus", "_envelope", "_opens", "_payload", "_redaction", "_scope", "_span", "_table",
        "_tenant_secrets", "component", "kind", "level", "tenant",
    )  # fmt: skip

    _redaction: Redaction

    def __init__(
        self,
        tenant_secrets: TenantSecrets,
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
        self._tenant_secrets = tenant_secrets
        self._bus, self._scope, self._table = bus, scope, table
        self._payload, self._span, self._opens = payload, span, opens
        self.kind, self.level, self.component = kind, level, component
        self.tenant = scope.tenant.id if scope.tenant else None
        self._envelope: dict[str, Any] | None = None
        self._built: dict[bool, RegistryEvent | RedactionFailed] = {}

    @property
    def run(self) -> RunInfo | None:
        if (run := self._scope.run) is None:
            return None
        opened = self._span or run
        if (info := opened.info) is None:
            config = run.config
            fields = {
                "run_id": config.run_id,
                "parent_run_id": config.parent_run_id,
                "root_run_id": config.root_run_id,
                "thread_id": config.thread_id,
                "span_id": self._span.id if self._span else config.run_id,
            }
            info = opened.info = trusted_run(fields)
        return info

    @property
    def tags(self) -> tuple[str, ...]:
        return raw_labels(self._scope)[0]

    def ancestors(self) -> Iterator[str]:
        run = self._scope.run
        while run:
            yield run.config.parent_run_id or ""
            run = run.up

    def event(self, content: bool) -> RegistryEvent:
        if (built := self._built.get(content)) is None:
            envelope = self._envelope = self._envelope or self._make_envelope()
            payload = convert_payload(self.kind, self._payload, self._redaction.scrub, summarise=not content)
            built = trusted_event({**envelope, "payload": payload})
            if hooks := self._hooks():
                try:
                    built = redacted(built, hooks)
                except RedactionFailed as error:
                    built = error
            self._built[content] = built
        if isinstance(built, RedactionFailed):
            raise built
        return built

    def _make_envelope(self) -> dict[str, Any]:
        scope, span, run, info = self._scope, self._span, self._scope.run, self.run
        # Without a run, the emitter may be any run's code that has lost its context.
        is_wide = not run and not is_bookkeeping(self.kind)
        redaction = self._redaction = redaction_for(scope, self._table, self._tenant_secrets if is_wide else None)
        if not self._opens:
            id, parent = scope.owner.new_id(), span.id if span else info and info.run_id
        elif span:
            id, parent = span.id, span.enclosing.id if span.enclosing else info and info.run_id
        else:
            assert run is not None and info is not None
            id, parent = info.run_id, run.enclosing.id if run.enclosing else info.parent_run_id
        return {
            "version": 1,
            "id": id,
            "time": self._bus.now(),
            "kind": self.kind,
            "level": self.level,
            "component": self.component,
            "tenant": self.tenant,
            "user": run and run.user,
            "run": info,
            "parent": parent,
            "tags": redaction.tags,
            "metadata": redaction.metadata,
        }

    def _hooks(self) -> list[Any]:
        id = self.component
        if id is None or id.kind in ("listener", "component"):  # a listener's hook is for what it hears
            return self._bus.hooks
        declared = self._table.answer(id).declared
        hook = declared and declared.options.get("redact")
        return [hook, *self._bus.hooks] if hook else self._bus.hooks
