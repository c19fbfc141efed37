"""Companions: what follows a span or a run from context to context, as a tracer's own span must."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Protocol

from agentroster.errors import ScopeError


class Companion(Protocol):
    """Keeps a context of its own in step with a span or a run. None of its methods may raise or wait."""

    def enter(self) -> None:
        """Code in this context steps into it, at its start or later."""

    def leave(self) -> None:
        """Code in this context steps out of it. This may be called again, and also where `enter` was not."""

    def end(self) -> None:
        """It has ended, and its last event has been delivered or withheld."""


OPENING: ContextVar[list[Companion] | None] = ContextVar("agentroster.opening", default=None)
"""The companions of the span or run whose `started` event is being delivered."""


def accompany(companion: Companion) -> None:
    """In a sync listener of the `started` event of a span or a run: `companion` enters it now, and follows it.

    Register the listener as an object that has the attribute `accompanies = True`. It then hears each event where that
    is emitted, even on the event loop of `invoke_sync`, so it must never block.
    """
    if (companions := OPENING.get()) is None:
        raise ScopeError(
            "accompany() works only in a sync listener that has `accompanies = True`, on the `started` event of a span "
            "or a run"
        )
    companions.append(companion)
    companion.enter()
