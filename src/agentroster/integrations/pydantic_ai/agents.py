"""Native agents and manifests as components."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Mapping
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from typing import Any, Unpack

from dependency_injector import providers
from pydantic_ai import Agent, AgentRunResult, RunContext
from pydantic_ai.toolsets import FunctionToolset

from agentroster import AgentModelPolicy, Component, ComponentDescriptor, Registry
from agentroster._values.descriptors import AgentOptions, check_options
from agentroster._values.frozen import freeze_strings
from agentroster.adapters import ModelGate, Send, native_id, parse_names
from agentroster.errors import InvalidDefinition, TypeMismatch
from agentroster.integrations.pydantic_ai.capability import InRun
from agentroster.integrations.pydantic_ai.requests import text_of
from agentroster.integrations.pydantic_ai.toolsets import RegistryToolset
from agentroster.sources.manifests import AgentManifest


class Prompt:
    """A prompt with keywords for `Agent.run`. It is no dict, so that JSON from a request can never set `deps`.

        await registry.agents.invoke("support", Prompt("And then?", message_history=earlier.all_messages()))

    Here `model` is a registered name to try first, and `previous` is a stored `ResolvedModel`.
    """

    def __init__(self, user_prompt: Any = None, **keywords: Any) -> None:
        if not isinstance(keywords.get("model"), str | None):
            raise TypeMismatch("model= is the name of a registered model")
        self.keywords = {"user_prompt": user_prompt, **keywords}


@dataclass(frozen=True)
class AdaptedAgent:
    agent: Agent[Any, Any]
    registry: Registry = field(repr=False)
    policy: AgentModelPolicy | str | None
    tools: tuple[str, ...]
    deps: Any = field(default=None, repr=False)
    mcp_servers: Mapping[str, Any] | None = field(default=None, repr=False)

    async def ainvoke(self, input: Any = None) -> AgentRunResult[Any]:
        return await self._run(_keywords(input))

    async def stream_to(self, input: Any, send: Send) -> AgentRunResult[Any]:
        """The items are Pydantic AI's events. An `event_stream_handler` of the agent's own still gets them all."""
        given = _keywords(input)
        own_handler = given.get("event_stream_handler") or self.agent.event_stream_handler

        async def relayed(events: AsyncIterable[Any]) -> AsyncGenerator[Any]:
            async for event in events:
                await send(event, text_of(event))
                yield event

        async def handler(ctx: RunContext[Any], events: AsyncIterable[Any]) -> None:
            async with aclosing(relayed(events)) as relay:
                if own_handler:
                    await own_handler(ctx, relay)
                async for _ in relay:
                    pass

        return await self._run({**given, "event_stream_handler": handler})

    async def _run(self, given: dict[str, Any]) -> AgentRunResult[Any]:
        policy = self.policy or (None if self.agent.model else AgentModelPolicy())
        override = given.pop("model", None)
        gate = ModelGate(self.registry, policy, override=override, previous=given.pop("previous", None))
        follow = InRun(self.registry, gate, chooses=policy is not None or override is not None)
        given["capabilities"] = [*given.get("capabilities", ()), follow]
        given.setdefault("deps", self.deps)
        async with AsyncExitStack() as stack:
            tools = list(self.tools)
            if self.mcp_servers:
                from agentroster.integrations.mcp import manifest_tools  # an extra of its own

                tools += await stack.enter_async_context(manifest_tools(self.registry, self.mcp_servers))
            if tools:
                follow.offer = RegistryToolset(self.registry, tools)
            with gate.as_parent():
                result: AgentRunResult[Any] = await self.agent.run(**given)
        return result


def _keywords(input: Any) -> dict[str, Any]:
    if isinstance(input, Mapping):
        raise TypeMismatch("a Pydantic AI agent takes a prompt. For the other arguments of run(), pass a Prompt")
    return dict(input.keywords) if isinstance(input, Prompt) else {"user_prompt": input}


def adapt(
    agent: Agent[Any, Any] | providers.Provider[Any], *, deps: Any = None, **options: Unpack[AgentOptions]
) -> Component[AdaptedAgent]:
    """A source for `agents`. `tools=` names the registry's tools to add to its own, and `deps` may be a provider.

        support = adapt(Agent(instructions="Be brief."), tools=["refund", "crm/*"], model_policy=policy)

    The input is the prompt or a `Prompt`, and the result is Pydantic AI's own. The other options are those of
    `Component`. Pydantic AI needs asyncio.

    A registered model is a Pydantic AI `Model`, a name such as `"openai:gpt-5-mini"`, or a `FakeModel`. Its
    `request_defaults` are model settings, which the agent's own beat. With a policy, or without a model of its own, the
    agent gets what `models.resolve` chooses. Each member that a `FallbackModel` tries is a request of its own, and one
    with a registered member that is not allowed is refused. Settings such as `extra_body` are not inspected.

    A registered tool may have a `RunContext` parameter, which only such an agent can fill. A registered `Tool` keeps
    its schema, `prepare`, `args_validator`, `requires_approval`, retries and timeout. The agent's own tools and output
    functions are gated under the name that the model sees, so a fake of one needs `create=True`. Sync tools run in the
    tenant's threads, unless you give Pydantic AI an executor.

    An `Agent` that a tool runs directly keeps its own model, and is gated as part of the caller's run. So is a request
    sent with `pydantic_ai.direct` or a model's own `request`. A batch is one request, whose cost is an estimate. Under
    `invoke`, a request's whole text is one `model.delta`.
    """
    if not isinstance(agent, Agent | providers.Provider):
        raise InvalidDefinition(f"adapt takes a Pydantic AI Agent or a provider of one, not a {type(agent).__name__}")
    asked = freeze_strings("tools", options.get("tools", ()))
    parse_names(asked)
    policy = check_options(options).get("model_policy")
    described: dict[str, Any] = {"models": policy.words() if policy else None, "tools": asked, "offers": asked}
    if isinstance(agent, Agent):
        own = (name for each in agent.toolsets if isinstance(each, FunctionToolset) for name in each.tools)
        described |= {"description": agent.description, "tools": (*asked, *(native_id(name).ref for name in own))}
        if agent.model and not policy:
            described["models"] = [agent.model if isinstance(agent.model, str) else agent.model.model_id]

    def bind(agent: Agent[Any, Any], deps: Any, registry: Registry, own: ComponentDescriptor) -> AdaptedAgent:
        return AdaptedAgent(agent, registry, own.metadata.model_policy, asked, deps)

    # `Object` holds them by reference, where DI would copy a literal into each container.
    held = (each if providers.is_provider(each) else providers.Object(each) for each in (agent, deps))
    return Component(providers.Factory(bind, *held), **{**described, **options, "tools": described["tools"]})


def build_agent(manifest: AgentManifest, registry: Registry) -> AdaptedAgent:
    """The `builder=` of an `AgentFolder`: a manifest's instructions, tools, models and MCP servers."""
    agent = Agent(name=manifest.id, instructions=manifest.instructions or None)
    return AdaptedAgent(agent, registry, manifest.id, tuple(manifest.tools), mcp_servers=manifest.mcp_servers)
