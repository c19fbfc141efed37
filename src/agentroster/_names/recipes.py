"""A recipe: how a component is built, as a function and its arguments."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from agentroster._values.ids import ComponentId

NOTHING: Any = object()
"""Stands for a missing value where `None` is a value."""

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""What a caller adds to a factory's own arguments, as with `create`."""


class Need(NamedTuple):
    """An argument that is a component."""

    question: str


class Given(NamedTuple):
    """An argument that is always the same object."""

    value: Any


class Computed(NamedTuple):
    """A step that runs for each instance. Both functions take the build first, and `aget` is for async builds."""

    get: Callable[..., Any]
    aget: Callable[..., Awaitable[Any]] | None = None


Argument = Need | Given | Computed


class Call(NamedTuple):
    """`target(*args, **kwargs)`. If there is a `finish`, it turns the result into the instance."""

    target: Callable[..., Any]
    args: Sequence[Argument]
    kwargs: Mapping[str, Argument]
    finish: Computed | None = None


class Condition(Protocol):
    """Something that was so when an instance was built, and must still be so for the instance to be served."""

    def holds(self) -> bool: ...

    def lapsed(self) -> bool:
        """Whether it can never hold again."""


class Recipe(Condition, Protocol):
    """It holds while its DI providers have the overrides, and its settings the values, that it was made under."""

    @property
    def target(self) -> Any:
        """The function or class that it calls, if that is known."""

    @property
    def is_async(self) -> bool: ...

    @property
    def reads_config(self) -> bool:
        """Whether it declares that it does."""

    @property
    def is_kept_by_di(self) -> bool:
        """Whether DI caches what it gives, by rules of its own that no inherited lifetime may overrule."""

    @property
    def references(self) -> Sequence[ComponentId]: ...

    def discard(self) -> None:
        """Let it lapse now, and retire what was built with it."""

    def constant(self) -> Any:
        """What it gives, if that can be read without running any code of the app's. Else `NOTHING`."""

    def call(self, added: Arguments | None) -> Call: ...
