"""LangChain's `create_agent` with the current tenant's model, tools and checkpoints."""

from agentroster._system.extras import needs_extra

with needs_extra("langchain"):
    import langchain.agents  # noqa: F401

from agentroster.integrations.langchain.agents import ScopedAgent, scoped_agent
from agentroster.integrations.langchain.middleware import ScopedMiddleware

__all__ = ["ScopedAgent", "ScopedMiddleware", "scoped_agent"]
