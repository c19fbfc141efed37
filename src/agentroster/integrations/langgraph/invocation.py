"""One invocation of an adapted graph or agent, as the models and tools that run inside it find it."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from agentroster import AgentModelPolicy, ComponentId, Registry
from agentroster.adapters import ModelChoice, ModelGate, ToolOffer, calling_registry, current_model_call, unbound
from agentroster.adapters.variables import setting

Policy = AgentModelPolicy | str | None

_CURRENT: ContextVar[Invocation | None] = ContextVar("agentroster.langgraph.invocation", default=None)

SENDING: ContextVar[Any] = ContextVar("agentroster.langgraph.sending", default=None)
"""The request that a model is sending. A model that is called meanwhile is one that it wraps."""


class Invocation:
    """All its requests pass `gate`, so middleware's refusal of one stands for the rest. `policy` is an agent's own."""

    def __init__(self, registry: Registry, policy: Policy = None, *, streamed: bool = False) -> None:
        self.registry, self.policy, self.streamed = registry, policy, streamed
        self.gate = ModelGate(registry, policy)
        self.loop = running_loop()
        self.outer_call = current_model_call()
        """The request in whose block it began, as in the body of another framework's stream. It is not part of that."""
        self.has_ended = False
        self.tools: dict[str, Any] = {}
        """The LangChain tools that were made for registered ones, so that each step need not make them again."""
        self.offers: dict[tuple[str, ...] | None, ToolOffer] = {}
        """By the names that were asked for."""
        self.binding: tuple[object, object, Any] | None = None
        """The model that was last bound to registered tools, all that it was told of them, and the result."""
        self._prompts: dict[ComponentId, str] = {}
        # Both are by run, because a node may open one that has other models.
        self._choosers: list[tuple[str, Policy, ModelGate]] = [(registry.config.run_id, policy, self.gate)]
        self._choices: dict[tuple[str, int], ModelChoice] = {}

    @contextmanager
    def current(self) -> Iterator[Invocation]:
        try:
            with setting(_CURRENT, self), setting(SENDING, None), self.gate.as_parent():
                yield self
        finally:
            self.has_ended = True

    def chooser(self, policy: Policy) -> ModelGate:
        """What chooses by `policy`. It is kept, so that a model that has failed is not tried at every turn."""
        run = self.registry.config.run_id
        for known_run, known_policy, chooser in self._choosers:
            if (known_run, known_policy) == (run, policy):
                return chooser
        self._choosers.append((run, policy, chooser := ModelGate(self.registry, policy)))
        return chooser

    async def prompt(self, id: ComponentId) -> str:
        """It is looked up once, so that all the requests of one invocation have the same instructions."""
        if id not in self._prompts:
            self._prompts[id] = await self.registry.prompts.aget(id, str)
        return self._prompts[id]

    def remember(self, model: object, choice: ModelChoice) -> None:
        """Note which registered model a LangChain model was made for."""
        self._choices[self.registry.config.run_id, id(model)] = (
            choice if choice.model is model else choice._replace(model=model)
        )

    def recall(self, model: object) -> ModelChoice | None:
        return self._choices.get((self.registry.config.run_id, id(model)))


def current_invocation() -> Invocation | None:
    """There is one for each call in a task that a node has left behind, and in a tool of another framework's agent."""
    invocation = _CURRENT.get()
    if invocation and not invocation.has_ended:
        return invocation
    registry = invocation.registry if invocation else calling_registry()
    return None if registry is None else Invocation(registry)


def in_invocation() -> bool:
    return _CURRENT.get() is not None


def invocation_of(registry: Registry) -> AbstractContextManager[Invocation]:
    """The adapted graph's. For a tool or a middleware that is used outside one, a new one that lasts for the block."""
    invocation = _CURRENT.get()
    if invocation and not invocation.has_ended and unbound(invocation.registry) is unbound(registry):
        return nullcontext(invocation)
    return Invocation(registry).current()


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
