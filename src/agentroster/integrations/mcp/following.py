"""Passing each new list of a server's tools to those who follow it."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable
from typing import Protocol
from weakref import WeakSet

import anyio
from mcp.types import Tool

from agentroster.events.failures import log_failure

POLL_SECONDS = 300
"""A remote server is redeployed without a word, and many cannot announce a change at all."""

_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 60
_CATCH_UP_SECONDS = 2

next_ticket = itertools.count(1).__next__
"""Taken before a list is asked for, so that an answer that was overtaken is not applied over a newer one."""


class Follower(Protocol):
    @property
    def is_following(self) -> bool: ...

    def follow_up(self, tools: list[Tool], ticket: int) -> None: ...


class ListWatch:
    """One for each session. Its followers all asked with that session, so one list serves them all."""

    def __init__(self, label: str, list_tools: Callable[[], Awaitable[list[Tool]]], poll_seconds: float) -> None:
        self.followers: WeakSet[Follower] = WeakSet()
        """Held weakly, so that a shared session keeps no run that has ended."""
        self.changes = 0
        """How often the list may have changed."""
        self._label, self._list_tools, self._poll_seconds = label, list_tools, poll_seconds
        self._handled = 0
        self._noticed, self._progress = anyio.Event(), anyio.Event()

    def notice(self) -> None:
        self.changes += 1
        if self._active():
            self._noticed.set()
        else:
            self._handled = self.changes

    async def catch_up(self, since: int) -> None:
        """Wait a moment for the changes after `since`, so that a call which adds tools returns with them in place."""
        if (target := self.changes) > since:
            with anyio.move_on_after(_CATCH_UP_SECONDS):
                while self._handled < target:
                    await self._progress.wait()

    async def run(self) -> None:
        pause = _SHORTEST_PAUSE
        while True:
            with anyio.move_on_after(self._poll_seconds):
                await self._noticed.wait()
            self._noticed, changes = anyio.Event(), self.changes
            try:
                await self._refresh()
                pause = _SHORTEST_PAUSE
            except Exception as error:
                log_failure(f"following the tools of {self._label}", error)
                self._noticed.set()
                pause = min(pause * 4, _LONGEST_PAUSE)
            self._handled = max(self._handled, changes)
            self._progress.set()
            self._progress = anyio.Event()
            await anyio.sleep(pause)

    async def _refresh(self) -> None:
        if self._active():
            ticket = next_ticket()
            tools = await self._list_tools()
            for follower in self._active():
                follower.follow_up(tools, ticket)

    def _active(self) -> list[Follower]:
        return [follower for follower in self.followers if follower.is_following]
