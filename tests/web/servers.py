"""Real servers on loopback, in a thread of the test's process, and their callers."""

import socket
import threading
from contextlib import contextmanager

import uvicorn

from agentroster.web import Access

CALLERS = {
    "operator": Access.operator(),
    "ann": Access.operator(name="Ann"),
    "reader": Access(tenant="acme", user="u-1"),
    "customer": Access(tenant="acme", user="u-1", can_invoke=True),
    "manager": Access(tenant="acme", user="u-2", can_invoke=True, can_approve=True),
    "admin": Access(tenant="acme", user="boss", can_invoke=True, can_approve=True, all_users=True),
    "acme": Access(tenant="acme", can_invoke=True),
    "globex": Access(tenant="globex", can_invoke=True),
}


def authorize(request):
    return CALLERS.get(request.headers.get("authorization", "").removeprefix("Bearer "))


def as_caller(name):
    return {"authorization": f"Bearer {name}"}


@contextmanager
def serving_at(app, port=0):
    """Gives the URL. Requests wait in the socket's queue until the server has started."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
