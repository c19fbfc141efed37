"""The capability that ties a Pydantic AI run to the current scope."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import wraps
from typing import Any, NoReturn, cast

from pydantic_ai import Agent, ModelResponse, ModelRetry, RetryModelRequest, RunContext, UserError
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import FallbackExceptionGroup, ModelAPIError
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.output import OutputContext
from pydantic_ai.settings import ModelSettings, merge_model_settings
from pydantic_ai.toolsets import AbstractToolset, WrapperToolset
from pydantic_core import from_json

from agentroster import AgentModelPolicy, Registry, ResolvedModel
from agentroster.adapters import ModelChoice, ModelGate, check_type, invoke_native, permits, report_unoffered
from agentroster.errors import ApprovalNeeded, ScopeError
from agentroster.integrations.pydantic_ai.clients import close_own_clients, to_select
from agentroster.integrations.pydantic_ai.models import as_model, parts_of
from agentroster.integrations.pydantic_ai.private import RESOLVE_LAYERS, strip_markdown_fences
from agentroster.integrations.pydantic_ai.requests import GatedModel, is_gated
from agentroster.integrations.pydantic_ai.toolsets import GatedToolset, RegistryToolset, with_offer


@dataclass
class RegistryCapability(AbstractCapability[Any]):
    """Chooses the model by `policy`, and gates its requests and the agent's own tools. One serves every tenant.

    `policy` may be an agent's name. Without one, and without an `override`, the agent keeps its own model.

    Use it with `RegistryToolset` for an agent that you run directly inside a run, as with `run_stream` or a UI adapter.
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
        return _NOT_CHOSEN if self._chooses else None

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        gate = ModelGate(self.registry, self.policy, override=self.override, previous=self.previous)
        return InRun(self.registry, gate, self._chooses)

    @property
    def _chooses(self) -> bool:
        return self.policy is not None or self.override is not None


