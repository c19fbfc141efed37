"""LangChain's `create_agent` with the current tenant's model, tools and checkpoints."""

try:
    import langchain.agents  # noqa: F401
except ImportError as error:
    raise ImportError('the LangChain adapter needs LangChain: install "agentroster[langchain]"') from error

from agentroster.integrations.langchain.agents import ScopedAgent, scoped_agent
from agentroster.integrations.langchain.middleware import ScopedMiddleware

__all__ = ["ScopedAgent", "ScopedMiddleware", "scoped_agent"]
