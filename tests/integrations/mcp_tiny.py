"""A stdio server that starts at once and does one thing at a time, for tests with many children or short timeouts."""

import json
import os
import select
import sys

names = ["pid", "wedge", "grow"]


def say(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(name):
    if name == "wedge":  # until stdin is closed, whatever arrives on it
        hang_up = select.poll()
        hang_up.register(sys.stdin, select.POLLHUP)
        hang_up.poll()
        sys.exit()
    if name == "grow":
        names.append("grown")
        say(method="notifications/tools/list_changed")
    return {"content": [{"type": "text", "text": str(os.getpid())}]}


for line in sys.stdin:
    match json.loads(line):
        case {"id": id, "method": "initialize"}:
            about = {"name": "tiny", "version": "1"}
            say(id=id, result={"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about})
        case {"id": id, "method": "tools/list"}:
            say(id=id, result={"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names]})
        case {"id": id, "method": "tools/call", "params": {"name": name}}:
            say(id=id, result=call(name))
        case {"id": id}:
            say(id=id, error={"code": -32601, "message": "Method not found"})
