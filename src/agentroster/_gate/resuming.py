"""Finding the versions that paused work goes on with, before anything is reported under today's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict

from agentroster._names.layers import Definition
from agentroster._scopes.lookup import aprovide, gone
from agentroster._scopes.position import Position
from agentroster._scopes.scope import Scope
from agentroster._values.faults import word_faults
from agentroster._values.ids import ADDITIVE, ComponentId
from agentroster._values.releases import VersionChoice
from agentroster.errors import InvalidDefinition

_CHOICES = TypeAdapter(tuple[VersionChoice, ...])


class PausedOn(NamedTuple):
    """What paused work has saved: the id of the agent or the graph itself, and what `saved_versions` gave."""

    component: str
    released: Iterable[Mapping[str, str]]


class Versions(TypedDict):
    """A `PausedOn` as it is stored."""

    component: str
    released: list[dict[str, str]]


@dataclass(frozen=True)
class Resume:
    """The input that `Pause.resume` makes. It is no dict, so that the JSON of a request can never approve."""

    answers: Mapping[str, Any]
    state: str | None
    versions: Versions | None = None


class Resumes(Protocol):
    """What an agent or a graph has if its source has the option `is_resume`."""

    async def paused_on(self) -> PausedOn | None:
        """The versions to resume on, unless they are the current run's. It must change nothing.

        `invoke` and `stream` ask the present version, and then call the one that paused in its place. So events,
        middleware and the ledger name the version that runs.
        """


async def paused_on(id: ComponentId, definition: Definition, input: Any, scope: Scope) -> PausedOn | None:
    if isinstance(input, Resume) and (saved := input.versions):
        # An app may hand a pause to another agent, which is then the one to run.
        return PausedOn(**saved) if ComponentId(saved["component"]).key == id.key else None
    is_resume = definition.options.get("is_resume")
    if is_resume is None or not is_resume(input):
        return None
    try:
        target: Resumes = await aprovide(Position(scope), definition)
        return await target.paused_on()
    except Exception:  # the call itself will meet the same trouble, where middleware and events see it
        return None


def to_carry(
    position: Position, saved: Iterable[Mapping[str, str]], component: str | None
) -> tuple[VersionChoice, ...]:
    """The choices for a run that resumes. Raises `ComponentNotFound` if `component` is a version that is gone."""
    try:
        versions = _CHOICES.validate_python(tuple(saved))
    except ValidationError as error:
        raise InvalidDefinition(f"these are no saved versions. {word_faults(error.errors(), 'versions')}") from None
    versions = tuple(choice for choice in versions if choice.id.version and choice.id.kind not in ADDITIVE)
    if component is not None and (id := ComponentId(component)).version:
        if (found := position.ask(id).declared) is None:
            raise gone(id, position.untied, "the work that it resumes has paused on it")
        if id not in [choice.id for choice in versions]:
            versions += (VersionChoice(id, "pinned", found.layer.role),)
    return versions
