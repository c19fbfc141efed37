"""LangChain's own tools on their way through the gate: `allow` and `deny`, fakes, middleware and events.

Each `gated_*` function stands in for one of LangChain's methods, which it is given as `run`. Outside an adapted graph
it only calls that.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, Tool
from langchain_core.utils.function_calling import convert_to_openai_function
from langgraph.prebuilt import ToolRuntime

from agentroster import Registry
from agentroster.adapters import invoke_native, permits
from agentroster.adapters.variables import setting
from agentroster.errors import ApprovalNeeded, ToolFailed, TypeMismatch
from agentroster.integrations.langgraph import results
from agentroster.integrations.langgraph.approvals import pause_for
from agentroster.integrations.langgraph.blocking import Relay
from agentroster.integrations.langgraph.injection import injected_parameters
from agentroster.integrations.langgraph.invocation import current_invocation
from agentroster.integrations.langgraph.private import is_only_sync
from agentroster.integrations.langgraph.threads import in_tenants_thread

_ADMITTED: ContextVar[BaseTool | None] = ContextVar("agentroster.langgraph.admitted", default=None)


class GatedTool(BaseTool):
    """A tool that passes the gate by itself, wherever it is called. Each call is made in the scope current then."""

    def _run(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeMismatch(f"the tool {self.name!r} passes the registry's gate, which is async: use ainvoke")


class NativeTool(GatedTool):
    """Stands in for `tool`. Even if that is sync, no thread is held while middleware waits."""

    tool: BaseTool
    registry: Registry

    @classmethod
    def around(cls, tool: BaseTool, registry: Registry) -> NativeTool:
        same = ("name", "description", "args_schema", "return_direct", "extras", "tags", "metadata")
        return cls(tool=tool, registry=registry, **{name: getattr(tool, name) for name in same})

    @property
    def tool_call_schema(self) -> Any:
        if isinstance(self.tool, Tool) and not self.tool.args_schema:  # LangChain knows this form by its class
            return convert_to_openai_function(self.tool)["parameters"]
        return self.tool.tool_call_schema

    @property
    def func(self) -> Any:
        """`ToolNode` reads from it which parameters to inject."""
        return getattr(self.tool, "func", None) or getattr(self.tool, "coroutine", None)

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.tool.get_input_schema(config)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        arguments, call_id = split_call(input)

        async def run(passed: Any) -> Any:
            if is_only_sync(self.tool):
                return await in_tenants_thread(invoke_admitted, self.tool, passed, call_id, config, **kwargs)
            return await ainvoke_admitted(self.tool, passed, call_id, config, **kwargs)

        return await _through_gate(self.registry, self.tool, arguments, call_id, run)


def split_call(input: Any) -> tuple[Any, str | None]:
    """A tool's arguments, and the id of the model's call if they came as one."""
    if isinstance(input, dict) and input.get("type") == "tool_call":
        return input["args"], input["id"]
    return input, None


def invoke_admitted(
    tool: BaseTool, arguments: Any, call_id: str | None, config: RunnableConfig | None = None, **kwargs: Any
) -> Any:
    """Invoke a tool for a call that has passed the gate."""
    with setting(_ADMITTED, tool):
        return tool.invoke(_joined_call(tool, arguments, call_id), config, **kwargs)


async def ainvoke_admitted(
    tool: BaseTool, arguments: Any, call_id: str | None, config: RunnableConfig | None = None, **kwargs: Any
) -> Any:
    with setting(_ADMITTED, tool):
        return await tool.ainvoke(_joined_call(tool, arguments, call_id), config, **kwargs)


def _joined_call(tool: BaseTool, arguments: Any, call_id: str | None) -> Any:
    if call_id is None:
        return arguments
    return {"type": "tool_call", "name": tool.name, "args": arguments, "id": call_id}


async def gated_arun(run: Any, tool: BaseTool, /, tool_input: Any, *args: Any, **options: Any) -> Any:
    async def work(arguments: Any) -> Any:
        with setting(_ADMITTED, None):  # a call that the tool makes of itself is a new one
            return await run(tool, arguments, *args, **options)

    if _is_admitted(tool) or (invocation := current_invocation()) is None:
        return await work(tool_input)
    return await _through_gate(invocation.registry, tool, tool_input, options.get("tool_call_id"), work)


def gated_run(run: Any, tool: BaseTool, /, tool_input: Any, *args: Any, **options: Any) -> Any:
    def work(arguments: Any) -> Any:
        with setting(_ADMITTED, None):
            return run(tool, arguments, *args, **options)

    if _is_admitted(tool) or (invocation := current_invocation()) is None:
        return work(tool_input)
    gate = partial(_through_gate, invocation.registry, tool, tool_input, options.get("tool_call_id"))
    return Relay(gate, invocation).serve(work)


def _is_admitted(tool: BaseTool) -> bool:
    return _ADMITTED.get() is tool or isinstance(tool, GatedTool)


async def _through_gate(
    registry: Registry, tool: BaseTool, given: Any, call_id: str | None, run: Callable[[Any], Awaitable[Any]]
) -> Any:
    if call_id is not None and not permits(registry, tool.name):
        return results.unknown(registry, tool.name, call_id, ())
    if isinstance(given, str):  # a tool with one parameter takes a bare text
        only = next(iter(tool.args), "input")
        shown = {only: given}

        def call(arguments: dict[str, Any]) -> Awaitable[Any]:
            return run(arguments[only])
    else:
        # State, store and runtime come from LangGraph and not from the model: middleware and events do not see them.
        hidden = injected_parameters(tool)
        injected = {name: value for name, value in given.items() if name in hidden or isinstance(value, ToolRuntime)}
        shown = {name: value for name, value in given.items() if name not in injected}

        def call(arguments: dict[str, Any]) -> Awaitable[Any]:
            return run(arguments | injected)

    try:
        result = await invoke_native(registry, tool.name, shown, call, call_id=call_id)
    except ApprovalNeeded as needed:
        raise pause_for(registry, needed, call_id) from None
    except ToolFailed as error:
        if call_id is None:
            raise
        return results.failure(error, tool.name, call_id)
    return results.answer(result, tool.name, call_id)
