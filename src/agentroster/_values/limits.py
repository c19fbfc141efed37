"""Limits as values: what all have in common, `Rate` and `Concurrency`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

from agentroster._values.access import Patterns, parse_patterns
from agentroster._values.ids import VIEWS
from agentroster.errors import InvalidDefinition

SetBy = Literal["app", "tenant", "run"]

MAX_COUNT = 1_000_000
MAX_WAIT = 24 * 3600
LONGEST_PERIOD = 366 * 24 * 3600

_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 24 * 3600}
_RATE = re.compile(rf"([0-9]{{1,9}}) *(?:/|per) *([0-9]{{1,9}})? *({'|'.join(_SECONDS)})s?")
_RATED_KINDS = ("agent", "graph", "model", "tool")


class Limit:
    """What `Budget`, `Rate` and `Concurrency` are: frozen values for the `limits` of the registry, a tenant or a run.

    Where a limit is set decides which calls it applies to, and all that are set around a call apply. Its `by` decides
    which of those calls count together: those of one `"tenant"`, or of one `"user"` of a tenant. Runs without a tenant
    count as one tenant, and a tenant's runs without a user as one user.
    """

    by: str


class LimitInForce(NamedTuple):
    """A limit, with the outermost scope that set it."""

    limit: Limit
    set_by: SetBy


@dataclass(frozen=True)
class Rate(Limit):
    """At most so many calls in any period of that length. One more raises `RateLimited`. It needs the extra `rates`.

        Rate("10/minute", on="tool:refund", by="user")

    `rate` is a count for a second, minute, hour or day, or for several, as in `"100/15 minutes"`.

    `on` is an agent, graph, model or tool, or a pattern such as `"tool:crm/*"` or `"model:*"`. All calls that it covers
    share the one count. Without it, every outermost call counts, and what that calls in turn does not. A call counts
    as it starts, so one that middleware refuses or that waits for approval does not.

    `by` is `"tenant"`, `"user"` or, for a limit of the registry, `"app"`, which counts all tenants together. Each
    process counts for itself unless the registry has a `limit_storage`.

    Raises `InvalidDefinition` for a value that cannot work, and `InvalidName` for a bad name.
    """

    rate: str
    _: KW_ONLY
    on: str | None = None
    by: Literal["app", "tenant", "user"] = "tenant"

    def __post_init__(self) -> None:
        _check_by(self.by)
        count, seconds = _parse_rate(self.rate)
        vars(self).update(rate=_word_rate(count, seconds), _window=(count, seconds), _patterns=None)
        if self.on is not None:
            kind, colon, name = self.on.partition(":") if isinstance(self.on, str) else ("", "", "")
            if not colon or kind not in _RATED_KINDS:
                raise InvalidDefinition(f'on starts with one of {", ".join(_RATED_KINDS)}, as in "tool:refund"')
            patterns = parse_patterns("on", {VIEWS[kind]: [name]})
            vars(self).update(on=f"{kind}:{patterns[VIEWS[kind]][0]}", _patterns=patterns)

    def __str__(self) -> str:
        return f"the rate of {self.rate}{f' on {self.on}' if self.on else ''} for {_WHOM[self.by]}"


@dataclass(frozen=True)
class Concurrency(Limit):
    """At most so many calls of `invoke` and `stream` at once, across the runs of one process.

        Concurrency(5, by="user")

    A further call waits for its turn, and after `wait` seconds raises `RateLimited`. What a call invokes in turn
    shares that call's place, as does a call from inside a stream's block, so nested calls cannot deadlock. A generator
    that `invoke` returns keeps the place until it ends or is closed, and shares it with its caller and reader.

    `by` is `"tenant"`, `"user"` or, for a limit of the registry, `"app"`, which counts all tenants together.

    Raises `InvalidDefinition` for a value that cannot work.
    """

    calls: int
    _: KW_ONLY
    by: Literal["app", "tenant", "user"] = "tenant"
    wait: float = 60

    def __post_init__(self) -> None:
        _check_by(self.by)
        if type(self.calls) is not int or not 1 <= self.calls <= MAX_COUNT:
            raise InvalidDefinition(f"calls is a whole number from 1 to {MAX_COUNT:,}")
        if type(self.wait) not in (int, float) or not 0 <= self.wait <= MAX_WAIT:
            raise InvalidDefinition(f"wait is a number of seconds from 0 to {MAX_WAIT:,}")
        vars(self)["wait"] = float(self.wait)

    def __str__(self) -> str:
        return f"the limit of {self.calls} at once for {_WHOM[self.by]}"


_WHOM = {"app": "the whole app", "tenant": "each tenant", "user": "each user"}


def window_of(rate: Rate) -> tuple[int, int]:
    """How many calls it admits, and in how many seconds."""
    window: tuple[int, int] = vars(rate)["_window"]
    return window


def patterns_of(rate: Rate) -> Patterns | None:
    """Its `on`, in the form of a `deny` list."""
    patterns: Patterns | None = vars(rate)["_patterns"]
    return patterns


def check_limits(name: str, limits: Iterable[Limit] | None) -> tuple[Limit, ...]:
    """The distinct limits, in order. A lone limit stands for a list of one."""
    if limits is None:
        return ()
    given = tuple(limits) if isinstance(limits, Iterable) else (limits,)
    for limit in given:
        if not isinstance(limit, Limit):
            raise InvalidDefinition(f"{name} is a list of Budget, Rate and Concurrency, not of {type(limit).__name__}")
    return tuple(dict.fromkeys(given))


def check_own_limits(name: str, limits: Iterable[Limit] | None) -> tuple[Limit, ...]:
    """The same for a tenant or a run, which must not share a count with other tenants."""
    checked = check_limits(name, limits)
    if any(limit.by == "app" for limit in checked):
        raise InvalidDefinition('a limit with by="app" counts all tenants, so only the registry can set it')
    return checked


def _check_by(by: object) -> None:
    if not isinstance(by, str) or by not in _WHOM:
        raise InvalidDefinition('by is "tenant", "user" or "app"')


def _parse_rate(text: object) -> tuple[int, int]:
    match = _RATE.fullmatch(text.strip().lower()) if isinstance(text, str) else None
    if match is None:
        raise InvalidDefinition(
            'a rate is written as "10/minute" or "100/15 minutes", in seconds, minutes, hours or days'
        )
    count, seconds = int(match[1]), int(match[2] or 1) * _SECONDS[match[3]]
    if not 1 <= count <= MAX_COUNT or not 1 <= seconds <= LONGEST_PERIOD:
        raise InvalidDefinition(f"a rate admits from 1 to {MAX_COUNT:,} calls, in a period from a second to a year")
    return count, seconds


def _word_rate(count: int, seconds: int) -> str:
    """One spelling for each rate, so that equal rates are equal values."""
    unit = next(unit for unit in reversed(_SECONDS) if seconds % _SECONDS[unit] == 0)
    units = seconds // _SECONDS[unit]
    return f"{count}/{unit}" if units == 1 else f"{count}/{units} {unit}s"
