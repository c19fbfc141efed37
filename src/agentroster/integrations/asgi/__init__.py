"""A root run for each request of a FastAPI, Starlette or other ASGI app."""

from agentroster._system.extras import needs_extra

with needs_extra("asgi"):
    import starlette  # noqa: F401

from agentroster.integrations.asgi.middleware import Identify, RegistryMiddleware
from agentroster.integrations.outcomes import Cancelled, RequestFailed

__all__ = ["Cancelled", "Identify", "RegistryMiddleware", "RequestFailed"]
