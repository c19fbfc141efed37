"""The ids of the event stream: a log's cursors, encrypted, since a cursor counts or dates every tenant's events."""

from __future__ import annotations

import base64
import os
from typing import Protocol, Self, runtime_checkable

from cryptography.fernet import Fernet, InvalidToken

from agentroster.events.log import EventLog

_KEY_OF_THIS_PROCESS = os.urandom(32)
_WIDTH = 47
"""Cursors are padded to this many bytes, or an id's length would tell how many digits the count has."""


@runtime_checkable
class KeyedLog(Protocol):
    """A log whose cursors hold in other processes too, so that those need the same key."""

    async def secret(self) -> bytes: ...


class StreamIds:
    """No two ids are alike, even for one cursor, so they do not tell whether the log has grown either."""

    def __init__(self, key: bytes) -> None:
        self._fernet = Fernet(base64.urlsafe_b64encode(key))

    @classmethod
    async def of(cls, log: EventLog) -> Self:
        return cls(await log.secret() if isinstance(log, KeyedLog) else _KEY_OF_THIS_PROCESS)

    def id_for(self, cursor: str) -> str:
        return self._fernet.encrypt(cursor.encode().ljust(_WIDTH, b"\0")).decode()

    def cursor_in(self, id: str) -> str | None:
        """`None` for an id that was not made with this key. That includes a bare cursor, which could be a guess."""
        try:
            return self._fernet.decrypt(id.encode()).rstrip(b"\0").decode()
        except InvalidToken:
            return None
