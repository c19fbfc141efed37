"""The caller's tools as an MCP server."""

from __future__ import annotations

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
from starlette.types import ASGIApp, Receive, Scope, Send

from agentroster import Registry
from agentroster._values.faults import word_faults
from agentroster._values.frozen import freeze_strings
from agentroster._values.json_schema import SchemaCheck, schema_faults
from agentroster.adapters import (
    OfferedTool,
    call_tool,
    check_type,
    has_tenants,
    offered_tools,
    parse_names,
    request_run,
    scrub,
    unbound,
)
from agentroster.errors import ToolFailed, UnknownTenant
from agentroster.integrations.asgi import Identify, RegistryMiddleware
from agentroster.integrations.mcp.failures import ServerUnavailable
from agentroster.integrations.mcp.results import text_block, to_wire

logger = logging.getLogger("agentroster")

_LOOPBACK = [f"{host}{port}" for host in ("127.0.0.1", "localhost", "[::1]") for port in ("", ":*")]


def create_server(registry: Registry, *, name: str = "agentroster", tools: Iterable[str] | None = None) -> ToolServer:
    """A server for the tools that each caller's scope lists. `tools` narrows them, by ref or `namespace/*`.

    A hidden tool is served only if its ref is in `tools`, and one with an unusable schema is logged and not listed. On
    the wire, `crm/search` is `crm__search`. A client gets:

    - the protocol error `Unknown tool`, alike for a tool that is denied, hidden, another tenant's or not there;
    - an error result that names the fields, for arguments that do not fit;
    - the message of `ToolFailed` or the SDK's `ToolError`, cleared of the scope's secrets. Of any other exception it
      learns only that the tool failed, and the detail is in the `tool.failed` event;
    - a protocol error that says the call may have run, if another server's answer was lost;
    - a string as text, images and files as content blocks, and anything else as JSON text and structured content, which
      is `{"result": x}` unless it is an object. For a result without a JSON form, an error says that the tool ran.
    """
    return ToolServer(registry, name, tools)


class ToolServer:
    """Each request is a root run. Nothing is kept between requests, so there is no session to take over."""

    def __init__(self, registry: Registry, name: str, tools: Iterable[str] | None) -> None:
        check_type("registry", registry, Registry)
        check_type("name", name, str)
        self._registry, self._name = registry, name
        if unbound(registry) is not registry:
            raise TypeError("create_server() takes the registry itself, not a run or registry.root")
        self._tools = None if tools is None else freeze_strings("tools", tools)
        parse_names(self._tools or ())  # a bad name fails where it is written

    async def serve_stdio(self, *, tenant: str | None = None, user: str | None = None, anonymous: bool = False) -> None:
        """Serve one caller until stdin closes. A registry with tenants needs `tenant`, or `anonymous=True`."""
        if tenant is None and has_tenants(self._registry) and not anonymous:
            raise UnknownTenant("serve_stdio() needs a tenant in a registry with tenants, or anonymous=True")
        open_run = partial(request_run, self._registry, tenant, user, anonymous=anonymous)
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

        Both take `:*` for any port, and `hosts` is by default loopback only. Run the app by itself, or as
        `Route("/mcp", app)` in an app that enters the registry.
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
        async def on_list(context: Any, params: Any) -> types.ListToolsResult:
            async with _masked(), open_run():
                offer = await offered_tools(self._registry, self._tools)
                listed = (_listed(name, tool) for name, tool in offer.items())
                return types.ListToolsResult(tools=[tool for tool in listed if tool])

        async def on_call(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
            async with _masked(), open_run():
                if tool := (await offered_tools(self._registry, self._tools)).get(params.name):
                    return await self._call(params.name, tool, params.arguments or {})
            raise MCPError(types.INVALID_PARAMS, f"Unknown tool: {params.name}")

        return Server(self._name, on_list_tools=on_list, on_call_tool=on_call)

    async def _call(self, name: str, tool: OfferedTool, arguments: dict[str, Any]) -> types.CallToolResult:
        try:
            # Not left to `call_tool`, since a signature would take what the listed schema refuses, such as "1" for 1.
            SchemaCheck(name, tool.schema)(arguments)
        except ValidationError as error:
            return _failure(f"Invalid arguments for {name}: {word_faults(error.errors())}")
        try:
            result = await call_tool(self._registry, tool.ref, arguments)
        except (ToolError, ToolFailed) as error:
            return _failure(scrub(self._registry, str(error)))
        except ServerUnavailable:
            logger.error("tool %s raised ServerUnavailable for an MCP client", tool.ref)
            raise _AnswerLost(name) from None
        except Exception as error:
            logger.error("tool %s raised %s for an MCP client", tool.ref, type(error).__name__)
            return _failure(f"The tool {name} failed")
        try:
            return to_wire(result)
        except Exception as error:
            logger.error("the result of tool %s raised %s on its way to an MCP client", tool.ref, type(error).__name__)
            return _failure(f"The tool {name} ran, but its result cannot be sent")


class _AnswerLost(MCPError):
    """The tool is another server's, whose answer did not arrive. An error result would tell a model that it failed."""

    def __init__(self, name: str) -> None:
        super().__init__(types.CONNECTION_CLOSED, f"Connection closed before the tool {name} answered. It may have run")


@asynccontextmanager
async def _masked() -> AsyncIterator[None]:
    """The SDK would log an error's message, and send some to the client."""
    try:
        yield
    except _AnswerLost:
        raise
    except Exception as error:
        logger.error("an MCP request failed with %s", type(error).__name__)
        raise MCPError(types.INTERNAL_ERROR, "Internal server error") from None


def _listed(name: str, tool: OfferedTool) -> types.Tool | None:
    """A client would refuse the whole list for one tool with a bad schema."""
    schema = {"type": "object"} | tool.schema
    faults = schema_faults(schema) if schema["type"] == "object" else ["its type is not object"]
    if faults:
        logger.warning("the tool %s is not offered to MCP clients, for its schema: %s", tool.ref, faults[0])
        return None
    return types.Tool(name=name, description=tool.description, input_schema=schema)


def _failure(message: str) -> types.CallToolResult:
    return types.CallToolResult(content=[text_block(message)], is_error=True)
