"""Taking secrets out of what leaves the process."""

from __future__ import annotations

from typing import Any

from agentroster._gate.pieces import Pieces
from agentroster._registry.registry import Registry
from agentroster._reporting.redaction import redaction_for
from agentroster._scopes.position import locate
from agentroster.events.secrets import REDACTED

_SHORTEST_SECRET = 8


def scrub(registry: Registry, text: str) -> str:
    """The text as an event would show it: without the scope's secrets, or anything that looks like one."""
    scope = locate(registry._app, registry._bound).untied
    return redaction_for(scope, scope.last_table()).scrub(text)


class AnswerScrubber:
    """Takes the run's credentials out of an answer. Unlike `scrub` it never guesses, as that changes what was said."""

    def __init__(self, registry: Registry) -> None:
        self._tenant_secrets = registry._app.reporter.tenant_secrets
        self._scope = locate(registry._app, registry._bound).untied
        self._held = ""

    def whole(self, value: Any) -> Any:
        """A copy of a JSON value."""
        return _cleared(value, self._secrets())

    def piece(self, text: str) -> str:
        """The next piece of a stream. What may be the start of a credential is kept until the next, or `rest`."""
        secrets = self._secrets()  # read each time, since the run may build one while it streams
        pieces = Pieces(secrets)
        ready, self._held = pieces.add(self._held + text), pieces.rest()
        return str(_cleared(ready, secrets))

    def rest(self) -> str:
        held, self._held = self._held, ""
        return str(self.whole(held))

    def _secrets(self) -> list[str]:
        known = redaction_for(self._scope, self._scope.last_table(), self._tenant_secrets).secrets
        return sorted((secret for secret in known if len(secret) >= _SHORTEST_SECRET), key=len, reverse=True)


def _cleared(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {_cleared(key, secrets): _cleared(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_cleared(item, secrets) for item in value]
    for secret in secrets if isinstance(value, str) else ():
        value = value.replace(secret, REDACTED)
    return value
