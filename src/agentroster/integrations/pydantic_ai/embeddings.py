"""Gating the requests for embeddings that code inside a gated agent sends. Outside one the wrapper changes nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pydantic_ai.embeddings import EmbeddingModel, EmbeddingResult, WrapperEmbeddingModel

from agentroster.adapters import calling_gate, current_model_call
from agentroster.integrations.pydantic_ai.direct import for_each_subclass
from agentroster.integrations.pydantic_ai.requests import counts_of


def gate_embeddings() -> None:
    for_each_subclass(EmbeddingModel, _gate_class)


def _gate_class(cls: Any) -> None:
    if "embed" in vars(cls):
        cls.embed = _gated(cls.embed)


def _gated(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    async def embed(model: EmbeddingModel, inputs: Any, **options: Any) -> Any:
        gate, outer = calling_gate(), current_model_call()
        if gate is None or (outer and outer.choice.model is model):  # as when it calls its base class's method
            return await original(model, inputs, **options)
        if isinstance(model, WrapperEmbeddingModel):  # it is the model inside that sends
            gate.check_parts([model])
            return await original(model, inputs, **options)
        choice, request = gate.identify(model, model.system, model.model_name), {"model": model, "texts": inputs}
        async with gate.request(choice, request, prompt=inputs, max_output_tokens=0) as call:
            result: EmbeddingResult = await original(model, inputs, **options)
            call.report(counts_of(result), response=result, model_id=result.model_name, cost=result.usage.cost)
        return result

    return embed
