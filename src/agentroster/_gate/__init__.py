"""The one gate for every call: limits, middleware, spans, streams and metering."""
