"""Which registered model a LangChain model is."""

from __future__ import annotations

from typing import Any

from langchain_core.embeddings import Embeddings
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
_NAME_FIELDS = ("model", "model_name", "model_id")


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


def embedder_names(model: Embeddings) -> tuple[str | None, str | None]:
    """The provider and the model's name. LangChain has no method for them, so they are read from its conventions."""
    name = next((found for field in _NAME_FIELDS if isinstance(found := getattr(model, field, None), str)), None)
    for cls in type(model).__mro__:
        package = cls.__module__.partition(".")[0]
        if package.startswith("langchain_") and package != "langchain_core":
            provider = "azure" if cls.__name__.startswith("Azure") else package.removeprefix("langchain_")
            return _PROVIDERS.get(provider, provider), name
    return None, name
