"""Pydantic AI's profile of a model, in the catalog's words. The registry finds these functions by their names."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from pydantic_ai.models import Model, infer_model_profile
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.profiles import DEFAULT_PROFILE

from agentroster._values.profiles import Profile
from agentroster.integrations.pydantic_ai.models import parts_of

# Not the flags for images and documents, which are true for every model whose provider's API takes them.
_CAPABILITIES = {
    "supports_tools": "tool_calling",
    "supports_json_schema_output": "structured_output",
    "supports_thinking": "reasoning",
}


def of_model(model: Model) -> Profile:
    """Any member of a `FallbackModel` may answer, so it has only what all of them have."""
    parts = list(parts_of(model))
    if not any(isinstance(part, FallbackModel) for part in parts):
        return _read(model.profile)
    members = [_read(part.profile) for part in parts if not isinstance(part, FallbackModel | WrapperModel)]
    window = min(member.context_window or 0 for member in members)
    return Profile(frozenset.intersection(*(member.capabilities for member in members)), window or None)


@lru_cache(maxsize=256)
def of_name(provider: str, model_id: str) -> Profile | None:
    """It reads only what Pydantic AI ships, so tenants can share its answers."""
    try:
        profile = infer_model_profile(f"{provider}:{model_id}")
    except ImportError:  # the app does not use this provider through Pydantic AI
        return None
    return None if profile is DEFAULT_PROFILE else _read({**DEFAULT_PROFILE, **profile})


def _read(profile: Mapping[str, Any]) -> Profile:
    capabilities = frozenset(name for flag, name in _CAPABILITIES.items() if profile.get(flag))
    return Profile(capabilities, profile.get("context_window"))
