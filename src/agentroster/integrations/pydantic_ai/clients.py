"""Closing only the clients that a run has made. A provider closes its client when the last who has entered it leaves,
and a model that is made for one run may well be on a provider that other runs use."""

from __future__ import annotations

from contextlib import AsyncExitStack
from functools import wraps
from typing import Any
from weakref import WeakValueDictionary, ref

from pydantic_ai.models import Model
from pydantic_ai.providers import Provider

from agentroster.adapters import ModelChoice, ModelGate
from agentroster.adapters.models import owning_run
from agentroster.integrations.pydantic_ai.models import as_model, parts_of
from agentroster.integrations.pydantic_ai.private import RunModels, keep_open_for_run, keeping_open, provider_of

_MADE_FOR = "_agentroster_made_for"
"""The attribute of a provider that has a weak reference to the run which made it."""

_BORROWED: WeakValueDictionary[int, Model] = WeakValueDictionary()
"""By identity, the parts of selected models whose providers outlive the run."""


async def close_own_clients(model: Model, stack: AsyncExitStack) -> None:
    """When `stack` ends, close the clients of those of the model's providers that this run has made."""
    for part in filter(_has_borrowed_provider, parts_of(model)):
        stack.enter_context(keeping_open(part))
    await stack.enter_async_context(model)


def to_select(gate: ModelGate, choice: ModelChoice) -> Model:
    """The chosen model, to hand to a run that has begun, which enters it."""
    model = as_model(choice)
    is_shared = model is choice.model and gate.is_shared(choice)
    _BORROWED.update({id(part): part for part in parts_of(model) if is_shared or _has_borrowed_provider(part)})
    return model


def _has_borrowed_provider(model: Model) -> bool:
    made_for = getattr(provider_of(model), _MADE_FOR, None)
    return made_for is None or (run := made_for()) is None or run is not owning_run()


def keep_shared_clients_open() -> None:
    original = RunModels.enter_model

    @wraps(original)
    async def enter_model(run: RunModels, model: Model) -> None:
        for part in parts_of(model):
            if id(part) in _BORROWED:
                keep_open_for_run(run, part)
        await original(run, model)

    def new_provider(cls: type[Any], /, *args: Any, **options: Any) -> Any:
        provider = super(Provider, cls).__new__(cls)
        if (run := owning_run()) is not None:
            vars(provider)[_MADE_FOR] = ref(run)
        return provider

    RunModels.enter_model = enter_model  # type: ignore[method-assign,assignment]
    Provider.__new__ = staticmethod(new_provider)  # type: ignore[method-assign,assignment]
