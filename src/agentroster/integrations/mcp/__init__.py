"""MCP servers' tools as components, and the current scope's tools as an MCP server."""

from agentroster._system.extras import needs_extra

with needs_extra("mcp"):
    import mcp  # noqa: F401

from agentroster.errors import ToolFailed
from agentroster.integrations.mcp.components import add_tools
from agentroster.integrations.mcp.failures import ServerUnavailable
from agentroster.integrations.mcp.idle import limit_idle
from agentroster.integrations.mcp.manifests import manifest_tools
from agentroster.integrations.mcp.processes import limit_processes
from agentroster.integrations.mcp.server import ToolServer, create_server
from agentroster.integrations.mcp.sessions import Session
from agentroster.integrations.mcp.transports import http, stdio

__all__ = [
    "ServerUnavailable",
    "Session",
    "ToolFailed",
    "ToolServer",
    "add_tools",
    "create_server",
    "http",
    "limit_idle",
    "limit_processes",
    "manifest_tools",
    "stdio",
]
