"""What a model's own framework knows of it, for a model that neither its registration nor the catalog describes."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from agentroster._values.injected import lineage

# By name, so that a profile can be read without importing its adapter first. LangChain's come first, since they are
# written for each model, where Pydantic AI's start from defaults.
_READERS = {
    ("langchain_core", "Runnable"): "agentroster.integrations.langchain_profiles",
    ("pydantic_ai", "Model"): "agentroster.integrations.pydantic_ai.profiles",
}


class Profile(NamedTuple):
    capabilities: frozenset[str] = frozenset()
    """In the catalog's words."""
    context_window: int | None = None


def profile_of(model: Any, provider: str | None, model_id: str | None) -> Profile:
    """It builds nothing. `model` is the registered object, a name such as `"openai:gpt-5"`, or `None` for a factory.

    An object is asked itself. Anything else is looked up by `provider` and `model_id`, in the frameworks that the app
    has imported.
    """
    for base in lineage(type(model)):
        if base in _READERS:
            return _function(_READERS[base], "of_model")(model) or Profile()
    if isinstance(model, str) and not (provider and model_id):
        provider, _, model_id = model.partition(":")
    if provider and model_id:
        for (package, _), reader in _READERS.items():
            if package in sys.modules and (profile := _function(reader, "of_name")(provider, model_id)):
                return profile
    return Profile()


def _function(reader: str, name: str) -> Callable[..., Profile | None]:
    function: Callable[..., Profile | None] = pkgutil.resolve_name(f"{reader}:{name}")
    return function