@dataclass
class InRun(AbstractCapability[Any]):
    """What one run of an agent has."""

    registry: Registry
    gate: ModelGate
    chooses: bool
    offer: RegistryToolset | None = None
    chosen: Model | None = field(default=None, init=False)
    first: Model | None = field(default=None, init=False)
    """The one that the run was given as its `model`, which Pydantic AI returns to at each step."""
    raw_output: Any = field(default=None, init=False)
    needs: list[ApprovalNeeded] = field(default_factory=list, init=False)

    def get_ordering(self) -> CapabilityOrdering:
        return _INNERMOST  # so that it sees the very model that serves

    def get_model(self) -> Any:
        return self._select if self.chooses else None

    async def choose_first(self, stack: AsyncExitStack) -> Model:
        """For a run's `model`. Pydantic AI would close a selected model's client after the run, even a shared one's."""
        choice = await self.gate.choose()
        self.first = self.chosen = as_model(choice)
        if self.first is not choice.model or not self.gate.is_shared(choice):
            await close_own_clients(self.first, stack)
        return self.first

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self.chosen is not self.first and self._is_given_up(request_context.model):
            raise RetryModelRequest(self.chosen)
        # Here, and not in the wrapper, since Pydantic AI reads the timeouts before it calls that.
        choice = self.gate.chosen
        if choice is None or not choice.defaults or not self._choice_in(request_context.model):
            return request_context
        settings = merge_model_settings(cast("ModelSettings", choice.defaults), request_context.model_settings)
        return replace(request_context, model_settings=settings)

    @property
    def _has_prepare_model_request(self) -> bool:
        """Where this is true, Pydantic AI copies every tool's schema for each request, in case the hook edits one."""
        return bool(self.gate.chosen and self.gate.chosen.defaults)

    def get_wrapper_model(self, model: Model) -> Model | None:
        parts = list(parts_of(model))
        if is_gated(parts):  # the agent has a second `RegistryCapability`
            return None
        if model is self.chosen and self.gate.chosen:
            self.gate.check_parts(parts)
            choice = self.gate.chosen
            if not isinstance(model, FunctionModel | TestModel):  # no catalog knows those
                choice = choice.or_else(model.system, model.model_name)
            return GatedModel(model, self.gate, choice)
        return GatedModel(model, self.gate, self.gate.identify(model, model.system, model.model_name, parts=parts))

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        inner = toolset = with_offer(toolset, self.offer) if self.offer else toolset
        while isinstance(inner, WrapperToolset):
            if isinstance(inner, GatedToolset):
                return toolset
            inner = inner.wrapped
        return GatedToolset(toolset, self.registry, self.gate, self.needs)

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        for call in response.tool_calls:
            if call.tool_name not in request_context.model_request_parameters.tool_defs:
                report_unoffered(self.registry, call.tool_name)
        return response

    async def on_run_error(self, ctx: RunContext[Any], *, error: BaseException) -> NoReturn:
        if self.gate.refusal and isinstance(error, FallbackExceptionGroup):  # each model was refused in the same way
            raise self.gate.refusal
        # Any tenant may ask for approvals, also of an agent that was not written to pause. Its caller gives one.
        if self.needs and isinstance(error, UserError) and "DeferredToolRequests" in str(error):
            self.needs[-1].add_note("To have the agent pause instead, add DeferredToolRequests to its output types.")
            raise self.needs[-1] from None
        raise error

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> NoReturn:
        is_providers = isinstance(error, ModelAPIError | FallbackExceptionGroup)
        if is_providers and self._choice_in(request_context.model) and (choice := await self.gate.fall_back()):
            self.chosen = to_select(self.gate, choice)
            raise RetryModelRequest(self.chosen)
        raise self.gate.refusal or error

    async def before_output_validate(self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any) -> Any:
        self.raw_output = output
        return output

    async def wrap_output_process(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: Any,
        handler: Callable[..., Awaitable[Any]],
    ) -> Any:
        if (name := _function_name(output_context, output, self.raw_output)) is None:
            return await handler(output)
        if not permits(self.registry, name):
            raise ModelRetry(f"{name} is not available.")
        with self.gate.as_parent():
            if isinstance(output, dict):
                return await invoke_native(self.registry, name, output, handler)
            return await invoke_native(self.registry, name, {"value": output}, lambda given: handler(given["value"]))

    async def _select(self, ctx: object) -> Model:
        self.chosen = self.chosen or to_select(self.gate, await self.gate.choose())
        return self.chosen

    def _is_given_up(self, model: Model) -> bool:
        parts = [*map(id, parts_of(model))]
        return id(self.first) in parts and id(self.chosen) not in parts

    def _choice_in(self, model: Model) -> ModelChoice | None:
        return self.gate.chosen if any(part is self.chosen for part in parts_of(model)) else None


def resolve_without_tasks() -> None:
    """An `InRun` is made for its run, so it needs no `for_run`, which would cost a task for each capability."""
    original = getattr(Agent, RESOLVE_LAYERS)

    @wraps(original)
    async def resolve(agent: Agent[Any, Any], ctx: RunContext[Any], base: Any, layers: list[Any]) -> Any:
        if not isinstance(layers[-1], InRun):
            return await original(agent, ctx, base, layers)
        others, retained = await original(agent, ctx, base, layers[:-1])
        return [*others, layers[-1]], retained

    setattr(Agent, RESOLVE_LAYERS, resolve)


def _function_name(context: OutputContext, output: Any, raw: Any) -> str | None:
    """An output function goes by the name of its `ToolOutput`, or else by its own."""
    if not context.has_function:
        return None
    if context.tool_def and not context.tool_def.name.startswith("final_result"):
        return context.tool_def.name
    if context.function_name:
        return context.function_name
    # Of several outputs without tools, only the model's own text says which one it chose.
    if isinstance(raw, str):
        raw = from_json(strip_markdown_fences(raw, allow_partial=True), allow_partial=True)
    kind: str = raw["result"]["kind"]
    return None if kind == type(output).__name__ else kind


def _not_chosen(*_: object) -> NoReturn:
    raise ScopeError("RegistryCapability chooses a model only within an agent's run")


_INNERMOST = CapabilityOrdering(position="innermost")
_NOT_CHOSEN = FunctionModel(_not_chosen)
