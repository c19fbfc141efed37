"""Offline stand-ins for language models. They follow rules, call no provider, and have made-up prices."""

import re
from decimal import Decimal
from typing import NamedTuple

from agentroster import CatalogEntry, Prices

PROVIDER = "offline-stand-in"

CATALOG = [
    CatalogEntry(
        provider=PROVIDER, model_id="large", context_window=100_000, prices=Prices(input=Decimal(3), output=Decimal(15))
    ),
    CatalogEntry(
        provider=PROVIDER,
        model_id="small",
        context_window=16_000,
        prices=Prices(input=Decimal("0.2"), output=Decimal("0.8")),
    ),
]

_WANTS_REFUND = re.compile(r"refund|money back", re.IGNORECASE)
_DECLINES = re.compile(r"\b(?:no|not|never|without|don.?t)\b[^.,;!?]{0,30}(?:refund|money back)", re.IGNORECASE)


class Completion(NamedTuple):
    text: str
    input_tokens: int = 0
    output_tokens: int = 0


class StandInModel:
    async def ainvoke(self, ticket: str) -> Completion:
        """Says what a ticket asks for: `refund` or `status`. It counts each word as a token."""
        wants_refund = _WANTS_REFUND.search(ticket) and not _DECLINES.search(ticket)
        return Completion("refund" if wants_refund else "status", len(ticket.split()), 1)
