"""A root run for each request of a Flask, Django or other WSGI app."""

from agentroster.integrations.outcomes import Cancelled, RequestFailed
from agentroster.integrations.wsgi.middleware import Identify, RegistryMiddleware, note_exception

__all__ = ["Cancelled", "Identify", "RegistryMiddleware", "RequestFailed", "note_exception"]
