"""The models of one invocation of an agent: choosing one, checking one that the agent brings, and sending to it."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, AsyncExitStack
from contextvars import ContextVar
from typing import Any

from agentroster._gate.model_calls import IN_FLIGHT, ModelCall, ModelChoice, Requests
from agentroster._registry.layers import unbound
from agentroster._registry.registry import Registry
from agentroster._scopes.build import Build
from agentroster._scopes.context import CURRENT, Frame
from agentroster._scopes.origins import has_given
from agentroster._scopes.paths import builds_from
from agentroster._scopes.position import Position, locate
from agentroster._scopes.scope import Scope
from agentroster._values.ids import ComponentId
from agentroster._values.policies import AgentModelPolicy, as_name
from agentroster.adapters.variables import setting
from agentroster.errors import NoModelAvailable
from agentroster.models.resolver import ResolvedModel

_CALLER: ContextVar[ModelGate | None] = ContextVar("agentroster.calling_agent", default=None)


class ModelGate:
    """Make one for each invocation of an agent. `policy`, `override` and `previous` are those of `models.resolve`."""

    def __init__(
        self,
        registry: Registry,
        policy: AgentModelPolicy | str | None = None,
        *,
        override: str | None = None,
        previous: ResolvedModel | None = None,
    ) -> None:
        self._registry, self._wishes = registry, (policy, override, previous)
        scope = self._scope()
        self._run, self._root = scope.run, scope.root
        self._failed: list[str] = []
        self._requests = Requests()
        self.chosen: ModelChoice | None = None
        self._parent: ResolvedModel | None = None
        if (caller := _CALLER.get()) and caller._root is self._root:
            # One that has chosen nothing, such as a graph's, hands on what it was handed.
            self._parent = caller.chosen.record if caller.chosen else caller._parent

    @property
    def refusal(self) -> Exception | None:
        """A limit's or middleware's refusal of a request, if any. Each later one through this gate raises it too."""
        return self._requests.refusal

    async def choose(self) -> ModelChoice:
        """The model that the policies choose. It stays the same until `fall_back`."""
        if self.chosen is None:
            model, record = await self._registry.models.aresolve(*self._wishes, self._parent, failed=self._failed)
            declared = Position(self._scope()).ask(f"model:{record.name}").declared
            assert declared is not None
            self.chosen = ModelChoice.of(declared, model, record)
        return self.chosen

    def is_shared(self, choice: ModelChoice) -> bool:
        """Whether a chosen model outlives the run, so that the agent must leave its connections open."""
        definition = Position(self._scope()).ask(choice.id).definition
        if definition is None or definition.compile is None:
            return True
        return self._registry.models.describe(choice.id).lifetime not in ("call", "run")

    async def fall_back(self) -> ModelChoice | None:
        """After the chosen model's provider has failed, the next that may be used. There is none after a refusal."""
        if self.chosen is None or self.refusal:
            return None
        self._failed.append(self.chosen.id.ref)
        self.chosen = None
        try:
            return await self.choose()
        except NoModelAvailable:
            return None

    def identify(
        self, model: Any, provider: str | None, model_id: str | None, *, parts: Iterable[Any] = ()
    ) -> ModelChoice:
        """Check a model that the agent brings itself. It is known as the same object, or by `provider` and `model_id`.

        Where the scope restricts models, it raises `NoModelAvailable` unless the model is registered and allowed.
        `parts` are the models inside it, if it wraps any.
        """
        self.check_parts([model, *parts])
        scope = self._scope()
        table, by_name = scope.current_table(), None
        for lookup in table.visible("model"):
            assert lookup.declared is not None and lookup.definition is not None
            if model is not None and has_given(lookup.definition, model, scope):
                return ModelChoice.of(lookup.declared, model).or_else(provider, model_id)
            options = lookup.declared.options
            if model_id and (options.get("provider"), options.get("model_id")) == (provider, model_id):
                by_name = by_name or ModelChoice.of(lookup.declared, model)
        if by_name:
            return by_name
        if table.restricts_models():
            raise NoModelAvailable(
                f"the agent's own model, {provider}/{model_id}, is no registered model that may be used "
                f"{scope.label}. Register it with that provider and model_id, or give the agent a model_policy"
            )
        name = as_name(f"{provider}/{model_id}") if provider and model_id else None
        return ModelChoice(model, ComponentId(name or "unregistered", "model"), provider, model_id)

    def check_parts(self, parts: Iterable[Any]) -> None:
        """A registered object that the scope may not use stays forbidden under another name, or inside a wrapper."""
        scope = self._scope()
        table = scope.current_table()
        if not table.restricts_models():
            return
        usable = {each for lookup in table.visible("model") for each in (lookup.declared, lookup.definition) if each}
        models = [each for each in table.definitions() if each.id.kind == "model"]
        for part in (part for part in parts if part is not None):
            givers = [each for each in models if has_given(each, part, scope)]
            if givers and usable.isdisjoint(givers):
                raise NoModelAvailable(
                    f"the agent's own model, or a part of its chosen one, may not be used {scope.label}"
                )

    def request(
        self,
        choice: ModelChoice,
        request: Any,
        *,
        prompt: Any,
        tools: Any = None,
        max_output_tokens: int | None = None,
        streamed: bool = False,
    ) -> ModelCall:
        """One request, not yet started. `request` is the framework's own, which middleware may read.

        `prompt` is the messages, which are the `input` of the event. The text in it and in `tools` gives the size.
        """
        return ModelCall(
            self._registry._app,
            self._scope(),
            choice,
            request=request,
            prompt=prompt,
            tools=tools,
            max_output_tokens=max_output_tokens,
            streamed=streamed,
            requests=self._requests,
        )

    async def abandon(self, error: BaseException | None = None) -> None:
        """End the requests that were started, and whose end the framework never reported."""
        if not self._requests.open:
            return
        async with AsyncExitStack() as stack:
            for call in list(self._requests.open):
                call.report(partial=True)
                stack.push_async_callback(call.end, error)

    def as_parent(self) -> AbstractContextManager[None]:
        """Put it around the agent's tools, so that a sub-agent is gated too, and can inherit the chosen model."""
        return setting(_CALLER, self)

    def _scope(self) -> Scope:
        return locate(self._registry._app, self._registry._bound, "a model").scope


