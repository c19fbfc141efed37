"""A root run for each request of a FastAPI, Starlette or other ASGI app."""

try:
    import starlette  # noqa: F401
except ImportError as error:
    raise ImportError('RegistryMiddleware needs Starlette: install "agentroster[asgi]"') from error

from agentroster.integrations.asgi.middleware import Identify, RegistryMiddleware
from agentroster.integrations.outcomes import Cancelled, RequestFailed

__all__ = ["Cancelled", "Identify", "RegistryMiddleware", "RequestFailed"]
