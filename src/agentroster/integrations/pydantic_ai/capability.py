"""The capability that ties a Pydantic AI run to the current scope."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, NoReturn

from pydantic_ai import RetryModelRequest, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import AbstractToolset

from agentroster.components.policies import AgentModelPolicy
from agentroster.errors import ScopeError
from agentroster.integrations.pydantic_ai.models import Chooser
from agentroster.integrations.pydantic_ai.requests import Reported
from agentroster.integrations.pydantic_ai.toolsets import CALLER, Gate
from agentroster.models.resolver import ResolvedModel
from agentroster.providers.arguments import check_type
from agentroster.registry.registry import Registry


@dataclass
class RegistryCapability(AbstractCapability[Any]):
    """Chooses the model by `policy`, gates the agent's own tools, and reports. One instance serves every tenant.

    `policy` may be an agent's name. Without one, and without an `override`, the agent keeps its own model.
    """

    registry: Registry
    policy: AgentModelPolicy | str | None = None
    _: KW_ONLY
    override: str | None = None
    previous: ResolvedModel | None = None

    def __post_init__(self) -> None:
        check_type("registry", self.registry, Registry)

    def get_model(self) -> Model | None:
        # A run needs some model before `for_run`, whose result makes the real choice.
        return None if self.policy is None and self.override is None else FunctionModel(_not_chosen)

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        root, caller = self.registry.config.root_run_id, CALLER.get()
        parent = caller.current.record if caller and caller.current and caller.root_run_id == root else None
        return _InRun(Chooser(self.registry, self.policy, self.override, self.previous, parent, root))


@dataclass
class _InRun(AbstractCapability[Any]):
    chooser: Chooser

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")  # so that it sees the very model that serves

    def get_model(self) -> Any:
        return None if self.chooser.policy is None and self.chooser.override is None else self.chooser.select

    def get_wrapper_model(self, model: Model) -> Model:
        return Reported(self.chooser.registry, self.chooser.identify(model))

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return Gate(toolset, self.chooser.registry, self.chooser)

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> NoReturn:
        if isinstance(error, ModelAPIError) and (model := await self.chooser.after_failure(request_context.model)):
            raise RetryModelRequest(model)
        raise error


def _not_chosen(*_: object) -> NoReturn:
    raise ScopeError("RegistryCapability chooses a model only within an agent's run")
