"""The scope's tools as a toolset, and the gate around an agent's own."""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, RunContext, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
from pydantic_core import SchemaValidator, core_schema

from agentroster.components.faults import word_faults
from agentroster.components.frozen import freeze_strings
from agentroster.components.ids import ComponentId
from agentroster.errors import ToolFailed
from agentroster.integrations.pydantic_ai.models import Chooser
from agentroster.integrations.tools import invoke_native, offered_tools, permits
from agentroster.providers.arguments import check_type
from agentroster.registry.registry import Registry
from agentroster.registry.spans import PAUSES

CALLER: ContextVar[Chooser | None] = ContextVar("agentroster.pydantic_ai.caller", default=None)
"""Inside a tool, the calling agent's choice of model, for sub-agents to inherit."""

PAUSES.extend([ApprovalRequired, CallDeferred])

_REF = "agentroster_ref"
_AN_OBJECT = SchemaValidator(core_schema.dict_schema())  # `invoke` validates the rest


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
        return {
            name: ToolsetTool(
                toolset=self,
                tool_def=ToolDefinition(
                    name=name,
                    description=tool.description,
                    parameters_json_schema=tool.schema,
                    metadata={_REF: tool.ref},
                ),
                max_retries=ctx.max_retries,
                args_validator=_AN_OBJECT,
            )
            for name, tool in (await offered_tools(self._registry, self._names)).items()
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        id = ComponentId(_ref_of(tool) or name, "tool")
        try:
            return await self._registry.tools.invoke(id, tool_args)
        except ToolFailed as error:
            raise ModelRetry(str(error)) from None
        except ValidationError as error:
            if id.label not in error.title:  # the tool's own, which may quote data that is not for the model
                raise RuntimeError(f"{id.label} raised a ValidationError for {error.title}") from error
            raise ModelRetry(f"Invalid arguments. {word_faults(error.errors())}") from None


@dataclass
class Gate(WrapperToolset[Any]):
    """Puts an agent's own tools under the scope's filters, fakes, middleware and events."""

    registry: Registry
    chooser: Chooser

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await self.wrapped.get_tools(ctx)
        return {name: tool for name, tool in tools.items() if _ref_of(tool) or permits(self.registry, name)}

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        async def call(arguments: dict[str, Any]) -> Any:
            return await self.wrapped.call_tool(name, arguments, ctx, tool)

        token = CALLER.set(self.chooser)
        try:
            return await (call(tool_args) if _ref_of(tool) else invoke_native(self.registry, name, tool_args, call))
        finally:
            CALLER.reset(token)


def _ref_of(tool: ToolsetTool[Any]) -> str | None:
    return (tool.tool_def.metadata or {}).get(_REF)
