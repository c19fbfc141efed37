"""The SDK's servers as the client's tests need them: as children, over HTTP, and behind a gateway."""

import functools
import json
import os
import sys
from pathlib import Path

import anyio

from agentroster.integrations.mcp import stdio
from tests.integrations import mcp_server

SCRIPT = str(Path(mcp_server.__file__))
TINY = str(Path(__file__).with_name("mcp_tiny.py"))


def child(**env):
    return stdio(sys.executable, SCRIPT, env=env)


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def until(condition):
    """For what happens in another thread or process, which has no event to wait on."""
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.01)


def app_of(make_server, **options):
    """Built on first use, since the SDK's app belongs to the event loop that it is made in."""
    app = functools.cache(lambda: make_server().streamable_http_app(**options))

    async def serve(scope, receive, send):
        await app()(scope, receive, send)

    return serve


def web(*args, sse=False, **options):
    return app_of(lambda: mcp_server.build(*args, **options), json_response=not sse)


async def reply(send, status, body=b"", kind="text/plain"):
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", kind.encode())]})
    await send({"type": "http.response.body", "body": body})


class Gateway:
    """Passes requests to `app`, or to `rules[method](message, headers, forward, send)` if there is one.

    With `older`, it refuses the newest protocol, so that the server keeps sessions.
    """

    def __init__(self, app, *, older=False):
        self.app, self.rules, self.seen = app, {}, []
        if older:
            self.rules["server/discover"] = lambda message, headers, forward, send: reply(send, 400)

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        parts = [await receive()]
        while parts[-1].get("more_body"):
            parts.append(await receive())
        message = json.loads(b"".join(part.get("body", b"") for part in parts) or "{}")
        method = message.get("method", scope["method"])
        self.seen.append(method)

        async def replay():
            return parts.pop(0) if parts else await receive()

        async def forward(to=send):
            await self.app(scope, replay, to)

        if rule := self.rules.get(method):
            return await rule(message, dict(scope["headers"]), forward, send)
        return await forward()


def answer(result_for):
    """A gateway's rule that answers in the server's place, with what the SDK's own server would never send."""

    async def rule(message, headers, forward, send):
        body = {"jsonrpc": "2.0", "id": message["id"], **result_for(message.get("params") or {})}
        await reply(send, 200, json.dumps(body).encode(), "application/json")

    return rule
