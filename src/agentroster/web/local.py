"""The inspector on this machine, for whoever holds the URL that it prints."""

from __future__ import annotations

import secrets
import socket
from contextlib import suppress

import uvicorn
from fastapi import Request

from agentroster import Registry
from agentroster.events.log import EventLog
from agentroster.web.access import Access
from agentroster.web.app import create_app


def serve(registry: Registry, port: int = 0, *, content: bool = False, log: EventLog | None = None) -> None:
    """Serve on loopback until interrupted. With port 0, a free one is taken."""
    token = secrets.token_urlsafe(24)

    async def authorize(request: Request) -> Access | None:
        # A header and not a cookie, which a browser would send to every other port of this host too.
        given = request.headers.get("authorization", "").encode()
        return Access.operator() if secrets.compare_digest(given, f"Bearer {token}".encode()) else None

    config = uvicorn.Config(
        create_app(registry, authorize, log=log, content=content), log_level="warning", timeout_graceful_shutdown=5
    )
    with socket.create_server(("127.0.0.1", port)) as listener:
        print(f"The inspector is at http://127.0.0.1:{listener.getsockname()[1]}/#token={token}", flush=True)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
