"""LangChain's cache of models' answers, kept apart by tenant and user."""

from __future__ import annotations

from typing import Any

from langchain_core.caches import BaseCache

from agentroster.adapters import current_model_call
from agentroster.integrations.langgraph.invocation import SENDING
from agentroster.integrations.langgraph.keys import answer_label


def for_the_caller(use: Any, cache: BaseCache, /, prompt: str, llm_string: str, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a cache's `lookup` and `update`. It marks the model's part of the key, which is matched exactly."""
    request = SENDING.get()
    call = request.call if request else current_model_call()
    if call and (call.config.tenant is not None or call.config.user is not None):
        suffix = f"---{answer_label(call.config.tenant, call.config.user)}"
        llm_string = llm_string.removesuffix(suffix) + suffix  # one of these methods may call another
    return use(cache, prompt, llm_string, *args, **kwargs)
