"""`Budget`: a limit on what requests to models may cost."""

from __future__ import annotations

from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Literal

from agentroster._values.limits import Limit
from agentroster.errors import InvalidDefinition


@dataclass(frozen=True, kw_only=True)
class Budget(Limit):
    """At most so many dollars, or so many tokens, in each calendar day or month in UTC.

        Budget(usd="50", per="month")
        Budget(tokens=200_000, per="day", by="user")

    Raises `InvalidDefinition` for a value that cannot work.
    """

    usd: Decimal | str | int | None = None
    tokens: int | None = None
    per: Literal["day", "month"]
    by: Literal["tenant", "user"] = "tenant"

    def __post_init__(self) -> None:
        if (self.usd is None) == (self.tokens is None):
            raise InvalidDefinition("a budget has either usd or tokens")
        if self.per not in ("day", "month"):
            raise InvalidDefinition('per is "day" or "month"')
        if self.by not in ("tenant", "user"):
            raise InvalidDefinition('by is "tenant" or "user"')
        if self.tokens is not None and (type(self.tokens) is not int or self.tokens < 0):
            raise InvalidDefinition("tokens is a whole number of at least 0")
        if self.usd is not None:
            vars(self)["usd"] = _dollars(self.usd)


def _dollars(given: object) -> Decimal:
    try:
        amount = Decimal(str(given))
    except InvalidOperation:
        amount = Decimal("NaN")
    if not amount.is_finite() or amount < 0:
        raise InvalidDefinition('usd is an amount of at least 0, such as "50" or "0.25"')
    return amount
