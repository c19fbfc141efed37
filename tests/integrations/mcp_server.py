"""A real MCP server: two tools a page. As a script it serves stdio, or HTTP on the socket that it is given."""

import json
import os
import signal
import socket
import sys

import anyio
from mcp import MCPError, stdio_server, types
from mcp.server import Server

ADD = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
NAMES = ["add", "whoami", "search", "die", "fail", "reject", "environment", "picture", "hang"]


def build(names=NAMES, *, calls=None, endless=False):
    def token_of(context):
        if context.request is None:
            return os.environ.get("TOKEN", "")
        return context.request.headers.get("authorization", "").removeprefix("Bearer ")

    async def list_tools(context, params):
        start = int(params.cursor) if params and params.cursor else 0
        offered = [*names, "audit"] if token_of(context).startswith("acme") else names
        tools = [
            types.Tool(
                name=name, description=f"Does {name}.", input_schema=ADD if name == "add" else {"type": "object"}
            )
            for name in offered[start : start + 2]
        ]
        cursor = "2" if endless else str(start + 2) if start + 2 < len(offered) else None
        return types.ListToolsResult(tools=tools, next_cursor=cursor)

    async def call_tool(context, params):
        token, arguments = token_of(context), params.arguments or {}
        if calls is not None:
            calls.append((params.name, token))
        data, text = None, params.name
        match params.name:
            case "add":
                data = {"result": arguments["a"] + arguments["b"]}
            case "whoami":
                data = {"token": token, "pid": os.getpid()}
            case "environment":
                data = dict(os.environ)
            case "search":
                text = f"found by {token}"
            case "die":
                with open(arguments["log"], "a") as log:
                    log.write("called\n")
                os.kill(os.getpid(), signal.SIGKILL)
            case "large":
                text = "x" * arguments["size"]
            case "hang":
                await anyio.sleep_forever()
            case "reject":
                raise MCPError(types.INVALID_PARAMS, f"{token} has expired")
            case "picture":
                return types.CallToolResult(content=[types.ImageContent(data="AAAA", mime_type="image/png")])
            case "fail":
                return types.CallToolResult(content=[types.TextContent(text=f"{token} is over quota")], is_error=True)
        return types.CallToolResult(content=[types.TextContent(text=text)], structured_content=data)

    return Server("test", on_list_tools=list_tools, on_call_tool=call_tool)


async def main():
    server = build(json.loads(os.environ.get("NAMES", "null")) or NAMES)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    if sys.argv[1:]:
        import uvicorn

        config = uvicorn.Config(build().streamable_http_app(), log_config=None, ws="none")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        anyio.run(main)
