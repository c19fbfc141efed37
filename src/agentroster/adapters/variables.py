"""Setting a context variable for a block."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Generic, TypeVar

T = TypeVar("T")


class setting(Generic[T]):
    """Sets a variable for a block. An agent's turn passes dozens of these, so it is no generator."""

    __slots__ = ("_token", "_value", "_variable")

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *details: object) -> None:
        self._variable.reset(self._token)
