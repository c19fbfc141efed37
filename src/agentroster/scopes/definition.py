"""A definition: one registration of a component in one scope."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from agentroster.components.descriptors import Lifetime
from agentroster.components.frozen import EMPTY
from agentroster.components.ids import ComponentId

if TYPE_CHECKING:
    from agentroster.scopes.build import Build
    from agentroster.scopes.scope import Scope

NOTHING: Any = object()


class Condition(Protocol):
    """Something outside the layers that an instance was built on."""

    @property
    def overridings(self) -> Sequence[tuple[Any, Any]] | None:
        """DI providers with their `last_overriding`, if it holds for just as long as they all keep those."""

    def holds(self) -> bool: ...

    def lapsed(self) -> bool:
        """Whether it can never hold again."""


class Given(NamedTuple):
    """An argument that is no component."""

    get: Callable[[Build], Any]
    is_new: bool
    """Whether each call may make something."""


class Recipe(Condition, Protocol):
    """How to build a component, for as long as the DI providers it uses keep their overrides."""

    @property
    def target(self) -> Any:
        """The function or class that it calls, if that is known."""

    @property
    def is_async(self) -> bool: ...

    @property
    def reads_config(self) -> bool:
        """Whether it declares that it does."""

    @property
    def references(self) -> Sequence[ComponentId]: ...

    def constant(self) -> Any:
        """What it gives, if that can be read without running any code of the app's. Else `NOTHING`."""

    def make(self, build: Build, call: Arguments | None) -> Any: ...

    def as_call(self) -> tuple[Callable[..., Any], Mapping[int | str, str | Given]] | None:
        """A sync function and its arguments, by position and then by name: where a string is a reference.

        `None` if the recipe takes components in any other way.
        """

    async def amake(self, build: Build, call: Arguments | None) -> Any: ...


Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Definition:
    """A plain object (`value`), something to build (`compile`), or, with neither, a `Required()`.

    Definitions compare by identity, which is what "the same definition" means in the sharing rule.
    """

    __slots__ = (
        "__weakref__",
        "_memo",
        "_recipe",
        "awaits",
        "compile",
        "id",
        "lifetime",
        "options",
        "retired",
        "scope",
        "turn",
        "value",
    )

    def __init__(
        self,
        id: ComponentId,
        scope: Scope,
        *,
        value: Any = NOTHING,
        compile: Callable[[], Recipe] | None = None,
        options: Mapping[str, Any] = EMPTY,
    ) -> None:
        self.id = id
        self.scope = scope
        self.value = value
        self.compile = compile
        self.options = options
        self.lifetime: Lifetime = options.get("lifetime", "call")
        self.retired = False
        self.awaits = False  # whether a build of it has ever had something of its own to wait for
        self.turn = 0  # counts changes to its cached instances, so that a search needs no lock
        self._memo: dict[str, Any] | None = None
        self._recipe: Recipe | None = None

    @property
    def memo(self) -> dict[str, Any]:
        """For what the registry derives from it. Most of a tenant's definitions never need one."""
        if self._memo is None:
            self._memo = {}
        return self._memo

    @property
    def required(self) -> bool:
        return self.compile is None and self.value is NOTHING

    def recipe(self) -> Recipe:
        recipe = self._recipe
        if recipe is None or not recipe.holds():
            assert self.compile is not None
            recipe = self._recipe = self.compile()
        return recipe

    def dependencies(self) -> tuple[ComponentId, ...]:
        references = self.recipe().references if self.compile else ()
        return tuple(dict.fromkeys((*references, *self.options.get("dependencies", ()))))
