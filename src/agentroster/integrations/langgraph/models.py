"""Which registered model a LangChain model is."""

from __future__ import annotations

from typing import Any

from langchain_core.language_models import BaseLanguageModel

from agentroster.adapters import ModelChoice
from agentroster.integrations.langgraph.invocation import Invocation
from agentroster.integrations.langgraph.private import model_params

# Where LangChain's name for a provider is not the catalog's.
_PROVIDERS = {
    "amazon_bedrock": "aws",
    "google_genai": "google",
    "google_vertexai": "google",
    "mistralai": "mistral",
    "xai": "x-ai",
}


def identify(
    invocation: Invocation, model: BaseLanguageModel[Any], provider: str | None, name: str | None, *, is_renamed: bool
) -> ModelChoice:
    """Which model is about to be asked. It raises `NoModelAvailable` for one that the scope may not use."""
    provider = _PROVIDERS.get(provider or "", provider)
    if is_renamed and name != model_params(model, {})[1]:  # `bind(model=...)` asks for another than the registered one
        invocation.gate.check_parts([model])
        return invocation.gate.identify(None, provider, name)
    if choice := invocation.recall(model):
        return choice.or_else(provider, name)
    return invocation.gate.identify(model, provider, name)
