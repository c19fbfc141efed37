"""The agent middleware that gives `create_agent` the current scope's model and tools."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

from langchain.agents import factory
from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import SystemMessage
from langchain_core.tools import BaseTool

from agentroster import ComponentId, Registry
from agentroster._values.frozen import freeze_strings
from agentroster.adapters import check_type, parse_names
from agentroster.errors import TypeMismatch
from agentroster.integrations.langgraph import hooks, results
from agentroster.integrations.langgraph.choosing import ask_in_turn, check_policy
from agentroster.integrations.langgraph.invocation import Invocation, Policy, invocation_of
from agentroster.integrations.langgraph.native import NativeTool
from agentroster.integrations.langgraph.tools import may_use, scoped_tools

_AskModel = Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]


class FollowsScope(AgentMiddleware[Any, Any, Any]):
    """A subclass says where the registry and the model policy come from."""

    def __init__(self, tools: Iterable[str], prompt: str | None) -> None:
        self._names = freeze_strings("tools", tools)
        parse_names(self._names)
        self.prompt = None if prompt is None else ComponentId(prompt, "prompt")

    def _invocation(self) -> AbstractContextManager[Invocation]:
        raise NotImplementedError

    def _policy(self, invocation: Invocation) -> Policy:
        raise NotImplementedError

    async def awrap_model_call(self, request: ModelRequest[Any], handler: _AskModel) -> ModelResponse[Any]:
        with self._invocation() as invocation:
            if self.prompt:
                instructions = _followed_by(request.system_message, await invocation.prompt(self.prompt))
                request = request.override(system_message=instructions)
            own = [tool for tool in request.tools if isinstance(tool, BaseTool)]
            at_provider = [tool for tool in request.tools if not isinstance(tool, BaseTool)]
            offer = await scoped_tools(invocation.registry, self._names, native=own)
            # Later middleware may look for its own tool objects. The tool node gates them when they run.
            shown = [tool.tool if isinstance(tool, NativeTool) else tool for tool in offer]
            tools: list[Any] = [*shown, *at_provider]

            def ask(model: BaseChatModel, defaults: dict[str, Any]) -> Awaitable[ModelResponse[Any]]:
                settings = defaults | request.model_settings
                return handler(request.override(model=model, tools=tools, model_settings=settings))

            if (policy := self._policy(invocation)) is None:
                response = await handler(request.override(tools=tools))
            else:
                response = await ask_in_turn(invocation, policy, ask)
            if refusal := invocation.gate.refusal:  # a retry further in has made an answer of it
                raise refusal
            return response

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        with self._invocation() as invocation:
            if request.tool is None or not may_use(invocation.registry, request.tool):
                name = request.tool_call["name"]
                offer = await scoped_tools(invocation.registry, self._names, native=request.runtime.tools)
                tools = {tool.name: tool for tool in offer}
                if name not in tools:
                    return results.unknown(invocation.registry, name, request.tool_call["id"] or "", tools)
                request = request.override(tool=tools[name])
            policy = self._policy(invocation)
            with nullcontext() if policy is None else invocation.chooser(policy).as_parent():
                return await handler(request)

    def wrap_model_call(self, request: Any, handler: Any) -> NoReturn:
        raise TypeMismatch("the agent passes the registry's gate, which is async: use ainvoke or astream")

    wrap_tool_call = wrap_model_call


def _followed_by(own: SystemMessage | None, text: str) -> SystemMessage:
    if own is None:
        return SystemMessage(text)
    if isinstance(own.content, str):
        return own.model_copy(update={"content": f"{own.content}\n\n{text}"})
    return own.model_copy(update={"content": [*own.content, {"type": "text", "text": text}]})


class ScopedMiddleware(FollowsScope):
    """For `create_agent(middleware=[...])`, where it goes first. One instance serves every tenant.

    It adds those of the registry's `tools` that the current scope has, hides the agent's own tools that the scope
    denies, and passes every request and tool call through the gate. With a `model_policy`, which may be an agent's
    name, it also chooses the model and its fallbacks. `prompt` is as for `scoped_agent`. It does not isolate
    checkpoints: `adapt` does that.

    It needs `ainvoke` or `astream`. A model that another middleware asks in a step of its own, as
    `SummarizationMiddleware` does, is gated only under `adapt`.
    """

    def __init__(
        self, registry: Registry, tools: Iterable[str] = (), model_policy: Policy = None, *, prompt: str | None = None
    ) -> None:
        check_type("registry", registry, Registry)
        check_policy("model_policy", model_policy)
        super().__init__(tools, prompt)
        self._registry, self._model_policy = registry, model_policy

    def _invocation(self) -> AbstractContextManager[Invocation]:
        return invocation_of(self._registry)

    def _policy(self, invocation: Invocation) -> Policy:
        return self._model_policy


def untraced(traceable: Any, /, **options: Any) -> Callable[[Any], Any]:
    """Stands in for the decorator by which `create_agent` traces middleware. That takes two threads for each call."""

    def decorate(method: Any) -> Any:
        if isinstance(getattr(method, "__self__", None), FollowsScope):
            return method
        return traceable(**options)(method)

    return decorate


hooks.wrap(factory, "traceable", untraced)
