"""Waiting for room in a budget that other requests' holds have filled.

Only the database knows when another worker's request has ended, so it has to be asked again and again. The requests of
one process stand in a line for each full allowance, and only the first asks. So they are served in order, and a
thousand of them cost the database no more than one.
"""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager

import anyio

from agentroster._system.threads import Slots
from agentroster.models.spending import Allowance, Refusal, Standing

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.2

Attempt = Callable[[], Awaitable[Standing | None]]
"""Takes the hold, or gives what is in its way."""


class Lines:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._heads: dict[tuple[str, Allowance], Slots] = {}
        self._lengths: Counter[tuple[str, Allowance]] = Counter()

    async def admit(
        self, account: str, allowances: Sequence[Allowance], attempt: Attempt, max_wait: float
    ) -> Refusal | None:
        deadline = time.monotonic() + max_wait
        waited_for = (Refusal(each, is_spent=False) for each in allowances if (account, each) in self._heads)
        refusal = next(waited_for, None) or _refusal(await attempt())
        while refusal and not refusal.is_spent and time.monotonic() < deadline:
            refusal = await self._wait_in_line(account, refusal, attempt, deadline)
        return refusal

    async def _wait_in_line(self, account: str, full: Refusal, attempt: Attempt, deadline: float) -> Refusal | None:
        """Until the time is up, or the answer changes. Whoever another allowance stops must leave this one's line."""
        async with self._first_in_line((account, full.allowance), deadline) as is_first:
            pause = _FIRST_PAUSE
            while is_first and (left := deadline - time.monotonic()) > 0:
                if (refusal := _refusal(await attempt())) != full:
                    return refusal
                await anyio.sleep(min(pause, left))
                pause = min(pause * 2, _LONGEST_PAUSE)
        return full

    @asynccontextmanager
    async def _first_in_line(self, key: tuple[str, Allowance], deadline: float) -> AsyncIterator[bool]:
        with self._lock:
            head = self._heads.setdefault(key, Slots(1))
            self._lengths[key] += 1
        is_first = False
        try:
            with anyio.move_on_after(deadline - time.monotonic()):
                await head.take()
                is_first = True
            yield is_first
        finally:
            if is_first:
                head.give_back()
            with self._lock:
                self._lengths[key] -= 1
                if not self._lengths[key]:
                    del self._lengths[key], self._heads[key]


def _refusal(full: Standing | None) -> Refusal | None:
    return None if full is None else Refusal(full.allowance, full.is_spent)