def owning_run() -> object | None:
    """The root run, only to compare by identity, that an object made here belongs to.

    There is none in the factory of a shared component, nor behind the barrier of a DI singleton or resource.
    """
    frame: Frame | None = CURRENT.get()
    if any(build.top.is_shared for build in builds_from(frame)):
        return None
    while isinstance(frame, Build) and frame.node is None:
        frame = frame.next_outward()
    scope = frame.scope if isinstance(frame, Build) else frame
    return scope.root if isinstance(scope, Scope) else None


def in_gated_agent() -> bool:
    """Whether this code is inside a gate's `as_parent`, or was left behind by code that was."""
    return _CALLER.get() is not None


def calling_registry() -> Registry | None:
    """Inside a gate's `as_parent`, its registry: an agent that starts here should be gated too.

    So should one in a task or a job that outlives the gate's run. It is refused, unless that has opened its own.
    """
    caller = _CALLER.get()
    return None if caller is None else unbound(caller._registry)


def calling_gate() -> ModelGate | None:
    """Inside a gate's `as_parent`, one for the requests that a tool sends itself.

    In the agent's own run they count as the agent's, so that a refusal of one stands for all later ones.
    """
    if (caller := _CALLER.get()) is None or (registry := calling_registry()) is None:
        return None
    gate = ModelGate(registry)
    if gate._run is caller._run:
        gate._requests = caller._requests
    return gate


def current_model_call() -> ModelCall | None:
    """The request whose `async with` block this code is in. A callback reports to it, and does not gate it again."""
    call = IN_FLIGHT.get()
    return call if call and not call.has_ended else None
