"""The `agentroster` command."""
