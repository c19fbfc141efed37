"""`Budget`: a limit on what requests to models may cost."""

from __future__ import annotations

from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Literal

from agentroster._values.limits import Limit
from agentroster.errors import InvalidDefinition

_MOST = 10**12
_MOST_DECIMALS = 60


@dataclass(frozen=True, kw_only=True)
class Budget(Limit):
    """At most so many dollars, or so many tokens, in each calendar day or month in UTC.

        Budget(usd="50", per="month")
        Budget(tokens=200_000, per="day", by="user")

    It needs the registry to have a `ledger`, and holds across all workers that share it. It counts all that the
    tenant, or the user, has spent in the period, also before the budget was set. On the registry, it is for each
    tenant. `tokens` are those of input and output together.

    A request to a model is admitted while what is spent, and what is held for requests under way, is less than the
    budget. So the budget is passed by at most one request. If only holds are in its way, a request waits for the
    ledger's `max_wait`. A refused one raises `BudgetExceeded`. If the ledger is missing or down, or a budget in dollars
    meets a model without a price, it raises `LimitUnavailable`. The event `budget.nearly_spent` warns at 80%, once in a
    period among all workers.

    A request holds its worst case, at the model's highest rates, and is never altered:

    - For input, a token for each byte of the prompt and 1,000 more. With a file or a link, the context window.
    - For output, its own cap, else the catalog's `max_output_tokens`, else the context window, else a million tokens.
      So set a cap, such as `max_tokens`, or few requests fit in a budget at once.

    What a request does not show is counted when it ends, but is not held: searches and other tools that the provider
    runs, history that the provider keeps, a dearer model that answers in its place, and more than one answer to a
    prompt. Nor are the costs that tools report. A retry inside the provider's own client is not seen at all.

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
        if self.tokens is not None and (type(self.tokens) is not int or not 0 <= self.tokens <= _MOST):
            raise InvalidDefinition("tokens is a whole number from 0 to a trillion")
        if self.usd is not None:
            vars(self)["usd"] = dollars(self.usd)

    def __str__(self) -> str:
        amount = f"{self.tokens:,} tokens" if self.usd is None else f"${self.usd:,f}"
        return f"the budget of {amount} a {self.per} for each {self.by}"


def dollars(given: object) -> Decimal:
    """A float is read as it prints, so 0.1 is a tenth."""
    try:
        amount = Decimal(str(given))
    except (InvalidOperation, ValueError):
        amount = Decimal("NaN")
    if not is_an_amount(amount):
        raise InvalidDefinition('usd is an amount from 0 to a trillion, such as "50" or "0.25"')
    return amount


def is_an_amount(usd: Decimal) -> bool:
    """Whether it is a sum of money that can be stored and added exactly."""
    return usd.is_finite() and 0 <= usd <= _MOST and int(usd.as_tuple().exponent) >= -_MOST_DECIMALS
