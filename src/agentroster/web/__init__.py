"""The HTTP API and the inspector."""

from agentroster._system.extras import needs_extra

with needs_extra("web"):
    import cryptography  # noqa: F401
    import fastapi  # noqa: F401
    import sse_starlette  # noqa: F401
    import uvicorn  # noqa: F401

from agentroster.web.access import Access
from agentroster.web.app import create_app

__all__ = ["Access", "create_app"]
