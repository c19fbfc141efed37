"""Native agents and manifests as components."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Mapping
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from typing import Any, Unpack

from dependency_injector import providers
from pydantic_ai import Agent, AgentRunResult, RunContext
from pydantic_ai.toolsets import FunctionToolset

from agentroster import AgentModelPolicy, Component, ComponentDescriptor, ComponentId, Registry
from agentroster._values.descriptors import AgentOptions, check_options
from agentroster._values.frozen import freeze_strings
from agentroster.adapters import ModelGate, Resume, Send, native_id, parse_names
from agentroster.errors import InvalidDefinition, TypeMismatch
from agentroster.integrations.pydantic_ai.approvals import note_versions, resuming
from agentroster.integrations.pydantic_ai.capability import InRun
from agentroster.integrations.pydantic_ai.private import has_model_override
from agentroster.integrations.pydantic_ai.requests import text_of
from agentroster.integrations.pydantic_ai.toolsets import RegistryToolset
from agentroster.sources.manifests import AgentManifest


@dataclass(init=False, eq=False)
class Prompt:
    """A prompt with keywords for `Agent.run`. It is no dict, so that JSON from a request can never set `deps`.

        await registry.agents.invoke("support", Prompt("And then?", message_history=earlier.all_messages()))

    Here `model` is a registered name to try first, and `previous` is a stored `ResolvedModel`.
    """

    user_prompt: Any
    """The only field, so that events show the question and none of the keywords, which may hold secrets."""

    def __init__(self, user_prompt: Any = None, **keywords: Any) -> None:
        if not isinstance(keywords.get("model"), str | None):
            raise TypeMismatch("model= is the name of a registered model")
        self.user_prompt = user_prompt
        self.keywords = {"user_prompt": user_prompt, **keywords}


@dataclass(frozen=True)
class AdaptedAgent:
    agent: Agent[Any, Any]
    registry: Registry = field(repr=False)
    policy: AgentModelPolicy | str | None
    tools: tuple[str, ...]
    deps: Any = field(default=None, repr=False)
    mcp_servers: Mapping[str, Any] | None = field(default=None, repr=False)
    prompt: ComponentId | None = None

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
        given.setdefault("infer_name", False)  # it would search this module's variables, in vain, for each run
        if self.prompt:
            added = given.get("instructions") or []
            text = await self.registry.prompts.aget(self.prompt, str)
            given["instructions"] = [text, *added] if isinstance(added, list | tuple) else [text, added]
        async with AsyncExitStack() as stack:
            tools = list(self.tools)
            if self.mcp_servers:
                from agentroster.integrations.mcp import manifest_tools  # an extra of its own

                tools += await stack.enter_async_context(manifest_tools(self.registry, self.mcp_servers))
            if tools:
                follow.offer = RegistryToolset(self.registry, tools)
            if follow.chooses and not has_model_override(self.agent):
                given["model"] = await follow.choose_first(stack)
            with gate.as_parent():
                result: AgentRunResult[Any] = await self.agent.run(**given)
        note_versions(self.registry, result)
        return result


def _keywords(input: Any) -> dict[str, Any]:
    if isinstance(input, Resume):
        return resuming(input)
    if isinstance(input, Mapping):
        raise TypeMismatch("a Pydantic AI agent takes a prompt. For the other arguments of run(), pass a Prompt")
    return dict(input.keywords) if isinstance(input, Prompt) else {"user_prompt": input}


def adapt(
    agent: Agent[Any, Any] | providers.Provider[Any],
    *,
    prompt: str | None = None,
    deps: Any = None,
    **options: Unpack[AgentOptions],
) -> Component[AdaptedAgent]:
    """A source for `agents`. `tools=` names the registry's tools to add to its own, and `deps` may be a provider.

        support = adapt(Agent(instructions="Be brief."), tools=["refund", "crm/*"], model_policy=policy)

    The input is the user's prompt or a `Prompt`, and the result is Pydantic AI's own. `prompt=` is a name in `prompts`,
    whose text is looked up for each run and follows the agent's own instructions. The other options are those of
    `Component`. Pydantic AI needs asyncio.

    A registered model is a Pydantic AI `Model`, a name such as `"openai:gpt-5-mini"`, or a `FakeModel`. Its
    `request_defaults` are model settings, which the agent's own beat. With a policy, or without a model of its own, the
    agent gets what `models.resolve` chooses. Each member that a `FallbackModel` tries is a request of its own, and one
    with a registered member that is not allowed is refused. Settings such as `extra_body` are not inspected.
    A chosen model's provider keeps its connections, unless the run itself made it. After a fallback,
    a tool's `ctx.model` is still the first choice.

    A registered tool may have a `RunContext` parameter, which only such an agent can fill. A registered `Tool` keeps
    its schema, `prepare`, `args_validator`, `requires_approval`, retries and timeout. The agent's own tools and output
    functions are gated under the name that the model sees, so a fake of one needs `create=True`. Sync tools run in the
    tenant's threads, unless you give Pydantic AI an executor.

    A tool call that needs an approval is deferred, so with `DeferredToolRequests` among the agent's output types the
    run ends with one. Resume with `Prompt(message_history=..., deferred_tool_results=...)`, whose `answered_by` names
    the approver, or use `adapters.pause_in`. Only the latter resumes on the versions that paused, since a history may
    have come from a client. An agent that cannot defer or handle it raises `ApprovalNeeded`.

    An `Agent` that a tool runs directly keeps its own model, and is gated as part of the caller's run. So is a request
    sent with `pydantic_ai.direct` or a model's own `request`. A batch is one request, whose cost is an estimate. Under
    `invoke`, a request's whole text is one `model.delta`.
    """
    if not isinstance(agent, Agent | providers.Provider):
        raise InvalidDefinition(f"adapt takes a Pydantic AI Agent or a provider of one, not a {type(agent).__name__}")
    asked = freeze_strings("tools", options.get("tools", ()))
    parse_names(asked)
    checked = check_options(options)
    policy, prompt_id = checked.get("model_policy"), None if prompt is None else ComponentId(prompt, "prompt")
    if prompt_id:
        options["dependencies"] = [*checked.get("dependencies", ()), prompt_id]
    described: dict[str, Any] = {"models": policy.words() if policy else None, "tools": asked, "offers": asked}
    if isinstance(agent, Agent):
        own = (name for each in agent.toolsets if isinstance(each, FunctionToolset) for name in each.tools)
        described |= {"description": agent.description, "tools": (*asked, *(native_id(name).ref for name in own))}
        if agent.model and not policy:
            described["models"] = [agent.model if isinstance(agent.model, str) else agent.model.model_id]

    def bind(agent: Agent[Any, Any], deps: Any, registry: Registry, own: ComponentDescriptor) -> AdaptedAgent:
        return AdaptedAgent(agent, registry, own.metadata.model_policy, asked, deps, prompt=prompt_id)

    # `Object` holds them by reference, where DI would copy a literal into each container.
    held = (each if providers.is_provider(each) else providers.Object(each) for each in (agent, deps))
    return Component(providers.Factory(bind, *held), **{**described, **options, "tools": described["tools"]})


def build_agent(manifest: AgentManifest, registry: Registry, *, deps: Any = None, **options: Any) -> AdaptedAgent:
    """The `builder=` of an `AgentFolder`: a manifest's instructions, tools, models and MCP servers.

    The keywords of `agents.create(name, ...)` are `deps` and the options of `Agent`, which beat the manifest. A `model`
    among them must be one that the scope may use.
    """
    from_manifest: dict[str, Any] = {"name": manifest.id, "instructions": manifest.instructions or None}
    agent = Agent(**from_manifest | options)
    policy = None if agent.model else manifest.id
    return AdaptedAgent(agent, registry, policy, tuple(manifest.tools), deps, manifest.mcp_servers)
