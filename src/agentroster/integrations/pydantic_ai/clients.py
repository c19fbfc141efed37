"""Keeping a shared model's connections. Pydantic AI enters a model that is selected during a run, such as a fallback,
and would close its client when that run ends."""

from __future__ import annotations

from functools import wraps
from weakref import WeakValueDictionary

from pydantic_ai.models import Model

from agentroster.adapters import ModelChoice, ModelGate
from agentroster.integrations.pydantic_ai.models import as_model, parts_of
from agentroster.integrations.pydantic_ai.private import RunModels, keep_open_for_run

_SHARED: WeakValueDictionary[int, Model] = WeakValueDictionary()
"""By identity, the selected models that outlive a run."""


def to_select(gate: ModelGate, choice: ModelChoice) -> Model:
    """The chosen model, to hand to a run that has begun."""
    model = as_model(choice)
    if model is choice.model and gate.is_shared(choice):
        _SHARED[id(model)] = model
    return model


def keep_shared_clients_open() -> None:
    original = RunModels.enter_model

    @wraps(original)
    async def enter_model(run: RunModels, model: Model) -> None:
        if id(model) in _SHARED:
            for part in parts_of(model):
                keep_open_for_run(run, part)
        await original(run, model)

    RunModels.enter_model = enter_model  # type: ignore[method-assign,assignment]
