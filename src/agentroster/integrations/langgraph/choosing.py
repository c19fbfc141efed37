"""Asking the model that the scope chooses, and its fallbacks."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, NoReturn, TypeVar

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig

from agentroster import AgentModelPolicy, Registry
from agentroster.adapters import ModelChoice, check_type
from agentroster.adapters.variables import setting
from agentroster.errors import InvalidDefinition, RegistryError, TypeMismatch
from agentroster.integrations.langgraph.fakes import FakeChatModel
from agentroster.integrations.langgraph.invocation import Invocation, Policy, invocation_of
from agentroster.integrations.langgraph.requests import FAILURES
from agentroster.integrations.langgraph.tools import with_tools
from agentroster.testing import FakeModel

T = TypeVar("T")


class ScopedModel(Runnable[LanguageModelInput, Any]):
    """For a node: at each call, the model that the current scope chooses. One instance serves every tenant.

    It has that model's `request_defaults`, and gives way to the next when a provider fails. `policy` is an
    `AgentModelPolicy` or an agent's name. A registered model may be a LangChain chat model, a name for
    `init_chat_model`, or a `FakeModel`.

    A stream without usage is an estimate. With a `base_url`, `ChatOpenAI` asks for usage only if `stream_usage=True`.
    LangChain drops the lifetimes of cache writes from Anthropic's streams, so if a request asked for an hour, all its
    writes are priced for an hour and marked as an estimate.
    """

    def __init__(self, registry: Registry, policy: Policy = None) -> None:
        check_type("registry", registry, Registry)
        check_policy("policy", policy)
        self._registry, self._policy = registry, policy
        self._steps: tuple[tuple[str, Any, dict[str, Any]], ...] = ()

    def bind_tools(self, tools: Any, **options: Any) -> ScopedModel:
        """A copy that calls `bind_tools` on whichever model is asked."""
        return self._with_step("bind_tools", tools, options)

    def with_structured_output(self, schema: Any, **options: Any) -> ScopedModel:
        """A copy that calls `with_structured_output` on whichever model is asked."""
        return self._with_step("with_structured_output", schema, options)

    def invoke(self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> NoReturn:
        raise TypeMismatch("a ScopedModel may have to await a model's factory: use ainvoke or astream")

    async def ainvoke(self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        async def ask(model: BaseChatModel, defaults: dict[str, Any]) -> Any:
            return await self._prepared(model, invocation).ainvoke(input, config, **self._options(defaults, kwargs))

        with invocation_of(self._registry) as invocation:
            return await ask_in_turn(invocation, self._policy, ask)

    async def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        async def begin(model: BaseChatModel, defaults: dict[str, Any]) -> tuple[Any, Any]:
            chunks = self._prepared(model, invocation).astream(input, config, **self._options(defaults, kwargs))
            return await anext(chunks, None), chunks

        with invocation_of(self._registry) as invocation:
            first, chunks = await ask_in_turn(invocation, self._policy, begin)
        async with aclosing(chunks):
            if first is not None:
                yield first
            async for chunk in chunks:
                yield chunk

    def _with_step(self, method: str, argument: Any, options: dict[str, Any]) -> ScopedModel:
        other = copy.copy(self)
        other._steps = (*self._steps, (method, argument, options))
        return other

    def _prepared(self, model: Runnable[Any, Any], invocation: Invocation) -> Runnable[Any, Any]:
        for method, argument, options in self._steps:
            if method == "bind_tools":
                model = with_tools(model, argument, options, invocation)
            else:
                model = getattr(model, method)(argument, **options)
        return model

    def _options(self, defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        bound = {name for _, _, options in self._steps for name in options}
        return {name: value for name, value in defaults.items() if name not in bound} | given


def check_policy(name: str, policy: object) -> None:
    if not isinstance(policy, AgentModelPolicy | str | None):
        raise InvalidDefinition(f"{name} is an AgentModelPolicy or an agent's name, not a {type(policy).__name__}")


async def ask_in_turn(
    invocation: Invocation, policy: Policy, ask: Callable[[BaseChatModel, dict[str, Any]], Awaitable[T]]
) -> T:
    """`ask` the chosen model with its defaults, and the next whenever a model fails before it has said anything."""
    chooser = invocation.chooser(policy)
    while True:
        choice = await chooser.choose()
        defaults = {"timeout" if name == "request_timeout" else name: value for name, value in choice.defaults.items()}
        failures: list[BaseException] = []
        try:
            with setting(FAILURES, failures):
                return await ask(_chat_model(invocation, choice), defaults)
        except Exception as error:
            if error not in failures or isinstance(error, RegistryError):
                raise
            # Another branch of the graph may have moved on from this model already.
            if chooser.chosen is choice and await chooser.fall_back() is None:
                raise


def _chat_model(invocation: Invocation, choice: ModelChoice) -> BaseChatModel:
    """The chosen model in LangChain's form. The gate will know its requests as that model's."""
    model = choice.model
    if isinstance(model, FakeModel):
        model = FakeChatModel(fake=model)
    elif isinstance(model, str):
        from langchain.chat_models import init_chat_model  # an extra of its own

        model = init_chat_model(model)
    inner = model.bound if isinstance(model, RunnableBinding) else model
    if not isinstance(inner, BaseChatModel):
        found = type(model).__name__
        raise TypeMismatch(f"{choice.id.label} is a {found}, not a LangChain chat model or the name of one")
    invocation.remember(inner, choice)
    return model  # type: ignore[no-any-return]
