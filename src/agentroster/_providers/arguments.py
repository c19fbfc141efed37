"""Refusing an argument of the wrong type where it is passed, and not where it is first used."""

from __future__ import annotations

from dependency_injector import containers

from agentroster.errors import InvalidDefinition


def check_type(name: str, value: object, expected: type) -> None:
    """The value is never shown, as it may hold a secret."""
    if isinstance(value, containers.Container):
        raise InvalidDefinition(f"{name} must be a {expected.__name__}, not a container. Pass its registry()")
    if not isinstance(value, expected):
        raise InvalidDefinition(f"{name} must be a {expected.__name__}, not {type(value).__name__}")
