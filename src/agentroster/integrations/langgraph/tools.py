"""The scope's tools for LangChain models and `ToolNode`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Annotated, Any

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg
from langgraph.prebuilt import ToolNode, ToolRuntime
from pydantic import BaseModel, SkipValidation
from pydantic_core import PydanticSerializationError, from_json, to_json

from agentroster import Registry
from agentroster._values.frozen import freeze_strings
from agentroster.adapters import OfferedTool, ToolOffer, call_tool, check_type, permits, report_unoffered
from agentroster.adapters.variables import setting
from agentroster.errors import ApprovalNeeded, DuplicateComponent, InvalidDefinition, ToolFailed, TypeMismatch
from agentroster.integrations.langgraph import results
from agentroster.integrations.langgraph.approvals import pause_for, pausing_node
from agentroster.integrations.langgraph.callbacks import as_tool_run
from agentroster.integrations.langgraph.injection import fill
from agentroster.integrations.langgraph.invocation import Invocation, current_invocation, invocation_of
from agentroster.integrations.langgraph.native import GatedTool, NativeTool, split_call


async def scoped_tools(
    registry: Registry, names: Iterable[str] | None = None, *, native: Iterable[BaseTool] = ()
) -> list[BaseTool]:
    """For `model.bind_tools`: those of `names` that the current scope has, and those of `native` that it permits.

    Call it in the node, for each request, since a model that is bound to a fixed list is still shown a denied tool.
    `native` are LangChain tools that are not registered. The tools are async, so a sync `invoke` raises `TypeMismatch`.

    A registered `@tool` keeps its schema, artifact, error handlers and `return_direct`, which your router reads from
    here. The `ToolNode` fills parameters such as `InjectedState` and `ToolRuntime`. Images and files become content
    blocks of the `ToolMessage`, and audio and video `file` blocks.
    """
    check_type("registry", registry, Registry)
    invocation = current_invocation()
    made, offers = (invocation.tools, invocation.offers) if invocation and invocation.registry is registry else ({}, {})
    asked = None if names is None else freeze_strings("tools", names)
    if asked not in offers:
        offers[asked] = ToolOffer(registry, asked)
    tools: dict[str, BaseTool] = {}
    for name, offered in (await offers[asked].current()).items():
        if (tool := made.get(name)) is None or (tool.offered is not offered and tool.offered != offered):
            tool = made[name] = _Registered.of(name, offered, registry)
        tools[name] = tool
    for own in _listed(native):
        check_type("each tool in native", own, BaseTool)
        if own.name in tools:
            raise DuplicateComponent(f"a LangChain tool and a registered one are both offered as {own.name!r}")
        if may_use(registry, own):
            tools[own.name] = own if isinstance(own, GatedTool) else NativeTool.around(own, registry)
    return list(tools.values())


def _listed(native: Iterable[BaseTool]) -> list[BaseTool]:
    if isinstance(native, BaseTool | str) or not isinstance(native, Iterable):  # a tool iterates over its fields
        raise InvalidDefinition(f"native is a list of tools, not a {type(native).__name__}")
    return list(native)


def may_use(registry: Registry, tool: BaseTool) -> bool:
    if tool is WAY_OUT:
        return False
    return tool.offered.ref in registry.tools if isinstance(tool, _Registered) else permits(registry, tool.name)


WAY_OUT = GatedTool(name="agentroster_way_out", description="", args_schema={}, return_direct=True)
"""Never offered. An agent can end after a tool only if it was compiled with one that has `return_direct`."""


class _Injected(BaseModel):
    """What a `ToolNode` adds to the arguments of a registered tool."""

    agentroster_runtime: Annotated[Any, ToolRuntime, InjectedToolArg] = None


class _Registered(GatedTool):
    """It holds no instance, only the name to look up. Its `args_schema` is made when first read."""

    registry: Registry
    offered: SkipValidation[OfferedTool]

    @staticmethod
    def of(name: str, offered: OfferedTool, registry: Registry) -> _Registered:
        tool = _BLANK.__copy__()  # a run makes one for each tool, and validating it would take most of the time
        vars(tool).update(name=name, description=offered.description or "", registry=registry, offered=offered)
        if (original := offered.original) is not None and isinstance(original, BaseTool):
            tool.extras, tool.return_direct = copy.copy(original.extras), original.return_direct
        return tool

    def __getattr__(self, name: str) -> Any:
        if name != "args_schema":
            return super().__getattr__(name)  # type: ignore[misc]
        return vars(self).setdefault(name, _with_properties(self.offered.schema_json))

    def model_dump(self, **options: Any) -> dict[str, Any]:
        self.args_schema = self.args_schema
        return super().model_dump(**options)

    def as_told(self) -> tuple[str, str, bytes]:
        """Its name, description and schema as they are now, since a node may edit a tool."""
        fields = vars(self)
        schema = to_json(fields["args_schema"]) if "args_schema" in fields else fields["offered"].schema_json
        return fields["name"], fields["description"], schema

    def get_input_schema(self, config: RunnableConfig | None = None) -> type[BaseModel]:
        return _Injected

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        arguments, call_id = split_call(input)
        runtime = None
        if isinstance(arguments, dict) and isinstance(arguments.get("agentroster_runtime"), ToolRuntime):
            # As a `ToolNode` does for its own tools, drop what the model has said about an injected parameter.
            arguments = {name: value for name, value in arguments.items() if name not in self.offered.injected}
            runtime = arguments.pop("agentroster_runtime")
        call = partial(self._call, arguments, runtime, call_id)
        if isinstance(self.offered.original, BaseTool):  # it tells the callbacks itself
            return await call()
        return await as_tool_run(self, arguments or {}, call_id, config, call, **kwargs)

    async def _call(self, arguments: Any, runtime: ToolRuntime[Any, Any] | None, call_id: str | None) -> Any:
        injected = fill(self.offered.injected, runtime, call_id)
        try:
            result = await call_tool(self.registry, self.offered.ref, arguments, injected=injected, call_id=call_id)
        except ApprovalNeeded as needed:
            raise pause_for(self.registry, needed, call_id) from None
        except ToolFailed as error:
            if call_id is None:
                raise
            return results.failure(error, self.name, call_id)
        return results.answer(result, self.name, call_id)


_BLANK = _Registered.model_construct()
del _BLANK.args_schema


def _with_properties(schema: bytes) -> dict[str, Any]:
    return {"properties": {}, **from_json(schema)}


def with_tools(model: Any, tools: Any, options: dict[str, Any], invocation: Invocation) -> Any:
    """`model.bind_tools`. A node asks for it at each step of an invocation, and mostly for the same as before."""
    if (told := _as_told(tools, options)) is None:
        return model.bind_tools(tools, **options)
    last = invocation.binding
    if last is None or last[0] is not model or last[1] != told:
        last = invocation.binding = model, told, model.bind_tools(tools, **options)
    return last[2]


def _as_told(tools: Any, options: dict[str, Any]) -> object:
    """All that a model reads of them. It is `None` where that is not known."""
    if type(tools) is not list or not {*map(type, tools)} <= {_Registered}:
        return None
    if not all(isinstance(value, str | bool | None) for value in options.values()):
        return None
    try:
        return to_json([options, [tool.extras for tool in tools]]), [*map(_Registered.as_told, tools)]
    except PydanticSerializationError:
        return None


def formatted_once(format: Callable[..., Any], /, function: Any, **options: Any) -> Any:
    """Stands in for LangChain's conversion of a schema. The scope's tools are bound anew for each request."""
    if type(function) is not _Registered:
        return format(function, **options)
    return from_json(_formatted(format, *function.as_told(), **options))


@lru_cache(maxsize=1024)
def _formatted(format: Callable[..., Any], name: str, description: str, schema: bytes, **options: Any) -> bytes:
    """The key is all that goes into the result, and each caller gets a copy. So tenants can share it."""
    return to_json(
        format(GatedTool(name=name, description=description, args_schema=_with_properties(schema)), **options)
    )


def injected_once(find: Callable[[BaseTool], Any], tool: BaseTool) -> Any:
    """Stands in for a `ToolNode`'s reading of a signature, which is the same for all registered tools."""
    return _injected_of_registered(find) if type(tool) is _Registered else find(tool)


