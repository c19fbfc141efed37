"""A model that no scope keeps is still known as the registered one, however it was obtained."""

import pytest
from dependency_injector import providers

from agentroster import Ref, Registry
from agentroster.adapters import ModelGate
from agentroster.errors import NoModelAvailable


class Model:
    pass


WAYS = {
    "get": lambda registry: registry.models.get("fast"),
    "create": lambda registry: registry.models.create("fast"),
    "Ref": lambda registry: registry.stores.get("holder")["model"],
}


@pytest.mark.parametrize("obtain", WAYS.values(), ids=WAYS)
def test_a_model_built_for_each_call_is_known_where_models_are_restricted(obtain):
    registry = Registry()
    registry.models.register("fast", providers.Factory(Model), lifetime="call")
    registry.stores.register("holder", providers.Factory(dict, model=Ref("model:fast")))
    for _ in range(2):  # the second lookup is a warm one
        model = obtain(registry)
        with registry.run(allow={"models": ["fast"]}):
            assert ModelGate(registry).identify(model, None, None).id == "model:fast"
        with registry.run(deny={"models": ["fast"]}), pytest.raises(NoModelAvailable):
            ModelGate(registry).identify(model, None, None)
