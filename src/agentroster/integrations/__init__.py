"""Adapters to frameworks, each behind its own extra."""
