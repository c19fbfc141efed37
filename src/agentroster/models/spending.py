"""What a registry tells its ledger and asks of it. `agentroster.integrations.sql` has the ledger itself."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Context, Decimal
from typing import Literal, NamedTuple, Self, get_args

from agentroster._system.loops import Steps

Group = Literal["day", "tenant", "user", "model", "component", "agent", "version", "releases", "run"]
GROUPS: tuple[Group, ...] = get_args(Group)

EXACT = Context(prec=100)
"""Money is added in this context, so that neither the default 28 digits nor an app's own setting rounds it."""


def new_charge_id() -> str:
    """Later ids sort later, so a large ledger's index grows at its end."""
    return f"{time.time_ns() // 1_000_000:012x}{os.urandom(10).hex()}"


@dataclass(frozen=True, kw_only=True)
class Charge:
    """One row of the ledger: a model request, or a cost that a tool has reported."""

    id: str = field(default_factory=new_charge_id)
    time: datetime
    """When it asked to be sent, in UTC. It counts for that day, however long it takes."""
    tenant: str | None
    user: str | None
    run_id: str | None
    root_run_id: str | None
    agent: str | None
    version: str | None
    releases: str | None
    component: str | None
    provider: str | None = None
    model_id: str | None = None
    counts: Mapping[str, int | float] = field(default_factory=dict)
    cost: Decimal | None = None
    charged: Decimal = Decimal(0)
    """What budgets in dollars count: the cost or, where that is unknown, what can be priced of it."""
    estimated: bool = False


class Allowance(NamedTuple):
    """A budget as it applies on one day to one run of a tenant."""

    unit: Literal["usd", "tokens"]
    limit: Decimal
    per: Literal["day", "month"]
    period: str
    """A day, as in `2027-01-31`, or a month, as in `2027-01`."""
    by: Literal["tenant", "user"]
    user: str | None
    """Whose it is, if it is by user."""


class Standing(NamedTuple):
    """How much of an allowance is gone."""

    allowance: Allowance
    spent: Decimal
    held: Decimal

    @property
    def is_spent(self) -> bool:
        return self.spent >= self.allowance.limit

    @property
    def has_room(self) -> bool:
        return EXACT.add(self.spent, self.held) < self.allowance.limit


@dataclass(frozen=True, eq=False)
class Hold:
    """The most that a request can use.

    The ledger keeps a hold alive for as long as this object lives. After that it records `estimate`.
    """

    estimate: Charge
    tokens: int
    usd: Decimal


class Refusal(NamedTuple):
    allowance: Allowance
    is_spent: bool
    """Otherwise, other requests' holds were in the way for as long as it could wait."""


@dataclass(frozen=True, kw_only=True)
class Spend:
    """One line of a usage report. Of the fields from `day` to `run`, those that it is not grouped by are `None`.

    So are those that do not apply, such as the `user` of a run without one, or the `model` of a tool's cost.
    """

    day: date | None = None
    """In UTC."""
    tenant: str | None = None
    user: str | None = None
    model: str | None = None
    """The model that answered, as `provider/model_id`."""
    component: str | None = None
    """The id of the registered model, or of the tool that reported a cost."""
    agent: str | None = None
    """The id of the innermost agent or, outside any, graph, without its version."""
    version: str | None = None
    """That agent's version."""
    releases: str | None = None
    """The versions that releases had chosen for the run, and why, as JSON: `{"agent:support@2": "canary"}`."""
    run: str | None = None
    """The id of the root run."""
    requests: int
    """How many model requests, and costs reported by tools, it sums up."""
    input_tokens: int
    output_tokens: int
    cost: Decimal | None
    """In US dollars, exactly, or `None` if the cost of any request is unknown."""
    known_cost: Decimal
    """The sum of the costs that are known."""
    unpriced: int
    """How many of the requests have an unknown cost."""
    estimated: int
    """How many of the requests have estimated counts, having been cut off or lost with their worker."""


class Query(NamedTuple):
    by: Sequence[Group]
    since: datetime | None
    until: datetime | None
    only: Mapping[Literal["tenant", "user"], str | None]


class LedgerStore(ABC):
    """The operations of a ledger, which only the registry calls. Those that fail raise `LedgerUnavailable`."""

    def __deepcopy__(self, memo: object) -> Self:
        return self  # DI copies literal arguments

    @abstractmethod
    def check_backlog(self, tenant: str | None) -> None:
        """Raise if so many of the tenant's rows are unwritten that it must not cause more."""

    @abstractmethod
    async def take_hold(self, hold: Hold, allowances: Sequence[Allowance]) -> Refusal | None:
        """Take the hold if every allowance has room, waiting for a while if only other holds are in the way."""

    @abstractmethod
    def record(self, charge: Charge, allowances: Sequence[Allowance]) -> Steps[list[Standing]]:
        """Write the row, in place of its hold if it has one. It is on its way even if nobody runs the steps.

        They wait for the write, and give the allowances that are nearly spent, each only once to all workers.
        """

    @abstractmethod
    def release(self, hold: Hold) -> None:
        """Give up the hold of a request that was not sent after all."""

    @abstractmethod
    def standings(self, charge: Charge, allowances: Sequence[Allowance]) -> Steps[list[Standing]]:
        """How the allowances stand for the tenant, user and day of a charge, which is not recorded."""

    @abstractmethod
    def report(self, query: Query) -> Steps[list[Spend]]:
        """Sum up the rows that the query asks for."""

    @abstractmethod
    def closing(self) -> Steps[None]:
        """Write what is unwritten, and close the connections. Any later call opens them again."""
