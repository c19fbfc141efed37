"""Gating the requests that code inside a gated agent sends with `pydantic_ai.direct`.

Apps import that module's functions by name, so wrapping those would miss them. The two private functions that they all
go through are wrapped instead. Outside a gated agent the wrappers change nothing.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic_ai import direct
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models import Model, infer_model
from pydantic_ai.models.batch import BatchRequest, BatchResult

from agentroster.adapters import ModelGate, calling_registry
from agentroster.integrations.pydantic_ai.models import parts_of
from agentroster.integrations.pydantic_ai.requests import GatedModel, counts_of, is_gated, is_sending


def gate_direct_requests() -> None:
    prepare_model, run_batches = direct._prepare_model, direct._run_batches

    @functools.wraps(prepare_model)
    def prepare_gated(model: Any, instrument: Any) -> Model:
        return prepare_model(_gated(infer_model(model)), instrument)

    @functools.wraps(run_batches)
    async def run_gated(model: Model, requests: Sequence[BatchRequest], **options: Any) -> Any:
        """A batch is one request to middleware. Its cost is an estimate, since batches have prices of their own."""
        if (registry := calling_registry()) is None:
            return await run_batches(model, requests, **options)
        gate = ModelGate(registry)
        choice = gate.identify(model, model.system, model.model_name, parts=parts_of(model))
        async with gate.request(choice, requests, prompt=[each.messages for each in requests]) as call:
            results = await run_batches(model, requests, **options)
            call.report(_counts_of_batch(model, requests, results), response=results, partial=True)
        return results

    direct._prepare_model, direct._run_batches = prepare_gated, run_gated


def _gated(model: Model) -> Model:
    if (registry := calling_registry()) is None or is_gated(model):
        return model
    gate = ModelGate(registry)
    if is_sending():  # a model that hands its own request on, which must not be billed twice
        gate.check_parts(parts_of(model))
        return model
    return GatedModel(model, gate, gate.identify(model, model.system, model.model_name, parts=parts_of(model)))


def _counts_of_batch(
    model: Model, requests: Sequence[BatchRequest], results: dict[str, BatchResult | ModelAPIError]
) -> Counter[str]:
    total: Counter[str] = Counter()
    for request in requests:
        if isinstance(result := results[request.custom_id], BatchResult):
            with suppress(ModelAPIError):  # that request failed
                total.update(counts_of(model.batch_decode(result, request)))
    return total
