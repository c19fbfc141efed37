"""The versions that a graph ran on, as its checkpoints have them in their metadata. That is a stored format."""

from __future__ import annotations

from typing import Any

from langgraph.checkpoint.base import CheckpointMetadata
from langgraph.types import Command

from agentroster.adapters import Resume, Versions

_KEY = "agentroster_versions_v1"


def are_in_force(saved: Versions, now: Versions | None) -> bool:
    """Names that have been released since do not count, as nothing was saved for them."""
    if now is None or now["component"] != saved["component"]:
        return False
    return all(choice in now["released"] for choice in saved["released"])


def versions_in(metadata: CheckpointMetadata) -> Versions | None:
    found: Versions | None = dict[str, Any](metadata).get(_KEY)
    return found


def with_versions(metadata: CheckpointMetadata, versions: Versions | None) -> Any:
    """LangGraph may hand on the metadata of an earlier checkpoint, whose versions are then replaced."""
    others = {key: value for key, value in metadata.items() if key != _KEY}
    return {**others, _KEY: versions} if versions else others


def is_resume(input: Any) -> bool:
    """Whether the input goes on with the thread's unfinished work. Any other starts new work."""
    if isinstance(input, Command):
        return input.resume is not None or not input.goto
    return input is None or isinstance(input, Resume)
