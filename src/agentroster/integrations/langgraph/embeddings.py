"""A request for embeddings on its way through the gate.

Each `gated_*` function stands in for one of LangChain's methods, which it is given as `embed`. Outside an adapted graph
it only calls that.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

from langchain_core.embeddings import Embeddings

from agentroster.adapters import ModelCall
from agentroster.adapters.variables import setting
from agentroster.integrations.langgraph.blocking import inside
from agentroster.integrations.langgraph.invocation import Invocation, current_invocation
from agentroster.integrations.langgraph.models import embedder_names

_EMBEDDING: ContextVar[Embeddings | None] = ContextVar("agentroster.langgraph.embedding", default=None)
"""The model whose request has passed the gate. One of its methods may call another."""


def gated_embed(embed: Any, model: Embeddings, /, *args: Any, **kwargs: Any) -> Any:
    if (invocation := _gating(model)) is None:
        return embed(model, *args, **kwargs)
    call = _call(invocation, model, [*args, *kwargs.values()])
    with inside(call, invocation), call.current(), setting(_EMBEDDING, model), _counting(call, model):
        call.report(response=(vectors := embed(model, *args, **kwargs)))
    return vectors


async def gated_aembed(embed: Any, model: Embeddings, /, *args: Any, **kwargs: Any) -> Any:
    if (invocation := _gating(model)) is None:
        return await embed(model, *args, **kwargs)
    call = _call(invocation, model, [*args, *kwargs.values()])
    async with call:
        with setting(_EMBEDDING, model), _counting(call, model):
            call.report(response=(vectors := await embed(model, *args, **kwargs)))
    return vectors


def _gating(model: Embeddings) -> Invocation | None:
    """The invocation whose gate this request has to pass, if any."""
    if _EMBEDDING.get() is model or (invocation := current_invocation()) is None:
        return None
    if any(isinstance(part, Embeddings) for part in vars(model).values()):  # a cache, say: the model inside sends
        invocation.gate.check_parts([model])
        return None
    return invocation


def _call(invocation: Invocation, model: Embeddings, texts: list[Any]) -> ModelCall:
    choice = invocation.gate.identify(model, *embedder_names(model))
    return invocation.gate.request(choice, {"model": model, "texts": texts[0]}, prompt=texts[0], max_output_tokens=0)


def _counting(call: ModelCall, model: Embeddings) -> AbstractContextManager[None]:
    """LangChain drops the provider's counts. OpenAI's are read from its client, and those of others are estimated."""
    if not any(cls.__module__.startswith("langchain_openai.") for cls in type(model).__mro__):
        return nullcontext()
    from agentroster.integrations.openai import reporting_to  # it needs the client, which such a model brings

    return reporting_to(call)
