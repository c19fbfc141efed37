"""Passing each new list of a server's tools to those who follow it."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol
from weakref import WeakSet

import anyio
from mcp.types import Tool

from agentroster.errors import ComponentNotFound, ScopeError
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

    async def move_on(self) -> None:
        """Follow the session that has taken this one's place, if one has."""


class ListWatch:
    """One for each line. Its followers all asked on that line, so one list serves them all."""

    def __init__(
        self,
        label: str,
        list_tools: Callable[[], Awaitable[list[Tool]]],
        spawn: Callable[[Callable[[], Coroutine[Any, Any, None]]], None],
        *,
        polls: bool,
    ) -> None:
        self.followers: WeakSet[Follower] = WeakSet()
        """Held weakly, so that a shared session keeps no run that has ended."""
        self.changes = 0
        """How often the list may have changed."""
        self._label, self._list_tools, self._spawn, self._polls = label, list_tools, spawn, polls
        self._is_running = False
        self._handled = 0
        self._noticed, self._progress = anyio.Event(), anyio.Event()

    def add(self, follower: Follower) -> None:
        if not self._is_running:
            self._spawn(self._run)
            self._is_running = True
        self.followers.add(follower)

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

    async def hand_over(self) -> None:
        """The session has ended. If its credential or its settings were replaced, the followers go to the new one."""
        for follower in self._active():
            try:
                await follower.move_on()
            except (ComponentNotFound, ScopeError):
                pass  # the server was removed, or the registry is closing
            except Exception as error:
                log_failure(f"following the tools of {self._label}, which ends until the next add_tools,", error)

    async def _run(self) -> None:
        pause = _SHORTEST_PAUSE
        while self._active():
            with anyio.move_on_after(POLL_SECONDS):
                await self._noticed.wait()
            if not (self._polls or self._noticed.is_set()):
                continue
            self._noticed, changes = anyio.Event(), self.changes
            try:
                await self._refresh()
                pause = _SHORTEST_PAUSE
            except Exception as error:
                log_failure(f"following the tools of {self._label}", error)
                self._noticed.set()
                pause = min(pause * 4, _LONGEST_PAUSE)
            self._note_handled(changes)
            await anyio.sleep(pause)
        self._is_running = False
        self._note_handled(self.changes)

    def _note_handled(self, changes: int) -> None:
        self._handled = max(self._handled, changes)
        self._progress.set()
        self._progress = anyio.Event()

    async def _refresh(self) -> None:
        for follower in self._active():
            await follower.move_on()  # a long run keeps a replaced session open, whose key may no longer work
        if self._active():
            ticket = next_ticket()
            tools = await self._list_tools()
            for follower in self._active():
                follower.follow_up(tools, ticket)

    def _active(self) -> list[Follower]:
        return [follower for follower in self.followers if follower.is_following]
