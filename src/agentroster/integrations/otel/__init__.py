"""Runs and spans as OpenTelemetry spans, under the GenAI semantic conventions."""

from agentroster._system.extras import needs_extra

with needs_extra("otel"):
    import opentelemetry.trace  # noqa: F401

from agentroster.integrations.otel.spans import tracing

__all__ = ["tracing"]
