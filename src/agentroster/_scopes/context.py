"""The one `ContextVar` that says where code is running, for every registry in the process.

It holds a chain of frames, innermost first. A frame is a scope, a build in progress, or a DI
singleton's constructor. One chain, and not a variable per registry, lets a build see every lookup
made beneath it, also those in another registry.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from agentroster._values.frozen import EMPTY


class Frame:
    """A link in the chain. A lookup stops at the first frame of its own app and passes the others."""

    __slots__ = ()

    owner: Any = None
    """The app scope whose lookups stop here."""
    outer: Frame | None = None
    closed = False
    nodes: Mapping[str, Mapping[str, Any]] = EMPTY
    """By kind and reference, the nodes that `get` may use here without recording or checking anything."""

    def passed(self, asked: str | None) -> None:
        """Hear that a lookup of `asked` goes by. `None` is one that does not depend on the scope."""

    def next_outward(self) -> Frame | None:
        return self.outer


NOWHERE = Frame()

CURRENT: ContextVar[Frame] = ContextVar("agentroster.frame", default=NOWHERE)

# Python makes a new bound method at each `CURRENT.get()` on an imported name. Code that every request runs uses these.
get_current, set_current, reset_current = CURRENT.get, CURRENT.set, CURRENT.reset


@contextmanager
def within(frame: Frame | None) -> Iterator[None]:
    token = CURRENT.set(frame or NOWHERE)
    try:
        yield
    finally:
        CURRENT.reset(token)


def outward(frame: Frame | None) -> Iterator[Frame]:
    while frame is not None:
        yield frame
        frame = frame.next_outward()
