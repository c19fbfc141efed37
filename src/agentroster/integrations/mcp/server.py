"""The caller's tools as an MCP server."""

from __future__ import annotations

import json
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import Any

from mcp import MCPError, stdio_server, types
from mcp.server import Server
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.types import ASGIApp, Receive, Scope, Send

from agentroster.components.faults import word_faults
from agentroster.components.frozen import freeze_strings
from agentroster.components.json_schema import SchemaCheck
from agentroster.errors import UnknownTenant
from agentroster.integrations.asgi import Identify, RegistryMiddleware
from agentroster.integrations.tools import OfferedTool, offered_tools, parse_names
from agentroster.providers.arguments import check_type
from agentroster.registry.redaction import redaction_for
from agentroster.registry.registry import Registry
from agentroster.scopes.position import whereabouts

logger = logging.getLogger("agentroster")

_LOOPBACK = [f"{host}{port}" for host in ("127.0.0.1", "localhost", "[::1]") for port in ("", ":*")]


def create_server(registry: Registry, *, name: str = "agentroster", tools: Iterable[str] | None = None) -> ToolServer:
    """A server for the tools that each caller's scope lists. `tools` narrows them, by ref or `namespace/*`."""
    return ToolServer(registry, name, tools)


class ToolServer:
    """Each request is a root run. Nothing is kept between requests, so there is no session to take over."""

    def __init__(self, registry: Registry, name: str, tools: Iterable[str] | None) -> None:
        check_type("registry", registry, Registry)
        check_type("name", name, str)
        self._registry, self._name = registry, name
        if registry._bound:
            raise TypeError("create_server() takes the registry itself, not a run or registry.root")
        self._tools = None if tools is None else freeze_strings("tools", tools)
        parse_names(self._tools or ())  # a bad name fails where it is written

    async def serve_stdio(self, *, tenant: str | None = None, user: str | None = None, anonymous: bool = False) -> None:
        """Serve one caller until stdin closes."""
        if tenant is None and self._registry._app.tenants.declared and not anonymous:
            raise UnknownTenant("serve_stdio() needs a tenant in a registry with tenants, or anonymous=True")
        named: dict[str, Any] = {key: who for key, who in (("tenant", tenant), ("user", user)) if who is not None}
        open_run = partial(self._registry.run, parent=None, **named)
        async with self._registry:
            async with open_run():  # an unknown tenant fails now, not at each request
                server = self._server(open_run)
            async with stdio_server() as (read, write):
                await server.run(read, write, server.create_initialization_options())

    def http_app(
        self,
        *,
        tenant: Identify | None = None,
        user: Identify | None = None,
        anonymous: bool = False,
        hosts: Iterable[str] = _LOOPBACK,
        origins: Iterable[str] = (),
    ) -> ASGIApp:
        """An ASGI app. `tenant`, `user` and `anonymous` are those of `RegistryMiddleware`.

        Against DNS rebinding, it answers only to a `Host` in `hosts`, and to no `Origin` but those in `origins`.
        """
        security = TransportSecuritySettings(
            allowed_hosts=list(freeze_strings("hosts", hosts)), allowed_origins=list(freeze_strings("origins", origins))
        )
        server = self._server(nullcontext)

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "websocket":
                await send({"type": "websocket.close", "code": 1008})
            elif scope["type"] == "http":
                # One for each request: its handlers are then tasks of this request, inside its run, and end with it.
                sessions = StreamableHTTPSessionManager(
                    server,
                    stateless=True,
                    json_response=True,
                    json_cancel_on_disconnect=True,
                    security_settings=security,
                )
                async with sessions.run():
                    await sessions.handle_request(scope, receive, send)

        return RegistryMiddleware(app, registry=self._registry, tenant=tenant, user=user, anonymous=anonymous)

    def _server(self, open_run: Callable[[], AbstractAsyncContextManager[Any]]) -> Server[Any]:
        async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
            async with _masked(), open_run():
                offer = await offered_tools(self._registry, self._tools)
                return types.ListToolsResult(
                    tools=[
                        types.Tool(
                            name=name, description=tool.description, input_schema={"type": "object"} | tool.schema
                        )
                        for name, tool in offer.items()
                    ]
                )

        async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
            async with _masked(), open_run():
                if tool := (await offered_tools(self._registry, self._tools)).get(params.name):
                    return await self._call(params.name, tool, params.arguments or {})
            raise MCPError(types.INVALID_PARAMS, f"Unknown tool: {params.name}")

        return Server(self._name, on_list_tools=list_tools, on_call_tool=call_tool)

    async def _call(self, name: str, tool: OfferedTool, arguments: dict[str, Any]) -> types.CallToolResult:
        try:
            # Not left to `invoke`, whose `ValidationError` may as well come from inside the tool, with its data.
            SchemaCheck(name, tool.schema)(arguments)
        except ValidationError as error:
            return _failure(f"Invalid arguments for {name}: {word_faults(error.errors())}")
        try:
            return _result(await self._registry.tools.invoke(tool.ref, arguments))
        except ToolError as error:
            scope = whereabouts(self._registry._app, None)
            return _failure(redaction_for(scope, scope.current_table()).scrub(str(error)))
        except Exception as error:
            logger.error("tool %s raised %s for an MCP client", tool.ref, type(error).__name__)
            return _failure(f"The tool {name} failed")


@asynccontextmanager
async def _masked() -> AsyncIterator[None]:
    """The SDK would log an error's message, and send some to the client."""
    try:
        yield
    except Exception as error:
        logger.error("an MCP request failed with %s", type(error).__name__)
        raise MCPError(types.INTERNAL_ERROR, "Internal server error") from None


def _result(value: Any) -> types.CallToolResult:
    if isinstance(value, str):
        return types.CallToolResult(content=[types.TextContent(text=value)])
    text = to_json(value, inf_nan_mode="null").decode()
    data = json.loads(text)
    structured = data if isinstance(data, dict) else {"result": data}
    return types.CallToolResult(content=[types.TextContent(text=text)], structured_content=structured)


def _failure(message: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=message)], is_error=True)
