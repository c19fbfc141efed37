"""The registry and its views: registration, lookup, runs, `invoke`, validation and snapshots."""
