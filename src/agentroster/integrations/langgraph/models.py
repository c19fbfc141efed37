"""Which registered model a LangChain model is, and what is read from its class."""

from __future__ import annotations

from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.embeddings import Embeddings
from langchain_core.language_models import BaseLanguageModel

from agentroster.adapters import ModelChoice
from agentroster.integrations.langgraph.invocation import Invocation, in_invocation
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

_SIGNATURES: WeakKeyDictionary[FunctionType, Any] = WeakKeyDictionary()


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


def signature_once(read: Any, method: Any) -> Any:
    """Stands in for a chat model's reading of its method's parameters, which are the same for all of its class."""
    function = getattr(method, "__func__", None)
    if type(function) is not FunctionType or not in_invocation():
        return read(method)
    if function not in _SIGNATURES:
        _SIGNATURES[function] = read(method)
    return _SIGNATURES[function]
