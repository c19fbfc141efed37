"""Streamed text, cut only where no secret can be cut in two."""

from __future__ import annotations

from collections.abc import Iterable


class Pieces:
    """Holds text back while it ends in what may be the start of a secret, so that a scrubber sees each one whole."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = [secret for secret in secrets if secret]
        self._held = ""

    def add(self, text: str) -> str:
        """The text that is ready now, which may be none."""
        self._held += text
        return "" if any(_ends_inside(self._held, secret) for secret in self._secrets) else self.rest()

    def rest(self) -> str:
        held, self._held = self._held, ""
        return held


def _ends_inside(text: str, secret: str) -> bool:
    start = text.find(secret[0], max(len(text) - len(secret) + 1, 0))
    while start >= 0:
        if secret.startswith(text[start:]):
            return True
        start = text.find(secret[0], start + 1)
    return False
