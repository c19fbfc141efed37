"""For an adapter whose work pauses: saving the run's versions, and resuming on them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from pydantic import TypeAdapter, ValidationError

from agentroster._app.blocks import RunBlock
from agentroster._registry.registry import Registry
from agentroster._scopes.lookup import gone
from agentroster._scopes.position import locate
from agentroster._values.faults import word_faults
from agentroster._values.ids import ADDITIVE, ComponentId
from agentroster._values.releases import VersionChoice
from agentroster.errors import InvalidDefinition

_CHOICES = TypeAdapter(tuple[VersionChoice, ...])


def saved_versions(registry: Registry) -> list[dict[str, str]]:
    """The versions that releases have chosen for the current run, as plain JSON for `on_versions`.

    Listeners and middleware are left out, so that work which has paused for a week gets today's.
    """
    choices = (choice for choice in registry.config.versions if choice.id.kind not in ADDITIVE)
    return [{"id": str(choice.id), "reason": choice.reason, "layer": choice.layer} for choice in choices]


def on_versions(
    registry: Registry, saved: Iterable[Mapping[str, str]], *, component: str | None = None
) -> RunBlock[Registry]:
    """A child run in which each name of `saved` means its saved version, whatever the releases say by now.

    A version that has been removed or filtered out since raises `ComponentNotFound` when it is used. For `component`,
    the versioned id of what has paused, that is checked at once, and its name means that version too. Raises
    `InvalidDefinition` if `saved` is not what `saved_versions` gave.
    """
    try:
        versions = _CHOICES.validate_python(tuple(saved))
    except ValidationError as error:
        raise InvalidDefinition(f"these are no saved versions. {word_faults(error.errors(), 'versions')}") from None
    versions = tuple(choice for choice in versions if choice.id.version and choice.id.kind not in ADDITIVE)
    if component is not None and (id := ComponentId(component)).version:
        position = locate(registry._app, registry._bound, id)
        if (found := position.ask(id).declared) is None:
            raise gone(id, position.untied, "the work that it resumes has paused on it")
        if id not in [choice.id for choice in versions]:
            versions += (VersionChoice(id, "pinned", found.layer.role),)
    run = registry.run()
    run.carries, run.has_options = versions, True
    return run
