"""Serving an ASGI app on a free loopback port, in a thread."""

import socket
import threading
from contextlib import contextmanager

import uvicorn


@contextmanager
def serving(app, port=0):
    """Gives the URL. The socket listens from the start, so a client need not wait for the server."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=0.1))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            thread.join()
