"""The HTTP API and the inspector."""

try:
    import fastapi  # noqa: F401
    import sse_starlette  # noqa: F401
    import uvicorn  # noqa: F401
except ImportError as error:
    raise ImportError('The HTTP API needs FastAPI, sse-starlette and uvicorn: install "agentroster[web]"') from error

from agentroster.web.access import Access
from agentroster.web.app import create_app

__all__ = ["Access", "create_app"]
