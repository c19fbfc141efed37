"""A registry with two tenants. As a script, it serves one of them over stdio."""

import sys

import anyio
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import TypeAdapter

from agentroster import Registry, Tenant
from agentroster.integrations.mcp import ToolFailed, create_server


def build():
    registry = Registry(
        tenants={
            "acme": Tenant(credentials={"key": "acme-key-123"}, tools={"audit": lambda: "audited"}),
            "globex": Tenant(credentials={"key": "globex-key-456"}, deny={"tools": ["refund"]}),
        }
    )

    @registry.tools.register("crm/whoami")
    async def whoami():
        await anyio.lowlevel.checkpoint()
        return {"tenant": registry.config.tenant, "user": registry.config.user}

    @registry.tools.register
    def refund(cents: int) -> int:
        """Pay back."""
        return cents

    @registry.tools.register
    def fail(how: str):
        key = registry.credentials.get("key")
        if how == "openly":
            raise ToolError(f"{key} is over quota")
        if how == "relaying":
            raise ToolFailed(f"{key} has no such invoice")
        if how == "garbling":
            raise ToolError("no file named \udcff.txt")
        if how == "validating":
            TypeAdapter(int).validate_python(key)
        if how == "returning":
            return object()
        raise RuntimeError(f"the database refused {key}")

    registry.tools.register("internal", lambda: "ran", hidden=True)
    return registry


if __name__ == "__main__":
    anyio.run(lambda: create_server(build()).serve_stdio(tenant=sys.argv[1]))
