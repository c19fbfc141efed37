"""Limits, for the `limits` of the registry, a tenant or a run. All that are set around a call apply to it."""

from agentroster._values.budgets import Budget
from agentroster._values.limits import Concurrency, Limit, Rate

__all__ = ["Budget", "Concurrency", "Limit", "Rate"]
