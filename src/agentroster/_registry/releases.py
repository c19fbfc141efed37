"""For an adapter whose work pauses: saving the run's versions, and resuming on them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from agentroster._app.blocks import RunBlock
from agentroster._gate.resuming import to_carry
from agentroster._registry.registry import Registry
from agentroster._scopes.position import locate
from agentroster._values.ids import ADDITIVE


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
    versions = to_carry(locate(registry._app, registry._bound, component), saved, component)
    run = registry.run()
    run.paused_versions, run.has_options = versions, True
    return run
