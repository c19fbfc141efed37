"""A ledger of what each tenant has used, in SQLite or PostgreSQL, on which budgets hold across workers."""

from agentroster._system.extras import needs_extra

with needs_extra("sql"):
    import sqlalchemy  # noqa: F401

from agentroster.integrations.sql.ledger import Ledger

__all__ = ["Ledger"]
