"""Runs and spans as OpenTelemetry spans, under the GenAI semantic conventions."""

try:
    import opentelemetry.trace  # noqa: F401
except ImportError as error:
    raise ImportError('This adapter needs OpenTelemetry: install "agentroster[otel]"') from error

from agentroster.integrations.otel.spans import tracing

__all__ = ["tracing"]
