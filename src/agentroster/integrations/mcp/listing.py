"""Reading a server's list of tools: every page, and every tool that is usable."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import anyio.lowlevel
from mcp import Client, ClientSession, MCPError, types
from mcp.client import MCPMessage, SendNext
from mcp.types.methods import validate_server_result
from pydantic import ValidationError

from agentroster._values.faults import word_faults
from agentroster._values.json_schema import schema_faults
from agentroster.integrations.mcp.failures import Fault

MAX_PAGES = 1000
MAX_TOOLS = 10_000

_SKIPPED = "agentroster/skipped"
"""The entry in a page's `_meta` by which `skip_bad_tools` tells `read_list` what it took out."""


@dataclass
class Listing:
    tools: dict[str, types.Tool] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    """By name, what is wrong with each tool that is left out."""

    def __len__(self) -> int:
        return len(self.tools) + len(self.skipped)


async def read_list(client: Client) -> Listing:
    """Only a missing cursor ends the list, and an empty one is followed like any other.

    Some servers do mean the end by an empty cursor. They show it by refusing it, or by starting over.
    """
    listing = Listing()
    cursor: str | None = None
    followed: set[str | None] = set()
    for _ in range(MAX_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if cursor == "" and error.code == types.INVALID_PARAMS:
                return listing
            raise
        followed.add(cursor)
        known = len(listing)
        listing.tools |= {tool.name: tool for tool in page.tools}
        listing.skipped |= (page.meta or {}).get(_SKIPPED, {})
        _check_count(len(listing))
        goes_round = len(listing) == known and page.next_cursor in followed
        if page.next_cursor is None or (goes_round and cursor == ""):
            return listing
        if goes_round:
            break
        cursor = page.next_cursor
    raise Fault("its pages do not end")


def _check_count(tools: int) -> None:
    if tools > MAX_TOOLS:
        raise Fault(f"it has more than {MAX_TOOLS} tools")


async def skip_bad_tools(message: MCPMessage[ClientSession], call_next: SendNext) -> dict[str, Any]:
    """The SDK's middleware that sees a page before the SDK does, which would refuse all of it for one bad tool."""
    page = await call_next(message)
    if message.method != "tools/list" or not isinstance(page.get("tools"), list):
        return page
    _check_count(len(page["tools"]))
    kept, skipped = [], {}
    for listed in page["tools"]:
        await anyio.lowlevel.checkpoint()  # one server's long list must not hold up everyone's calls
        tool = dict(listed) if isinstance(listed, dict) else {}
        if isinstance(schema := tool.get("inputSchema"), dict):
            tool["inputSchema"] = {"type": "object"} | schema
        if faults := _protocol_faults(tool, page, message.context):
            tool.pop("outputSchema", None)  # no result is checked against it, so it should cost no tool
            faults = _protocol_faults(tool, page, message.context)
        if faults := faults or schema_faults(tool["inputSchema"]):
            skipped[str(tool.get("name", "(no name)"))] = faults[0]
        else:
            kept.append(tool)
    return page | {"tools": kept, "_meta": {_SKIPPED: skipped}}


def _protocol_faults(tool: dict[str, Any], page: dict[str, Any], session: ClientSession) -> list[str]:
    """What the protocol has against the tool. Faults in the rest of the page are the SDK's to find."""
    try:
        validate_server_result("tools/list", session.protocol_version or "", page | {"tools": [tool]})
    except ValidationError as error:
        faults = [fault | {"loc": fault["loc"][2:]} for fault in error.errors() if fault["loc"][:1] == ("tools",)]
        return [word_faults([fault]) for fault in faults]
    return []
