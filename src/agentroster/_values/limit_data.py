"""Limits as JSON, which is the same in a tenant's data and in a `RunConfig`."""

from __future__ import annotations

import dataclasses
from decimal import Decimal
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from agentroster._values.budgets import Budget
from agentroster._values.limits import Concurrency, Limit, Rate, check_own_limits


def _without_point(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


WHOLE = BeforeValidator(_without_point)
"""After `StrictInt` and its bounds, it gives an integer as JSON Schema means it: 5 or 5.0, but not "5" or true."""


class _LimitData(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    stands_for: ClassVar[type[Limit]]

    def limit(self) -> Limit:
        return self.stands_for(**{name: value for name, value in self if name != "kind"})

    @model_validator(mode="after")
    def _check(self) -> Self:
        """Here, so that an error says which limit it is about."""
        check_own_limits("limits", [self.limit()])
        return self


class BudgetData(_LimitData):
    """At most so many dollars, or so many tokens, in each calendar day or month in UTC."""

    stands_for = Budget

    kind: Literal["budget"]
    usd: Any = Field(None, json_schema_extra={"type": ["string", "number", "null"]})
    tokens: Annotated[StrictInt, WHOLE] | None = None
    per: Literal["day", "month"]
    by: Literal["tenant", "user"] = "tenant"


class RateData(_LimitData):
    """At most so many calls in any period of that length, as in "10/minute"."""

    stands_for = Rate

    kind: Literal["rate"]
    rate: str
    on: str | None = None
    by: Literal["tenant", "user"] = "tenant"


class ConcurrencyData(_LimitData):
    """At most so many calls at once, in one process."""

    stands_for = Concurrency

    kind: Literal["concurrency"]
    calls: Annotated[StrictInt, WHOLE]
    by: Literal["tenant", "user"] = "tenant"
    wait: float = Concurrency.wait


LimitData = Annotated[BudgetData | RateData | ConcurrencyData, Field(discriminator="kind")]

_KINDS = {Budget: "budget", Rate: "rate", Concurrency: "concurrency"}


def as_data(limit: Any) -> dict[str, Any]:
    """What `LimitData` reads."""
    kind = next(kind for cls, kind in _KINDS.items() if isinstance(limit, cls))
    fields = dataclasses.asdict(limit).items()
    return {"kind": kind, **{name: str(value) if isinstance(value, Decimal) else value for name, value in fields}}
