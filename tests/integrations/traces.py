"""OpenTelemetry's own SDK, exporting to memory."""

import json

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter


class Traces:
    def __init__(self):
        self.provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(exporter))
        self.finished = exporter.get_finished_spans
        self.span = self.provider.get_tracer("app").start_as_current_span

    def mark(self, name):
        """A span of the app's own, as a database client would make."""
        with self.span(name):
            pass

    def named(self, name):
        return [span for span in self.finished() if span.name == name]

    def one(self, name):
        (span,) = self.named(name)
        return span

    def paths(self):
        """For each span, the names from its root down to it."""
        spans = {span.context.span_id: span for span in self.finished()}

        def path(span):
            return f"{path(spans[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return set(map(path, spans.values()))

    def leaves(self):
        paths = self.paths()
        return {path for path in paths if not any(other.startswith(f"{path} > ") for other in paths)}


def parsed(span, attribute):
    return json.loads(span.attributes[attribute])
