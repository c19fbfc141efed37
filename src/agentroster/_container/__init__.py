"""The registry as part of a declarative container."""
