"""The inspector on this machine, for whoever holds the URL that it prints."""

from __future__ import annotations

import os
import secrets
import socket
from contextlib import suppress

import uvicorn
from fastapi import Request

from agentroster import Registry
from agentroster.errors import InvalidDefinition
from agentroster.events.log import EventLog
from agentroster.web.access import Access
from agentroster.web.app import create_app


def serve(registry: Registry, port: int = 0, *, content: bool = False, log: EventLog | None = None) -> None:
    """Serve on loopback until interrupted. With port 0, a free one is taken.

    Raises `InvalidDefinition` if it cannot listen on the port.
    """
    token = secrets.token_urlsafe(24)

    async def authorize(request: Request) -> Access | None:
        # A header and not a cookie, which a browser would send to every other port of this host too.
        given = request.headers.get("authorization", "").encode()
        return Access.operator() if secrets.compare_digest(given, f"Bearer {token}".encode()) else None

    config = uvicorn.Config(
        create_app(registry, authorize, log=log, content=content), log_level="warning", timeout_graceful_shutdown=5
    )
    with _listen(port) as listener:
        print(f"The inspector is at http://127.0.0.1:{listener.getsockname()[1]}/#token={token}", flush=True)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _listen(port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise InvalidDefinition(f"a port is from 0 to 65535, not {port}")
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        raise InvalidDefinition(f"cannot listen on port {port}: {reason}. Choose another with --port") from None
