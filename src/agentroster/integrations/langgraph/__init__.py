"""LangGraph graphs that follow the current tenant and report into its event tree."""

from agentroster._system.extras import needs_extra

with needs_extra("langgraph"):
    import langgraph.pregel  # noqa: F401

from agentroster.integrations.langgraph.choosing import ScopedModel
from agentroster.integrations.langgraph.config import from_runnable_config, to_runnable_config
from agentroster.integrations.langgraph.graph import ScopedGraph, adapt
from agentroster.integrations.langgraph.hooks import install
from agentroster.integrations.langgraph.tools import ScopedToolNode, scoped_tools

install()

__all__ = [
    "ScopedGraph",
    "ScopedModel",
    "ScopedToolNode",
    "adapt",
    "from_runnable_config",
    "scoped_tools",
    "to_runnable_config",
]
