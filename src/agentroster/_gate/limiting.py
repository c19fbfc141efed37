"""Rates and concurrency at the gate: which of them a call counts for, and the refusal."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar

from agentroster._app.app import App
from agentroster._gate.in_force import lists_cover
from agentroster._scopes.scope import Scope
from agentroster._values.ids import ComponentId
from agentroster._values.limits import Concurrency, Limit, LimitInForce, Rate, patterns_of, window_of
from agentroster.errors import RateLimited
from agentroster.limits._places import Pool, Turn
from agentroster.limits._storage import Window

RETRY_FOR_A_PLACE = 1.0

Whose = tuple[str | None, ...]

_ENTERED: ContextVar[tuple[Passage, ...]] = ContextVar("agentroster.passages", default=())
"""Those of the invocations around this code, the outermost first. A task may outlive them."""

_GENERATING: ContextVar[tuple[Passage, ...]] = ContextVar("agentroster.generators", default=())
"""Those of the generators that this code has invoked or reads. They cannot end while it waits."""

_NARROWEST_FIRST = ("user", "tenant", "app")


class Passage:
    """One invocation under limits, as the calls inside it see it."""

    __slots__ = ("app", "counts_for", "id", "is_open", "is_outlasting", "turn")

    def __init__(self, app: App) -> None:
        self.app = app
        self.turn = Turn()
        self.id: ComponentId | None = None
        self.is_open = self.is_outlasting = False
        self.counts_for: set[tuple[Limit, Whose]] = set()

    @asynccontextmanager
    async def entered(
        self, scope: Scope, id: ComponentId, limits: Sequence[LimitInForce], being_read: Iterable[Passage]
    ) -> AsyncIterator[None]:
        """Hold a place under each `Concurrency`. The streams that are `being_read` wait for this call too."""
        self.id, self.counts_for = id, {(limit, _whose(limit, scope)) for limit, _ in limits}
        pools = [Pool(limit, _whose(limit, scope)) for limit, _ in limits if isinstance(limit, Concurrency)]
        before = _ENTERED.get()
        outer = [passage for passage in before if passage.is_open]
        waiting = (*outer, *being_read, *_unfinished_generators())
        around = [passage.turn for passage in waiting if passage.app is self.app]
        try:
            if in_the_way := await self.app.places.take(self.turn, pools, around):
                advice = f"It has waited {in_the_way.wait:g} s for its turn"
                raise _refusal(scope, id, next(x for x in limits if x.limit is in_the_way), advice, RETRY_FOR_A_PLACE)
            self.is_open = True
            _ENTERED.set((*outer, self))
            yield
        finally:
            _ENTERED.set(before)
            if not self.is_outlasting:
                self.leave()

    def outlast(self) -> _Ending:
        """Stay open beyond the block of `entered`, for a generator. That must exit what this returns."""
        self.is_outlasting = True
        return _Ending(self)

    def share(self) -> None:
        """Let this task's or thread's calls share the generator's place. Otherwise they would wait for themselves."""
        _GENERATING.set(tuple({*_unfinished_generators(), self}))

    def leave(self) -> None:
        self.is_open = False
        self.app.places.leave(self.turn)


class _Ending:
    """Leaves a passage, for a sync or an async generator."""

    def __init__(self, passage: Passage) -> None:
        self._passage = passage

    def __exit__(self, *details: object) -> None:
        self._passage.leave()

    async def __aexit__(self, *details: object) -> None:
        self._passage.leave()


def _unfinished_generators() -> list[Passage]:
    return [passage for passage in _GENERATING.get() if passage.is_open]


async def count_call(app: App, scope: Scope, id: ComponentId, limits: Sequence[LimitInForce]) -> None:
    """Count a call, or a request to a model, for the rates among `limits`. Raises `RateLimited` if one is full."""
    windows: dict[Window, LimitInForce] = {}
    for each in sorted(limits, key=lambda each: _NARROWEST_FIRST.index(each.limit.by)):
        if isinstance(rate := each.limit, Rate) and _counts_for(rate, app, scope, id):
            name = json.dumps([rate.rate, rate.on, rate.by, *_whose(rate, scope)])
            windows[Window(f"rate:{hashlib.sha256(name.encode()).hexdigest()}", *window_of(rate))] = each
    if windows and (full := await app.limit_storage.count(list(windows))):
        advice = f"Try again in {math.ceil(full.retry_after)} s"
        raise _refusal(scope, id, windows[full.window], advice, full.retry_after)


def _counts_for(rate: Rate, app: App, scope: Scope, id: ComponentId) -> bool:
    if patterns := patterns_of(rate):
        return lists_cover(patterns, scope, id)
    outer = [passage for passage in _ENTERED.get() if passage.is_open and passage.app is app]
    if outer and outer[-1].id == id:  # the call's own
        outer.pop()
    return not any((rate, _whose(rate, scope)) in passage.counts_for for passage in outer)


def _whose(limit: Limit, scope: Scope) -> Whose:
    if limit.by == "app":
        return ()
    tenant = scope.tenant.id if scope.tenant else None
    return (tenant, scope.keeper.user) if limit.by == "user" else (tenant,)


def _refusal(scope: Scope, id: ComponentId, by: LimitInForce, advice: str, retry_after: float) -> RateLimited:
    message = f"{id.label} is refused {scope.label} by {by.limit}, which the {by.set_by} has set. {advice}"
    return RateLimited(message, limit=by.limit, set_by=by.set_by, retry_after=retry_after)
