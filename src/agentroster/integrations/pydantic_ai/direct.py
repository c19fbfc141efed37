"""Gating the requests that code inside a gated agent sends with `pydantic_ai.direct`, or through a model itself.

Apps import that module's functions by name, so wrapping those would miss them. The two private functions that they all
go through are wrapped instead, and so are the two methods by which each class of model sends a request.
Outside a gated agent the wrappers change nothing.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pydantic_ai import direct
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models import Model, infer_model
from pydantic_ai.models.batch import BatchRequest, BatchResult
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from agentroster.adapters import calling_gate, calling_registry
from agentroster.integrations.pydantic_ai.models import parts_of
from agentroster.integrations.pydantic_ai.private import PREPARE_MODEL, RUN_BATCHES
from agentroster.integrations.pydantic_ai.requests import GatedModel, counts_of, is_gated, is_sending


def gate_direct_requests() -> None:
    prepare_model: Callable[..., Model] = getattr(direct, PREPARE_MODEL)
    run_batches = getattr(direct, RUN_BATCHES)

    @functools.wraps(prepare_model)
    def prepare_gated(model: Any, instrument: Any) -> Model:
        return prepare_model(_gated(infer_model(model)), instrument)

    @functools.wraps(run_batches)
    async def run_gated(model: Model, requests: Sequence[BatchRequest], **options: Any) -> Any:
        """A batch is one request to middleware. Its cost is an estimate, since batches have prices of their own."""
        if (gate := calling_gate()) is None:
            return await run_batches(model, requests, **options)
        choice = gate.identify(model, model.system, model.model_name, parts=parts_of(model))
        async with gate.request(choice, requests, prompt=[each.messages for each in requests]) as call:
            results = await run_batches(model, requests, **options)
            call.report(_counts_of_batch(model, requests, results), response=results, partial=True)
        return results

    setattr(direct, PREPARE_MODEL, prepare_gated)
    setattr(direct, RUN_BATCHES, run_gated)
    for_each_subclass(Model, _gate_methods)


def for_each_subclass(base: Any, visit: Callable[[Any], None]) -> None:
    """Those that exist, and each that is defined later, since a provider's module is imported only when needed."""
    original = vars(base)["__init_subclass__"].__func__

    def init_subclass(cls: type, /, **options: Any) -> None:
        original(cls, **options)
        visit(cls)

    base.__init_subclass__ = classmethod(init_subclass)
    for cls in _descendants(base):
        visit(cls)


def _descendants(cls: Any) -> set[type]:
    return {each for child in cls.__subclasses__() for each in (child, *_descendants(child))}


def _gate_methods(cls: type[Model]) -> None:
    if issubclass(cls, WrapperModel | FallbackModel):  # it is the models inside that send
        return
    for name, wrap in (("request", _gated_request), ("request_stream", _gated_request_stream)):
        if name in vars(cls):
            setattr(cls, name, wrap(vars(cls)[name]))


def _gated_request(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    async def request(model: Model, *args: Any, **options: Any) -> Any:
        if is_sending() or calling_registry() is None:
            return await original(model, *args, **options)
        return await _gated(model).request(*args, **options)

    return request


def _gated_request_stream(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def request_stream(model: Model, *args: Any, **options: Any) -> Any:
        if is_sending() or calling_registry() is None:
            return original(model, *args, **options)
        return _gated(model).request_stream(*args, **options)

    return request_stream


def _gated(model: Model) -> Model:
    if (gate := calling_gate()) is None or is_gated(parts_of(model)):
        return model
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
