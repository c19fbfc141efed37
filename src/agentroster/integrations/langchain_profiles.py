"""LangChain's profile of a model, in the catalog's words. The registry finds these functions by their names.

They need only a provider's package, so they are apart from the adapters, which need LangGraph.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from functools import cache
from typing import Any

from langchain_core.runnables import RunnableBinding

from agentroster._values.profiles import Profile

_CAPABILITIES = {
    "tool_calling": "tool_calling",
    "tool_choice": "tool_choice",
    "structured_output": "structured_output",
    "reasoning_output": "reasoning",
    "image_inputs": "vision",
    "pdf_inputs": "pdf_input",
    "audio_inputs": "audio_input",
    "video_inputs": "video_input",
    "audio_outputs": "audio_output",
}
_PACKAGES = {
    "anthropic": "langchain_anthropic",
    "aws": "langchain_aws",
    "azure": "langchain_openai",
    "deepseek": "langchain_deepseek",
    "fireworks": "langchain_fireworks",
    "google": "langchain_google_genai",
    "groq": "langchain_groq",
    "mistral": "langchain_mistralai",
    "openai": "langchain_openai",
    "x-ai": "langchain_xai",
}
"""By the catalog's name for a provider. It is a fixed list, so that no name from a tenant's data is ever imported."""


def of_model(model: Any) -> Profile | None:
    return _read(getattr(model.bound if isinstance(model, RunnableBinding) else model, "profile", None))


def of_name(provider: str, model_id: str) -> Profile | None:
    return _read(_profiles_in(_PACKAGES[provider]).get(model_id)) if provider in _PACKAGES else None


@cache
def _profiles_in(package: str) -> Mapping[str, Mapping[str, Any]]:
    """By model, from the private module in which each provider's package keeps them. None if it is not installed."""
    try:
        return getattr(importlib.import_module(f"{package}.data._profiles"), "_PROFILES", {})
    except ImportError:
        return {}


def _read(profile: Mapping[str, Any] | None) -> Profile | None:
    if not profile:
        return None
    capabilities = frozenset(name for flag, name in _CAPABILITIES.items() if profile.get(flag))
    return Profile(capabilities, profile.get("max_input_tokens"))
