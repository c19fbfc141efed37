"""Layers, lookup, the sharing rule, teardown and tenants."""
