"""The scope's tools as a toolset, and the gate around an agent's own."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, RunContext, Tool, ToolDefinition, UserError
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset
from pydantic_core import SchemaValidator, core_schema

from agentroster import ComponentId, Registry
from agentroster._values.frozen import freeze_strings
from agentroster._values.injected import mentions
from agentroster.adapters import (
    ModelGate,
    OfferedTool,
    call_tool,
    check_type,
    declare_pauses,
    invoke_native,
    native_id,
    offered_tools,
    permits,
)
from agentroster.errors import ApprovalNeeded, ToolFailed
from agentroster.integrations.pydantic_ai.approvals import with_approvals
from agentroster.integrations.pydantic_ai.tools import CONTEXT, as_content

declare_pauses(ApprovalRequired, CallDeferred)

_REF = "agentroster_ref"
_GRACE = 0.1
"""The seconds that a tool which has timed out gets to clean up, before the agent goes on."""
_AN_OBJECT = SchemaValidator(core_schema.dict_schema())  # `invoke` validates the rest


@dataclass(kw_only=True)
class _Offered(ToolsetTool[Any]):
    offered: OfferedTool


class RegistryToolset(AbstractToolset[Any]):
    """Those of `names` that the current scope has, or all that it lists. One instance serves every tenant."""

    def __init__(self, registry: Registry, names: Iterable[str] | None = None) -> None:
        check_type("registry", registry, Registry)
        self._registry = registry
        self._names = None if names is None else freeze_strings("tools", names)

    @property
    def id(self) -> None:
        return None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools: dict[str, ToolsetTool[Any]] = {}
        for name, tool in (await offered_tools(self._registry, self._names)).items():
            shown = ToolDefinition(
                name=name, description=tool.description, parameters_json_schema=tool.schema, metadata={_REF: tool.ref}
            )
            retries = ctx.max_retries
            if isinstance(own := tool.original, Tool):
                retries = retries if own.max_retries is None else own.max_retries
                if (prepared := await own.prepare_tool_def(replace(ctx, tool_name=name))) is None:
                    continue
                shown = _as_registered(prepared, own, shown)
            tools[name] = _Offered(
                toolset=self, tool_def=shown, max_retries=retries, args_validator=_AN_OBJECT, offered=tool
            )
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        assert isinstance(tool, _Offered)
        wanted = [each for each, annotation in tool.offered.injected.items() if mentions(annotation, "RunContext")]
        injected = dict.fromkeys([CONTEXT, *wanted], ctx)
        seconds = tool.tool_def.timeout or _tool_timeout(ctx)
        id = ComponentId(tool.offered.ref, "tool")
        call = partial(call_tool, self._registry, id.ref, tool_args, injected=injected, call_id=ctx.tool_call_id)
        calling = with_approvals(self._registry, ctx, id, tool_args, call)
        try:
            return as_content(await (calling if seconds is None else _within(seconds, calling)))
        except ToolFailed as error:
            raise ModelRetry(str(error)) from None


async def _within(seconds: float, calling: Coroutine[Any, Any, Any]) -> Any:
    """A sync tool's thread cannot be stopped. So, as Pydantic AI does, the agent goes on without waiting for it."""
    task = asyncio.create_task(calling)
    try:
        await asyncio.wait([task], timeout=seconds)
    except asyncio.CancelledError:
        task.cancel()
        await asyncio.wait([task])
        raise
    if task.done():
        return task.result()
    task.cancel()
    await asyncio.wait([task], timeout=_GRACE)
    raise ModelRetry(f"Timed out after {seconds} seconds.")


def _as_registered(prepared: ToolDefinition, tool: Tool[Any], registered: ToolDefinition) -> ToolDefinition:
    """A `Tool` keeps its own settings and what its `prepare` changed, under the registry's name."""
    if prepared.description == tool.description:
        prepared = replace(prepared, description=registered.description)
    metadata = {**(prepared.metadata or {}), **(registered.metadata or {})}
    return replace(prepared, name=registered.name, metadata=metadata)


def _tool_timeout(ctx: RunContext[Any]) -> float | None:
    """`Agent(tool_timeout=...)`, which is kept by its first toolset: that of its own functions."""
    own = ctx.agent.toolsets[0] if ctx.agent else None
    return own.timeout if isinstance(own, FunctionToolset) else None


def with_offer(toolset: AbstractToolset[Any], offer: RegistryToolset) -> AbstractToolset[Any]:
    """Adds the registry's tools to the first of the run's toolsets, which has the agent's own functions.

    As one more of the run's toolsets they would cost a tenth of its time, since Pydantic AI asks each in a task.
    """
    waiting = [offer]
    return toolset.visit_and_replace(lambda leaf: _Joined(leaf, waiting.pop()) if waiting else leaf)


@dataclass
class _Joined(WrapperToolset[Any]):
    offer: RegistryToolset

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        own, offered = await self.wrapped.get_tools(ctx), await self.offer.get_tools(ctx)
        if clashes := own.keys() & offered.keys():
            raise UserError(f"the agent's own tool {min(clashes)!r} conflicts with a registered one of that name")
        return own | offered

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        return await (self.offer if isinstance(tool, _Offered) else self.wrapped).call_tool(name, tool_args, ctx, tool)


@dataclass
class GatedToolset(WrapperToolset[Any]):
    """Puts an agent's own tools under the scope's filters, fakes, middleware and events."""

    registry: Registry
    gate: ModelGate
    needs: list[ApprovalNeeded]
    """Collects the approvals for which calls have been deferred."""

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await self.wrapped.get_tools(ctx)
        return {
            name: tool for name, tool in tools.items() if is_registered(tool.tool_def) or permits(self.registry, name)
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        async def call(arguments: dict[str, Any]) -> Any:
            return await self.wrapped.call_tool(name, arguments, ctx, tool)

        gated = partial(invoke_native, self.registry, name, tool_args, call, call_id=ctx.tool_call_id)
        try:
            with self.gate.as_parent():
                if is_registered(tool.tool_def):
                    return await call(tool_args)
                return await with_approvals(self.registry, ctx, native_id(name), tool_args, gated)
        except ToolFailed as error:
            raise ModelRetry(str(error)) from None
        except ApprovalRequired as deferred:
            if isinstance(deferred.__cause__, ApprovalNeeded):
                self.needs.append(deferred.__cause__)
            raise


def is_registered(tool: ToolDefinition) -> bool:
    return _REF in (tool.metadata or {})
