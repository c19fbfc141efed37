"""The one `ContextVar` that says where code is running, for every registry in the process.

It holds a chain of frames, innermost first. A frame is a scope, a build in progress, or a DI
singleton's constructor. One chain, and not a variable per registry, lets a build see every lookup
made beneath it, also those in another registry.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from agentroster.scopes.app import AppScope


class Frame:
    """A link in the chain. A lookup stops at the first frame of its own app and passes the others."""

    __slots__ = ("outer", "owner")

    role: ClassVar[str] = "frame"
    owner: AppScope | None
    outer: Frame | None

    def passed(self, asked: str | None) -> None:
        """Hear that a lookup of `asked` goes by. `None` is one that does not depend on the scope."""


CURRENT: ContextVar[Frame | None] = ContextVar("agentroster.frame", default=None)


@contextmanager
def within(frame: Frame | None) -> Iterator[None]:
    token = CURRENT.set(frame)
    try:
        yield
    finally:
        CURRENT.reset(token)


def outward(frame: Frame | None) -> Iterator[Frame]:
    while frame is not None:
        yield frame
        frame = frame.outer