@cache
def _injected_of_registered(find: Callable[[BaseTool], Any]) -> Any:
    return find(GatedTool(name="registered", description="", args_schema=_Injected))


_OFFER: ContextVar[tuple[ToolNode, dict[str, BaseTool] | None] | None] = ContextVar("agentroster.offer", default=None)
"""A node, and the tools that it has for now. `None` stands for those that it was made with."""


class ScopedToolNode(ToolNode):
    """Runs what `scoped_tools` gives for the same arguments, at the time of each call. `options` are `ToolNode`'s."""

    def __init__(
        self, registry: Registry, names: Iterable[str] | None = None, *, native: Iterable[BaseTool] = (), **options: Any
    ) -> None:
        check_type("registry", registry, Registry)
        super().__init__(_listed(native), **options)
        self._registry = registry
        self._names = None if names is None else freeze_strings("tools", names)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        raise TypeMismatch(f"the tools of {self.name!r} pass the registry's gate, which is async: use ainvoke")


# The four functions below stand in for members of `ToolNode`. During a call inside an adapted graph, a node has only
# the scope's tools, so LangGraph answers for a denied one as for an unknown one.


def offered_by_name(own: Callable[[ToolNode], dict[str, BaseTool]], node: ToolNode) -> dict[str, BaseTool]:
    offer = _OFFER.get()
    if offer and offer[0] is node:
        return own(node) if offer[1] is None else offer[1]
    tools = own(node)
    if WAY_OUT.name in tools and (invocation := current_invocation()):  # its router looks for `return_direct` here
        return invocation.tools | {name: tool for name, tool in tools.items() if tool is not WAY_OUT}
    return tools


def reporting_unknown(refuse: Any, node: ToolNode, /, call: Any) -> Any:
    if (refusal := refuse(node, call)) and (invocation := current_invocation()):
        report_unoffered(invocation.registry, call["name"])
    return refusal


async def gated_node_ainvoke(run: Any, node: ToolNode, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(node, ScopedToolNode):
        registry, names = node._registry, node._names
    elif invocation := current_invocation():
        registry, names = invocation.registry, ()
    else:  # its tools or its middleware may pass the gate by themselves
        return await pausing_node(run, node, *args, **kwargs)
    tools = await scoped_tools(registry, names, native=own_tools(node))
    with invocation_of(registry), setting(_OFFER, (node, {tool.name: tool for tool in tools})):
        return await pausing_node(run, node, *args, **kwargs)


def gated_node_invoke(run: Any, node: ToolNode, /, *args: Any, **kwargs: Any) -> Any:
    if (invocation := current_invocation()) is None:
        return run(node, *args, **kwargs)
    tools = {tool.name: tool for tool in own_tools(node) if may_use(invocation.registry, tool)}
    with setting(_OFFER, (node, tools)):
        return run(node, *args, **kwargs)


def own_tools(node: ToolNode) -> list[BaseTool]:
    with setting(_OFFER, (node, None)):  # one of its tools may call the node again, in another scope
        return list(node.tools_by_name.values())
