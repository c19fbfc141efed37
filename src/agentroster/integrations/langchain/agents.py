"""`scoped_agent`: LangChain's `create_agent` as a source for `agents`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, HumanMessage
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode

from agentroster import AgentModelPolicy, Component, ComponentDescriptor
from agentroster._values.descriptors import check_options
from agentroster.adapters import native_id
from agentroster.errors import InvalidDefinition, ScopeError
from agentroster.integrations.langchain.middleware import FollowsScope
from agentroster.integrations.langgraph.fakes import FakeChatModel
from agentroster.integrations.langgraph.graph import ScopedGraph, source_of
from agentroster.integrations.langgraph.invocation import Invocation, Policy, current_invocation
from agentroster.integrations.langgraph.keys import StoreScope
from agentroster.integrations.langgraph.tools import WAY_OUT, own_tools
from agentroster.testing import FakeModel

_UNADAPTED = "the graph of a scoped_agent runs only through the registry"


def scoped_agent(
    *,
    tools: Iterable[Any] = (),
    prompt: str | None = None,
    model_policy: AgentModelPolicy | None = None,
    model: BaseChatModel | str | None = None,
    middleware: Sequence[AgentMiddleware[Any, Any, Any]] = (),
    store_scope: StoreScope = "user",
    context: Any = None,
    **options: Any,
) -> Component[ScopedAgent]:
    """A source for `agents`: a `create_agent` with the current scope's model, fallbacks, tools and checkpoints.

    A string in `tools` is the ref of a registered tool or a `namespace/*`, and anything else is the agent's own tool.
    The model is chosen by `model_policy`. Without one it is `model`, or else the scope's default. `checkpointer`,
    `store` and `cache` may be names in `stores`, and `store_scope` and `context` are as for LangGraph's `adapt`.
    `prompt` is a name in `prompts`, whose text is looked up for each run and follows any `system_prompt`. The other
    `options` are those of `create_agent`.

    The input is a string, a message, a list of messages, a state, a `Command(resume=...)` or `None`, and the result is
    LangChain's state. A model's `request_defaults` are sent with each request, and `request_timeout` as the client's
    `timeout`. A registered `@tool` with `return_direct` ends the agent. Approvals and versions are as for LangGraph's
    `adapt`.
    """
    if isinstance(tools, BaseTool | str) or not isinstance(tools, Iterable):
        raise InvalidDefinition(f"tools is a list of names and LangChain tools, not a {type(tools).__name__}")
    tools = list(tools)
    names = [tool for tool in tools if isinstance(tool, str)]
    roles = [role for role in ("checkpointer", "store", "cache") if isinstance(options.get(role), str)]
    storage = {role: options.pop(role) for role in roles}
    follow = _OfTheAgent(names, prompt, has_model=model is not None)
    graph = create_agent(
        model or FakeChatModel(fake=FakeModel(ScopeError(_UNADAPTED))),  # the middleware puts the chosen in its place
        [*(tool for tool in tools if not isinstance(tool, str)), WAY_OUT],
        middleware=[follow, *middleware],
        **options,
    )
    node = graph.nodes["tools"].bound
    assert isinstance(node, ToolNode)
    own = [native_id(tool.name).ref for tool in own_tools(node) if tool is not WAY_OUT]
    described: dict[str, Any] = {"tools": (*names, *own), "dependencies": [follow.prompt] if follow.prompt else []}
    if model_policy is not None:
        policy = check_options({"model_policy": model_policy})["model_policy"]
        described |= {"model_policy": policy, "models": policy.words()}
    return Component(source_of(ScopedAgent, graph, storage, store_scope, context), offers=names, **described)


class ScopedAgent(ScopedGraph):
    """What `registry.agents.aget` gives. It takes a prompt, a list of messages, or LangChain's own input."""

    def _input(self, input: Any) -> Any:
        if isinstance(input, str):
            return {"messages": [HumanMessage(input)]}
        if isinstance(input, BaseMessage | list):
            return {"messages": input}
        return super()._input(input)

    @staticmethod
    def _thread_name(descriptor: ComponentDescriptor) -> str:
        return f"agent:{descriptor.id.path}"  # apart from the threads of a graph of the same name


class _OfTheAgent(FollowsScope):
    """The graph is compiled before there is a registry, so this finds it and the agent's policy in the invocation."""

    def __init__(self, tools: Iterable[str], prompt: str | None, *, has_model: bool) -> None:
        super().__init__(tools, prompt)
        self._default = None if has_model else AgentModelPolicy()

    def _invocation(self) -> AbstractContextManager[Invocation]:
        if (invocation := current_invocation()) is None:
            raise ScopeError(_UNADAPTED)
        return nullcontext(invocation)

    def _policy(self, invocation: Invocation) -> Policy:
        return invocation.policy or self._default
